"""Adaptive and group noise for every layer of a model."""

from collections.abc import Callable
from typing import Literal

import flax.linen as nn
from flax import nnx
from jax import Array

from whiteout_jax.nn.listing import list_layers
from whiteout_jax.nn.pytree import arrays_of
from whiteout_jax.nn.selection import Layer
from whiteout_jax.noise.base import Noise, Number
from whiteout_jax.noise.group import GroupLasso
from whiteout_jax.noise.whiteout import AdaptiveLasso

_CONVOLUTIONS = (nnx.Conv, nnx.ConvTranspose, nn.Conv, nn.ConvTranspose)


def adaptive(pilot: object, sigma2: Number, **options: object) -> Callable[[Layer], Noise]:
    """For `convert`: gives each layer an `AdaptiveLasso` from the same layer of a trained copy.

    Args:
        pilot: A trained NNX model, a Linen model's variables, or for `noisy_weights` any pytree.
        sigma2: σ², the strength of the noise.
        **options: More settings of `AdaptiveLasso`, such as `gamma` and `mode`.

    Returns:
        A function from a layer to its noise, to pass as the `noise` of `convert`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 2), rngs=nnx.Rngs(0))
        >>> noisy = wj.convert(model, wj.adaptive(model, 0.1), rngs=nnx.Rngs(1))
        >>> wj.list_layers(noisy)[0].noise.pilot.shape
        (4, 2)
    """
    kernels = _kernels_by_path(pilot)

    def noise(layer: Layer) -> Noise:
        if layer.path not in kernels:
            raise ValueError(f"The pilot has no layer {layer.path!r}; it has {list(kernels)}.")
        return AdaptiveLasso(sigma2, kernels[layer.path], **options)  # type: ignore[arg-type]

    return noise


def _kernels_by_path(pilot: object) -> dict[str, Array]:
    if isinstance(pilot, nnx.Module):
        layers = [layer for layer in list_layers(pilot) if layer.weights is not None]
        return {layer.path: layer.kernel for layer in layers}
    kernels = {array.path: array.kernel for array in arrays_of(nn.unbox(pilot)).values()}
    for path, kernel in list(kernels.items()):
        parts = path.split("/")
        if parts[0] == "params" and parts[-1] in ("kernel", "embedding"):
            module_path = "/".join(parts[1:-1])  # `convert_linen` knows a layer by this.
            kernels[module_path] = kernel
    return kernels


def grouped(
    sigma2: Number, by: Literal["inputs", "units", "channels"] = "inputs", **options: object
) -> Callable[[Layer], Noise | None]:
    """For `convert`: gives each layer a `GroupLasso` that removes whole inputs or units.

    Args:
        sigma2: σ², the strength of the noise.
        by: "inputs" groups the weights that leave an input or input channel, and "units" those
            that reach a unit or output channel. "channels" is "units" for convolutions alone.
        **options: More settings of `GroupLasso`, such as `mode` and `groups`.

    Returns:
        A function from a layer to its noise, to pass as the `noise` of `convert`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 2), rngs=nnx.Rngs(0))
        >>> noisy = wj.convert(model, wj.grouped(0.1, relative=True), rngs=nnx.Rngs(1))
        >>> wj.list_layers(noisy)[0].noise.whole
        True
    """
    if by not in ("inputs", "units", "channels"):
        raise ValueError(f"by must be 'inputs', 'units' or 'channels', not {by!r}.")

    def noise(layer: Layer) -> Noise | None:
        if by == "channels" and not isinstance(layer.module, _CONVOLUTIONS):
            return None
        axis = layer.input_axes if by == "inputs" else layer.unit_axes
        return GroupLasso(sigma2, whole=True, axis=axis, **options)  # type: ignore[arg-type]

    return noise
