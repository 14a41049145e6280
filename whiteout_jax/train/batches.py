"""Rows of data, checked once and cut into batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from whiteout_jax.noise import sampling

Stream = Callable[[int], Iterable[Any]]


class Batch(NamedTuple):
    """What an objective is given.

    Attributes:
        x: The inputs: an array, or a pytree of arrays with one row per example.
        y: The targets, or None.
        weight: Each row's share of the loss, so that the loss is `(weight * losses).sum()`.
    """

    x: Any
    y: Any
    weight: Any


class Rows(NamedTuple):
    """A whole data set. Weights have mean one; rows past `count` are padding, of weight zero."""

    x: Any
    y: Any
    weight: Any
    count: Any

    def whole(self) -> Batch:
        return Batch(self.x, self.y, self.weight / self.count)

    def shuffle(self, key: Array) -> Array:
        """A random order with the padding last. Padding does not change the others' order."""
        position = jnp.arange(len(self.weight))
        return jnp.argsort(
            jnp.where(position < self.count, sampling.uniform(key, position.shape), 1)
        )

    def take(self, index: Array) -> Batch:
        x, y, weight = jax.tree.map(lambda a: a[index], (self.x, self.y, self.weight))
        return Batch(x, y, weight / (index < self.count).sum())

    def padded(self, length: int) -> "Rows":
        extra = length - len(self.weight)
        if not extra:
            return self
        x, y = jax.tree.map(lambda a: a[np.minimum(np.arange(length), len(a) - 1)], self[:2])
        return Rows(x, y, np.pad(self.weight, (0, extra)), self.count)


def padded_length(rows: int, batch_size: int | None) -> int:
    """Fills the last batch, which saves compiling a second step for it."""
    return rows if not batch_size or batch_size >= rows else -(-rows // batch_size) * batch_size


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def as_arrays(values: Any, name: str, missing: bool = False) -> Any:
    """Finite numeric arrays, from an array, a nested list, a data frame or a pytree of them."""

    def convert(leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise ValueError(f"{name} must be numeric, not {array.dtype}. Encode text as integers.")
        if array.ndim == 0 or len(array) == 0:
            raise ValueError(f"{name} has no rows.")
        xp = array.__array_namespace__()
        if not (finite := ~xp.isinf(array) if missing else xp.isfinite(array)).all():
            row = int(np.argwhere(~np.asarray(finite))[0, 0])
            raise ValueError(f"{name} holds NaN or infinity, first in row {row}. Fill or drop it.")
        return array

    return jax.tree.map(convert, values, is_leaf=lambda node: isinstance(node, list))


def make_rows(x: Any, y: Any = None, sample_weight: Any = None, *, missing: bool = False) -> Rows:
    x, y, weight = (
        as_arrays(x, "x", missing),
        as_arrays(y, "y"),
        as_arrays(sample_weight, "sample_weight"),
    )
    lengths = [len(leaf) for leaf in jax.tree.leaves((x, y, weight))]
    if len(set(lengths)) != 1:
        raise ValueError(f"x, y and any weights must have equally many rows, not {lengths}.")
    weight = np.ones(lengths[0]) if weight is None else np.asarray(weight, float)
    if weight.ndim != 1 or weight.min() < 0 or not weight.any():
        raise ValueError("sample_weight needs one number >= 0 for each row, and not all zero.")
    return Rows(x, y, (weight / weight.mean()).astype(np.float32), np.int32(lengths[0]))


def as_stream(x: Any, y: Any, passes: float) -> Stream | None:
    """The source of each epoch's batches, or None if `x` is data in memory."""
    if y is not None or hasattr(x, "__array__") or isinstance(x, Mapping | tuple):
        return None
    if callable(x):
        return x
    if isinstance(x, Iterator) and passes > 1:
        raise ValueError(
            "An iterator can be read only once. Pass a function from the epoch to its batches, "
            "or something that can be iterated again, such as a list or a data loader."
        )
    return lambda epoch: x


def peek(stream: Callable[[int], Any]) -> tuple[Callable[[int], Any], Any]:
    """The first batch, and the stream with that batch still in it."""
    rest = iter(stream(0))
    first = next(rest, None)
    if first is None:
        raise ValueError("The stream gave no batch.")
    unread = [itertools.chain([first], rest)]
    return (lambda epoch: unread.pop() if unread else stream(epoch)), streamed_batch(first)


def streamed_batch(item: Any) -> Batch:
    """A stream's `x`, `(x, y)` or `(x, y, sample_weight)` as a batch."""
    x, y, weight = (*item, None, None)[:3] if isinstance(item, tuple | list) else (item, None, None)
    rows = make_rows(x, y, weight)
    # Weights keep their scale: normalising them within each batch would undo them.
    scale = 1.0 if weight is None else float(np.mean(np.asarray(weight)))
    return Batch(rows.x, rows.y, rows.weight * np.float32(scale / rows.count))
