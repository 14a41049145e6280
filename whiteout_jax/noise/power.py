"""A power of positive numbers that costs about as much as a square root."""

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


@jax.custom_jvp
def inverse_power(base: Array, exponent: Array) -> Array:
    """base^-exponent, for a positive normal base and an exponent in [0, 1].

    XLA's `exp(log(...))` spends most of its time on special cases that cannot arise here, and
    whiteout needs this for every weight in every step. The relative error is below 1e-5.
    """
    if base.dtype != jnp.float32 or exponent.ndim:
        return base**-exponent

    def on_cpu(base: Array, exponent: Array) -> Array:
        flat = lax.cond(exponent == 0.5, _inverse_root, _by_polynomials, base.ravel(), exponent)
        return flat.reshape(base.shape)

    # An accelerator has these functions in hardware, and pays dearly for a branch.
    return lax.platform_dependent(
        base, exponent, cpu=on_cpu, default=lambda b, e: jnp.exp(-e * jnp.log(b))
    )


def _inverse_root(base: Array, _: Array) -> Array:
    return jnp.sqrt(base) / base  # XLA's rsqrt does not vectorise.


def _by_polynomials(base: Array, exponent: Array) -> Array:
    bits = lax.bitcast_convert_type(base, jnp.int32)
    octave = (bits - _ROOT_HALF_BITS) >> 23
    m = lax.bitcast_convert_type(bits - (octave << 23), jnp.float32) - 1
    log2 = -exponent * (octave.astype(jnp.float32) + m * horner(_LOG2, m))
    whole = jnp.floor(log2 + 0.5)
    # XLA does not copy a division into its consumers, so the backward pass reuses this result.
    scale = lax.bitcast_convert_type((127 - whole.astype(jnp.int32)) << 23, jnp.float32)
    return horner(_EXP2, log2 - whole) / scale


inverse_power.defjvps(
    lambda tangent, out, base, exponent: tangent * (-exponent * out / base),
    lambda tangent, out, base, exponent: tangent * (-out * jnp.log(base)),
)
