"""Each repetition's training and test rows, and the inner folds of its training rows."""

from typing import NamedTuple

import numpy as np

from whiteout_jax.data import folds
from whiteout_jax.study.experiment.schema import Protocol, Splits
from whiteout_jax.study.experiment.sources import Source
from whiteout_jax.study.nested import Partition


class Design(NamedTuple):
    """A protocol's rows, and how they are split.

    Attributes:
        source: The rows.
        partitions: One for each repetition, or under cross-validation for each of its folds.
        repetitions: The repetition that each partition belongs to.
    """

    source: Source
    partitions: list[Partition]
    repetitions: list[int]

    @property
    def overlap(self) -> float:
        """The ratio of test to training rows, or NaN where the data have their own test set."""
        if self.source.test_set_size:
            return np.nan
        return float(np.mean([len(part.test) / len(part.train) for part in self.partitions]))


class _Pool(NamedTuple):
    """What the splits are drawn from.

    Attributes:
        rows: The numbers of the rows that may be drawn.
        units: For every row outside the test set, its unit. A unit is a group, or a row with its
            duplicates, and no split may cut one.
    """

    rows: np.ndarray
    units: np.ndarray


def design(protocol: Protocol, source: Source) -> Design:
    """Draws every repetition's splits. Adding repetitions leaves the earlier ones as they were."""
    splits, search = protocol.splits, protocol.search
    _check_test_set(source, splits)
    pool = _pool(source, splits)

    partitions, repetitions = [], []
    for repetition in range(protocol.repetitions):
        rng = np.random.default_rng([protocol.seed, repetition])
        for train, test in _outer_splits(protocol, source, pool, repetition, rng):
            inner = folds.make_folds(pool.units[train], source.y[train], search.folds, _seed(rng))
            inner = [(train[fit], train[held_out]) for fit, held_out in inner[: search.folds_run]]
            partitions.append(Partition(train, test, inner))
            repetitions.append(repetition)

    if protocol.network.kind == "mlp":
        source = source._replace(x=source.x.reshape(len(source.y), -1))
    source = source._replace(notes=[*source.notes, *_notes_on_sizes(partitions, splits)])
    return Design(source, partitions, repetitions)


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def _check_test_set(source: Source, splits: Splits) -> None:
    available = source.test_set_size
    too_many = splits.test_rows is not None and splits.test_rows > available
    if available and (splits.folds or too_many):
        raise ValueError(
            f"These data have a test set of {available} rows. Give splits.train_rows, and at "
            "most that many splits.test_rows."
        )


def _pool(source: Source, splits: Splits) -> _Pool:
    size = len(source.y) - source.test_set_size
    rows = np.arange(size)
    if splits.duplicates == "apart":
        copies = rows  # Each row counts as different from all others.
    else:
        copies = folds.copies([source.x[:size]], [source.y[:size]])
    units = folds.join_groups(copies, source.groups if splits.by_group else None)
    if splits.duplicates == "drop":
        _, rows = np.unique(copies, return_index=True)
    return _Pool(rows, units)


def _outer_splits(
    protocol: Protocol, source: Source, pool: _Pool, repetition: int, rng: np.random.Generator
) -> list[folds.Split]:
    """One repetition's training and test rows: one pair, or under cross-validation several."""
    splits, rows = protocol.splits, pool.rows
    strata = source.y[rows] if splits.stratify else np.zeros_like(source.y[rows])
    if splits.folds:
        parts = folds.make_folds(pool.units[rows], strata, splits.folds, _seed(rng))
        return [(rows[train], rows[test]) for train, test in parts]

    assert splits.train_rows  # The schema requires it where there are no folds.
    test_set = len(pool.units) + np.arange(splits.test_rows or source.test_set_size)
    if protocol.data.source == "teacher":
        return [(repetition * splits.train_rows + np.arange(splits.train_rows), test_set)]

    positions = _stratified_shuffle(pool.units[rows], strata, rng)
    if source.test_set_size:
        train, _ = _hold_out(positions, splits.train_rows, test_rows=0)
        return [(rows[train], test_set)]
    train, test = _hold_out(positions, splits.train_rows, splits.test_rows)
    return [(rows[train], rows[test])]


def _stratified_shuffle(
    units: np.ndarray, strata: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A random position in [0, 1) for each row, which the rows of a unit share.

    Each class is spread evenly over the interval, so any stretch of it has the classes' shares.
    """
    _, first_rows, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    unit_strata = strata[first_rows]
    positions = np.empty(len(first_rows))
    for stratum in np.unique(unit_strata):
        members = np.flatnonzero(unit_strata == stratum)
        count = len(members)
        positions[members] = (rng.permutation(count) + rng.random(count)) / count
    return positions[unit_of_row]


def _hold_out(positions: np.ndarray, train_rows: int, test_rows: int | None) -> folds.Split:
    """Training rows from the front of a shuffle, and test rows from its back, in whole units.

    With `test_rows=None`, all the rows that are left are test rows.
    """
    needed = train_rows + (1 if test_rows is None else test_rows)
    if needed > len(positions):
        raise ValueError(f"The splits need {needed} rows, and the data have {len(positions)}.")
    ordered = np.sort(positions)
    is_train = positions <= ordered[train_rows - 1]
    is_test = ~is_train
    if test_rows:
        is_test &= positions >= ordered[-test_rows]
    if test_rows != 0 and not is_test.any():
        raise ValueError("In whole groups, no row is left to test on. Lower splits.train_rows.")
    return np.flatnonzero(is_train), np.flatnonzero(is_test)


def _notes_on_sizes(partitions: list[Partition], splits: Splits) -> list[str]:
    """A note if whole groups gave other numbers of rows than the config asked for."""
    if not splits.train_rows:
        return []
    sizes = sorted({(len(part.train), len(part.test)) for part in partitions})
    smallest, largest = sizes[0], sizes[-1]
    asked_for = (splits.train_rows, splits.test_rows or smallest[1])
    if smallest == largest == asked_for:
        return []
    return [f"In whole groups, the training and test sets had {smallest} to {largest} rows."]
