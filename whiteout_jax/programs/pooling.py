"""Max-pooling over windows that do not overlap, as loops that a CPU vectorises.

XLA's own operations allow any window, and take a small CNN longer than its convolutions do.
"""

import functools
import itertools

import jax.extend.core as jax_core
import jax.numpy as jnp
from jax import Array, lax

_MOST_CELLS = 9


def is_tiled_max_pool(equation: jax_core.JaxprEqn) -> bool:
    """Whether this is such a pooling, or its gradient."""
    name, options = equation.primitive.name, equation.params
    if name == "select_and_scatter_add":
        if options["select_prim"].name != "ge":
            return False
    elif name != "reduce_window_max":
        return False
    window = options["window_dimensions"]
    dilations = (*options.get("base_dilation", ()), *options.get("window_dilation", ()))
    return (
        tuple(window) == tuple(options["window_strides"])
        and len(_offsets(window)) <= _MOST_CELLS
        and all(dilation == 1 for dilation in dilations)
        and not any(low or high for low, high in options["padding"])
    )


def apply(equation: jax_core.JaxprEqn, *arrays: Array) -> Array:
    window = tuple(equation.params["window_dimensions"])
    if equation.primitive.name == "reduce_window_max":
        return functools.reduce(jnp.maximum, _cells(arrays[0], window))
    return _gradient(*arrays, window=window)


def _offsets(window: tuple[int, ...]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, window)))


def _cells(maps: Array, window: tuple[int, ...]) -> list[Array]:
    """For each place in a window, that cell of every window."""
    ends = [size - size % side for size, side in zip(maps.shape, window, strict=True)]
    return [maps[tuple(map(slice, offset, ends, window))] for offset in _offsets(window)]


def _gradient(pooled_gradient: Array, maps: Array, *, window: tuple[int, ...]) -> Array:
    """Each window's gradient goes to the first of its largest cells, as it does in XLA."""
    cells = _cells(maps, window)
    largest = functools.reduce(jnp.maximum, cells)
    parts, taken = [], jnp.zeros(largest.shape, bool)
    for cell in cells:
        parts.append(jnp.where((cell == largest) & ~taken, pooled_gradient, 0))
        taken |= cell == largest
    for axis, side in reversed(list(enumerate(window))):
        parts = [_interleave(parts[i : i + side], axis) for i in range(0, len(parts), side)]
    left_over = [(0, size % side, 0) for size, side in zip(maps.shape, window, strict=True)]
    return lax.pad(parts[0], jnp.zeros((), parts[0].dtype), left_over)


def _interleave(parts: list[Array], axis: int) -> Array:
    return lax.collapse(jnp.stack(parts, axis + 1), axis, axis + 2)
