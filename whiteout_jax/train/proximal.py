"""The proximal step of the expected loss, which gives exact zeros.

The loss depends on a weight directly and through its `phi`. With κ the derivative in `phi`, the
kink of `phi` acts as a penalty of strength κ. The gradient step leaves that kink out, and the
noise's own `shrink` then applies it exactly.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from whiteout_jax.nn.convert import list_layers
from whiteout_jax.noise.base import GaussianNoise, Noise, require_gaussian

Shrink = Callable[[str, Array, Array, Array], Array]


class KinkHeld(GaussianNoise):
    """`noise`, with no gradient through its kink. The gradient in `offset` is κ."""

    noise: GaussianNoise
    offset: Array

    @property
    def elementwise(self) -> bool:
        return self.noise.elementwise

    def phi(self, w: Array) -> Array:
        smooth = self.noise.smooth(w)
        return smooth + lax.stop_gradient(self.noise.phi(w) - smooth) + self.offset


def hold_kink(noise: Noise, offset: Array) -> KinkHeld:
    noise = require_gaussian(noise, "A proximal step")
    return KinkHeld(noise.unguarded(), offset, mode=noise.mode)


def shrink(noise: Any, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
    """The proximal step. Where more noise would lower the loss (κ < 0), it takes no side."""
    return noise.unguarded().shrink(w, gradient, step, jnp.maximum(kappa, 0))


class Proximal(optax.GradientTransformationExtraArgs):
    """See `proximal`."""


def proximal(learning_rate: Any, *, adaptive: bool = True, **adam: Any) -> Proximal:
    """An optimizer for `objective=NoiseFree` that sets weights exactly to zero.

    Zeros need γ >= 1, or adaptive or group noise. For γ > 1 a weight that reaches zero stays
    there, so start from a fit with γ = 1.

    Args:
        learning_rate: A number or an optax schedule.
        adaptive: Adam's steps if true, else plain gradient descent.
        **adam: Passed to `optax.scale_by_adam`.
    """
    moments = optax.scale_by_adam(**adam)
    b1, b2, eps = adam.get("b1", 0.9), adam.get("b2", 0.999), adam.get("eps", 1e-8)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if "shrink" not in extra:
            raise ValueError("Pass `proximal(...)` to `fit` or `sweep` itself, not in a chain.")
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        _, state = moments.update(gradients, state)
        directions, steps = gradients, jax.tree.map(lambda g: jnp.full_like(g, rate), gradients)
        if adaptive:
            directions = optax.tree.bias_correction(state.mu, b1, state.count)
            squares = optax.tree.bias_correction(state.nu, b2, state.count)
            steps = jax.tree.map(lambda square: rate / (jnp.sqrt(square) + eps), squares)

        def change(path: Any, w: Array, direction: Array, step: Array) -> Array:
            name = jax.tree_util.keystr(path[:-1], simple=True, separator="/")
            return extra["shrink"](name, w, direction, step) - w  # w + (0 - w) is exactly zero.

        return jax.tree.map_with_path(change, params, directions, steps), state

    return Proximal(moments.init, update)  # type: ignore[arg-type]


def _noisy_layers(model: nnx.Module) -> dict[str, Any]:
    return {layer.path: layer.module for layer in list_layers(model) if layer.noise is not None}


def zero_offsets(model: nnx.Module, objective: Any) -> dict[str, Array]:
    if not getattr(objective, "integrates_noise", False):
        raise ValueError("The `proximal` optimizer needs `objective=NoiseFree`.")
    layers = _noisy_layers(model)
    return {
        path: jnp.zeros_like(layer.facing_noise(layer.weight[...]))
        for path, layer in layers.items()
    }


def hold_kinks(model: nnx.Module, offsets: dict[str, Array]) -> None:
    for path, layer in _noisy_layers(model).items() if offsets else ():
        layer.hook.set_noise(hold_kink(layer.hook.noise, offsets[path]))


def shrinker(model: nnx.Module, kappas: dict[str, Array]) -> Shrink:
    layers = _noisy_layers(model)

    def step_parameter(name: str, w: Array, direction: Array, step: Array) -> Array:
        path = name.removesuffix("/weight")
        if path not in layers:
            return w - step * direction
        turn = layers[path].facing_noise
        noise = layers[path].hook.noise
        return turn(shrink(noise, turn(w), turn(direction), turn(step), kappas[path]))

    return step_parameter
