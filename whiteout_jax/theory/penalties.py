"""What noise adds to the loss of a generalised linear model (Lemma 1, Theorem 1, Corollary 1)."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from whiteout_jax.nn.compiled import call_compiled
from whiteout_jax.noise.base import Noise, require_gaussian, safe_sqrt, widen
from whiteout_jax.theory.moments import expected_softplus

Family = Literal["gaussian", "bernoulli", "poisson", "softmax"]
FAMILIES = ("gaussian", "bernoulli", "poisson", "softmax")


def check_family(family: str) -> None:
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {FAMILIES}, not {family!r}.")


def expected_cumulant(family: Family, eta: Array, variance: Array, y: Array) -> Array:
    """E A(η + s z) for each row, from rows x outputs. Only softmax reads the targets `y`."""
    if family == "softmax":
        return expected_log_partition(eta.T, y.T, variance.T)
    if family == "gaussian":
        return (eta * eta + variance).sum(1) / 2
    if family == "poisson":
        return jnp.exp(eta + variance / 2).sum(1)
    return expected_softplus(eta, variance).sum(1)


def expected_log_partition(
    logits: Array, shares: Array, own: Array, shared: tuple[Array, Array] | None = None
) -> Array:
    """E logsumexp of normal logits, classes x rows.

    The margin of each other class k over the labelled one is integrated exactly, which gives
    l_k = E softplus(margin). These are joined as they are without noise: log(1 + Σ (exp l_k - 1)).
    That is exact for two classes. Unlike the quadratic form it does not collapse at large weights,
    which training would exploit.

    Args:
        logits: The means.
        shares: The targets, as probabilities.
        own: The variance of each logit's independent noise.
        shared: `(weight, variance)` of the independent units that feed all the logits.
    """
    classes = len(logits)
    is_label = jax.nn.one_hot(jnp.argmax(shares, 0), classes, axis=0)
    label_logit = (is_label * logits).sum(0)
    if classes == 2:
        margin_variance = own.sum(0)
        if shared is not None:
            weight, unit_variance = shared
            margin_variance += (weight[1] - weight[0]) ** 2 @ unit_variance
        return label_logit + expected_softplus(logits.sum(0) - 2 * label_logit, margin_variance)

    variance, covariance_with_label = own, jnp.zeros(())
    if shared is not None:
        weight, unit_variance = shared
        variance = own + (weight * weight) @ unit_variance
        covariance_with_label = weight @ (unit_variance * (weight.T @ is_label))
    label_variance = (is_label * variance).sum(0)
    margin_variance = jnp.maximum(variance + label_variance - 2 * covariance_with_label, 0)
    losses = expected_softplus(logits - label_logit, margin_variance) * (1 - is_label)
    largest = lax.stop_gradient(losses.max(0))  # Taken out, so that nothing overflows.
    total = jnp.exp(losses - largest).sum(0) - (classes - 1) * jnp.exp(-largest)
    return label_logit + largest + jnp.log(total)


def _softmax_quadratic(noise: Noise, x: Array, w: Array, eta: Array) -> Array:
    p = jax.nn.softmax(eta)
    if noise.drawn_per == "connection":
        return (p * (1 - p) * noise.variance(x, w)).sum() / 2
    if noise.drawn_per != "input":
        raise TypeError(f"The covariance of {type(noise).__name__} across classes is not known.")
    # One input's draw moves all the logits together, and only their differences matter.
    amplitude = lax.stop_gradient(jnp.sign(w)) * safe_sqrt(noise.phi(w))
    variance_over_classes = p @ (amplitude**2).T - (p @ amplitude.T) ** 2  # Rows x inputs.
    if noise.multiplicative:
        return (x * x * variance_over_classes).sum() / 2
    return variance_over_classes.sum() / 2


def glm_penalty(
    noise: Noise,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike = 0.0,
    *,
    family: Family,
    exact: bool = False,
) -> Array:
    """How much noise raises a linear model's negative log-likelihood (Lemma 1, Theorem 1, Eqn 7).

        R = Σ_i [E A(η_i + s_i z) - A(η_i)] ≈ ½ Σ_i A''(η_i) s_i²

    Here A is the family's cumulant function, η_i = x_i·w + bias, s_i² is the variance that the
    noise gives η_i, and z is a standard normal. The quadratic form on the right holds for small
    noise. That includes dropout, shakeout and jitter, with their covariance across classes.

    Args:
        noise: Any noise with a `phi`.
        x: Rows x inputs.
        w: A vector, or inputs x outputs.
        bias: The intercept.
        family: "gaussian" (of unit dispersion), "bernoulli", "poisson" or "softmax".
        exact: Whether to give the expectation itself, and not the quadratic form. Outside the
            Gaussian family that needs a `GaussianNoise`, and for softmax it needs two classes.

    Returns:
        The scalar R, summed over the rows and the outputs.

    Examples:
        >>> from whiteout_jax import Whiteout
        >>> x, w = jnp.ones((1, 2)), jnp.array([3.0, -1.0])
        >>> round(float(glm_penalty(Whiteout.lasso(0.5), x, w, family="gaussian")), 3)
        1.0
    """
    check_family(family)
    x, w = widen(x), widen(w)
    if x.ndim != 2 or not x.size or x.shape[1:] != w.shape[:1]:
        raise ValueError(f"x must be rows x inputs to match w, not {x.shape} for {w.shape}.")
    if family == "softmax" and w.size == len(w):
        raise ValueError("Softmax needs a column of w for each class. For one, use 'bernoulli'.")
    return call_compiled(_glm_penalty, noise, x, w, jnp.asarray(bias), family=family, exact=exact)


def _glm_penalty(
    noise: Noise, x: Array, w: Array, bias: Array, *, family: Family, exact: bool
) -> Array:
    eta = (x @ w + bias).reshape(len(x), -1)
    if family == "softmax" and not exact:
        return _softmax_quadratic(noise, x, w, eta)
    variance = jnp.broadcast_to(noise.variance(x, w), (len(x), *w.shape[1:])).reshape(eta.shape)
    if family == "gaussian":
        return variance.sum() / 2
    if not exact:
        p = jax.nn.sigmoid(eta)
        curvature = jnp.exp(eta) if family == "poisson" else p * (1 - p)  # A''(η).
        return (curvature * variance).sum() / 2
    require_gaussian(noise, f"The exact {family} penalty")
    if family == "softmax" and eta.shape[1] != 2:
        raise ValueError("Past two classes the softmax penalty has no exact form: use exact=False.")
    noisy = expected_cumulant(family, eta, variance, y=eta)
    plain = expected_cumulant(family, eta, 0 * variance, y=eta)
    return (noisy - plain).sum()
