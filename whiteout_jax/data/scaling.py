"""Standardising, fitted on training rows."""

from typing import NamedTuple

import numpy as np


class Scaler(NamedTuple):
    """Centres and scales each column in float64. A missing value becomes the column's mean.

    A column that is constant or empty in training becomes zero, whatever it holds later.
    """

    centre: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, weight: np.ndarray | None = None) -> "Scaler":
        x = np.asarray(x, np.float64)
        present = ~np.isnan(x)
        share = present * (1.0 if weight is None else weight.reshape(-1, *[1] * (x.ndim - 1)))
        share /= np.maximum(share.sum(0), 1e-300)
        # Measured from one of its own values, a constant column has a spread of exactly zero.
        origin = np.nan_to_num(np.take_along_axis(x, present.argmax(0)[None], 0)[0])
        centre = origin + (share * np.where(present, x - origin, 0)).sum(0)
        spread = np.sqrt((share * np.where(present, x - centre, 0) ** 2).sum(0))
        varies = spread > 1e-13 * np.abs(centre)  # Not by rounding alone.
        return cls(centre, np.divide(1, spread, out=np.zeros_like(spread), where=varies))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        scaled = (np.asarray(x, np.float64) - self.centre) * self.gain
        return np.where(np.isnan(scaled), 0, scaled)
