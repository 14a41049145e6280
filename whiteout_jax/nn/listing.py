"""Finds the layers of an NNX model. Every tool reads a model through this one list."""

import dataclasses
from typing import TypeGuard

from flax import nnx

from whiteout_jax.nn.hook import NoisyMap, StockMap
from whiteout_jax.nn.linen import NoisyLinen
from whiteout_jax.nn.selection import BYPASSED, OUTSIDE_LAYERS, Layer, Layers, is_kernel
from whiteout_jax.nn.stock_layers import KernelSpec, bypasses_hook, kernel_specs


def list_layers(model: nnx.Module | NoisyLinen, *args: object, **kwargs: object) -> Layers:
    """Each weight matrix of a model, and whether it has noise or why it has none.

    Args:
        model: An NNX model, converted or not, or the result of `convert_linen`.
        *args: For Linen, what `apply` is called with, variables first.
        **kwargs: More arguments for a Linen model.

    Returns:
        A list of `Layer` records, which prints as a table. Each has a `path`, a `noise`, and an
        `obstacle` if it can take no noise. In NNX it also has a `kernel`, inputs before units.

    Examples:
        >>> model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.relu)
        >>> [(layer.path, layer.kernel.shape, layer.noise) for layer in list_layers(model)]
        [('layers/0', (4, 2), None)]
    """
    if isinstance(model, NoisyLinen):
        if not args:
            raise TypeError(
                "A Linen model has layers only when it is called. Give its variables and inputs "
                "too: list_layers(wrapped, variables, x)."
            )
        return model.list_layers(*args, **kwargs)  # type: ignore[arg-type]
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"Expected an nnx.Module, not {type(model).__name__}. For Linen, use convert_linen, "
            "and for any other model, noisy_weights."
        )
    reason = getattr(model, "hides_layers", None)
    if reason:
        raise TypeError(reason)
    nodes = nodes_by_path(model)
    found = Layers()
    for path, node in nodes.items():
        owner = nodes.get(parent(path))
        if isinstance(node, NoisyMap) and not isinstance(node, StockMap):
            found.append(_own_layer(path, node, owner))
        elif isinstance(node, nnx.Module):
            found.extend(_stock_layer(path, node, spec, owner) for spec in kernel_specs(node))
    in_layers = {id(layer.weights) for layer in found}
    for path, node in nodes.items():
        if _is_matrix(node) and id(node) not in in_layers and is_kernel(path, node.ndim):
            found.append(
                Layer(path, nodes.get(parent(path)), obstacle=OUTSIDE_LAYERS, weights=node)
            )
    return found


def nodes_by_path(model: nnx.Module) -> dict[str, object]:
    return {"/".join(map(str, path)): node for path, node in nnx.iter_graph(model)}


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def noisy_layers(model: nnx.Module) -> list[Layer]:
    """The layers that have a noise. A model with none is an error."""
    layers = [layer for layer in list_layers(model) if layer.noise is not None]
    if not layers:
        raise ValueError("The model has no noisy layer. Pass the result of `convert`.")
    return layers


def by_parameter(model: nnx.Module) -> dict[str, Layer]:
    """The layers whose weights are known, by the path of those weights in the model's state."""
    paths = {id(node): path for path, node in nodes_by_path(model).items()}
    # Tied weights belong to the layer that uses them as they are stored, so that one comes last.
    layers = sorted(list_layers(model), key=lambda layer: not layer.transposed)
    found = {}
    for layer in layers:
        if layer.weights is not None and layer.obstacle != OUTSIDE_LAYERS:
            found[paths[id(layer.weights)]] = layer
    return found


def _stock_layer(path: str, module: nnx.Module, spec: KernelSpec, owner: object) -> Layer:
    host = None
    if isinstance(module, nnx.LoRA):  # Each of its two factors is a layer.
        path = f"{path}/{spec.weights}".lstrip("/")
        if isinstance(owner, nnx.LoRALinear):
            host = owner
    layer = Layer(
        path,
        module,
        spec.input_axes,
        spec.unit_axes,
        spec.rank,
        weights=getattr(module, spec.weights),
        host=host,
    )
    if layer.parameter.shape[-len(spec.shape) :] != spec.shape:
        return dataclasses.replace(layer, obstacle="its kernels are stacked along a later axis")
    hook = getattr(module, spec.slot, None)
    if isinstance(hook, StockMap):
        return dataclasses.replace(layer, spec=spec, hook=hook, noise=hook.noise)
    if bypasses_hook(module, spec):
        return dataclasses.replace(layer, obstacle=BYPASSED)
    return dataclasses.replace(layer, spec=spec)


def _own_layer(path: str, hook: NoisyMap, owner: object) -> Layer:
    """The layer of a `NoisyMap` that its owner calls itself."""
    attributes = getattr(owner, "__dict__", {})
    matrices = [value for value in attributes.values() if _is_matrix(value, len(hook.stack))]
    weights = None
    if hook.weights is not None:
        weights = attributes[hook.weights]
    elif len(matrices) == 1:
        weights = matrices[0]
    rank = 0
    if weights is not None and not hook.transposed:
        rank = weights.ndim - len(hook.stack)
    return Layer(
        parent(path) if hook.named_after_owner else path,
        owner,
        rank=rank,
        noise=hook.noise,
        hook=hook,
        weights=weights,
        transposed=hook.transposed,
    )


def _is_matrix(value: object, stacked_axes: int = 0) -> TypeGuard[nnx.Param]:
    return isinstance(value, nnx.Param) and getattr(value, "ndim", 0) >= 2 + stacked_axes
