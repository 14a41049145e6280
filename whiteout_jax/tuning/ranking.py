"""The one way that settings are put in order, in sweeps and in studies."""

import numpy as np

_PLACES = 6  # Means of equal accuracies differ by rounding, and must still tie.


def best_first(shortfall: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """The positions of some settings, from the least shortfall. The loss breaks ties.

    Args:
        shortfall: Each setting's score, negated if more of it is better. NaN comes last.
        loss: Each setting's loss. Where that ties too, the earlier setting comes first.

    Examples:
        >>> accuracy, loss = np.array([0.8, np.nan, 0.9, 0.9]), np.array([0.1, 0.1, 0.4, 0.3])
        >>> best_first(-accuracy, loss).tolist()
        [3, 2, 0, 1]
    """
    return np.lexsort((loss.round(_PLACES), shortfall.round(_PLACES)))
