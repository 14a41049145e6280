"""Generalised linear models fitted to their expected loss under noise."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from whiteout_jax.nn.host import send_to_host
from whiteout_jax.noise.base import GaussianNoise, require_gaussian, widen
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.theory.penalties import Family, check_family, expected_cumulant
from whiteout_jax.train import proximal
from whiteout_jax.train.batches import make_rows

_Point = tuple[Array, Array]


class GLM(NamedTuple):
    """A fitted model: the linear predictor is `x @ coef + intercept`."""

    coef: Array
    intercept: Array
    iterations: Array
    converged: Array


class _Search(NamedTuple):
    """Accelerated proximal gradient descent. Points are `(coef, intercept)`."""

    point: _Point
    ahead: _Point
    momentum: Array
    curvature: Array
    iterations: Array
    converged: Array


def _targets(y: ArrayLike | None, family: Family) -> Array:
    y = np.asarray(y)
    if family == "softmax" and y.ndim == 1:
        if (y != np.round(y)).any() or y.min() < 0:
            raise ValueError("Softmax needs labels 0, 1, 2, ... or a column for each class.")
        y = np.eye(max(int(y.max()) + 1, 2))[y.astype(int)]
    if family != "gaussian" and (y.min() < 0 or (family != "poisson" and y.max() > 1)):
        allowed = "at least 0" if family == "poisson" else "between 0 and 1"
        raise ValueError(f"For the {family} family, y must be {allowed}.")
    certain = {"gaussian": (), "poisson": (0,)}.get(family, (0, 1))
    if (y == y[0]).all() and np.isin(y, certain).all():
        raise ValueError("y has only one class, so no fit is finite. Check the labels.")
    return widen(y)


def fit_glm(
    x: ArrayLike,
    y: ArrayLike,
    noise: GaussianNoise | Sequence[GaussianNoise],
    *,
    family: Family = "gaussian",
    sample_weight: ArrayLike | None = None,
    tolerance: float = 3e-7,
    max_iterations: int = 50_000,
) -> GLM:
    """Minimises the mean negative log-likelihood expected under `noise`, with exact zeros.

    For the Gaussian family and additive `Whiteout` with γ = 1, that is the elastic net
    MSE / 2 + (σ²/2) ‖w‖₁ + (λ/2) ‖w‖². The intercept gets no noise. Classes that a hyperplane
    separates need λ > 0, since without it growing weights outrun their noise.

    Args:
        x: Rows x inputs.
        y: Quantities, counts or labels, to suit the family.
        noise: A `GaussianNoise`, which may be traced under `vmap`. Or a grid or list of them, for
            the whole path at once, with the settings along the results' first axis.
        family: "gaussian", "bernoulli", "poisson" or "softmax". Past two classes, softmax's
            expectation is approximate, as in `NoiseFree`.
        sample_weight: A weight for each row.
        tolerance: Stops when a step moves the fit by less than this part of its size.
        max_iterations: Stops anyway, with a warning.

    Examples:
        >>> x = np.array([[1.0, 0.1], [-1.0, 0.1], [1.0, -0.1], [-1.0, -0.1]])
        >>> glm = fit_glm(x, x @ np.array([2.0, 1.0]), Whiteout.lasso(1.0))
        >>> [round(float(w), 3) for w in glm.coef]
        [1.5, 0.0]
    """
    check_family(family)
    rows = make_rows(x, y, sample_weight)
    if rows.x.ndim != 2:
        raise ValueError(f"x must be rows x inputs, not of shape {rows.x.shape}.")
    share = rows.weight / rows.count
    centre = np.average(np.asarray(rows.x, float), 0, share)  # In float64, before any rounding.
    data = (widen(rows.x - centre), widen(centre), _targets(rows.y, family), share)
    solve = functools.partial(_solve, *data, family, tolerance, max_iterations)
    if isinstance(noise, Sequence):
        if not noise:
            raise ValueError("The list of noises is empty. Give at least one.")
        stack = getattr(noise, "settings", None) or jax.tree.map(lambda *a: jnp.array(a), *noise)
        glm = jax.vmap(solve)(_checked(stack))
    else:
        glm = solve(_checked(noise))
    # Under `vmap` or `jit`, whether it converged is known only when the program runs.
    zero = send_to_host(_warn_unless, glm.converged.all())
    return glm._replace(coef=glm.coef + zero)


def _checked(noise: object) -> GaussianNoise:
    if getattr(noise, "relative", False):
        raise ValueError(
            "fit_glm needs a noise with relative=False. A linear model cannot outgrow its noise."
        )
    return require_gaussian(noise, "fit_glm")


def _warn_unless(converged: Array) -> None:
    if not converged:
        message = "fit_glm did not converge. Add noise, or raise max_iterations."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@functools.partial(jax.jit, static_argnums=4)
@jax.default_matmul_precision("highest")
def _solve(
    centred: Array,
    centre: Array,
    y: Array,
    share: Array,
    family: Family,
    tolerance: float,
    most: int,
    noise: GaussianNoise,
) -> GLM:
    x, targets = centred + centre, y.reshape(len(y), -1)
    level = (share @ y) * (family == "gaussian")  # Taken out, as it would swamp the rounding.
    targets -= level
    # The size that the predictor might have had, so that a fit of all zeros can converge too.
    scale = (share @ targets**2).sum() if family == "gaussian" else 1.0
    coef, intercept = jnp.zeros((x.shape[1], *y.shape[1:]), x.dtype), jnp.zeros_like(y[0], x.dtype)

    def loss(point: _Point, offset: Array, noise: GaussianNoise) -> Array:
        eta = centred @ point[0] + point[1]
        variance = proximal.hold_kink(noise, offset).variance(x, point[0])
        variance, eta = (
            jnp.broadcast_to(a, y.shape).reshape(targets.shape) for a in (variance, eta)
        )
        return share @ (expected_cumulant(family, eta, variance, targets) - (targets * eta).sum(1))

    # Each coefficient's curvature, up to a common factor, so that the columns' units do not matter.
    column = (-1, *[1] * (y.ndim - 1))
    reach = (share @ x**2).reshape(column) if noise.multiplicative else 1
    stiffness = (share @ centred**2).reshape(column) + reach * noise.smooth(coef + 1)
    metric = (jnp.where(stiffness > 0, stiffness, 1), jnp.ones_like(intercept))

    def inner(a: _Point, b: _Point, weights: tuple[ArrayLike, ArrayLike] = metric) -> Array:
        return (a[0] * b[0] * weights[0]).sum() + (a[1] * b[1] * weights[1]).sum()

    def minus(a: _Point, b: _Point) -> _Point:
        return jax.tree.map(jnp.subtract, a, b)

    def iterate(noise: GaussianNoise, s: _Search) -> _Search:
        slope, kappa = jax.grad(loss, (0, 1))(s.ahead, coef, noise)
        new = (
            proximal.shrink(noise, s.ahead[0], slope[0], 1 / (s.curvature * metric[0]), kappa),
            s.ahead[1] - slope[1] / s.curvature,
        )
        move, gain = minus(new, s.ahead), minus(new, s.point)
        # Judged by gradients, since differences of the loss drown in rounding long before.
        bend = inner(minus(jax.grad(loss)(new, coef, noise), slope), move, (1, 1))
        accepted = jnp.isfinite(bend) & (bend <= s.curvature * inner(move, move))
        momentum = jnp.where(inner(move, gain) < 0, 0, s.momentum + 1)
        ahead = jax.tree.map(lambda p, g: p + momentum / (momentum + 3) * g, new, gain)
        small = tolerance**2 * (inner(new, new) + scale)
        settled = (inner(move, move) <= small) & (inner(gain, gain) <= small)
        bolder = jnp.maximum(0.97 * s.curvature, 1e-6)
        taken = _Search(new, ahead, momentum, bolder, s.iterations + 1, settled)
        retried = s._replace(curvature=2 * s.curvature, iterations=s.iterations + 1)
        return jax.tree.map(functools.partial(jnp.where, accepted), taken, retried)

    def descend(noise: GaussianNoise, point: _Point, iterations: Array) -> _Search:
        start = _Search(
            point, point, jnp.int32(0), jnp.ones((), x.dtype), iterations, jnp.bool(False)
        )
        return lax.while_loop(
            lambda s: ~s.converged & (s.iterations < most), functools.partial(iterate, noise), start
        )

    point, iterations = (coef, intercept), jnp.int32(0)
    if isinstance(noise, Whiteout):  # For γ > 1 zero is a local minimum, so start from the lasso.
        first = descend(noise.replace(gamma=jnp.minimum(noise.gamma, 1)), point, iterations)
        point, iterations = first.point, first.iterations
    end = descend(noise, point, iterations)
    return GLM(
        end.point[0], end.point[1] + level - centre @ end.point[0], end.iterations, end.converged
    )
