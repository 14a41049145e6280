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
    def fit(cls, x: np.ndarray) -> "Scaler":
        x = np.asarray(x, np.float64)
        present = ~np.isnan(x)
        count = np.maximum(present.sum(0), 1)
        centre = np.where(present, x, 0).sum(0) / count
        spread = np.sqrt(np.where(present, (x - centre) ** 2, 0).sum(0) / count)
        varies = spread > 1e-13 * np.abs(centre)  # Not by rounding alone.
        return cls(centre, np.divide(1, spread, out=np.zeros_like(spread), where=varies))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        scaled = (np.asarray(x, np.float64) - self.centre) * self.gain
        return np.where(np.isnan(scaled), 0, scaled).astype(np.float32)
