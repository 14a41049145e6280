"""Notices when the table given to a model is not of the kind that it learnt from."""

import numpy as np

from whiteout_jax.data.cells import Table
from whiteout_jax.data.faults import Fault, listed
from whiteout_jax.data.features import Column, Features

_FEWEST_ROWS = 20  # Fewer may be unusual by chance.


def compare_with_training(features: Features, table: Table) -> tuple[list[Fault], list[str]]:
    """Returns the measurements that cannot be what they were, and notes on unseen categories."""
    faults, notes = [], []
    for (name, column), values in zip(features.columns.items(), features.read(table), strict=True):
        if column.kind in ("number", "date"):
            cause = _mismatch(column, values)
            if cause:
                faults.append(Fault(f"Column {name!r} {cause}."))
        elif np.isnan(values).any():
            cells = table.cells(table.find(name))
            unseen = cells.labels()[np.isnan(values) & ~cells.gaps[cells.codes]]
            if len(unseen):
                notes.append(
                    f"Column {name!r} has an unseen category in {len(unseen):,} of "
                    f"{len(values):,} rows: {listed(list(dict.fromkeys(unseen)))}."
                )
    return faults, notes


def _mismatch(column: Column, values: np.ndarray) -> str | None:
    """Why these cannot be values of the training column, or None if they can."""
    if len(values) < _FEWEST_ROWS:
        return None
    low, high = column.low, column.high
    known = values[~np.isnan(values)]
    if low is None or high is None or low == high:  # The model cannot have used a constant.
        return None
    if not len(known):
        chance_of_all_blank = column.blank ** len(values)
        if chance_of_all_blank > 1e-3:
            return None
        return "is blank in every row, which it was not in training"
    known = known[known != 0]  # Zero is the same in any unit.
    are_years = min(low, known.min(initial=low)) >= 1900 and known.max(initial=high) <= 2100
    if column.kind == "date" or are_years or 2 * len(known) < _FEWEST_ROWS:
        return None
    distance_outside = np.maximum(low - known, known - high)
    if np.mean(distance_outside > 0) < 0.9:
        return None
    # Kilograms for grams are all near zero, which may be less than one range away.
    if np.median(distance_outside) > high - low or 0 < np.median(known) < low / 5:
        return (
            f"runs from {known.min():.6g} to {known.max():.6g}, but in training from {low:.6g} to "
            f"{high:.6g}, so its unit may have changed"
        )
    return None
