"""Whiteout and its adaptive-lasso extension (Eqns 1-3 and Table I of the paper)."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from whiteout_jax.noise.base import GaussianNoise, Mode, Number, static, widen
from whiteout_jax.noise.power import falloff

EPS = 1e-3
_TINY = 1e-18  # Keeps the power finite at w = 0 where eps = 0.


@jax.custom_jvp
def _phi(w: Array, sigma2: Array, lam: Array, gamma: Array, guard: Array) -> Array:
    return w * (w * (sigma2 * ((w * w + guard) * falloff(w, guard, gamma / 2)) + lam))


def _phi_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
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


@jax.jit(inline=True)
def whiteout_phi(w: Array, sigma2: Number, lam: Number, gamma: Number, eps: Number) -> Array:
    """w² (σ² (w² + eps²)^(-γ/2) + λ)."""
    w = widen(w)
    return _phi(w, *(jnp.asarray(a, w.dtype) for a in (sigma2, lam, gamma, eps * eps + _TINY)))


def _measure(sizes: Array, gamma: Number, eps: Number) -> tuple[Array, Array]:
    """|size|^q for q = 2 - γ, and M^γ for the typical size M = mean(|size|^q)^(1/q).

    Here `eps` is a part of the mean size, so that it rescales with the rest.
    """
    mean_size = jnp.abs(lax.stop_gradient(widen(sizes))).mean()
    powers = whiteout_phi(sizes, 1.0, 0.0, gamma, eps * mean_size)
    return powers, (powers.mean() + _TINY) ** (gamma / (2 - gamma))


@jax.jit(inline=True)
def relative_phi(w: Array, sigma2: Number, lam: Number, gamma: Number, eps: Number) -> Array:
    """w² (σ² (|w| / M)^-γ + λ), for the typical size M. It grows as the square of a rescaling."""
    w = widen(w)
    powers, typical = _measure(w, gamma, eps)
    return (sigma2 * typical) * powers + w * (w * lam)


def relative_strength(strength: Array, sizes: Array, gamma: Number) -> Array:
    """The strength of |size|^(2-γ) that pulls as hard as `relative_phi` with this `strength`.

    A weight that grows also raises M, and with it the noise on all the others.
    """
    powers, typical = _measure(sizes, gamma, 0.0)
    through_others = gamma / (2 - gamma) * (strength * powers).sum() / (powers.sum() + _TINY)
    return typical * (strength + through_others)


def power_slope(size: Array, gamma: Number) -> Array:
    """The slope of size^(2-γ). For γ > 1 it is vast at zero, where a weight therefore stays."""
    size = size + _TINY**0.5
    steep = falloff(size, jnp.zeros((), size.dtype), jnp.asarray(gamma / 2, size.dtype))
    return jnp.where(gamma == 1, 1, (2 - gamma) * size * (size * size * steep))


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
        relative: Measures each weight against its layer's typical size, M = mean(|w|^q)^(1/q) with
            q = 2 - γ, so the variance is σ²(|w|/M)^-γ + λ. In multiplicative mode, rescaling a
            layer then leaves the ratio of its noise to its signal unchanged.

    Examples:
        >>> noise = Whiteout(sigma2=0.5, lam=0.25)
        >>> round(float(noise.variance(jnp.ones(2), jnp.array([2.0, 0.0]))), 3)
        2.0
    """

    sigma2: Number = 0.0
    lam: Number = 0.0
    gamma: Number = 1.0
    eps: Number = EPS
    relative: bool = static(default=False, kw_only=True)

    def validate(self) -> None:
        for name in ("sigma2", "lam", "eps"):
            self.require(name)
        self.require("gamma", high=2)

    @classmethod
    def bridge(
        cls, sigma2: Number, gamma: Number, *, mode: Mode = "additive", relative: bool = False
    ) -> Self:
        """Table I's gab: the penalty |w|^(2-γ)."""
        return cls(sigma2, 0.0, gamma, mode=mode, relative=relative)

    @classmethod
    def lasso(cls, sigma2: Number, *, mode: Mode = "additive", relative: bool = False) -> Self:
        """Table I's gala: the penalty |w|."""
        return cls(sigma2, mode=mode, relative=relative)

    @classmethod
    def ridge(cls, lam: Number, *, mode: Mode = "additive") -> Self:
        """Table I's gar: the penalty w²."""
        return cls(lam=lam, mode=mode)

    @classmethod
    def elastic_net(
        cls, sigma2: Number, lam: Number, *, mode: Mode = "additive", relative: bool = False
    ) -> Self:
        """Table I's gen: the penalty σ²|w| + λw²."""
        return cls(sigma2, lam, mode=mode, relative=relative)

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
        formula = relative_phi if self.relative else whiteout_phi
        return formula(w, self.sigma2, self.lam, self.gamma, self.eps)

    def unguarded(self) -> Self:
        return self.replace(eps=0.0)

    def smooth(self, w: Array) -> Array:
        return self.lam * (w * w)

    def shrink(self, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
        # Majorises |w|^(2-γ) at the current weight: by a line for γ >= 1, else by a parabola.
        target = w - step * gradient
        size = jnp.abs(jnp.where((w == 0) & (self.gamma < 1), target, w))
        strength = kappa * self.sigma2
        if self.relative:
            strength = relative_strength(strength, w, self.gamma)
        pull = step * strength * power_slope(size, self.gamma)
        scaled = target / (1 + pull / (size + _TINY**0.5))
        return jnp.where(self.gamma < 1, scaled, soft_threshold(target, pull))


class AdaptiveLasso(GaussianNoise):
    """Table I's gaala: `phi(w)` = σ²|w| |pilot|^-γ, so weights that were small get more noise.

    Attributes:
        sigma2: Strength.
        pilot: Weights from an earlier fit, shaped like `w`. No gradient reaches them.
        gamma: How strongly the pilot counts, in [0, 2).
        floor: Pilot weights count as at least this large.
        eps: As for `Whiteout`.
        relative: Measures the weights, and the pilot's, against their layer's mean size.

    Examples:
        >>> noise = AdaptiveLasso(1.0, pilot=jnp.array([2.0, 0.5]))
        >>> [round(float(phi), 3) for phi in noise.phi(jnp.ones(2))]
        [0.5, 2.0]
    """

    sigma2: Number
    pilot: Array
    gamma: Number = 1.0
    floor: Number = EPS
    eps: Number = EPS
    relative: bool = static(default=False, kw_only=True)

    def validate(self) -> None:
        self.require("sigma2")
        self.require("gamma", high=2)
        self.require("floor", low=1e-12)
        self.require("eps")

    @classmethod
    def is_one_value(cls, name: str, value: object) -> bool:
        return name == "pilot" and hasattr(value, "shape")

    def _strength(self, w: Array) -> Array:
        if jnp.shape(self.pilot) != w.shape:
            raise ValueError(f"pilot has shape {jnp.shape(self.pilot)}, but w has {w.shape}.")
        size = jnp.abs(lax.stop_gradient(self.pilot)).astype(w.dtype)
        if self.relative:
            size = size / (size.mean() + _TINY)
        return self.sigma2 * jnp.exp(-self.gamma * jnp.log(jnp.maximum(size, self.floor)))

    def phi(self, w: Array) -> Array:
        formula = relative_phi if self.relative else whiteout_phi
        return formula(w, self._strength(w), 0.0, 1.0, self.eps)

    def unguarded(self) -> Self:
        return self.replace(eps=0.0)

    def smooth(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def shrink(self, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
        strength = kappa * self._strength(w)
        if self.relative:
            strength = relative_strength(strength, w, 1.0)
        return soft_threshold(w - step * gradient, step * strength)
