"""A first guess at each column's relevance, from nearest neighbours.

A network that starts with all columns alike may never find two that matter only together. Nearest
neighbours see such pairs, so the columns are weighted to make a row's neighbours share its target,
as in neighbourhood components analysis (Goldberger and others, 2004).
"""

import numpy as np

_STEPS, _RATE, _SHARPNESS = 8, 0.8, 3.0


def pilot_relevance(pieces: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """From rows x columns x pieces, and rows x outputs, to shares that sum to one."""
    rows, columns, each = pieces.shape
    flat = pieces.reshape(rows, -1).astype(np.float32, copy=False)
    squares = flat**2
    centred = (targets - targets.mean(0)).astype(np.float32)
    agreement = centred @ centred.T
    log_weights = np.zeros(columns, np.float32)
    steps = _STEPS if rows > 2 else 0
    for _ in range(steps):
        scaled = flat * np.repeat(np.sqrt(_softmax(log_weights)), each)
        neighbours = _neighbours(scaled)
        pull = agreement - (neighbours * agreement).sum(1, keepdims=True)
        pull *= neighbours
        # -Σ pull[i, k] (x[i] - x[k])², using that each row of `pull` sums to zero.
        slopes = 2 * np.einsum("ij,ij->j", flat, pull @ flat) - pull.sum(0) @ squares
        slopes = slopes.reshape(columns, each).sum(1)
        typical_slope = np.sqrt(np.mean(slopes**2)) + 1e-20
        log_weights += _RATE * np.clip(slopes / typical_slope, -2, 2)
    # The square root of the weights is a gentle start, and the rounds do the rest.
    return _softmax(log_weights / 2).astype(float)


def _neighbours(x: np.ndarray) -> np.ndarray:
    """Rows x rows: each row's chances of taking each other row as its neighbour."""
    # -distance², up to a constant in each row. Working in place spares large allocations.
    closeness = x @ x.T
    squared_lengths = closeness.diagonal().copy()
    closeness *= 2
    closeness -= squared_lengths
    closeness *= _SHARPNESS / (closeness.std(1, keepdims=True) + 1e-20)
    np.fill_diagonal(closeness, -np.inf)
    return _softmax(closeness)


def _softmax(values: np.ndarray) -> np.ndarray:
    odds = values - values.max(-1, keepdims=True)
    np.maximum(odds, -40, out=odds)  # Subnormals are slow.
    np.exp(odds, out=odds)
    odds /= odds.sum(-1, keepdims=True)
    return odds
