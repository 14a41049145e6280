"""Noise for any model at all: its parameters, with noise drawn into each kernel."""

import fnmatch
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from whiteout_jax.nn.hook import shard_key
from whiteout_jax.nn.selection import (
    Layer,
    NoiseChoice,
    Selector,
    choose,
    is_kernel,
    require_effect,
    selectors_of,
)
from whiteout_jax.noise.base import Noise, Number
from whiteout_jax.noise.compose import at_step, has_schedule
from whiteout_jax.noise.per_weight import PerWeight
from whiteout_jax.noise.sampling import as_key, derive

Tree = TypeVar("Tree")


def noisy_weights(
    key: Array | int,
    params: Tree,
    noise: NoiseChoice,
    *,
    layers: Selector | None = None,
    step: Number | None = None,
) -> Tree:
    """`params`, with each kernel w replaced by w + sqrt(phi(w)) ε. One draw serves the batch.

    Call it inside the loss, so that the gradient flows through `phi`. A kernel is an array of
    floats with two or more axes that is not named like a bias or a normalisation's scale. All
    other leaves are returned as they are.

    Args:
        key: Seeds the draw. Use a new one in each step.
        params: Any pytree, such as an Equinox model, Haiku's parameters or a list of arrays.
        noise: A `GaussianNoise` with `mode="multiplicative"`, or a mapping or function that gives
            one for each kernel, as for `convert`. Paths are those of the arrays: "layers/0/weight".
        layers: Limits the noise to some paths, or by a predicate on a `Layer`. A predicate, or a
            glob that ends with an array's own name, such as "*/bias", also reaches other arrays.
        step: The training step, for a `scheduled` noise.

    Returns:
        A pytree with the structure, shapes and dtypes of `params`.

    Examples:
        >>> import whiteout_jax as wj
        >>> params = {"w": jnp.ones((3, 2)), "b": jnp.zeros(2)}
        >>> noisy = wj.noisy_weights(0, params, wj.Whiteout(0.1, mode="multiplicative"))
        >>> bool((noisy["w"] != 1).all()), noisy["b"] is params["b"]
        (True, True)
    """
    key = as_key(key)
    leaves, structure = jax.tree.flatten(params)
    selectors = selectors_of(noise, None) if layers is None else layers
    candidates = {}
    for index, layer in arrays_of(params).items():
        if is_kernel(layer.path, layer.parameter.ndim) or _names_array(selectors, layer):
            candidates[index] = layer
    require_effect(noise, layers, candidates.values())
    for index, layer in candidates.items():
        chosen = choose(noise, layers, layer)
        if chosen is not None:
            w = jnp.asarray(leaves[index])
            own_key = shard_key(derive(key, index), w, w)
            leaves[index] = _per_weight(chosen, step).draw(own_key, w)
    return jax.tree.unflatten(structure, leaves)


def arrays_of(params: object) -> dict[int, Layer]:
    """The trainable arrays of floats in a pytree, by their position among its leaves."""
    nodes = jax.tree.leaves_with_path(params, is_leaf=lambda node: isinstance(node, nnx.Variable))
    # An NNX model says which of its arrays are trained. In other trees, any may be.
    is_nnx = any(isinstance(node, nnx.Variable) for _, node in nodes)
    found = {}
    position = 0
    for path, node in nodes:
        array = node.get_value() if isinstance(node, nnx.Variable) else node
        is_trained = isinstance(node, nnx.Param) or not is_nnx
        is_array = isinstance(array, Array | np.ndarray)
        if is_trained and is_array and jnp.issubdtype(array.dtype, jnp.floating):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            found[position] = Layer(name, array, weights=node)
        position += len(jax.tree.leaves(node))
    return found


def _names_array(selector: Selector, layer: Layer) -> bool:
    """Whether a selector asks for this very array, and not just for all that lies under a path."""
    if isinstance(selector, list | tuple):
        return any(_names_array(part, layer) for part in selector)
    if isinstance(selector, str):
        return not selector.endswith("*") and fnmatch.fnmatchcase(layer.path, selector)
    return not isinstance(selector, type)  # A predicate is shown every array.


def _per_weight(noise: Noise, step: Number | None) -> PerWeight:
    if has_schedule(noise):
        if step is None:
            raise ValueError("A scheduled noise needs `step=`.")
        noise = at_step(noise, step)
    return noise if isinstance(noise, PerWeight) else PerWeight(noise)  # type: ignore[arg-type]
