"""Data that arrive a batch at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np

from whiteout_jax.aliases import Data
from whiteout_jax.train.batches import Rows, weighted_rows

# Gives the batches of an epoch. Their weights keep the scale that the user gave them.
Stream = Callable[[int], Iterable[Rows]]


def as_stream(x: Data, y: Data, passes: float) -> Stream | None:
    """The source of each epoch's batches, or None if `x` is data in memory."""
    if y is not None or hasattr(x, "__array__") or isinstance(x, Mapping | tuple):
        return None
    if isinstance(x, Iterator) and passes > 1:
        raise ValueError(
            "An iterator can be read only once. Pass a function from the epoch to its batches, "
            "or something that can be iterated again, such as a list or a data loader."
        )
    if callable(x):
        return _mapped(x, _own_rows)
    return _mapped(lambda epoch: x, _own_rows)


def validation_stream(validation: Data) -> Stream | None:
    """The source of the validation batches, or None for `(x, y)` or `(x, y, weight)`."""
    if validation is None or isinstance(validation, tuple):
        return None
    if isinstance(validation, list) and not all(map(_is_batch, validation)):
        return None
    stream = as_stream(validation, None, np.inf)
    if stream is None:
        raise ValueError("validation must be (x, y), (x, y, weight), or a stream of such batches.")
    return stream


def _is_batch(item: Data) -> bool:
    """Tells the items of `[(x, y), (x, y)]` from those of `[x, y]`. PyTorch's batches are lists."""
    if isinstance(item, list):
        if not 0 < len(item) <= 3:
            return False
        return all(isinstance(part, Mapping) or np.ndim(part) > 0 for part in item)
    return isinstance(item, tuple)


def _own_rows(item: Data) -> Rows:
    """A copy of a stream's `x`, `(x, y)` or `(x, y, weight)`.

    A loader may refill its buffer for the next batch while a step is still reading this one.
    """
    rows = weighted_rows(*item[:3]) if isinstance(item, tuple | list) else weighted_rows(item)
    x, y = jax.tree.map(_copy, (rows.x, rows.y))
    return Rows(x, y, rows.weight.astype(np.float32), rows.count)


def _copy(array: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    return array.copy() if isinstance(array, np.ndarray) else array.copy().block_until_ready()


def checked(stream: Stream, check: Callable[[Rows], None]) -> Stream:
    """The same stream, with `check` called on every batch."""

    def passed(rows: Rows) -> Rows:
        check(rows)
        return rows

    return _mapped(stream, passed)


def _mapped(source: Callable[[int], Iterable[Data]], convert: Callable[[Data], Rows]) -> Stream:
    def batches(epoch: int) -> Iterator[Rows]:
        index = -1
        for index, item in enumerate(source(epoch)):
            try:
                rows = convert(item)
            except ValueError as error:
                raise ValueError(f"In batch {index} of epoch {epoch}: {error}") from None
            yield rows
        if index < 0:
            raise ValueError(f"The stream gave no batch in epoch {epoch}.")

    return batches


def peek(stream: Stream, epoch: int = 0) -> tuple[Stream, Rows]:
    """The stream with the first batch of an epoch still in it, and that batch."""
    rest = iter(stream(epoch))
    first = next(rest)
    unread = {epoch: itertools.chain([first], rest)}

    def restored(epoch: int) -> Iterable[Rows]:
        return unread.pop(epoch) if epoch in unread else stream(epoch)

    return restored, first
