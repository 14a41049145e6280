"""Turns a sparse stack of dense layers into a small one."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
from flax import nnx

from whiteout_jax.nn.listing import list_layers
from whiteout_jax.nn.pruning import restrict
from whiteout_jax.nn.selection import Layer
from whiteout_jax.nn.stack import Activation, SelectInputs, dense_stack, require_elementwise


@dataclasses.dataclass
class _Dense:
    """A layer's numbers, while units are being taken out."""

    kernel: np.ndarray
    bias: np.ndarray


def compact(model: nnx.Module) -> nnx.Sequential:
    """A smaller model with the outputs of `model` in evaluation, without its dead inputs and units.

    An input or a unit is dead if no weight leaves it. So is a unit that no weight reaches, and its
    constant output moves into the next bias. The result takes the same `x` as before. It has no
    noise, and the pruned weights that remain in it stay at zero in training.

    Args:
        model: An `MLP`, or an `nnx.Sequential` of dense layers and activations. `prune`, or
            `proximal` with group noise, gives it the zeros.

    Returns:
        An `nnx.Sequential` of `nnx.Linear` layers and the same activations. If inputs are dead,
        it starts with a step whose `columns` are the positions of the others.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 3, 2), rngs=nnx.Rngs(0))
        >>> model.layers[0].weight[...] *= jnp.array([1, 0, 0, 1])
        >>> small = wj.compact(model)
        >>> small.layers[0].columns[...].tolist(), small(jnp.ones((5, 4))).shape
        ([0, 3], (5, 2))
    """
    stack = dense_stack(nnx.clone(model), evaluating=True)
    for layer, activation in zip(stack.layers[:-1], stack.activations, strict=False):
        if activation is not None:
            require_elementwise(activation, layer)
    dense = [_numbers(layer) for layer in stack.layers]
    # Removing a constant unit can make later ones constant, and removing an unused unit can make
    # earlier ones unused. Neither brings about the other, so one pass in each direction is enough.
    for before, after, activation in zip(dense, dense[1:], stack.activations, strict=False):
        _fold_constant_units(before, after, activation)
    for before, after in reversed(list(itertools.pairwise(dense))):
        _keep_units(before, after, _used(after.kernel))

    steps = list(stack.entry)
    read = _used(dense[0].kernel)
    if not read.all():
        steps.append(SelectInputs(np.flatnonzero(read), len(read)))
        dense[0].kernel = dense[0].kernel[read]
    for layer, numbers, activation in zip(stack.layers, dense, stack.activations, strict=True):
        steps.append(_linear(layer, numbers))
        if activation is not None:
            steps.append(activation)
    return nnx.Sequential(*steps)


def _used(kernel: np.ndarray) -> np.ndarray:
    """For each row, whether any of its weights is left."""
    return np.count_nonzero(kernel, axis=1) > 0


def _numbers(layer: Layer) -> _Dense:
    kernel, bias = np.asarray(layer.kernel), layer.bias
    if bias is None:
        return _Dense(kernel, np.zeros(kernel.shape[1], kernel.dtype))
    return _Dense(kernel, np.asarray(bias[...]))


def _fold_constant_units(before: _Dense, after: _Dense, activation: Activation | None) -> None:
    """Removes the units that no weight reaches, and adds their outputs to the next bias."""
    constant = ~_used(before.kernel.T)
    outputs = before.bias if activation is None else activation(jnp.asarray(before.bias)[None])[0]
    shift = np.asarray(outputs, float)[constant] @ after.kernel[constant].astype(float)
    after.bias = (after.bias.astype(float) + shift).astype(after.bias.dtype)
    _keep_units(before, after, ~constant)


def _keep_units(before: _Dense, after: _Dense, kept: np.ndarray) -> None:
    before.kernel, before.bias = before.kernel[:, kept], before.bias[kept]
    after.kernel = after.kernel[kept]


def _linear(original: Layer, numbers: _Dense) -> nnx.Linear:
    linear = nnx.Linear(
        *numbers.kernel.shape,
        kernel_init=lambda *_: jnp.asarray(numbers.kernel),
        bias_init=lambda *_: jnp.asarray(numbers.bias),
        dtype=getattr(original.module, "dtype", None),
        param_dtype=numbers.kernel.dtype,
        precision=getattr(original.module, "precision", None),
        rngs=nnx.Rngs(0),
    )
    if original.pruned and not numbers.kernel.all():
        restrict(list_layers(linear)[0], jnp.asarray(numbers.kernel != 0))
    return linear
