"""Cross-validation splits that keep related rows together."""

import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

Split = tuple[np.ndarray, np.ndarray]
_MOST_CONTRADICTED = 0.25  # Of the rows.
_WARNINGS = threading.Lock()  # Warning filters are global, and two threads may make folds.


def _equal_rows(arrays: Sequence[Any]) -> np.ndarray:
    rows = [np.asarray(array).reshape(len(array), -1) + 0 for array in arrays]  # -0.0 becomes 0.0.
    keys = [b"".join(part.tobytes() for part in parts) for parts in zip(*rows, strict=True)]
    return pd.factorize(np.array(keys, object))[0]


def copies(inputs: Sequence[Any], targets: Sequence[Any]) -> np.ndarray:
    """A number for each row, equal for rows that are copies of each other.

    Where equal inputs often have different targets, as with a few yes-or-no columns, equal rows
    are separate observations. Holding them out together would leave only their contradictions to
    train on.
    """
    same_inputs, same_rows = _equal_rows(inputs), _equal_rows([*inputs, *targets])
    outcomes = np.bincount(same_inputs[np.unique(same_rows, return_index=True)[1]])
    natural = np.mean(outcomes[same_inputs] > 1) > _MOST_CONTRADICTED
    return np.arange(len(same_rows)) if natural else same_rows


def _group_codes(groups: Any, rows: int) -> np.ndarray:
    if np.shape(groups) != (rows,):
        raise ValueError(f"groups needs one label for each of the {rows} rows.")
    codes = pd.factorize(np.asarray(groups, object))[0]
    if (codes < 0).any():
        raise ValueError(f"groups has no label for row {int(np.argmin(codes))}.")
    return codes


def bind(duplicates: np.ndarray, groups: Any = None) -> np.ndarray:
    """Numbers the units that no split may cut: groups, joined wherever they share a duplicate."""
    if groups is None:
        return duplicates
    from scipy.sparse import coo_array, csgraph

    codes = _group_codes(groups, len(duplicates))
    size = codes.max() + duplicates.max() + 2
    links = coo_array((np.ones(len(codes)), (codes, duplicates + codes.max() + 1)), (size, size))
    return csgraph.connected_components(links, directed=False)[1][codes]


def make_folds(units: np.ndarray, labels: np.ndarray | None, folds: int, seed: int) -> list[Split]:
    """Shuffled folds, stratified by `labels` if given, that keep each unit on one side."""
    from sklearn import model_selection  # A second to import, so only when it is needed.

    _, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    if not 2 <= folds <= len(first):
        raise ValueError(
            f"Cannot make {folds} folds from {len(first)} distinct rows or groups. "
            "There must be at least 2 folds, and no more than that."
        )
    if labels is not None:
        labels = np.unique(labels, return_inverse=True)[1].reshape(-1)
    options = {"n_splits": folds, "shuffle": True, "random_state": seed % 2**32}
    fold_of = np.empty(len(first), int)
    with _WARNINGS, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        if labels is None or np.bincount(labels[first]).max() < folds:
            parts = model_selection.KFold(**options).split(first)
        elif (labels[first][unit_of] == labels).all():
            parts = model_selection.StratifiedKFold(**options).split(first, labels[first])
        else:
            by_row = model_selection.StratifiedGroupKFold(**options).split(labels, labels, unit_of)
            parts = [(None, unit_of[held]) for _, held in by_row]
            if not all(len(held) for _, held in parts):
                parts = model_selection.KFold(**options).split(first)
        for fold, (_, held) in enumerate(parts):
            fold_of[held] = fold
    row_fold = fold_of[unit_of]
    return [(np.flatnonzero(row_fold != f), np.flatnonzero(row_fold == f)) for f in range(folds)]


def check_splits(splits: Iterable[Any], rows: int, groups: Any = None) -> list[Split]:
    """The user's own `(train, validation)` pairs as row numbers, refusing any that leak."""
    every = np.arange(rows)
    codes = every if groups is None else _group_codes(groups, rows)
    checked = []
    for index, split in enumerate(splits):
        if any(len(part) == 0 for part in split):
            raise ValueError(f"Fold {index} has no training rows or no validation rows.")
        try:
            train, held = (every[np.asarray(part)] for part in split)
        except IndexError as error:
            raise ValueError(f"Fold {index} does not index {rows} rows: {error}.") from None
        if np.intersect1d(codes[train], codes[held]).size:
            kind = "rows" if groups is None else "groups"
            raise ValueError(f"Fold {index} has the same {kind} in training and validation.")
        checked.append((train, held))
    if not checked:
        raise ValueError("folds is empty.")
    return checked
