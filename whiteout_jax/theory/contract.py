"""What every noise must do, as a check that anyone can run on their own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import PyTree
from whiteout_jax.nn.compiled import call_compiled
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.sampling import derive_many

_STANDARD_ERRORS = 5
_HALF_PRECISIONS = (jnp.bfloat16, jnp.float16)


class _Outputs(NamedTuple):
    """All that the check asks of a noise under `jit`. One program computes it.

    Attributes:
        jitted: One output.
        mapped: The same output twice, under `vmap` over the noise's settings.
        half_precision: An output for inputs and weights of each half-precision type.
        gradients: Values and gradients, also where inputs or weights are zero.
        samples: Many outputs for the plain product, and many for another linear map.
        variance: The variance according to `phi`, if the noise has one.
    """

    jitted: Array
    mapped: Array
    half_precision: list[Array]
    gradients: PyTree
    samples: list[Array]
    variance: Array | None


def check_noise(noise: Noise, *, shape: tuple[int, int] = (4, 3), draws: int = 20_000) -> None:
    """Checks that a noise keeps the contract that every built-in one keeps.

    1. In evaluation it gives the plain layer.
    2. The key alone decides the draw.
    3. `jit` and `vmap` work on its settings.
    4. Half precision stays half precision.
    5. Values and gradients are finite, also at zero.
    6. For any linear map, the mean is the plain output, and the variance is that of `phi`, if the
       noise has one.

    Args:
        noise: A noise whose strength is not zero.
        shape: The shape of the kernel, inputs x units, for a noise that is tied to one.
        draws: The number of Monte Carlo draws for the mean and the variance.

    Raises:
        AssertionError: With the first clause that the noise breaks.

    Examples:
        >>> import whiteout_jax as wj
        >>> check_noise(wj.Dropout(0.3), draws=5000)
    """

    def require(holds: ArrayLike, clause: str, complaint: str) -> None:
        if not np.all(holds):
            raise AssertionError(f"{noise!r} breaks the contract on {clause}: {complaint}")

    rng = np.random.default_rng(0)
    x = jax.device_put(rng.normal(size=(5, shape[0])).astype(np.float32))
    w = jax.device_put(rng.normal(size=shape).astype(np.float32))
    key = jax.random.key(0)
    plain = np.asarray(x @ w)

    evaluated = np.asarray(noise(key, x, w, deterministic=True))
    require(np.array_equal(evaluated, plain), "evaluation", "it is not the plain layer")
    first, second = np.asarray(noise(key, x, w)), np.asarray(noise(key, x, w))
    require(np.array_equal(first, second, equal_nan=True), "keys", "one key gives two outputs")

    outputs = jax.device_get(call_compiled(_outputs, noise, key, x, w, draws=draws))
    samples = outputs.samples[0]
    require((samples != samples[0]).any(), "keys", "every key gives the same output")
    for name, output in (("jit", outputs.jitted), ("vmap", outputs.mapped)):
        agrees = np.isclose(output, first, atol=1e-2, equal_nan=True)
        require(agrees, "transforms", f"{name} changes the output")
    for dtype, output in zip(_HALF_PRECISIONS, outputs.half_precision, strict=True):
        name = jnp.dtype(dtype).name
        require(output.dtype == dtype, "dtypes", f"{name} became {output.dtype}")
        require(np.isfinite(output), "dtypes", f"an output in {name} is not finite")
    for values in jax.tree.leaves(outputs.gradients):
        require(np.isfinite(values), "finite gradients", "a value or a gradient is not finite")
    for samples in outputs.samples:
        errors = np.asarray(samples, np.float64) - plain
        require(_has_mean(errors, 0.0), "moments", "the mean is not the plain output")
        if outputs.variance is not None:
            agrees = _has_mean(errors**2, outputs.variance)
            require(agrees, "moments", "the variance is not that of phi")


def _has_mean(samples: np.ndarray, expected: np.ndarray | float) -> np.ndarray:
    standard_error = samples.std(0) / np.sqrt(len(samples))
    allowed = _STANDARD_ERRORS * standard_error + 2e-3 * expected + 1e-5
    return np.abs(samples.mean(0) - expected) <= allowed


def _outputs(noise: Noise, key: Array, x: Array, w: Array, *, draws: int) -> _Outputs:
    def transposed_product(x: Array, w: Array) -> Array:
        return jnp.einsum("bi,io->ob", x, w)

    twice = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), (noise, key))
    keys = derive_many(key, (draws,))
    try:
        variance = noise.variance(x, w)
    except NotImplementedError:
        variance = None
    return _Outputs(
        jitted=noise(key, x, w),
        mapped=jax.vmap(lambda noise, key: noise(key, x, w))(*twice),
        half_precision=[noise(key, x.astype(dtype), w.astype(dtype)) for dtype in _HALF_PRECISIONS],
        gradients=_gradients(noise, key, x, w),
        samples=[
            jax.vmap(lambda key: noise(key, x, w))(keys),
            jax.vmap(lambda key: noise(key, x, w, transposed_product).T)(keys),
        ],
        variance=variance,
    )


def _gradients(noise: Noise, key: Array, x: Array, w: Array) -> PyTree:
    def loss(noise: Noise, x: Array, w: Array) -> Array:
        return jnp.sin(noise(key, x, w)).sum()

    inputs = jnp.stack([x, 0 * x, x, 0 * x, x])
    weights = jnp.stack([w, w, 0 * w, 0 * w, w.at[0].set(0)])
    differentiate = jax.value_and_grad(loss, argnums=(0, 1, 2))
    return jax.vmap(differentiate, in_axes=(None, 0, 0))(noise, inputs, weights)
