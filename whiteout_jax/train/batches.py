"""Rows of data, checked once and cut into batches."""

import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from whiteout_jax.aliases import Data
from whiteout_jax.noise import meshes, sampling


class Batch(NamedTuple):
    """What an objective is given.

    Attributes:
        x: The inputs: an array, or a pytree of arrays with one row per example.
        y: The targets, or None.
        weight: Each row's share of the loss, so that the loss is `(weight * losses).sum()`. With
            a mask, it is each token's share.
    """

    x: Data
    y: Data
    weight: Data


class Rows(NamedTuple):
    """A data set, or a batch of a stream. Rows past `count` are padding, of weight zero."""

    x: Data
    y: Data
    weight: Data
    count: Data  # type: ignore[assignment]

    def whole(self) -> Batch:
        """All the rows as one batch."""
        return Batch(self.x, self.y, _shares(self.weight, self.count))

    def shuffle(self, key: Array) -> Array:
        """A random order with the padding last. Padding does not change the others' order."""
        position = jnp.arange(len(self.weight))
        draws = sampling.uniform(key, position.shape)
        return jnp.argsort(jnp.where(position < self.count, draws, 1))

    def take(self, index: Array) -> Batch:
        """The rows at these positions, as a batch."""
        x, y, weight = jax.tree.map(lambda a: take_rows(a, index), (self.x, self.y, self.weight))
        real_rows = (index < self.count).sum()
        return Batch(x, y, _shares(weight, real_rows))

    def padded(self, length: int) -> "Rows":
        """These rows, with the last repeated at no weight until there are `length`."""
        rows = len(self.weight)
        if length == rows:
            return self
        index = np.minimum(np.arange(length), rows - 1)
        x, y = jax.tree.map(lambda array: array[index], (self.x, self.y))
        widths = [(0, length - rows)] + [(0, 0)] * (self.weight.ndim - 1)
        return Rows(x, y, np.pad(self.weight, widths), self.count)

    def split(self, size: int) -> list["Rows"]:
        """Batches of `size` rows, in order."""
        batches = []
        for first in range(0, len(self.weight), size):
            cut = operator.itemgetter(slice(first, first + size))
            x, y, weight = jax.tree.map(cut, (self.x, self.y, self.weight))
            batches.append(Rows(x, y, weight, np.int32(len(weight))))
        return batches


def take_rows(array: Array, index: Array) -> Array:
    """`array[index]`. On explicit axes every device gets all these rows, for the loop to split."""
    if not meshes.is_explicit(array):
        return array[index]
    other_axes = jax.typeof(array).sharding.spec[1:]
    return array.at[index].get(out_sharding=PartitionSpec(None, *other_axes))


def first_rows(data: Data, count: int | None) -> Data:
    """The first `count` rows, or all for None. They come to the host if they are sharded."""

    def cut(array: Array | np.ndarray) -> Array | np.ndarray:
        if count is None or count >= len(array):
            return array
        return (np.asarray(array) if meshes.is_explicit(array) else array)[:count]  # type: ignore[arg-type]

    return jax.tree.map(cut, data)


def _shares(weight: Array, rows: Array | np.int32 | int) -> Array:
    """A row's weight counts against the number of rows, and a token's against all the tokens'."""
    if weight.ndim == 1:
        return weight / rows
    total = weight.sum()
    return weight / (total + (total == 0))  # A batch may have no token that counts.


def padded_length(rows: int, batch_size: int | None) -> int:
    """Fills the last batch, which saves compiling a second step for it."""
    if batch_size is None or batch_size >= rows:
        return rows
    return math.ceil(rows / batch_size) * batch_size


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def as_arrays(values: Data, name: str, missing: bool = False) -> Data:
    """Finite numeric arrays, from an array, a nested list, a data frame or a pytree of them.

    With `missing`, they may hold NaN.
    """
    if values is None:
        return None
    if isinstance(values, np.ndarray):  # The usual case, in each step of a stream.
        return _as_array(values, name, missing)
    return jax.tree.map(
        lambda leaf: _as_array(leaf, name, missing),
        values,
        is_leaf=lambda node: isinstance(node, list),
    )


def _as_array(values: object, name: str, missing: bool) -> Array | np.ndarray:
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    kind = array.dtype.kind  # NumPy does not know bfloat16 as a number.
    if kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.number):
        raise ValueError(f"{name} must be numeric, not {array.dtype}. Encode text as integers.")
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(f"{name} has no rows.")
    if kind in "biu":
        return array
    library = array.__array_namespace__()  # An array on a device is checked there.
    allowed = ~library.isinf(array) if missing else library.isfinite(array)
    if not allowed.all():
        row = int(np.argwhere(~np.asarray(allowed))[0, 0])
        raise ValueError(f"{name} holds NaN or infinity, first in row {row}. Fill or drop it.")
    return array


def weighted_rows(x: Data, y: Data = None, weight: Data = None, *, missing: bool = False) -> Rows:
    """Checked arrays, with the weights as they were given."""
    x = as_arrays(x, "x", missing)
    y = as_arrays(y, "y")
    weight = as_arrays(weight, "sample_weight")
    lengths = [len(leaf) for leaf in jax.tree.leaves((x, y, weight))]
    if len(set(lengths)) != 1:
        raise ValueError(f"x, y and any weights must have equally many rows, not {lengths}.")
    weight = np.ones(lengths[0]) if weight is None else np.asarray(weight, float)
    fits_targets = weight.ndim == 1 or weight.shape == getattr(y, "shape", ())[: weight.ndim]
    if not fits_targets or weight.min() < 0:
        raise ValueError("sample_weight needs one number >= 0 for each row, or for each target.")
    return Rows(x, y, weight, np.int32(lengths[0]))


def make_rows(
    x: Data, y: Data = None, sample_weight: Data = None, *, missing: bool = False
) -> Rows:
    """A whole data set, with weights of mean one."""
    rows = weighted_rows(x, y, sample_weight, missing=missing)
    if not rows.weight.any():
        raise ValueError("sample_weight is zero everywhere.")
    return rows._replace(weight=(rows.weight / rows.weight.mean()).astype(np.float32))
