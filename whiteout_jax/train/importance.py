"""How much a model responds to each of its inputs."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data
from whiteout_jax.noise.base import widen
from whiteout_jax.programs.program import Program
from whiteout_jax.train.batches import as_arrays
from whiteout_jax.train.objectives import evaluation_copy

_ROWS_AT_ONCE = 256


def squared_slopes(
    function: Callable[[Data], Array],
    rows: Data,
    weight: Array | np.ndarray,
    *,
    logits: bool = False,
    cross: bool = False,
) -> Array:
    """The weighted sum over rows of each input's squared slope, summed over the outputs.

    Args:
        function: From one row to its outputs.
        rows: Rows x inputs. Or a pair of that and whatever else a row has, which is held fixed.
        weight: One for each row.
        logits: Whether raising all of several outputs alike changes nothing, as under a softmax.
        cross: Whether to give the products of all pairs of slopes, as inputs x inputs.
    """
    inputs, fixed = rows if isinstance(rows, tuple) else (rows, None)

    def of_row(row: Array, rest: Data, share: Array) -> Array:
        def outputs(row: Array) -> Array:
            out = function(row if rest is None else (row, rest))
            if logits and out.ndim and out.shape[-1] > 1:
                out = out - out.mean(-1, keepdims=True)
            return out.ravel()

        return jnp.sqrt(share) * jax.jacrev(outputs)(row).reshape(-1, row.size)

    def of_block(block: tuple[Data, Data, Data]) -> Array:
        slopes = jax.vmap(of_row)(*block).reshape(-1, inputs[0].size)
        return slopes.T @ slopes if cross else (slopes * slopes).sum(0)

    count = len(weight)
    blocks = math.ceil(count / _ROWS_AT_ONCE)
    if blocks == 1:
        return of_block((inputs, fixed, weight))
    # The blocks are of one length, so the last is filled up with rows of no weight.
    index = jnp.arange(blocks * math.ceil(count / blocks)).reshape(blocks, -1)
    taken = jax.tree.map(lambda array: array[index % count], (inputs, fixed))
    shares = jnp.where(index < count, weight[index % count], 0)
    return jax.lax.map(of_block, (*taken, shares)).sum(0)


def feature_importance(model: nnx.Module, x: ArrayLike) -> np.ndarray:
    """Each column's share of the model's response: its spread times the outputs' RMS slope in it.

    Rank the features with `np.argsort(-importance)`.

    Args:
        model: An NNX model, or the `model` of any result of `fit`. It is run without noise.
        x: The rows on which to measure, as rows x inputs.

    Returns:
        An array of shape (inputs,) that sums to one. An input whose weights are all zero gets
        exactly zero.

    Examples:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> model.kernel[...] = jnp.array([[3.0], [-1.0]])
        >>> feature_importance(model, np.eye(2)).tolist()
        [0.75, 0.25]
    """
    graph, state = nnx.split(evaluation_copy(model))

    def response(state: nnx.State, x: Array) -> Array:
        def outputs(row: Array) -> Array:
            return nnx.merge(graph, state, copy=True)(row[None])

        squares = squared_slopes(outputs, x, jnp.ones(len(x)))
        return jnp.sqrt(squares).reshape(x.shape[1:]) * x.std(0)

    importance = np.asarray(Program(response)(state, widen(as_arrays(x, "x"))))
    total = importance.sum()
    return importance / total if total else importance
