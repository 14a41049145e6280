"""The paper's algorithm as printed (Table VII): one draw per example and connection."""

import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import (
    GaussianNoise,
    Noise,
    Perturbed,
    require_gaussian,
    safe_sqrt,
    static,
    widen,
)
from whiteout_jax.noise.ops import DENSE, Op

Sampler = Callable[[Array, tuple[int, ...]], Array]


class PerConnection(Noise):
    """Draws every connection's noise separately, as Table VII of the paper does.

    It is the reference for the quicker noises, and allows distributions other than the normal.

    A dense layer draws examples x inputs x outputs numbers at once. Any other map is applied
    once per input of a unit (or per weight, if it is a bare function), which is slower still.

    Attributes:
        noise: The `GaussianNoise` that gives each connection's variance.
        sampler: A function `sampler(key, shape)` whose draws have mean 0 and variance 1.

    Examples:
        >>> import whiteout_jax as wj
        >>> signs = wj.PerConnection(wj.Whiteout(0.1), sampler=jax.random.rademacher)
        >>> signs.multiplicative
        False
    """

    drawn_per: ClassVar[str | None] = "connection"
    noise: GaussianNoise
    sampler: Sampler = static(default=jax.random.normal)

    def validate(self) -> None:
        require_gaussian(self.noise, "PerConnection")

    @property
    def multiplicative(self) -> bool:
        return self.noise.multiplicative

    def phi(self, w: Array) -> Array:
        return self.noise.phi(w)

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        # Each connection adds factor * w sqrt(v) * draw, where the factor is its input or one.
        signed_std = jnp.where(w < 0, -1, 1) * safe_sqrt(self.phi(widen(w)))
        factor = widen(x) if self.multiplicative else jnp.ones_like(widen(x))
        key = sampling.derive(key, 0)  # A key whose draws `vmap` does not change.
        if op is DENSE:
            return x, w, self._dense(key, factor, signed_std)
        return x, w, self._by_input(key, factor, signed_std, op)

    def _dense(self, key: Array, factor: Array, signed_std: Array) -> Array:
        draws = self.sampler(key, (*factor.shape[:-1], *signed_std.shape))
        factor = factor.reshape(factor.shape + (1,) * (signed_std.ndim - 1))
        return (factor * signed_std * draws).sum(-signed_std.ndim)

    def _by_input(self, key: Array, factor: Array, signed_std: Array, op: Op) -> Array:
        # With one input's weights kept, each output has a single connection left to perturb.
        summed = range(signed_std.ndim) if op.input_axes is None else op.input_axes
        shape = [size if axis in summed else 1 for axis, size in enumerate(signed_std.shape)]
        position = np.arange(math.prod(shape)).reshape(shape)

        @jax.checkpoint
        def add_input(total: Array, index: Array) -> tuple[Array, None]:
            term = op.precise(factor, jnp.where(position == index, signed_std, 0))
            draws = self.sampler(jax.random.fold_in(key, index), term.shape)
            return total + term * draws.astype(term.dtype), None

        start = jnp.zeros_like(jax.eval_shape(op.precise, factor, signed_std))
        total, _ = lax.scan(add_input, start, jnp.arange(position.size))
        return total
