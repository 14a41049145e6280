"""Puts noise into an existing NNX model, and takes it out again."""

from typing import Any, NamedTuple

from flax import nnx
from jax import Array

from whiteout_jax.nn import adapters
from whiteout_jax.nn.hook import Hook, NoisyMap, noise_key, noisy_maps
from whiteout_jax.nn.mlp import MLPLayer
from whiteout_jax.nn.selection import Layer, Layers, NoiseChoice, Selector, choose, require_effect
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise


class _Socket(NamedTuple):
    """Where a layer keeps its linear map, and the layout of one of its kernels."""

    attribute: str
    adapter: adapters.Adapter
    shape: tuple[int, ...]
    input_axes: tuple[int, ...] = (-2,)
    unit_axes: tuple[int, ...] = (-1,)


def _socket(module: Any) -> _Socket | None:
    if isinstance(module, MLPLayer):
        return _Socket("hook", adapters.dot_general, (module.inputs, module.units))
    if isinstance(module, nnx.Linear):
        shape = (module.in_features, module.out_features)
        return _Socket("dot_general", adapters.dot_general, shape)
    if isinstance(module, nnx.LinearGeneral) and module.dot_general_cls is None:
        general = (*module.batch_axis.values(), *module.in_features, *module.out_features)
        axes = adapters.general_axes(len(module.in_features), len(module.out_features))
        return _Socket("dot_general", adapters.dot_general, general, *axes)
    if isinstance(module, nnx.Einsum):
        axes = adapters.einsum_axes(module.einsum_str)
        return _Socket("einsum_op", adapters.einsum, tuple(module.kernel_shape), *axes)
    if isinstance(module, nnx.Conv):
        adapter = adapters.Convolution.of(module)
        return _Socket("conv_general_dilated", adapter, module.kernel_shape)
    return None


def _hook(module: Any) -> Hook | None:
    socket = _socket(module)
    found = getattr(module, socket.attribute) if socket else None
    return found if isinstance(found, Hook) else None


def _describe(path: str, module: Any) -> Layer:
    socket, hook = _socket(module), _hook(module)
    if socket is None:
        return Layer(path, module, obstacle="Flax has no hook for its linear map")
    if module.kernel.shape[-len(socket.shape) :] != socket.shape:
        return Layer(path, module, obstacle="its kernels are stacked along a later axis than 0")
    noise = None if hook is None else hook.noise
    rank = len(socket.shape) if isinstance(module, nnx.Conv) else 0
    return Layer(path, module, socket.input_axes, socket.unit_axes, rank, noise=noise)


def _has_weights(node: Any) -> bool:
    return isinstance(node, nnx.Module) and (
        _socket(node) is not None
        or any(isinstance(getattr(node, name, None), nnx.Param) for name in ("kernel", "embedding"))
    )


def list_layers(model: nnx.Module) -> Layers:
    """Each layer with a kernel or an embedding, and whether it was converted or skipped."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"Expected an nnx.Module, not {type(model).__name__}. For Linen, use convert_linen."
        )
    return Layers(
        _describe("/".join(map(str, path)), node)
        for path, node in nnx.iter_graph(model)
        if _has_weights(node)
    )


def attach(module: Any, noise: Noise, key: Array) -> None:
    """Makes one layer noisy, in place."""
    socket, hook = _socket(module), _hook(module)
    assert socket is not None
    if hook is None:
        hook = Hook(
            noise,
            key,
            module.kernel.shape[: -len(socket.shape)],
            adapter=socket.adapter,
            original=getattr(module, socket.attribute),
            mask=getattr(module, "mask", None),
        )
        setattr(module, socket.attribute, nnx.data(hook))
    hook.set_noise(noise, module.kernel.shape)


def convert(
    model: Any, noise: NoiseChoice, *, rngs: nnx.Rngs, layers: Selector | None = None
) -> Any:
    """A copy of `model` whose dense, einsum and convolution layers are noisy in training.

    Parameter paths stay as they are, and after `eval()` so do the outputs, bit for bit. The noise
    starts switched on.

    Args:
        model: Any NNX model. It is not changed.
        noise: One noise; a mapping from selectors to noises, where the first match counts; or a
            function from a `Layer` to a noise. None leaves a layer as it is.
        rngs: Seeds the noise.
        layers: Limits the conversion to a type, a path or glob, a predicate on a `Layer`, or a
            list of these.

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
        if (chosen := choose(noise, layers, layer)) is not None:
            attach(layer.module, chosen, sampling.derive(key, index))
    return noisy


def unconvert(model: Any) -> Any:
    """A copy of `model` with its present weights and its layers' own linear maps."""
    plain = nnx.clone(model)
    for layer in list_layers(plain):
        socket, hook = _socket(layer.module), _hook(layer.module)
        if socket and hook:
            original = hook.original
            is_data = isinstance(original, nnx.Module) or isinstance(layer.module, MLPLayer)
            kind = nnx.data if is_data else nnx.static
            setattr(layer.module, socket.attribute, kind(original))
    return plain


def set_noise(model: nnx.Module, noise: NoiseChoice) -> None:
    """Changes the noise of the converted layers, in place. New values compile nothing."""
    converted = [layer for layer in list_layers(model) if layer.noise is not None]
    require_effect(noise, None, converted)
    for layer in converted:
        chosen, hook = choose(noise, None, layer), _hook(layer.module)
        if chosen is not None and hook is not None:
            hook.set_noise(chosen, layer.module.kernel.shape)


def require_noisy(model: nnx.Module) -> list[tuple[str, NoisyMap]]:
    if not (maps := noisy_maps(model)):
        raise ValueError("The model has no noisy layer. Pass the result of `convert`.")
    return maps
