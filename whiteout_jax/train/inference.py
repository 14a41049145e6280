"""Monte Carlo prediction: what a trained model says under its own noise."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.nn.taps import noisy_copy
from whiteout_jax.noise.base import widen
from whiteout_jax.noise.sampling import as_key, derive
from whiteout_jax.train.functional import LinenModel


class Prediction(NamedTuple):
    """The mean and the standard deviation of each output, over the draws."""

    mean: Array
    std: Array


def predict_with_noise(
    model: nnx.Module,
    x: ArrayLike,
    *,
    key: Array | int,
    samples: int = 32,
    transform: Callable[[Array], Array] | None = None,
) -> Prediction:
    """The mean and spread of the outputs over draws of the noise. Other layers stay in evaluation.

    Args:
        model: A converted NNX model, or the `model` that `fit` made of a converted Linen one.
        x: Its input.
        key: Seeds the draws.
        samples: The number of draws, at least 2.
        transform: Applied to each draw's outputs, such as `jax.nn.softmax`.

    Returns:
        A pair `(mean, std)`, each in the shape of the outputs.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 2), noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
        >>> mean, std = wj.predict_with_noise(model, jnp.ones((3, 4)), key=0)
        >>> mean.shape, bool((std > 0).all())
        ((3, 2), True)
    """
    if samples < 2:
        raise ValueError(f"A spread needs at least 2 samples, not {samples}.")
    arguments = (*nnx.split(model), jax.device_put(x), as_key(key))

    def draw(index: int | Array) -> Array:
        out = _noisy_outputs(*arguments, index)
        return widen(transform(out) if transform else out)

    def add_draw(index: int | Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        """Welford's method: memory does not grow with the samples."""
        mean, squares = sums
        gap = draw(index) - mean
        return mean + gap / (index + 1), squares + gap * gap * (index / (index + 1))

    first = draw(0)
    sums = (first, jnp.zeros_like(first))
    if _is_traced(first):
        sums = jax.lax.fori_loop(1, samples, add_draw, sums)
    else:  # A loop in Python compiles nothing new, and keeps convolutions quick on a CPU.
        for index in range(1, samples):
            sums = add_draw(index, sums)
    return Prediction(sums[0], jnp.sqrt(sums[1] / (samples - 1)))


@jax.jit
def _noisy_outputs(
    graph: nnx.GraphDef, state: nnx.State, x: Array, key: Array, index: Array
) -> Array:
    model, key = nnx.merge(graph, state, copy=True), derive(key, index)
    if isinstance(model, LinenModel):
        return model.with_noise_only(key, x)
    return noisy_copy(model, key)(x)


def _is_traced(array: Array) -> bool:
    try:
        np.asarray(array)
    except jax.errors.TracerArrayConversionError:
        return True
    return False
