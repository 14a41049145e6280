"""Standardising, fitted on training rows."""

from typing import NamedTuple

import numpy as np


class Scaler(NamedTuple):
    """Centres and scales each column in float64. A missing value becomes the column's mean.

    A column that is constant or empty in training becomes zero, whatever it holds later.

    Attributes:
        centre: Each column's mean.
        gain: One over each column's standard deviation, or zero.
    """

    centre: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, weight: np.ndarray | None = None) -> "Scaler":
        """Measures the columns of `x`, in which each row counts by its `weight`."""
        x = np.asarray(x, np.float64)
        present = ~np.isnan(x)
        share = present.astype(np.float64)  # Of each value in its column's mean.
        if weight is not None:
            share *= np.expand_dims(weight, tuple(range(1, x.ndim)))
        share /= np.maximum(share.sum(0), 1e-300)
        # Measured from one of its own values, a constant column has a spread of exactly zero.
        first_present = present.argmax(0, keepdims=True)
        origin = np.nan_to_num(np.take_along_axis(x, first_present, 0)[0])
        centre = origin + (share * np.where(present, x - origin, 0)).sum(0)
        spread = np.sqrt((share * np.where(present, x - centre, 0) ** 2).sum(0))
        varies = spread > 1e-13 * np.abs(centre)  # Not by rounding alone.
        return cls(centre, np.divide(1, spread, out=np.zeros_like(spread), where=varies))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        scaled = (np.asarray(x, np.float64) - self.centre) * self.gain
        return np.where(np.isnan(scaled), 0, scaled)
