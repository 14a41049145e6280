"""What noise adds to the loss of a generalised linear model (Lemma 1, Theorem 1, Corollary 1)."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from whiteout_jax.noise.base import Noise, require_gaussian, safe_sqrt, widen
from whiteout_jax.theory.moments import expected_softplus

Family = Literal["gaussian", "bernoulli", "poisson", "softmax"]
FAMILIES = ("gaussian", "bernoulli", "poisson", "softmax")


def check_family(family: str) -> None:
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {FAMILIES}, not {family!r}.")


def expected_cumulant(family: Family, eta: Array, variance: Array, y: Array) -> Array:
    """E A(η + s z) for each row, from rows x outputs. Only softmax reads `y`, for its pivot."""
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

    Each rival's contest with the labelled class is integrated exactly, to l_k = E softplus(margin),
    and these are joined as they are without noise: log(1 + Σ (exp l_k - 1)). That is exact for two
    classes. Unlike the quadratic form it does not collapse at large weights, which training would
    exploit.

    Args:
        logits: The means.
        shares: The targets, as probabilities.
        own: The variance of each logit's independent noise.
        shared: `(weight, variance)` of the independent units that feed all the logits.
    """
    pivot = jax.nn.one_hot(jnp.argmax(shares, 0), len(logits), axis=0)
    held = (pivot * logits).sum(0)
    if len(logits) == 2:
        passed_on = 0 if shared is None else (shared[0][1] - shared[0][0]) ** 2 @ shared[1]
        return held + expected_softplus(logits.sum(0) - 2 * held, own.sum(0) + passed_on)
    variance, covariance = own, jnp.zeros(())
    if shared is not None:
        weight, units = shared
        variance = own + (weight * weight) @ units
        covariance = weight @ (units * (weight.T @ pivot))
    of_margin = jnp.maximum(variance + (pivot * variance).sum(0) - 2 * covariance, 0)
    contests = expected_softplus(logits - held, of_margin) * (1 - pivot)
    top = lax.stop_gradient(contests.max(0))
    return held + top + jnp.log(jnp.exp(contests - top).sum(0) - (len(logits) - 1) * jnp.exp(-top))


def _softmax_quadratic(noise: Noise, x: Array, w: Array, eta: Array) -> Array:
    p = jax.nn.softmax(eta)
    if noise.drawn_per == "connection":
        return (p * (1 - p) * noise.variance(x, w)).sum() / 2
    if noise.drawn_per != "input":
        raise TypeError(f"The covariance of {type(noise).__name__} across classes is not known.")
    amplitude = lax.stop_gradient(jnp.sign(w)) * safe_sqrt(noise.phi(w))
    scatter = p @ (amplitude**2).T - (p @ amplitude.T) ** 2
    return ((x * x if noise.multiplicative else 1) * scatter).sum() / 2


def glm_penalty(
    noise: Noise,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike = 0.0,
    *,
    family: Family,
    exact: bool = False,
) -> Array:
    """R, the expected rise in the negative log-likelihood, summed over the rows of `x`.

    The paper's quadratic form is R = ½ Σ A''(η) s² (Eqn 7). It holds for small noise, and also for
    dropout, shakeout and jitter, whose covariance across classes it includes.

    Args:
        noise: Any noise with a `phi`.
        x: Rows x inputs.
        w: A vector, or inputs x outputs.
        bias: The intercept.
        family: "gaussian" (of unit dispersion), "bernoulli", "poisson" or "softmax".
        exact: Gives Σ [E A(η + s z) - A(η)] instead. That needs a `GaussianNoise`, unless the
            family is Gaussian, and for softmax two classes.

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
    return _glm_penalty(noise, x, w, jnp.asarray(bias), family, exact)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _glm_penalty(
    noise: Noise, x: Array, w: Array, bias: Array, family: Family, exact: bool
) -> Array:
    eta = (x @ w + bias).reshape(len(x), -1)
    if family == "softmax" and not exact:
        return _softmax_quadratic(noise, x, w, eta)
    variance = jnp.broadcast_to(noise.variance(x, w), (len(x), *w.shape[1:])).reshape(eta.shape)
    if family == "gaussian":
        return variance.sum() / 2
    if not exact:
        p = jax.nn.sigmoid(eta)
        return ((jnp.exp(eta) if family == "poisson" else p * (1 - p)) * variance).sum() / 2
    require_gaussian(noise, f"The exact {family} penalty")
    if family == "softmax" and eta.shape[1] != 2:
        raise ValueError("Past two classes the softmax penalty has no exact form: use exact=False.")
    noisy, plain = (expected_cumulant(family, eta, v, eta) for v in (variance, 0 * variance))
    return (noisy - plain).sum()
