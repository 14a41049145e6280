"""Finds the columns that would let a test row's target be looked up among the training rows.

Such a column has many values that repeat. Rows that share one have the same target, far beyond
chance, although rows with neighbouring values do not. It names groups, such as the animals that
were measured, or it was derived from the target. A measurement that truly predicts is different:
its neighbouring values predict alike.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import rel_entr

from whiteout_jax.data.cells import are_whole
from whiteout_jax.data.identifiers import FEW

# Each is a share of how often the targets of two rows would differ by chance.
_ALIKE = 0.35  # Rows of one group differ at most this often,
_UNRELATED = 0.5  # and rows with neighbouring values at least this often.
# What looks like a measurement must do more. An engine's size nearly tells where a car was made.
_NEARLY_EQUAL = 0.025
# Many labels with few rows to each are likelier subjects than categories, so they need do less.
_SOMEWHAT_ALIKE, _MANY_LABELS = 0.7, 20
_FALSE_ALARMS = 0.01  # For a whole table.
_MOST_PAIRS = 5  # As evidence, one value counts for at most this many pairs of rows.
_BINS, _FAR = 20, 5  # Two quantities differ if a quarter of the rows lie between them.
_SAMPLE = 4000  # Rows that a quick test reads.
_MOST_MEASUREMENTS = 9  # Other columns that are examined for signs of the same groups.


class Outcome(NamedTuple):
    """The target, reduced to a few levels.

    Attributes:
        codes: Each row's class, or its bin of a quantity.
        differ: Levels x levels, true for the pairs that count as different.
        is_quantity: Whether the levels are bins.
    """

    codes: np.ndarray
    differ: np.ndarray
    is_quantity: bool

    @classmethod
    def of(cls, values: np.ndarray, *, is_quantity: bool) -> "Outcome":
        codes = pd.factorize(values)[0]
        count = codes.max() + 1
        if not is_quantity or count <= 2:
            return cls(codes, ~np.eye(count, dtype=bool), is_quantity=False)
        ranks = pd.Series(values).rank().to_numpy() - 1
        bin_of_row = (ranks * _BINS // len(values)).astype(int)
        bins = np.arange(_BINS)
        return cls(bin_of_row, abs(bins - bins[:, None]) > _FAR, is_quantity=True)


class Repeats(NamedTuple):
    """How often the outcomes of two rows differ, among a column's repeated values.

    Attributes:
        within: For rows that share a value.
        beside: For rows with neighbouring values.
        chance: For any two rows.
        values: How many values repeat.
        pairs: How many independent pairs `within` rests on.
    """

    within: float
    beside: float
    chance: float
    values: int
    pairs: int

    def determine_target(self, tests: int, share: float = _ALIKE) -> bool:
        """Whether rows that share a value differ less than `share` times as often as by chance.

        The significance comes from Chernoff's bound, with Bonferroni's correction for `tests`.
        """
        divergence = rel_entr([self.within, 1 - self.within], [self.chance, 1 - self.chance]).sum()
        is_significant = self.pairs * divergence > np.log(tests / _FALSE_ALARMS)
        return bool(self.within < share * self.chance and is_significant)

    def neighbours_differ(self, outcome: Outcome) -> bool:
        """Whether neighbouring values say little of each other's outcomes."""
        # A measurement that predicts through thresholds changes the outcome only a few times.
        thresholds = 2 if outcome.is_quantity else len(outcome.differ)
        changes = self.beside * (self.values - 1)
        is_jagged = changes > thresholds + 0.5 or self.values <= thresholds
        return self.beside >= _UNRELATED * self.chance and is_jagged


def measure_repeats(
    values: np.ndarray, outcome: Outcome, units: np.ndarray, least: int = FEW
) -> Repeats | None:
    """Measures one column, if at least `least` values repeat and they cover most of the rows."""
    rows = np.flatnonzero(~np.isnan(values))
    _, codes = np.unique(values[rows], return_inverse=True)
    # Rows of one unit that share a value count once, since no split parts them.
    _, counted = np.unique(codes * (units.max() + 1) + units[rows], return_index=True)
    sizes = np.bincount(codes[counted])
    repeated = sizes > 1
    if repeated.sum() < least or 2 * repeated[codes].sum() <= len(values):
        return None

    levels = len(outcome.differ)
    cells = codes[counted] * levels + outcome.codes[rows[counted]]
    counts = np.bincount(cells, minlength=len(sizes) * levels).reshape(-1, levels)
    sizes = sizes[repeated]
    shares = counts[repeated] / sizes[:, None]  # Values x levels: the outcomes of each value.
    differing = shares @ outcome.differ  # The share of a value's rows that differ from a level.
    # Every value weighs the same, or one common value, such as zero, would decide.
    return Repeats(
        within=np.mean((differing * shares).sum(1) * sizes / (sizes - 1)),
        beside=np.mean((differing[:-1] * shares[1:]).sum(1)),
        chance=differing.mean(0) @ shares.mean(0),
        values=len(sizes),
        pairs=np.minimum(sizes - 1, _MOST_PAIRS).sum(),
    )


def screen(values: np.ndarray, outcome: Outcome) -> np.ndarray:
    """The columns that deserve a closer look, going by a sample of the rows."""
    rows = np.random.default_rng(0).permutation(values.shape[1])[:_SAMPLE]
    blocks = np.array_split(values, 1 + len(values) * len(rows) // 500_000)  # To save memory.
    found = [_repeats_look_alike(block[:, rows], outcome.codes[rows], outcome) for block in blocks]
    return np.flatnonzero(np.concatenate(found))


def _repeats_look_alike(sample: np.ndarray, codes: np.ndarray, outcome: Outcome) -> np.ndarray:
    """For each column: whether, once it is sorted, equal neighbours have alike outcomes."""
    order = np.argsort(sample, 1)
    values, outcomes = np.take_along_axis(sample, order, 1), codes[order]
    same_value = values[:, 1:] == values[:, :-1]
    differ = outcome.differ[outcomes[:, 1:], outcomes[:, :-1]]
    pairs = same_value.sum(1)
    within = (differ & same_value).sum(1) / np.maximum(pairs, 1)
    beside = (differ & ~same_value).sum(1) / np.maximum((~same_value).sum(1), 1)
    shares = np.bincount(codes, minlength=len(outcome.differ)) / len(codes)
    chance = shares @ outcome.differ @ shares
    # Fractions are measurements, which only their neighbours can give away.
    baseline = np.where(are_whole(sample), chance, beside)
    return (pairs >= FEW) & (within < _SOMEWHAT_ALIKE * baseline)


def leaking_columns(
    values: np.ndarray,
    is_quantity: np.ndarray,
    outcome: Outcome,
    units: Callable[[], np.ndarray],
    among: np.ndarray,
) -> Iterator[int]:
    """Yields the columns that are groups or leaks.

    Args:
        values: Columns x rows of quantities and of codes for labels.
        is_quantity: Which columns are quantities. Labels have no neighbours.
        outcome: The target.
        units: Gives numbers that are equal for rows that no split parts anyway.
        among: The columns to test.
    """
    for column in among:
        found = measure_repeats(values[column], outcome, units())
        if found is None:
            continue
        if not is_quantity[column]:
            are_small_groups = found.values > max(_MANY_LABELS, values.shape[1] / FEW)
            share = _SOMEWHAT_ALIKE if are_small_groups else _ALIKE
            if found.determine_target(len(values), share):
                yield column
            continue
        share = _ALIKE if _looks_assigned(values[column]) else _NEARLY_EQUAL
        if not found.determine_target(len(values), share):
            continue
        if found.neighbours_differ(outcome) or _groups_most_measurements(
            column, values, is_quantity, units()
        ):
            yield column


def _groups_most_measurements(
    column: int, values: np.ndarray, is_quantity: np.ndarray, units: np.ndarray
) -> bool:
    """Animals 1 to 15 may be the controls. Their other measurements still give them away."""
    if (values[column] % 1 > 0).any():
        return False
    others = [other for other in np.flatnonzero(is_quantity) if other != column]
    others = others[:: len(others) // _MOST_MEASUREMENTS + 1]
    rows = np.argsort(values[column])[:_SAMPLE]
    grouped = 0
    for other in others:
        grouped += _groups_measurement(values[column, rows], values[other, rows], units[rows])
    return 2 * grouped > len(others)


def _looks_assigned(values: np.ndarray) -> bool:
    """Whether the values are about equally common, as the groups of a study are."""
    sizes = np.unique(values[~np.isnan(values)], return_counts=True)[1]
    return bool(sizes.std() < sizes.mean() / 2)


def _groups_measurement(values: np.ndarray, measurement: np.ndarray, units: np.ndarray) -> bool:
    """Whether a measurement is alike within each value, and unlike between neighbouring values."""
    known = ~np.isnan(measurement)
    if not known.any():
        return False
    outcome = Outcome.of(measurement[known], is_quantity=True)
    found = measure_repeats(values[known], outcome, units[known])
    return bool(found and found.within < found.beside / 2 and found.neighbours_differ(outcome))
