"""The mean and variance of an activation whose input is normal."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Activation = Callable[[Array], Array]
Moments = tuple[Array, Array]

# The logistic distribution as a mixture of normals, (share, variance). Its CDF errs by 1e-6.
_LOGISTIC = (
    (0.0464158428, 0.800745322),
    (0.299929314, 1.56400006),
    (0.427388128, 3.04268859),
    (0.203564128, 5.96732326),
    (0.0227025865, 11.8216793),
)
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(12)
_TINY = 1e-12


def gaussian_cdf(u: Array) -> Array:
    """The standard normal CDF Φ(u) = (1 + erf(u / sqrt 2)) / 2, as an activation (Eqn 17.20).

    The jitter section uses it because Gaussian noise only rescales its argument, on average.

    Args:
        u: Pre-activations, of any shape.

    Returns:
        Values between 0 and 1, in the same shape.

    Examples:
        >>> round(float(gaussian_cdf(1.0)), 3)
        0.841
    """
    return 0.5 + 0.5 * lax.erf(u * math.sqrt(0.5))


def derivatives(function: Activation, u: Array) -> tuple[Array, Array, Array]:
    """A function of a scalar, or of each element alone, with its first and second derivatives."""
    ones = jnp.ones_like(u)

    def value_and_slope(u: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (u,), (ones,))

    (value, first), (_, second) = jax.jvp(value_and_slope, (u,), (ones,))
    return value, first, second


def _pdf(t: Array) -> Array:
    return jnp.exp(-0.5 * t * t) * (2 * math.pi) ** -0.5


class _ReluTerms(NamedTuple):
    """The moments of relu(u), and two numbers about u that their derivatives need."""

    mean: Array
    variance: Array
    chance_positive: Array
    density_at_zero: Array


def _relu_terms(mean: Array, variance: Array) -> _ReluTerms:
    std = jnp.sqrt(variance + _TINY)
    t = jnp.clip(mean * (1 / std), -9, 9)
    cdf, pdf = gaussian_cdf(t), _pdf(t)
    # This is arranged so that nothing large cancels where the unit is firmly on.
    variance_ratio = cdf + t * (t * cdf * (1 - cdf) + pdf * (1 - 2 * cdf)) - pdf * pdf
    return _ReluTerms(mean * cdf + std * pdf, variance * variance_ratio, cdf, pdf * (1 / std))


@jax.custom_jvp
def _relu(mean: Array, variance: Array) -> Moments:
    terms = _relu_terms(mean, variance)
    return terms.mean, terms.variance


@_relu.defjvp
def _relu_jvp(primals: Moments, tangents: Moments) -> tuple[Moments, Moments]:
    mean, variance, positive, at_zero = _relu_terms(*primals)
    d_mean_in, d_variance_in = tangents
    d_mean = positive * d_mean_in + 0.5 * at_zero * d_variance_in
    d_variance = 2 * mean * (1 - positive) * d_mean_in + (positive - mean * at_zero) * d_variance_in
    return (mean, variance), (d_mean, d_variance)


def _gaussian_cdf(mean: Array, variance: Array) -> Moments:
    # The variance is Φ(m)(1 - Φ(m)) - 2 T(m, a), with Owen's T. That equals Owen's integral from
    # a to 1, which has no cancellation, and is found here by Gauss-Legendre quadrature.
    m = mean / jnp.sqrt(1 + variance)
    a = 1 / jnp.sqrt(1 + 2 * variance)
    half_width = (1 - a) / 2
    points = 1 - half_width[..., None] * (1 + _LEGENDRE_NODES)
    squares = 1 + points**2
    integrand = jnp.exp(-0.5 * (m * m)[..., None] * squares) / squares
    return gaussian_cdf(m), half_width * (integrand * _LEGENDRE_WEIGHTS).sum(-1) / math.pi


def _sigmoid(mean: Array, variance: Array) -> Moments:
    # The sigmoid is a mixture of normal CDFs, and the noise adds its variance to each of theirs.
    scales = [(share, 1 / jnp.sqrt(variance + own)) for share, own in _LOGISTIC]
    value = jnp.asarray(sum(share * gaussian_cdf(mean * scale) for share, scale in scales))
    slope = sum(share * scale * _pdf(mean * scale) for share, scale in scales)
    return value, jnp.maximum(value * (1 - value) - slope, 0)  # As σ² = σ - σ'.


def _tanh(mean: Array, variance: Array) -> Moments:
    sigmoid_mean, sigmoid_variance = _sigmoid(2 * mean, 4 * variance)  # tanh(u) = 2 σ(2u) - 1.
    return 2 * sigmoid_mean - 1, 4 * sigmoid_variance


def expected_softplus(mean: Array, variance: Array) -> Array:
    """E log(1 + exp(u)) for a normal u. Unlike quadrature, it holds at any variance."""
    # softplus(u) is the mean of relu(u + l) over a logistic l, which is a mixture of normals.
    terms = [share * _relu(mean, variance + own)[0] for share, own in _LOGISTIC]
    return jnp.asarray(sum(terms))


_CLOSED_FORMS: dict[Activation, Callable[[Array, Array], Moments]] = {
    jax.nn.relu: _relu,
    gaussian_cdf: _gaussian_cdf,
    jax.scipy.stats.norm.cdf: _gaussian_cdf,
    jax.nn.sigmoid: _sigmoid,
    jnp.tanh: _tanh,
}


def has_closed_form(activation: Activation) -> bool:
    return activation in _CLOSED_FORMS


def activation_moments(activation: Activation, mean: Array, variance: Array) -> Moments:
    """The mean and variance of `activation(u)` for u ~ N(m, s²). It extends Eqn 17.21.

        E Φ(u)    = Φ(m / sqrt(1 + s²))
        E relu(u) = m Φ(m / s) + s pdf(m / s)

    Both moments are exact for `gaussian_cdf` and `jax.nn.relu`, and within 1e-5 for the sigmoid,
    from which `jnp.tanh` is derived. Any other function gets 16 Gauss-Hermite nodes, which suit a
    smooth function and moderate noise.

    Args:
        activation: A function that acts on each element alone.
        mean: The means m, of any shape.
        variance: The variances s², in a shape that broadcasts against them.

    Returns:
        The mean and the variance of the activation, each in the broadcast shape.

    Examples:
        >>> round(float(activation_moments(jax.nn.relu, 0.0, 1.0)[0]), 3)
        0.399
    """
    mean, variance = jnp.asarray(mean), jnp.asarray(variance)
    if activation in _CLOSED_FORMS:
        return _CLOSED_FORMS[activation](mean, variance)
    weights = _HERMITE_WEIGHTS / _HERMITE_WEIGHTS.sum()
    points = mean[..., None] + jnp.sqrt(variance + _TINY)[..., None] * _HERMITE_NODES
    values = jax.vmap(activation)(points.ravel()).reshape(points.shape)
    out_mean = (values * weights).sum(-1)
    out_variance = ((values - out_mean[..., None]) ** 2 * weights).sum(-1)
    return out_mean, out_variance
