"""The noises that whiteout is compared with. All keep the mean of the output."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise, Number, Perturbed, safe_sqrt
from whiteout_jax.noise.ops import Op


class _Dropping(Noise):
    """A noise set by a rate τ, whose multiplier has mean 1 and variance τ / (1 - τ)."""

    drawn_per: ClassVar[str | None] = "input"
    rate: Number

    def validate(self) -> None:
        self.require("rate", high=1)

    @property
    def elementwise(self) -> bool:
        return True

    @property
    def odds(self) -> Array:
        """τ / (1 - τ)."""
        return jnp.asarray(self.rate / (1 - self.rate))

    def phi(self, w: Array) -> Array:
        return self.odds * w * w

    def _drop(self, key: Array, values: Array) -> Array:
        kept = sampling.uniform(key, values.shape) >= self.rate
        return jnp.where(kept, values * (1 + self.odds), 0).astype(values.dtype)


class Dropout(_Dropping):
    """Zeroes each input of each example with probability `rate`, and scales up the rest.

    Attributes:
        rate: τ, in [0, 1). The variance is τ / (1 - τ) times the squared signal.

    Examples:
        >>> float(Dropout(0.5).phi(2.0))
        4.0
    """

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        return self._drop(key, x), w, None


class DropConnect(_Dropping):
    """Zeroes each weight with probability `rate`, and scales up the rest.

    One draw serves the whole batch.

    Attributes:
        rate: τ, in [0, 1). The variance is τ / (1 - τ) times the squared signal.

    Examples:
        >>> float(DropConnect(0.5).phi(2.0))
        4.0
    """

    drawn_per: ClassVar[str | None] = "connection"

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        return x, self._drop(key, w), None


class GaussianDropout(_Dropping):
    """Multiplies each input by a normal with the mean and variance of dropout's mask.

    Attributes:
        rate: τ, in [0, 1). The variance is τ / (1 - τ) times the squared signal.

    Examples:
        >>> float(GaussianDropout(0.5).phi(2.0))
        4.0
    """

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        factor = 1 + safe_sqrt(self.odds) * sampling.normal(key, x.shape)
        return (x * factor).astype(x.dtype), w, None


class Shakeout(_Dropping):
    """Kang, Li and Tao's shakeout: (x r)·w + c (x (r - 1))·sign(w), with dropout's mask r.

    As in the authors' code, the sign is hard going forward and has tanh's derivative going back.

    Attributes:
        rate: τ, in [0, 1), as for dropout.
        c: The weight of the sign term, which acts like the lasso.

    Examples:
        >>> float(Shakeout(0.5, c=1.0).phi(2.0))
        9.0
    """

    c: Number = 0.5

    def validate(self) -> None:
        super().validate()
        self.require("c")

    def phi(self, w: Array) -> Array:
        return self.odds * (w + self.c * jnp.sign(w)) ** 2

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        dropped = self._drop(key, x)
        soft_sign = jnp.tanh(w)
        # The bracket is zero, so it changes the gradient and not the value.
        sign = lax.stop_gradient(jnp.sign(w)) + (soft_sign - lax.stop_gradient(soft_sign))
        return dropped, w, self.c * op(dropped - x, sign)


class Jitter(Noise):
    """Adds a normal with standard deviation `sigma` to each input.

    Attributes:
        sigma: The standard deviation, in the inputs' own units.

    Examples:
        >>> Jitter(0.5).phi(2.0)
        1.0
    """

    drawn_per: ClassVar[str | None] = "input"
    sigma: Number

    def validate(self) -> None:
        self.require("sigma")

    @property
    def elementwise(self) -> bool:
        return True

    @property
    def multiplicative(self) -> bool:
        return False

    def phi(self, w: Array) -> Array:
        return (self.sigma * w) ** 2

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        return (x + self.sigma * sampling.normal(key, x.shape)).astype(x.dtype), w, None
