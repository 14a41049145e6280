"""The formulas that `adaptive_rounds` and the recipe for tables share."""

import math

import numpy as np

from whiteout_jax.train.batches import Batch
from whiteout_jax.tuning import trees


def reweigh(relevance: np.ndarray, strength: float) -> tuple[np.ndarray, float]:
    """Each input's scale, and the variance of the noise that is added after scaling.

    Where all are equally relevant, the scales are 1 and the variance is `strength`. As relevance
    gathers on k of p inputs, their noise relative to their signal falls as √(k / p).
    """
    share = relevance / relevance.sum()
    relevant_inputs = 1 / (share**2).sum()
    return np.sqrt(len(share) * share), float(strength * np.sqrt(len(share) / relevant_inputs))


def spread_rows(batch: Batch, most: int) -> Batch:
    """At most `most` rows, evenly spaced, since rows may be sorted by their class."""
    step = math.ceil(len(batch.weight) / most)
    return trees.take(batch, slice(None, None, step))
