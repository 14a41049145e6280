"""What every noise must do, as a check that anyone can run on their own."""

import contextlib
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from whiteout_jax.noise.base import Noise

_STANDARD_ERRORS = 5


def check_noise(noise: Noise, *, shape: tuple[int, int] = (4, 3), draws: int = 20_000) -> None:
    """Raises an `AssertionError` that names the first clause of the contract that `noise` breaks.

    The clauses: evaluation is the plain layer; the key alone decides the draw; `jit` and `vmap`
    work on the settings; half precision stays half precision; values and gradients are finite,
    also at zero; any linear map works; the mean is the plain output; the variance is that of
    `phi`, if there is one.

    Args:
        noise: A noise whose strength is not zero.
        shape: The shape of the kernel, for a noise that is tied to one.
        draws: The number of Monte Carlo draws for the mean and the variance.
    """
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(5, shape[0])), jnp.float32)
    w = jnp.asarray(rng.normal(size=shape), jnp.float32)
    keys = jax.random.split(jax.random.key(0), draws)
    for clause in (_evaluation, _keys, _transforms, _dtypes, _finite_gradients, _moments):
        try:
            clause(noise, keys, x, w)
        except AssertionError as error:
            name = clause.__name__.strip("_").replace("_", " ")
            raise AssertionError(f"{noise!r} breaks the contract on {name}: {error}") from error


@jax.jit
def _apply(noise: Noise, key: Array, x: Array, w: Array) -> Array:
    return noise(key, x, w)


def _evaluation(noise: Noise, keys: Array, x: Array, w: Array) -> None:
    chex.assert_trees_all_equal(noise(keys[0], x, w, deterministic=True), x @ w)


def _keys(noise: Noise, keys: Array, x: Array, w: Array) -> None:
    chex.assert_trees_all_equal(noise(keys[0], x, w), noise(keys[0], x, w))
    outputs = np.stack([_apply(noise, key, x, w) for key in keys[:50]])
    if (outputs == outputs[0]).all():
        raise AssertionError("every key gives the same output")


def _transforms(noise: Noise, keys: Array, x: Array, w: Array) -> None:
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), noise)
    mapped = jax.jit(jax.vmap(lambda member, key: member(key, x, w)))(stacked, keys[:2])
    expected = noise(keys[1], x, w)
    chex.assert_trees_all_close(_apply(noise, keys[1], x, w), mapped[1], expected, atol=1e-2)


def _dtypes(noise: Noise, keys: Array, x: Array, w: Array) -> None:
    for dtype in (jnp.bfloat16, jnp.float16):
        out = _apply(noise, keys[0], x.astype(dtype), w.astype(dtype))
        chex.assert_type(out, dtype)
        chex.assert_tree_all_finite(out)


def _finite_gradients(noise: Noise, keys: Array, x: Array, w: Array) -> None:
    def loss(noise: Noise, x: Array, w: Array) -> Array:
        return jnp.sin(noise(keys[0], x, w)).sum()

    differentiate = jax.jit(jax.value_and_grad(loss, argnums=(0, 1, 2)))
    for inputs, weights in ((x, w), (0 * x, w), (x, 0 * w), (0 * x, 0 * w), (x, w.at[0].set(0))):
        chex.assert_tree_all_finite(differentiate(noise, inputs, weights))


def _moments(noise: Noise, keys: Array, x: Array, w: Array) -> None:
    def transposed(x: Array, w: Array) -> Array:
        return jnp.einsum("bi,io->ob", x, w)

    maps: list[Callable[[Array], Array]] = [
        lambda key: noise(key, x, w),
        lambda key: noise(key, x, w, transposed).T,
    ]
    for sample in maps:
        errors = np.asarray(jax.jit(jax.vmap(sample))(keys) - x @ w, np.float64)
        _require_mean(errors, 0.0, "the mean is not the plain output")
        with contextlib.suppress(NotImplementedError):
            _require_mean(errors**2, noise.variance(x, w), "the variance is not that of phi")


def _require_mean(samples: np.ndarray, expected: Array | float, complaint: str) -> None:
    expected_mean = np.asarray(expected)
    allowed = _STANDARD_ERRORS * samples.std(0) / np.sqrt(len(samples)) + 2e-3 * expected_mean
    if (np.abs(samples.mean(0) - expected_mean) > allowed + 1e-5).any():
        raise AssertionError(complaint)
