"""The power in whiteout's variance, at little more than the cost of a square root."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

# Chebyshev fits of log2(1 + m) / m for 1 + m in [1/√2, √2], and of 2^f on [-1/2, 1/2].
_LOG2 = (0.168186591, -0.26796387, 0.296119557, -0.359524455, 0.480613125, -0.721360179, 1.44269652)
_EXP2 = (0.00133908634, 0.00967603192, 0.0555035711, 0.240221075, 0.693147188, 1.00000008)
_ROOT_HALF_BITS = 0x3F3504F3


def horner(coefficients: tuple[float, ...], x: Array) -> Array:
    """The polynomial with these coefficients, highest first, as plain operations that fuse."""
    first, second, *rest = coefficients
    return functools.reduce(lambda total, c: total * x + c, rest, first * x + second)


def log2(positive: Array) -> Array:
    """The logarithm of normal, positive float32 numbers. On a CPU, it is far quicker than XLA's."""
    bits = lax.bitcast_convert_type(positive, jnp.int32)
    octave = (bits - _ROOT_HALF_BITS) >> 23
    m = lax.bitcast_convert_type(bits - (octave << 23), jnp.float32) - 1
    return octave.astype(jnp.float32) + m * horner(_LOG2, m)


@jax.custom_jvp
def falloff(w: Array, guard: Array, half_gamma: Array) -> Array:
    """(w² + guard)^-(1 + γ/2), from which `phi` and its slope follow by products alone.

    Whiteout needs it for every weight in every step, and XLA's `exp(log(...))` spends most of its
    time on special cases that cannot arise here. The relative error is below 1e-5.
    """

    def plainly(w: Array, guard: Array, half_gamma: Array) -> Array:
        return jnp.exp(-(1 + half_gamma) * jnp.log(w * w + guard))

    def on_cpu(w: Array, guard: Array, half_gamma: Array) -> Array:
        return lax.cond(half_gamma == 0.5, _by_root, _by_polynomials, w, guard, half_gamma)

    if w.dtype != jnp.float32 or half_gamma.ndim or guard.ndim:
        return plainly(w, guard, half_gamma)
    # An accelerator has these functions in hardware, and pays dearly for a branch.
    return lax.platform_dependent(w, guard, half_gamma, cpu=on_cpu, default=plainly)


def _by_root(w: Array, guard: Array, _: Array) -> Array:
    base = w * w + guard
    return 1 / (base * jnp.sqrt(base))  # XLA's rsqrt does not vectorise.


def _by_polynomials(w: Array, guard: Array, exponent: Array) -> Array:
    base = w * w + guard
    octaves = -exponent * log2(base)
    whole = jnp.floor(octaves + 0.5)
    # XLA does not copy a division into its consumers, so the backward pass reuses this result.
    scale = lax.bitcast_convert_type((127 - whole.astype(jnp.int32)) << 23, jnp.float32)
    return horner(_EXP2, octaves - whole) / (scale * base)


falloff.defjvps(
    lambda dw, out, w, guard, half: dw * (-2 * (1 + half) * out * (w / (w * w + guard))),
    lambda dguard, out, w, guard, half: dguard * (-(1 + half) * out / (w * w + guard)),
    lambda dhalf, out, w, guard, half: dhalf * (-out * jnp.log(w * w + guard)),
)
