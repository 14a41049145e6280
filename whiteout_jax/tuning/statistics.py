"""Standard errors, and paired comparisons of methods that share their folds or seeds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:  # A study uses only `paired`, and should not wait for xarray.
    import xarray as xr


def repeats(scores: xr.DataArray) -> xr.DataArray:
    """Scores along a "repeat" axis: the folds' means over seeds, or with one fold the seeds."""
    folds = [dim for dim in ("dataset", "fold") if dim in scores.dims]
    if any(scores.sizes[dim] > 1 for dim in folds):
        return scores.mean("seed", skipna=False).stack(repeat=folds, create_index=False)
    return scores.stack(repeat=[*folds, "seed"], create_index=False)


def mean_and_error(repeated: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Over the "repeat" axis. A single repeat has no standard error, so that is NaN."""
    count = repeated.sizes["repeat"]
    mean = repeated.mean("repeat", skipna=False)
    if count == 1:
        return mean, mean * np.nan
    return mean, repeated.std("repeat", ddof=1, skipna=False) / np.sqrt(count)


def paired(gains: pd.DataFrame, held_out_ratio: float, level: float) -> pd.DataFrame:
    """Tests each column of per-fold differences, with Holm's adjustment across the columns.

    Folds share training rows, so the variance is widened by Nadeau and Bengio's factor,
    1 + folds x (test rows / training rows). Each interval has the level of its step in Holm's test.

    Args:
        gains: Folds x comparisons.
        held_out_ratio: Test rows over training rows, or 0 for independent repetitions.
        level: The chance of any false rejection.

    Returns:
        A row for each comparison: its mean "difference", "low", "high" and adjusted "p".
    """
    from scipy import stats  # Slow to import, and a plain sweep does not need it.

    count, mean = gains.count(), gains.mean()
    error = (gains.var() * (1 / count + held_out_ratio)) ** 0.5
    t = mean.abs() / (error + 1e-12)
    p = pd.Series(2 * stats.t.sf(t, count - 1), mean.index).fillna(1)
    p = p.sort_values(kind="stable")
    remaining = pd.Series(np.arange(len(p), 0, -1), p.index)  # The tests left at each step.
    adjusted = (p * remaining).cummax().clip(upper=1)[mean.index]
    # Holm's test ends at its first failure, so the later intervals keep that step's level.
    steps = remaining[mean.index].clip(lower=(adjusted >= level).sum())
    half = error * stats.t.isf(level / 2 / steps, count - 1)
    return pd.DataFrame(
        {"difference": mean, "low": mean - half, "high": mean + half, "p": adjusted}
    )
