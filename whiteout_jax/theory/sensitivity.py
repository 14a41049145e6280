"""The sensitivity of a noisy network to its inputs (Theorem 2)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike

from whiteout_jax.nn.compiled import call_compiled
from whiteout_jax.nn.hook import Tap
from whiteout_jax.nn.listing import noisy_layers
from whiteout_jax.nn.taps import noisy_copy
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise, require_gaussian, safe_sqrt, widen
from whiteout_jax.noise.ops import Op
from whiteout_jax.theory.convergence import require_like_outputs
from whiteout_jax.theory.moments import derivatives

_ROWS_AT_ONCE = 32
# run(row, key, tap) gives one row's outputs, with `tap` in the place of each noisy layer's map.
_RunRow = Callable[[Array, Array, Tap], Array]


class Sensitivity(NamedTuple):
    """Sums over the rows, divided by the number of inputs p.

    Attributes:
        total: S, the sum of the next two.
        inputs: The part from perturbing the inputs.
        noise: The part from the model's noise.
        curvature: C, if targets were given. The expected loss rises by a (S + C), not by a S.
        curvature_error: The standard error of C.
    """

    total: Array
    inputs: Array
    noise: Array
    curvature: Array | None = None
    curvature_error: Array | None = None


def sensitivity(
    model: nnx.Module,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    omega2: float = 1.0,
    draws: int = 64,
    seed: int = 0,
) -> Sensitivity:
    """How much a noisy network's outputs move when its inputs are perturbed (Theorem 2, Eqn 16).

        S = (1/p) Σ_i Σ_q [ ‖∂f_q/∂x‖² + (1/ω²) Σ_k (∂f_q/∂u_k)² s_k² ]

    The sums run over the rows i, the outputs q and the noisy pre-activations u_k, whose noise has
    the variance s_k². To first order, S is Σ_i E|f(x + d, noise) - f(x)|² / (p ω²), where d
    perturbs each of the p inputs with variance ω². It is exact, at one backward pass per output.

    Eqn 16 says that a small perturbation of size a raises the expected loss by a S. It drops a term
    of the same order, a C, which is zero only where the fit is perfect or locally linear:

        C = (1/p) Σ_i Σ_q (f_q - y_q) [ Δ_x f_q + (1/ω²) Σ_k s_k² ∂²f_q/∂u_k² ]

    Args:
        model: A converted NNX model whose noises are all a `GaussianNoise`.
        x: Float inputs, with one example in each row.
        y: Targets, shaped like the outputs. With them, C is estimated without bias, from second
            derivatives in random directions.
        omega2: ω².
        draws: The number of those directions for each row.
        seed: Seeds them.

    Returns:
        A named tuple of scalars: `total` (S) and its parts `inputs` and `noise`. With targets, it
        also has `curvature` (C) and its standard error, `curvature_error`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((1, 1), noise=wj.Whiteout.ridge(0.5), rngs=nnx.Rngs(0))
        >>> model.layers[0].weight[...] = jnp.full((1, 1), 2.0)
        >>> result = sensitivity(model, jnp.ones((1, 1)))
        >>> float(result.inputs), float(result.noise)
        (4.0, 2.0)
    """
    for layer in noisy_layers(model):
        require_gaussian(layer.noise, "Sensitivity")
    inputs = widen(x)
    if not len(inputs):
        raise ValueError("x has no rows.")
    targets = None if y is None else widen(y)
    if targets is not None and len(targets) != len(inputs):
        raise ValueError(
            f"x has {len(inputs)} rows, and y has {len(targets)}. Give a target for each row."
        )
    key = jax.random.key(seed)
    return call_compiled(_sensitivity, model, inputs, targets, omega2, key, draws=draws)


def _sensitivity(
    model: nnx.Module, x: Array, y: Array | None, omega2: Array, key: Array, *, draws: int
) -> Sensitivity:
    graph, state = nnx.split(model)

    def run(row: Array, key: Array, tap: Tap) -> Array:
        copy = noisy_copy(nnx.merge(graph, state, copy=True), key, lambda path: tap)
        return copy(row[None]).ravel()

    from_inputs, from_noise = _first_order(run, x, omega2)
    result = Sensitivity(from_inputs + from_noise, from_inputs, from_noise)
    if y is None:
        return result

    def one_draw(index: Array) -> Array:
        keys = sampling.derive_many(sampling.derive(key, index), (len(x),))
        return _curvature(run, x, y, omega2, keys)

    estimates = lax.map(one_draw, jnp.arange(draws))
    error = estimates.std(ddof=1) / draws**0.5
    return result._replace(curvature=estimates.mean(), curvature_error=error)


def _sum_over_rows(of_row: Callable[..., Array], *arrays: Array) -> Array:
    """The sum of `of_row` over the rows of the arrays, a block of rows at a time.

    The last block is filled up with rows that do not count. A shorter one would be compiled too.
    """
    rows = len(arrays[0])
    blocks = math.ceil(rows / _ROWS_AT_ONCE)
    positions = jnp.arange(blocks * math.ceil(rows / blocks)).reshape(blocks, -1)

    def of_position(position: Array) -> Array:
        value = of_row(*(array[position % rows] for array in arrays))
        return jnp.where(position < rows, value, 0)

    return lax.map(jax.vmap(of_position), positions).sum((0, 1))


@jax.custom_vjp
def _add_up_noise(u: Array, variance: Array, total: Array) -> Array:
    """Returns `u`. The "gradient" in `total` is Σ (∂f/∂u)² s², over every place that it is used."""
    return u


def _add_up_noise_forward(u: Array, variance: Array, total: Array) -> tuple[Array, Array]:
    return u, variance


def _add_up_noise_backward(variance: Array, slope: Array) -> tuple[Array, None, Array]:
    return slope, None, (widen(slope) ** 2 * variance).sum()


_add_up_noise.defvjp(_add_up_noise_forward, _add_up_noise_backward)


def _first_order(run: _RunRow, x: Array, omega2: Array) -> Array:
    """The two parts of S: that from the inputs, and that from the noise."""

    def outputs(row: Array, total: Array) -> Array:
        def tap(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> Array:
            variance = lax.stop_gradient(noise.variance(x, w, op))
            return _add_up_noise(op(x, w), variance, total)

        return run(row, jax.random.key(0), tap)

    def of_row(row: Array) -> Array:
        slopes, noise_terms = jax.jacrev(outputs, (0, 1))(row, jnp.zeros((), row.dtype))
        return jnp.stack([(slopes * slopes).sum(), noise_terms.sum() / omega2]) / row.size

    return _sum_over_rows(of_row, x)


def _curvature(run: _RunRow, x: Array, y: Array, omega2: Array, keys: Array) -> Array:
    """One estimate of C: the second derivative along random signs has the trace as its mean."""

    def of_row(row: Array, target: Array, key: Array) -> Array:
        def outputs(distance: Array) -> Array:
            def tap(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> Array:
                u = op(x, w)
                variance = lax.stop_gradient(noise.variance(x, w, op))
                step = distance * safe_sqrt(variance / omega2) * _random_signs(key, u.shape)
                return u + step.astype(u.dtype)

            return run(row + distance * _random_signs(key, row.shape), key, tap)

        value, _, second_derivative = derivatives(outputs, jnp.zeros((), row.dtype))
        require_like_outputs(y, (len(x), value.size))
        return (value - target.ravel()) @ second_derivative / row.size

    return _sum_over_rows(of_row, x, y, keys)


def _random_signs(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.where(sampling.uniform(key, shape) < 0.5, -1.0, 1.0)
