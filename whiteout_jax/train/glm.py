"""Generalised linear models fitted to their expected loss under noise."""

import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.nn.host import send_to_host
from whiteout_jax.noise.base import GaussianNoise, require_gaussian, widen
from whiteout_jax.theory.penalties import Family, check_family
from whiteout_jax.train.batches import make_rows
from whiteout_jax.train.glm_solver import GLM, Design, solve


def _targets(y: ArrayLike | None, family: Family) -> Array:
    """Checked targets, with a column for each class under softmax."""
    y = np.asarray(y)
    if family == "softmax" and y.ndim == 1:
        if (y != np.round(y)).any() or y.min() < 0:
            raise ValueError("Softmax needs labels 0, 1, 2, ... or a column for each class.")
        y = np.eye(max(int(y.max()) + 1, 2))[y.astype(int)]
    if family == "gaussian":
        return widen(y)
    if family == "poisson" and y.min() < 0:
        raise ValueError("For the poisson family, y must be at least 0.")
    if family != "poisson" and (y.min() < 0 or y.max() > 1):
        raise ValueError(f"For the {family} family, y must be between 0 and 1.")
    reached_at_infinity = (0,) if family == "poisson" else (0, 1)
    if (y == y[0]).all() and np.isin(y, reached_at_infinity).all():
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

    Returns:
        A named tuple. `coef` has shape (inputs,) and `intercept` is a scalar; with several classes
        or targets, both have a last axis for those. `iterations` counts the steps, and `converged`
        says whether they were enough. For a grid or a list, each has a first axis of settings.

    Examples:
        >>> import whiteout_jax as wj
        >>> x = np.array([[1.0, 0.1], [-1.0, 0.1], [1.0, -0.1], [-1.0, -0.1]])
        >>> glm = wj.fit_glm(x, x @ np.array([2.0, 1.0]), wj.Whiteout.lasso(1.0))
        >>> [round(float(w), 3) for w in glm.coef]
        [1.5, 0.0]
    """
    check_family(family)
    rows = make_rows(x, y, sample_weight)
    if rows.x.ndim != 2:
        raise ValueError(f"x must be rows x inputs, not of shape {rows.x.shape}.")
    share = rows.weight / rows.count
    centre = np.average(np.asarray(rows.x, float), 0, share)  # In float64, before any rounding.
    design = Design(widen(rows.x - centre), widen(centre), _targets(rows.y, family), share)
    solve_under = functools.partial(solve, design, family, tolerance, max_iterations)
    if isinstance(noise, Sequence):
        glm = jax.vmap(solve_under)(_checked(_stacked(noise)))
    else:
        glm = solve_under(_checked(noise))
    # Under `vmap` or `jit`, whether it converged is known only when the program runs.
    zero = send_to_host(_warn_unless, glm.converged.all())
    return glm._replace(coef=glm.coef + zero)


def _stacked(noises: Sequence[GaussianNoise]) -> object:
    """One noise whose numbers are arrays, with an entry for each of these."""
    if not noises:
        raise ValueError("The list of noises is empty. Give at least one.")
    of_grid = getattr(noises, "settings", None)  # A grid has them stacked already.
    if of_grid is not None:
        return of_grid
    return jax.tree.map(lambda *numbers: jnp.array(numbers), *noises)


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
