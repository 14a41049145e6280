"""Whiteout and its adaptive-lasso extension (Eqns 1-3 and Table I of the paper)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from whiteout_jax.noise.base import GaussianNoise, Mode, Number, widen
from whiteout_jax.noise.power import falloff

EPS = 1e-3
_TINY = 1e-18  # Keeps the power finite at w = 0 where eps = 0.


@jax.custom_jvp
def _phi(w: Array, sigma2: Array, lam: Array, gamma: Array, guard: Array) -> Array:
    return w * (w * (sigma2 * ((w * w + guard) * falloff(w, guard, gamma / 2)) + lam))


def _phi_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    w, sigma2, lam, gamma, guard = primals
    square, steep = w * w, falloff(w, guard, gamma / 2)
    power = (square + guard) * steep
    # Ordered so that no factor overflows at zero, which the chain rule's own order would.
    slopes = (
        lambda: w * (sigma2 * (steep * ((2 - gamma) * square + 2 * guard)) + 2 * lam),
        lambda: square * power,
        lambda: square,
        lambda: -0.5 * sigma2 * square * power * jnp.log(square + guard),
        lambda: -0.5 * sigma2 * gamma * (square * steep),
    )
    terms = [
        slope() * tangent
        for slope, tangent in zip(slopes, tangents, strict=True)
        if not isinstance(tangent, SymbolicZero)
    ]
    return w * (w * (sigma2 * power + lam)), sum(terms[1:], terms[0])


_phi.defjvp(_phi_jvp, symbolic_zeros=True)


def whiteout_phi(w: Array, sigma2: Number, lam: Number, gamma: Number, eps: Number) -> Array:
    """w² (σ² (w² + eps²)^(-γ/2) + λ)."""
    w = widen(w)
    return _phi(w, *(jnp.asarray(a, w.dtype) for a in (sigma2, lam, gamma, eps * eps + _TINY)))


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

    Examples:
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
        return whiteout_phi(w, self.sigma2, self.lam, self.gamma, self.eps)

    def unguarded(self) -> Self:
        return self.replace(eps=0.0)

    def smooth(self, w: Array) -> Array:
        return self.lam * (w * w)

    def shrink(self, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
        # Majorises |w|^(2-γ) at the current weight: by a line for γ >= 1, else by a parabola.
        target = w - step * gradient
        size = jnp.abs(jnp.where((w == 0) & (self.gamma < 1), target, w)) + _TINY**0.5
        steep = falloff(size, jnp.zeros((), w.dtype), jnp.asarray(self.gamma / 2, w.dtype))
        slope = (2 - self.gamma) * size * (size * size * steep)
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
        return whiteout_phi(w, self._strength(w), 0.0, 1.0, self.eps)

    def unguarded(self) -> Self:
        return self.replace(eps=0.0)

    def smooth(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def shrink(self, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
        return soft_threshold(w - step * gradient, step * kappa * self._strength(w))
