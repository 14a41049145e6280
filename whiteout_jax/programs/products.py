"""Writes each matrix product in the form that a device computes fastest.

Under `vmap`, a small network's products become batches of tiny ones, which libraries do badly.
"""

import math
from typing import NamedTuple

import jax.extend.core as jax_core
import jax.numpy as jnp
from jax import Array, lax

from whiteout_jax.programs.traces import dtype_of, shape_of
from whiteout_jax.programs.values import Order, Value

_NARROW = 8  # An axis this short, such as a classifier's outputs, is not worth a library call.
_FEW_UNITS = 128  # A wider layer fills a CPU's vectors as it is.
# The CPU's library works on tiles of this many columns, and is half as fast on a partial one.
_TILE, _MOST_TILES, _MOST_PADDING, _FEWEST_ROWS = 32, 8, 0.35, 128


def materialized(array: Array) -> Array:
    """The same numbers, which XLA then computes once, and not again for each of their readers.

    XLA never copies a division into its readers, and cannot tell that this one is by 1.
    """
    return array / jnp.clip(array, 1, 1)


def sums_rows(array: Array, axes: tuple[int, ...]) -> bool:
    """Whether a sum adds up many whole rows, which XLA does one number at a time on a CPU."""
    are_adjacent = bool(axes) and axes[-1] - axes[0] == len(axes) - 1
    if not are_adjacent or array.dtype != jnp.float32 or not array.size:
        return False
    terms, row = math.prod(array.shape[axes[0] : axes[-1] + 1]), array.shape[axes[-1] + 1 :]
    return terms >= _TILE and math.prod(row) >= _NARROW


def sum_of_rows(array: Array, axes: tuple[int, ...]) -> Array:
    """`array.sum(axes)`, as a product with ones."""
    leading, row = array.shape[: axes[0]], array.shape[axes[-1] + 1 :]
    rows = materialized(array).reshape(*leading, -1, math.prod(row))
    ones = jnp.ones((*leading, 1, rows.shape[-2]), array.dtype)
    return jnp.matmul(ones, rows, precision="highest").reshape(*leading, *row)


class _Factor(NamedTuple):
    """One side of a product, with its axes sorted by their role.

    Attributes:
        free: For each axis of the result that comes from this side, the axis that it comes from.
    """

    value: Value
    batch: tuple[int, ...]
    summed: tuple[int, ...]
    free: dict[int, int]

    @property
    def sums_innermost(self) -> bool:
        return self.value.ends_with(self.summed)

    @property
    def claim_to_the_left(self) -> tuple[int, bool, int]:
        """Larger for the side that should go on the left, so that the examples end up innermost.

        First come the weights of fits that share their inputs, which have a second free axis. Next
        is a side that needs no transposing, and last the few units of a single network.
        """
        size = math.prod(self.value.shape[axis] for axis in self.free.values())
        few_units = max(_FEW_UNITS - size, 0) if self.sums_innermost and not self.batch else 0
        return len(self.free), self.sums_innermost, few_units


def _factors(equation: jax_core.JaxprEqn, operands: list[Value]) -> list[_Factor]:
    all_summed, all_batch = equation.params["dimension_numbers"]
    factors, position = [], len(all_batch[0])
    for value, summed, batch in zip(operands, all_summed, all_batch, strict=True):
        free = [axis for axis in range(len(value.shape)) if axis not in (*summed, *batch)]
        factors.append(_Factor(value, batch, summed, dict(enumerate(free, position))))
        position += len(free)
    return factors


def product(equation: jax_core.JaxprEqn, operands: list[Value], on_cpu: bool) -> Value:
    """A `dot_general`, held in the order that costs the least to compute."""
    first, second = _factors(equation, operands)
    batch = tuple(range(len(first.batch)))

    def compute(wanted: Order) -> Array:
        # The right-hand side gives the result its innermost axis.
        swaps = not first.free or (bool(second.free) and wanted[-1] in first.free)
        left, right = (second, first) if swaps else (first, second)
        rows = [axis for axis in wanted if axis in left.free]
        columns = [axis for axis in wanted if axis in right.free]
        result = _multiply(equation, left, right, rows, columns, on_cpu)
        return Value.of(result, (*batch, *rows, *columns)).array(wanted)

    shape = shape_of(equation.outvars[0])
    if first.claim_to_the_left == second.claim_to_the_left:
        return Value(shape, compute, depth=1 + max(value.depth for value in operands))
    left, right = sorted((first, second), key=lambda side: side.claim_to_the_left, reverse=True)
    return Value(shape, compute, (*batch, *left.free, *right.free))


def _multiply(
    equation: jax_core.JaxprEqn,
    left: _Factor,
    right: _Factor,
    rows: list[int],
    columns: list[int],
    on_cpu: bool,
) -> Array:
    """The product as batch x rows x columns. `rows` and `columns` are axes of the result."""
    batch, summed = len(left.batch), len(left.summed)
    row_axes, column_axes = [left.free[a] for a in rows], [right.free[a] for a in columns]
    transposed = right.sums_innermost
    right_axes = (*column_axes, *right.summed) if transposed else (*right.summed, *column_axes)
    a = jnp.asarray(left.value.array((*left.batch, *row_axes, *left.summed)))
    b = jnp.asarray(right.value.array((*right.batch, *right_axes)))

    result_type = dtype_of(equation.outvars[0])
    is_plain = summed == 1 and a.dtype == b.dtype == result_type == jnp.float32
    if is_plain and not columns and not batch and left.sums_innermost:  # Times a vector.
        return (a * lax.expand_dims(b, range(a.ndim - 1))).sum(-1)
    # A GPU's library is good at any single product, however narrow.
    if is_plain and len(rows) == len(columns) == 1 and (batch or on_cpu):
        narrow = _narrow(a, b, transposed, on_cpu)
        if narrow is not None:
            return narrow

    if on_cpu and batch and a.dtype == jnp.float32 and not left.sums_innermost:
        a = materialized(a)  # XLA would fold the transpose into a slower kind of product.
    padding = 0
    if on_cpu and is_plain and not batch and len(columns) == 1:
        padding = _padding(rows=math.prod(a.shape[:-1]), columns=b.shape[0 if transposed else 1])
    if padding:
        b = jnp.pad(b, [(0, padding), (0, 0)] if transposed else [(0, 0), (0, padding)])
    first_summed = b.ndim - summed if transposed else batch
    summed_axes = (range(a.ndim - summed, a.ndim), range(first_summed, first_summed + summed))
    result = lax.dot_general(
        a,
        b,
        (summed_axes, (range(batch), range(batch))),
        precision=equation.params["precision"],
        preferred_element_type=result_type,
    )
    return result[..., :-padding] if padding else result


def _padding(rows: int, columns: int) -> int:
    """How many columns of zeros make a product quicker on a CPU."""
    missing = -columns % _TILE
    worthwhile = rows >= _FEWEST_ROWS and columns < _TILE * _MOST_TILES
    return missing if worthwhile and missing <= _MOST_PADDING * columns else 0


def _narrow(a: Array, b: Array, transposed: bool, on_cpu: bool) -> Array | None:
    """`a @ b`, or `a @ b.mT`, as sums that fuse with their neighbours. None if that is slower."""
    rows, terms = a.shape[-2:]
    if not rows or not terms:
        return None
    if transposed and rows <= _NARROW < terms:
        if on_cpu:
            return (a[..., None, :] * b[..., None, :, :]).sum(-1)
        # Sums of the shape of `b` share a kernel with whatever else reads it.
        return jnp.stack([(a[..., row, None, :] * b).sum(-1) for row in range(rows)], -2)
    b = b.mT if transposed else b
    if on_cpu and terms <= _NARROW:
        parts = [a[..., term, None] * b[..., term, None, :] for term in range(terms)]
        return sum(parts[1:], parts[0])
    if not on_cpu and min(rows, terms) <= _NARROW:
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    return None
