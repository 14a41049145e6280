"""Calls each of Flax Linen's own layers with a noisy linear map."""

import functools
import inspect
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from whiteout_jax.nn import adapters
from whiteout_jax.nn.selection import Layer
from whiteout_jax.noise.ops import Op

NoisyProduct = Callable[[Array, Array, Op], Array]


def describe(module: nn.Module) -> Layer | None:
    """The layer that a bound module is, if it is one of Flax's own."""
    path = "/".join(module.path)
    builders = ("dot_general_cls", "conv_general_dilated_cls")
    if any(getattr(module, name, None) for name in builders):
        return Layer(path, module, obstacle="it builds its own linear map")
    if isinstance(module, nn.Dense | nn.Embed):
        return Layer(path, module)
    if isinstance(module, nn.Conv):
        return Layer(path, module, rank=2 + np.size(module.kernel_size))
    if isinstance(module, nn.ConvTranspose):
        rank = 2 + np.size(module.kernel_size)
        return Layer(path, module, *adapters.transposed_axes(module), rank=rank)
    if isinstance(module, nn.DenseGeneral):
        axes = adapters.general_axes(np.size(module.axis), np.size(module.features))
        return Layer(path, module, *axes)
    if isinstance(module, nn.Einsum):
        return Layer(path, module, *adapters.einsum_axes(module.einsum_str or "i,io->o"))
    if isinstance(module, nn.ConvLocal):
        return Layer(path, module, obstacle="Flax has no hook for its linear map")
    return None


def bound_copy(module: nn.Module, **changes: object) -> nn.Module:
    """A copy of a bound module with other fields. It has the same variables and random streams."""
    assert module.scope is not None
    return module.clone(parent=module.scope.rewound(), **changes)  # type: ignore[arg-type]


def has_hook(module: nn.Module) -> bool:
    return isinstance(module, nn.Dense | nn.DenseGeneral | nn.Conv)


def with_hook(noisy: NoisyProduct, module: nn.Module) -> nn.Module:
    """A copy of a dense or convolution layer, with `noisy` in its hook."""
    adapter: adapters.Adapter = adapters.dot_general
    name = "dot_general"
    if isinstance(module, nn.Conv):
        name = "conv_general_dilated"
        adapter = functools.partial(adapters.Convolution.of(module), mask=module.mask)
    plain = getattr(module, name) or getattr(lax, name)

    def linear_map(*args: object, **options: object) -> Array:
        x, w, op = adapter(plain, *args, **options)
        return noisy(x, w, op)

    return bound_copy(module, **{name: linear_map})


def with_dense_layers(cell: nn.OptimizedLSTMCell) -> nn.LSTMCell:
    """The plain LSTM cell on the optimized one's variables. Its gates are `Dense` layers."""
    assert cell.scope is not None
    names = set(inspect.signature(nn.LSTMCell).parameters) - {"parent"}
    fields = {name: getattr(cell, name) for name in names}
    return nn.LSTMCell(parent=cell.scope.rewound(), **fields)  # type: ignore[arg-type]


def _parameter(module: nn.Module, name: str) -> Array:
    return nn.unbox(module.get_variable("params", name))


def _lookup(noisy: NoisyProduct, module: nn.Embed, inputs: Array) -> Array:
    return noisy(*adapters.lookup(nn.Embed.__call__, module, inputs))


def _attend(noisy: NoisyProduct, module: nn.Embed, query: Array) -> Array:
    return noisy(*adapters.attend(nn.Embed.attend, module, query))


def _transposed_convolution(noisy: NoisyProduct, module: nn.ConvTranspose, inputs: Array) -> Array:
    bias = _parameter(module, "bias") if module.use_bias else None
    x, w, bias = module.promote_dtype(
        inputs, _parameter(module, "kernel"), bias, dtype=module.dtype
    )
    assert x is not None and w is not None
    out = noisy(*adapters.transposed_convolution(nn.ConvTranspose.__call__, module, x, w))
    return out if bias is None else out + bias


def _einsum(
    noisy: NoisyProduct, module: nn.Einsum, inputs: Array, einsum_str: str | None = None
) -> Array:
    # The layer itself knows how its bias broadcasts, so this adds only what the noise changes.
    out = inspect.unwrap(nn.Einsum.__call__)(module, inputs, einsum_str)
    x, w = module.promote_dtype(inputs, _parameter(module, "kernel"), dtype=module.dtype)
    assert x is not None and w is not None
    equation = str(einsum_str or module.einsum_str).replace(" ", "")
    x, w, op = adapters.einsum(jnp.einsum, equation, x, w, precision=module.precision)
    return out + (noisy(x, w, op) - op(x, w)).astype(out.dtype)


# For the layers with no hook: what is called in place of each of Flax's own methods.
REPLACEMENTS: dict[object, Callable[..., Array]] = {
    inspect.unwrap(nn.Embed.__call__): _lookup,
    inspect.unwrap(nn.Embed.attend): _attend,
    inspect.unwrap(nn.ConvTranspose.__call__): _transposed_convolution,
    inspect.unwrap(nn.Einsum.__call__): _einsum,
}
