"""Errors for a layer that was given noise, and whose weights are then used without it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from whiteout_jax.nn.hook import StockMap, Tap
from whiteout_jax.nn.listing import list_layers
from whiteout_jax.nn.subclass import Method
from whiteout_jax.nn.taps import noisy_copy

_REMEDY = "Use `NoisyMap.apply` where it multiplies by them, or leave it out with `layers=`."


def must_use_noise(call: Method) -> Method:
    """For a subclass of a stock layer: a call in training that draws no noise is an error."""

    def __call__(self: nnx.Module, *args: object, **kwargs: object) -> object:
        hooks = [hook for hook in vars(self).values() if isinstance(hook, StockMap)]
        counts = [hook.rngs.count for hook in hooks if hook.rngs is not None and not hook.plain_now]
        # A draw replaces its stream's count. The values may be traced, so identity is the test.
        before = [count.get_value() for count in counts]
        out = call(self, *args, **kwargs)
        if any(count.get_value() is old for count, old in zip(counts, before, strict=True)):
            raise ValueError(
                f"{type(self).__name__} uses its weights without their noise. {_REMEDY}"
            )
        return out

    return __call__


def require_noise_is_used(model: nnx.Module, x: object) -> None:
    """Refuses a model whose `model(x)` reads a noisy layer's weights and never calls the layer."""
    noisy = [layer.path for layer in list_layers(model) if layer.noise is not None]
    called = set()

    def tap(path: str) -> Tap:
        def record(noise: object, key: Array, x: Array, w: Array, op: Method) -> Array:
            called.add(path)
            return jnp.asarray(op(x, w))

        return record

    def call_with_taps(x: object) -> object:
        copy = noisy_copy(model, jax.random.key(0), tap)
        copy.train()
        return copy(x)

    if noisy:
        jax.eval_shape(call_with_taps, x)
    for path in noisy:
        # A layer that the model does not use at all, such as a spare head, does no harm.
        if path not in called and _reaches_outputs(model, path, x):
            raise ValueError(f"The model uses the weights of {path!r} without noise. {_REMEDY}")


def _reaches_outputs(model: nnx.Module, path: str, x: object) -> bool:
    """Whether the outputs depend on a layer's weights, as they do if NaN in those reaches them."""

    def gives_nan(factor: float) -> bool:
        copy = nnx.clone(model)
        layers = list_layers(copy)
        (weights,) = (layer.weights for layer in layers if layer.path == path)
        # Tied weights may reach the outputs through the other layer that holds them.
        if weights is None or sum(layer.weights is weights for layer in layers) > 1:
            return False
        weights[...] *= factor
        return any(jnp.isnan(leaf).any() for leaf in jax.tree.leaves(copy(x)))

    return gives_nan(jnp.nan) and not gives_nan(1.0)
