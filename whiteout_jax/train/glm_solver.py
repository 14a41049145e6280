"""Accelerated proximal gradient descent (FISTA) on a generalised linear model's expected loss."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from whiteout_jax.noise.base import GaussianNoise
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.theory.penalties import Family, expected_cumulant
from whiteout_jax.train import proximal


class GLM(NamedTuple):
    """A fitted model: the linear predictor is `x @ coef + intercept`.

    Attributes:
        coef: Of shape (inputs,), or (inputs, columns) if there are several classes or targets.
        intercept: A scalar, or of shape (columns,).
        iterations: How many steps the fit took.
        converged: Whether it met the tolerance.
    """

    coef: Array
    intercept: Array
    iterations: Array
    converged: Array


class Design(NamedTuple):
    """The data, with `x = centred + centre`. `share` is each row's part of the mean loss."""

    centred: Array
    centre: Array
    y: Array
    share: Array


class _Point(NamedTuple):
    coef: Array
    intercept: Array


class _Search(NamedTuple):
    """The state of the descent.

    Attributes:
        point: The last point that was accepted.
        ahead: That point, moved on by the momentum. The next gradient is taken there.
        momentum: The number of steps since the momentum was last restarted.
        curvature: The estimate of the loss's curvature. The step size is its inverse.
        iterations: The steps so far, with those that were rejected.
        converged: Whether the last step was within the tolerance.
    """

    point: _Point
    ahead: _Point
    momentum: Array
    curvature: Array
    iterations: Array
    converged: Array


def _minus(a: _Point, b: _Point) -> _Point:
    return jax.tree.map(jnp.subtract, a, b)


def _inner(a: _Point, b: _Point, stiffness: ArrayLike = 1) -> Array:
    return (a.coef * b.coef * stiffness).sum() + (a.intercept * b.intercept).sum()


@dataclasses.dataclass(frozen=True)
class _Problem:
    """One minimisation.

    Attributes:
        stiffness: Each coefficient's curvature, up to a common factor. Steps and distances are
            measured against it, so that the columns' units do not matter.
        typical_size: The squared size that the predictor might have had, so that a fit of all
            zeros can converge too.
    """

    design: Design
    family: Family
    noise: GaussianNoise
    stiffness: Array
    typical_size: ArrayLike
    tolerance: float

    def loss(self, point: _Point, offset: Array) -> Array:
        """The expected loss. Its gradient in `offset` is the strength of the noise's kink."""
        centred, centre, y, share = self.design
        eta = centred @ point.coef + point.intercept
        variance = proximal.hold_kink(self.noise, offset).variance(centred + centre, point.coef)
        variance = jnp.broadcast_to(variance, y.shape)
        eta, variance, y = (array.reshape(len(y), -1) for array in (eta, variance, y))
        return share @ (expected_cumulant(self.family, eta, variance, y) - (y * eta).sum(1))

    def iterate(self, search: _Search) -> _Search:
        """One step. If it was too long, it is rejected and the next is half as long."""
        ahead, curvature = search.ahead, search.curvature
        offset = jnp.zeros_like(ahead.coef)
        slope, kappa = jax.grad(self.loss, (0, 1))(ahead, offset)
        step = 1 / (curvature * self.stiffness)
        new = _Point(
            proximal.shrink(self.noise, ahead.coef, slope.coef, step, kappa),
            ahead.intercept - slope.intercept / curvature,
        )
        move, gain = _minus(new, ahead), _minus(new, search.point)
        move_size, gain_size = (_inner(a, a, self.stiffness) for a in (move, gain))

        # Judged by gradients, since differences of the loss drown in rounding long before.
        bend = _inner(_minus(jax.grad(self.loss)(new, offset), slope), move)
        accepted = jnp.isfinite(bend) & (bend <= curvature * move_size)
        # The momentum restarts when the step turns against it.
        momentum = jnp.where(_inner(move, gain, self.stiffness) < 0, 0, search.momentum + 1)
        ahead = jax.tree.map(lambda p, g: p + momentum / (momentum + 3) * g, new, gain)
        small = self.tolerance**2 * (_inner(new, new, self.stiffness) + self.typical_size)
        converged = (move_size <= small) & (gain_size <= small)

        iterations = search.iterations + 1
        flatter = jnp.maximum(0.97 * curvature, 1e-6)
        taken = _Search(new, ahead, momentum, flatter, iterations, converged)
        rejected = search._replace(curvature=2 * curvature, iterations=iterations)
        return jax.tree.map(functools.partial(jnp.where, accepted), taken, rejected)

    def descend(self, point: _Point, iterations: Array, max_iterations: int) -> _Search:
        def is_unfinished(search: _Search) -> Array:
            return ~search.converged & (search.iterations < max_iterations)

        curvature = jnp.ones((), point.coef.dtype)
        start = _Search(point, point, jnp.int32(0), curvature, iterations, jnp.bool(False))
        return lax.while_loop(is_unfinished, self.iterate, start)


def _stiffness(design: Design, noise: GaussianNoise, coef: Array) -> Array:
    centred, centre, y, share = design
    as_column = (-1, *[1] * (y.ndim - 1))
    of_ridge = noise.smooth(jnp.ones_like(coef))
    if noise.multiplicative:
        of_ridge *= (share @ (centred + centre) ** 2).reshape(as_column)
    total = (share @ centred**2).reshape(as_column) + of_ridge
    return jnp.where(total > 0, total, 1)


@functools.partial(jax.jit, static_argnums=1)
@jax.default_matmul_precision("highest")
def solve(
    design: Design, family: Family, tolerance: float, max_iterations: int, noise: GaussianNoise
) -> GLM:
    """The fit under one noise. The arguments are those of `fit_glm`."""
    centred, centre, y, share = design
    level: ArrayLike = 0.0
    typical_size: ArrayLike = 1.0
    if family == "gaussian":  # The targets' mean is taken out, as it would swamp the rounding.
        level = share @ y
        design = design._replace(y=y - level)
        typical_size = (share @ design.y**2).sum()
    coef = jnp.zeros((centred.shape[1], *y.shape[1:]), centred.dtype)
    point, iterations = _Point(coef, jnp.zeros(y.shape[1:], centred.dtype)), jnp.int32(0)
    stiffness = _stiffness(design, noise, coef)
    problem = _Problem(design, family, noise, stiffness, typical_size, tolerance)
    if isinstance(noise, Whiteout):  # For γ > 1 zero is a local minimum, so start from the lasso.
        lasso = dataclasses.replace(problem, noise=noise.replace(gamma=jnp.minimum(noise.gamma, 1)))
        first = lasso.descend(point, iterations, max_iterations)
        point, iterations = first.point, first.iterations
    end = problem.descend(point, iterations, max_iterations)
    intercept = end.point.intercept + level - centre @ end.point.coef
    return GLM(end.point.coef, intercept, end.iterations, end.converged)
