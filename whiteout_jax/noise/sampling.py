"""Cheap random draws, seeded by ordinary JAX keys.

XLA runs `jax.random`'s threefry as a loop that fuses with nothing, and the draws then cost more
than a small layer. Here each element is a keyed hash of its own index, so a draw is one fused,
vectorised and shardable kernel. Lengthening the first or last axis keeps the earlier values.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from whiteout_jax.noise.power import horner, log2

_GOLDEN = np.uint32(0x9E3779B9)
_LARGE_DRAW = 2**14
# Under `vmap`, these generators draw for a whole batch of keys from the first one.
_BATCH_DEPENDENT = ("rbg", "unsafe_rbg")

# Minimax fit of sqrt(2) erfinv(u) / u in t = -log(1 - u^2). Its relative error is 3e-7.
_NUMERATOR = (1.05813171e-05, 0.00117106766, 0.0139107606, 0.103534797, 0.501856038, 1.25331452)
_DENOMINATOR = (0.000124345117, 0.00326654607, 0.0332525325, 0.138631513, 1.0)


def as_key(key: Array | int) -> Array:
    """A typed key, from a typed key, a legacy `PRNGKey` or a seed."""
    if isinstance(key, int | np.integer):
        return jax.random.key(key)
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must be a JAX key or an integer seed, not {key!r}.")
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    key = key if typed else jax.random.wrap_key_data(key)
    if key.shape:
        raise ValueError(f"key must be a single key, not a batch of shape {key.shape}.")
    return key


def _mix(word: Array) -> Array:
    """A bijection on 32 bits with near-ideal avalanche (constants from the hash-prospector)."""
    word = (word ^ (word >> 16)) * np.uint32(0x21F0AAAD)
    word = (word ^ (word >> 15)) * np.uint32(0x735A2D97)
    return word ^ (word >> 15)


def _scramble(key: Array, index: Array) -> tuple[Array, Array]:
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"Expected a single key, not a batch of shape {words.shape[:-1]}.")
    low = functools.reduce(lambda a, b: _mix(a) + b, list(words[1:]))
    high = _mix(words[0] + _mix(index + _GOLDEN))
    low = _mix(low ^ high)
    return _mix(high + low), low


@jax.jit
def derive(key: Array, index: ArrayLike) -> Array:
    """An independent key for each `index`: `jax.random.fold_in` with no loop to compile.

    What `jax.random` draws from the result depends on `key` and `index` alone, also under `vmap`.
    """
    return _key_of_type(key, jnp.stack(_scramble(key, jnp.asarray(index).astype(jnp.uint32))))


def derive_many(key: Array, shape: Sequence[int], like: Array | None = None) -> Array:
    """An array of independent keys, for the generator of `like` or else of `key`."""

    def one(index: Array) -> Array:
        return _key_of_type(key if like is None else like, jnp.stack(_scramble(key, index)))

    return jax.vmap(one)(jnp.arange(math.prod(shape), dtype=jnp.uint32)).reshape(shape)


def _key_of_type(like: Array, words: Array) -> Array:
    impl = jax.random.key_impl(like)
    if impl in _BATCH_DEPENDENT:
        return jax.random.wrap_key_data(words, impl="threefry2x32")
    size = jax.random.key_data(like).shape[-1]
    return jax.random.wrap_key_data(jnp.resize(words, (size,)), impl=impl)


def _stored(first: Array, second: Array) -> tuple[Array, Array]:
    """Two vectors that XLA computes once, and does not fuse into the loop that reads them."""
    joined = lax.optimization_barrier(jnp.concatenate([first, second]))
    return joined[: len(first)], joined[len(first) :]


@functools.partial(jax.jit, static_argnums=1)
def _bits(key: Array, shape: tuple[int, ...]) -> Array:
    *leading, columns = shape or (1,)
    high, low = _scramble(key, jnp.uint32(0xFFFFFFFF))
    # In a small scan, the key's own hashing would land inside the loop over elements. LLVM's
    # vectoriser then takes eight times longer for each `_mix` in that chain, and never finishes.
    high, low = _stored(high[None], low[None])
    row_keys = _mix(_mix(lax.iota(jnp.uint32, math.prod(leading)) + high) ^ low)
    column_keys = _mix(_mix(lax.iota(jnp.uint32, columns) + low) ^ high)
    if math.prod(shape) >= _LARGE_DRAW:  # Saves hashing each column again in every row.
        row_keys, column_keys = _stored(row_keys, column_keys)
    return _mix(column_keys + row_keys.reshape(*leading, 1)).reshape(shape)


def uniform(key: Array, shape: Sequence[int]) -> Array:
    """Uniform float32 draws on [0, 1), in steps of 2^-24."""
    return (_bits(key, tuple(shape)) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


@jax.jit
def normal_quantile(centred: Array) -> Array:
    """The standard normal quantile at probability (1 + centred) / 2."""
    t = -math.log(2) * log2((1 - centred) * (1 + centred))
    # XLA does not copy a division into its consumers, so draws shared by a sweep are made once.
    return centred * horner(_NUMERATOR, t) / horner(_DENOMINATOR, t)


def normal(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
    """Standard normal draws, from 2^24 equally likely quantiles (the largest is 5.4)."""
    return _normal(key, tuple(shape), dtype)


@jax.jit(static_argnums=(1, 2), inline=True)
def _normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    odd = (lax.bitcast_convert_type(_bits(key, shape), jnp.int32) >> 7) | 1
    return normal_quantile(odd.astype(jnp.float32) * 2.0**-24).astype(dtype)
