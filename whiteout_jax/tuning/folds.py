"""Cuts a table into folds, and finds the lengths to pad them to."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data
from whiteout_jax.data import folds as folding
from whiteout_jax.data.scaling import Scaler
from whiteout_jax.train.batches import Rows, make_rows, padded_length
from whiteout_jax.tuning.fits import Fold

Splits = Iterable[Sequence[np.ndarray]]  # Pairs of row numbers to train and to validate on.
# A fold is padded by at most this part of its rows to share another's program. Scoring runs
# once, so its rows may be padded much further.
_TRAINING_SLACK, _VALIDATION_SLACK = 0.25, 2


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn splitter, such as `GroupKFold`."""

    def split(self, x: Data, y: Data, groups: ArrayLike | None, /) -> Splits: ...


Folds: TypeAlias = int | Splitter | Splits


def standardized(train: Rows) -> Callable[[Rows], Rows]:
    """The transform that centres and scales inputs by these training rows."""
    if not isinstance(train.x, np.ndarray):
        raise ValueError("standardize needs x to be a single array, not a pytree or a stream.")
    scaler = Scaler.fit(train.x)
    return lambda rows: rows._replace(x=scaler(rows.x).astype(np.float32))


def host_rows(*arrays: Data, missing: bool) -> Rows:
    """Checked NumPy arrays. `missing` allows NaN in the inputs, which standardising will fill."""
    # A kept model's scaling is fitted when it is asked for, so those rows must be our own.
    return jax.tree.map(np.array if missing else np.asarray, make_rows(*arrays, missing=missing))


def held_out_fold(train: Rows, validation: Rows) -> Fold:
    """The single fold of a sweep that was given its validation rows."""
    try:
        train, validation = _like_weights(train, validation), _like_weights(validation, train)
        x, y, weight = jax.tree.map(lambda a, b: np.concatenate([a, b]), train[:3], validation[:3])
    except ValueError as error:
        raise ValueError(f"validation must be shaped like x and y: {error}") from None
    every, rows = np.arange(len(weight)), int(train.count)
    return Fold(Rows(x, y, weight, len(every)), every[:rows], every[rows:])


def split_table(
    table: Rows, folds: Folds, groups: ArrayLike | None, stratify: bool, seed: int
) -> list[Fold]:
    """The folds that `sweep`'s argument of that name asks for."""
    if isinstance(folds, int | np.integer):
        duplicates = folding.copies(jax.tree.leaves(table.x), jax.tree.leaves(table.y))
        units = folding.join_groups(duplicates, groups)
        splits = folding.make_folds(units, _classes(table) if stratify else None, int(folds), seed)
    else:
        own = folds.split(table.x, table.y, groups) if isinstance(folds, Splitter) else folds
        splits = folding.check_splits(own, int(table.count), groups)
    return [Fold(table, train, validation) for train, validation in splits]


def _classes(table: Rows) -> np.ndarray | None:
    """Each row's class, or None if a row has several, as a sequence of tokens does."""
    labels = table.y.reshape(int(table.count), -1)
    if labels.shape[1] == 1:
        return labels
    is_one_hot = table.y.ndim == 2 and np.allclose(labels.sum(1), 1)
    return labels.argmax(1) if is_one_hot else None


def _like_weights(rows: Rows, other: Rows) -> Rows:
    """Spreads a weight for each row over its tokens, if the other rows have a mask."""
    if rows.weight.ndim >= other.weight.ndim:
        return rows
    shape = (len(rows.weight), *other.weight.shape[1:])
    return rows._replace(weight=np.broadcast_to(rows.weight.T, shape[::-1]).T)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _level(sizes: Sequence[int], slack: float) -> list[int]:
    """Raises each size to the largest that is within `slack` of it, so that few are left."""
    raised, ceiling = {}, max(sizes, default=0)
    for size in sorted(set(sizes), reverse=True):
        if ceiling > size * (1 + slack):
            ceiling = size
        raised[size] = ceiling
    return [raised[size] for size in sizes]


def common_lengths(
    folds: Sequence[Fold], batch_size: int | None, multiple: int
) -> list[tuple[int, int]]:
    """Lengths to pad the folds to, which keep each fold's number of steps."""
    sizes = [len(fold.train) for fold in folds]
    train = []
    for size, level in zip(sizes, _level(sizes, _TRAINING_SLACK), strict=True):
        if batch_size is None:
            train.append(round_up(level, multiple))
        elif batch_size < size:
            train.append(padded_length(size, batch_size))
        else:  # It must remain a single batch.
            train.append(min(round_up(level, multiple), batch_size))
    held_out = [round_up(len(fold.validation), multiple) for fold in folds]
    return list(zip(train, _level(held_out, _VALIDATION_SLACK), strict=True))
