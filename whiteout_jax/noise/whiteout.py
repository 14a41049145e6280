"""Whiteout and its adaptive-lasso extension (Eqns 1-3 and Table I of the paper)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from whiteout_jax.noise.base import GaussianNoise, Mode, Number
from whiteout_jax.noise.power import inverse_power

EPS = 1e-3
_TINY = 1e-20  # Keeps the power finite at w = 0 where eps = 0.


@jax.custom_jvp
def _bridge(square: Array, gamma: Array, guard: Array) -> Array:
    return square * inverse_power(square + guard, gamma / 2)


def _bridge_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    square, gamma, guard = primals
    base = square + guard
    power = inverse_power(base, gamma / 2)
    # Ordered so that no factor overflows at zero, which the chain rule's own order would.
    falloff = 0.5 * gamma * (square / base)
    slopes = (
        lambda: power * (1 - falloff),
        lambda: -0.5 * square * power * jnp.log(base),
        lambda: -power * falloff,
    )
    terms = [
        slope() * tangent
        for slope, tangent in zip(slopes, tangents, strict=True)
        if not isinstance(tangent, SymbolicZero)
    ]
    return square * power, sum(terms[1:], terms[0])


_bridge.defjvp(_bridge_jvp, symbolic_zeros=True)


def bridge(square: Array, gamma: Number, eps: Number) -> Array:
    """|w|^(2-γ), given w², smoothed within `eps` of zero: w² (w² + eps²)^(-γ/2)."""
    guard = jnp.asarray(eps * eps + _TINY, square.dtype)
    return _bridge(square, jnp.asarray(gamma, square.dtype), guard)


def soft_threshold(w: Array, threshold: Array) -> Array:
    return w - jnp.clip(w, -threshold, threshold)


class Whiteout(GaussianNoise):
    """Gaussian noise of variance σ²|w|^-γ + λ on each connection (Eqns 1 and 2).

    Each weight adds `phi(w)` = σ²|w|^(2-γ) + λw² to the variance of its output, times the squared
    input if `mode="multiplicative"`.

    Attributes:
        sigma2: Strength of the sparsity term.
        lam: Strength of the ridge term.
        gamma: Shape of the sparsity term, in [0, 2): 1 acts as the lasso.
        eps: Weights within this of zero get a smoothed, finite variance.

    Example:
        >>> noise = Whiteout(sigma2=0.5, lam=0.25)
        >>> round(float(noise.variance(jnp.ones(2), jnp.array([2.0, 0.0]))), 3)
        2.0
    """

    sigma2: Number = 0.0
    lam: Number = 0.0
    gamma: Number = 1.0
    eps: Number = EPS

    def validate(self) -> None:
        for name in ("sigma2", "lam", "eps"):
            self.require(name)
        self.require("gamma", high=2)

    @classmethod
    def bridge(cls, sigma2: Number, gamma: Number, *, mode: Mode = "additive") -> Self:
        """Table I's gab: the penalty |w|^(2-γ)."""
        return cls(sigma2, 0.0, gamma, mode=mode)

    @classmethod
    def lasso(cls, sigma2: Number, *, mode: Mode = "additive") -> Self:
        """Table I's gala: the penalty |w|."""
        return cls(sigma2, mode=mode)

    @classmethod
    def ridge(cls, lam: Number, *, mode: Mode = "additive") -> Self:
        """Table I's gar: the penalty w²."""
        return cls(lam=lam, mode=mode)

    @classmethod
    def elastic_net(cls, sigma2: Number, lam: Number, *, mode: Mode = "additive") -> Self:
        """Table I's gen: the penalty σ²|w| + λw²."""
        return cls(sigma2, lam, mode=mode)

    @classmethod
    def fast_dropout(cls, rate: Number) -> Self:
        """Wang and Manning's fast dropout: a normal with dropout's mean and variance."""
        if isinstance(rate, int | float) and not 0 <= rate < 1:
            raise ValueError(f"rate of fast dropout must lie in [0, 1), not {rate}.")
        return cls.ridge(rate / (1 - rate), mode="multiplicative")

    @property
    def elementwise(self) -> bool:
        return True

    def phi(self, w: Array) -> Array:
        square = w * w
        return self.sigma2 * bridge(square, self.gamma, self.eps) + self.lam * square

    def unguarded(self) -> Self:
        return self.replace(eps=0.0)

    def smooth(self, w: Array) -> Array:
        return self.lam * (w * w)

    def shrink(self, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
        # Majorises |w|^(2-γ) at the current weight: by a line for γ >= 1, else by a parabola.
        target = w - step * gradient
        size = jnp.abs(jnp.where((w == 0) & (self.gamma < 1), target, w)) + _TINY
        root = inverse_power(size, jnp.asarray(self.gamma / 2, w.dtype))
        slope = (2 - self.gamma) * size * root * root
        pull = step * kappa * self.sigma2 * jnp.where(self.gamma == 1, 1, slope)
        return jnp.where(
            self.gamma < 1, target * size / (size + pull), soft_threshold(target, pull)
        )


class AdaptiveLasso(GaussianNoise):
    """Table I's gaala: `phi(w)` = σ²|w| |pilot|^-γ, so weights that were small get more noise.

    Attributes:
        sigma2: Strength.
        pilot: Weights from an earlier fit, shaped like `w`. No gradient reaches them.
        gamma: How strongly the pilot counts, in [0, 2).
        floor: Pilot weights count as at least this large.
        eps: As for `Whiteout`.
    """

    sigma2: Number
    pilot: Array
    gamma: Number = 1.0
    floor: Number = EPS
    eps: Number = EPS

    def validate(self) -> None:
        self.require("sigma2")
        self.require("gamma", high=2)
        self.require("floor", low=1e-12)
        self.require("eps")

    def _strength(self, w: Array) -> Array:
        if jnp.shape(self.pilot) != w.shape:
            raise ValueError(f"pilot has shape {jnp.shape(self.pilot)}, but w has {w.shape}.")
        size = jnp.maximum(jnp.abs(lax.stop_gradient(self.pilot)).astype(w.dtype), self.floor)
        return self.sigma2 * jnp.exp(-self.gamma * jnp.log(size))

    def phi(self, w: Array) -> Array:
        return self._strength(w) * bridge(w * w, 1.0, self.eps)

    def unguarded(self) -> Self:
        return self.replace(eps=0.0)

    def smooth(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def shrink(self, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
        return soft_threshold(w - step * gradient, step * kappa * self._strength(w))
