"""Reads a model as dense layers with functions between them, whatever class it was built from."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.nn.listing import list_layers
from whiteout_jax.nn.selection import Layer
from whiteout_jax.nn.subclass import own_call

Activation = Callable[[Array], Array]


class Positions(nnx.Variable):
    """Indices that belong to a model, but are not trained."""


class SelectInputs(nnx.Module):
    """Takes the columns that a compact network still reads.

    Attributes:
        columns: Their positions among the original `width` inputs.
    """

    def __init__(self, columns: np.ndarray, width: int) -> None:
        self.columns, self.width = Positions(jnp.asarray(columns)), width

    def __call__(self, x: ArrayLike) -> Array:
        return _with_width(x, self.width)[..., self.columns[...]]


@dataclasses.dataclass(frozen=True)
class DenseStack:
    """A network that applies `entry`, and then each layer followed by its activation.

    None stands for no activation.
    """

    entry: list[Activation]
    layers: list[Layer]
    activations: list[Activation | None]


def dense_stack(model: nnx.Module, *, evaluating: bool = False) -> DenseStack:
    """The stack of an `MLP`, an `nnx.Linear`, or an `nnx.Sequential` of those and of functions.

    With `evaluating`, dropout layers are passed over.
    """
    known = {id(layer.module): layer for layer in list_layers(model) if not layer.obstacle}
    layers: list[Layer] = []
    between: list[list[Activation]] = [[]]  # The functions before each layer, and after the last.
    for step in _steps(model):
        if evaluating and isinstance(step, nnx.Dropout):
            continue
        if not isinstance(step, nnx.Module) or isinstance(step, SelectInputs):
            between[-1].append(step)
        elif _is_dense(step) and id(step) in known:
            layers.append(known[id(step)])
            between.append([])
        else:
            raise TypeError(
                "This needs an MLP, or an nnx.Sequential of dense layers and activations, and "
                f"{type(step).__name__} is neither."
            )
    if not layers:
        raise TypeError("This needs a model with at least one dense layer.")
    return DenseStack(between[0], layers, [_composed(functions) for functions in between[1:]])


def _steps(module: Activation) -> Iterator[Activation]:
    if hasattr(module, "as_sequence"):
        yield from module.as_sequence()
    elif isinstance(module, nnx.Sequential) and _calls_like(module, nnx.Sequential):
        for part in module.layers:
            yield from _steps(part)
    else:
        yield module


def _is_dense(module: nnx.Module) -> bool:
    return getattr(module, "is_dense", False) or _calls_like(module, nnx.Linear)


def _calls_like(module: object, stock: type) -> bool:
    return own_call(module) is stock.__call__


def _composed(functions: list[Activation]) -> Activation | None:
    if not functions:
        return None
    if len(functions) == 1:
        return functions[0]
    return functools.partial(apply_all, tuple(functions))


def apply_all(functions: Sequence[Activation], x: Array) -> Array:
    for function in functions:
        x = function(x)
    return x


def require_elementwise(activation: Activation, layer: Layer) -> None:
    """Refuses an activation that mixes a layer's units, or treats them differently."""
    units = layer.kernel.shape[-1]
    u = np.linspace(-2, 3, 2 * units, dtype=np.float32).reshape(2, units)
    # Even while a model is being traced, this small trial is computed at once.
    with jax.ensure_compile_time_eval(), contextlib.suppress(jax.errors.TracerArrayConversionError):
        together = np.asarray(activation(jnp.asarray(u))).ravel()
        apart = np.asarray(activation(jnp.asarray(u.reshape(-1, 1)))).ravel()
        is_same = apart.shape == together.shape and np.allclose(
            together, apart, rtol=1e-4, atol=1e-5, equal_nan=True
        )
        if not is_same:
            raise TypeError(f"The function after {layer.path!r} must act on each unit alone.")


def _with_width(x: ArrayLike, inputs: int) -> Array:
    x = jnp.asarray(x)
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"The network takes {inputs} inputs, but x has shape {x.shape}.")
    return x


def as_columns(x: ArrayLike, inputs: int) -> Array:
    """The examples of `x` as columns, which is the quickest layout for small dense layers."""
    x = _with_width(x, inputs)
    if not x.size:
        raise ValueError("x has no rows.")
    return x.reshape(-1, inputs).T
