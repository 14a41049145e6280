"""The proximal step of the expected loss, which gives exact zeros.

The loss depends on a weight directly and through its `phi`. With κ the derivative in `phi`, the
kink of `phi` acts as a penalty of strength κ. The gradient step leaves that kink out, and the
noise's own `shrink` then applies it exactly.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from whiteout_jax.nn.convert import ensure_hook
from whiteout_jax.nn.listing import by_parameter
from whiteout_jax.nn.selection import Layer
from whiteout_jax.noise.base import GaussianNoise, Noise, require_gaussian

Shrink = Callable[[str, Array, Array, Array], Array]


class KinkHeld(GaussianNoise):
    """`noise`, with no gradient through its kink. The gradient in `offset` is κ."""

    noise: GaussianNoise
    offset: Array

    def phi(self, w: Array) -> Array:
        smooth = self.noise.smooth(w)
        return smooth + lax.stop_gradient(self.noise.phi(w) - smooth) + self.offset


def hold_kink(noise: Noise | None, offset: Array) -> KinkHeld:
    noise = require_gaussian(noise, "A proximal step")
    return KinkHeld(noise.unguarded(), offset, mode=noise.mode)


def shrink(noise: GaussianNoise, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
    """The proximal step. Where more noise would lower the loss (κ < 0), it takes no side."""
    return noise.unguarded().shrink(w, gradient, step, jnp.maximum(kappa, 0))


class Proximal(optax.GradientTransformationExtraArgs):
    """See `proximal`."""


class ProximalState(NamedTuple):
    """Adam's moments. Its type tells the training step that an optimizer needs `shrink=`."""

    count: Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates


def needs_shrink(optimizer_state: optax.OptState) -> bool:
    """Whether `proximal` is any part of the optimizer that has this state."""
    parts = jax.tree.leaves(optimizer_state, is_leaf=lambda part: isinstance(part, ProximalState))
    return any(isinstance(part, ProximalState) for part in parts)


def proximal(
    learning_rate: optax.ScalarOrSchedule, *, adaptive: bool = True, **adam: float
) -> Proximal:
    """An optimizer for `objective=NoiseFree` that sets weights exactly to zero.

    Zeros need γ >= 1, or adaptive or group noise. For γ > 1 a weight that reaches zero stays
    there, so start from a fit with γ = 1. In `optax.chain`, clipping goes before it and `max_norm`
    after it.

    Args:
        learning_rate: A number or an optax schedule.
        adaptive: Adam's steps if true, else plain gradient descent.
        **adam: Passed to `optax.scale_by_adam`.

    Returns:
        An optax optimizer. It works in `fit` and `sweep`, which tell it each layer's noise.

    Examples:
        >>> import whiteout_jax as wj
        >>> x = jnp.array([[1.0, 0.1], [-1.0, 0.1], [1.0, -0.1], [-1.0, -0.1]])
        >>> model = wj.MLP((2, 1), noise=wj.Whiteout.lasso(0.5), rngs=nnx.Rngs(0))
        >>> options = {"objective": wj.NoiseFree, "optimizer": wj.proximal(0.05), "key": 0}
        >>> wj.sparsity(wj.fit(model, x, x.sum(1), epochs=100, **options).model)
        {'layers/0': 0.5}
    """
    moments = optax.scale_by_adam(**adam)  # type: ignore[arg-type]
    b1, b2, eps = adam.get("b1", 0.9), adam.get("b2", 0.999), adam.get("eps", 1e-8)

    def update(
        gradients: optax.Updates,
        state: ProximalState,
        params: optax.Params | None = None,
        **extra: Shrink,
    ) -> tuple[optax.Updates, ProximalState]:
        if "shrink" not in extra:
            raise ValueError("`proximal` works only in `fit` and `sweep`, with NoiseFree.")
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        _, adam_state = moments.update(gradients, optax.ScaleByAdamState(*state))
        state = ProximalState(*adam_state)
        if adaptive:
            directions = optax.tree.bias_correction(state.mu, b1, state.count)
            squares = optax.tree.bias_correction(state.nu, b2, state.count)
            steps = jax.tree.map(lambda square: rate / (jnp.sqrt(square) + eps), squares)
        else:
            directions = gradients
            steps = jax.tree.map(lambda gradient: jnp.full_like(gradient, rate), gradients)

        def change(path: jax.tree_util.KeyPath, w: Array, direction: Array, step: Array) -> Array:
            name = jax.tree_util.keystr(path[:-1], simple=True, separator="/")
            return extra["shrink"](name, w, direction, step) - w  # w + (0 - w) is exactly zero.

        return jax.tree.map_with_path(change, params, directions, steps), state

    return Proximal(lambda params: ProximalState(*moments.init(params)), update)  # type: ignore[arg-type]


def _noisy_layers(model: nnx.Module) -> dict[str, Layer]:
    return {path: layer for path, layer in by_parameter(model).items() if layer.noise is not None}


def zero_offsets(model: nnx.Module, objective: object) -> dict[str, Array]:
    """A zero beside each noisy weight, laid out as its kernel. The gradient in these is κ."""
    if not getattr(objective, "integrates_noise", False):
        raise ValueError("The `proximal` optimizer needs `objective=NoiseFree`.")
    return {path: jnp.zeros_like(layer.kernel) for path, layer in _noisy_layers(model).items()}


def hold_kinks(model: nnx.Module, offsets: dict[str, Array]) -> None:
    """Keeps the gradient out of each noise's kink, in place."""
    if not offsets:
        return
    for path, layer in _noisy_layers(model).items():
        ensure_hook(layer).set_noise(hold_kink(layer.noise, offsets[path]))


def shrinker(model: nnx.Module, kappas: dict[str, Array]) -> Shrink:
    """What `proximal` takes as `shrink=`: the new value of the parameter at a path."""
    layers = _noisy_layers(model)

    def step_parameter(path: str, w: Array, direction: Array, step: Array) -> Array:
        if path not in layers:
            return w - step * direction
        noise = require_gaussian(layers[path].noise, "A proximal step")
        orient = layers[path].transpose_if_needed
        return orient(shrink(noise, orient(w), orient(direction), orient(step), kappas[path]))

    return step_parameter
