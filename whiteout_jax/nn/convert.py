"""Puts noise into an existing NNX model, and takes it out again."""

from typing import TypeVar

from flax import nnx
from jax import Array

from whiteout_jax.nn.hook import Hook, NoisyMap, StockMap, noise_key
from whiteout_jax.nn.listing import list_layers
from whiteout_jax.nn.passes import mark_passes
from whiteout_jax.nn.selection import Layer, NoiseChoice, Selector, choose, require_effect
from whiteout_jax.nn.silence import must_use_noise
from whiteout_jax.nn.stock_layers import has_custom_call
from whiteout_jax.nn.subclass import extend, restore_class
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise

Model = TypeVar("Model", bound=nnx.Module)


def ensure_hook(layer: Layer) -> NoisyMap:
    """The layer's `NoisyMap`. One of Flax's own layers is given one, in place, if it has none."""
    if layer.hook is not None:
        return layer.hook
    module, spec = layer.module, layer.spec
    assert spec is not None and isinstance(module, nnx.Module)
    hook: StockMap
    if spec.adapter is not None:
        hook = Hook(spec.adapter, getattr(module, spec.slot), getattr(module, "mask", None))
    else:
        assert spec.noisy_class is not None
        hook = StockMap(weights=spec.weights)
        extend(module, spec.noisy_class)
    if has_custom_call(module):
        extend(module, must_use_noise)
    setattr(module, spec.slot, nnx.data(hook))
    return hook


def _remove_noise(layer: Layer) -> None:
    if layer.pruned:
        layer.parameter[...] = layer.transpose_if_needed(layer.kernel)
    if layer.hook is None:
        return
    if layer.spec is None:
        layer.hook.make_plain()
    elif isinstance(layer.hook, Hook):
        original = layer.hook.original
        kind = nnx.data if isinstance(original, nnx.Module) else nnx.static
        setattr(layer.module, layer.spec.slot, kind(original))
    else:
        delattr(layer.module, layer.spec.slot)


def _set_noise(layer: Layer, hook: NoisyMap, noise: Noise) -> None:
    kernel_shape = None
    if layer.weights is not None:
        kernel_shape = layer.weights.shape
        if layer.transposed:
            kernel_shape = (*kernel_shape[:-2], kernel_shape[-1], kernel_shape[-2])
    hook.set_noise(noise, kernel_shape)


def _start_noise(layer: Layer, noise: Noise, key: Array) -> None:
    hook = ensure_hook(layer)
    hook.start(key, layer.stack)
    _set_noise(layer, hook, noise)


def attach(module: nnx.Module, noise: Noise, key: Array) -> None:
    """Makes a module that is one layer noisy, in place."""
    (layer,) = list_layers(module)
    _start_noise(layer, noise, key)


def convert(
    model: Model, noise: NoiseChoice, *, rngs: nnx.Rngs, layers: Selector | None = None
) -> Model:
    """A copy of `model` whose dense, convolution, embedding and LoRA layers are noisy in training.

    Parameter paths stay as they are, and after `eval()` so do the outputs, bit for bit. The noise
    starts switched on and seeded from `rngs`, also in layers that had noise before.

    Args:
        model: Any NNX model. It is not changed.
        noise: One noise; a mapping from selectors to noises, where the first match counts; or a
            function from a `Layer` to a noise. None leaves a layer as it is.
        rngs: Seeds the noise.
        layers: Limits the conversion to a type, a path or glob, a predicate on a `Layer`, or a
            list of these.

    Returns:
        The noisy copy, which is an instance of the same class and takes the same arguments.

    Raises:
        ValueError: If no layer gets a noise, a selector matches nothing, or a selected layer can
            take no noise.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.relu)
        >>> noisy = wj.convert(model, wj.Whiteout(0.01), rngs=nnx.Rngs(1))
        >>> [layer.path for layer in wj.list_layers(noisy) if layer.noise]
        ['layers/0']
    """
    require_effect(noise, layers, list_layers(model))
    noisy, key = nnx.clone(model), noise_key(rngs)
    for index, layer in enumerate(list_layers(noisy)):
        chosen = choose(noise, layers, layer)
        if chosen is not None:
            _start_noise(layer, chosen, sampling.derive(key, index))
        elif layer.noise is not None:  # It keeps the noise that it had, with a new stream.
            ensure_hook(layer).start(sampling.derive(key, index), layer.stack)
    mark_passes(noisy)
    return noisy


def unconvert(model: Model) -> Model:
    """A copy of `model` with its present weights, and with no noise and no pruning masks.

    Args:
        model: An NNX model. Its stock layers get their own linear maps back.

    Returns:
        The plain copy. Its state loads into a model that was never converted.

    Examples:
        >>> import whiteout_jax as wj
        >>> noisy = wj.NoisyLinear(4, 2, noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
        >>> list(nnx.state(wj.unconvert(noisy)))
        ['bias', 'kernel']
    """
    plain = nnx.clone(model)
    for layer in list_layers(plain):
        _remove_noise(layer)
    for _, node in nnx.iter_graph(plain):
        if isinstance(node, nnx.Module):
            restore_class(node)
    return plain


def set_noise(model: nnx.Module, noise: NoiseChoice) -> None:
    """Changes the noise of the noisy layers, in place. New values compile nothing.

    Args:
        model: A converted NNX model.
        noise: One noise, a mapping or a function, as for `convert`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 2), noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
        >>> wj.set_noise(model, wj.Whiteout(0.5))
        >>> float(wj.list_layers(model)[0].noise.sigma2)
        0.5
    """
    converted = [layer for layer in list_layers(model) if layer.noise is not None]
    require_effect(noise, None, converted)
    for layer in converted:
        chosen = choose(noise, None, layer)
        if chosen is not None:
            _set_noise(layer, ensure_hook(layer), chosen)
    mark_passes(model)
