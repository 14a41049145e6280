"""Cross-validation splits that keep related rows together."""

import threading
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

Split = tuple[np.ndarray, np.ndarray]
_MANY = 0.25  # A share of the rows.
_FIRST_COLUMNS = 4  # In most tables of measurements, these already tell all the rows apart.
_BLOCK = 2**15  # Cells that are hashed at a time, within the cache.
_WARNINGS = threading.Lock()  # Warning filters are global, and two threads may make folds.


def row_order(matrix: np.ndarray) -> np.ndarray:
    """An order of a C-ordered matrix's rows that depends on their values alone."""
    rows_as_bytes = matrix.view(f"V{matrix[0].nbytes}")[:, 0]
    return np.argsort(rows_as_bytes, kind="stable")


def _equal_rows(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers the distinct rows as they first appear. A hash of 64 bits tells them apart."""
    rng = np.random.default_rng(0)
    hashes = np.zeros(len(matrices[0]), np.uint64)
    for matrix in matrices:
        # A random odd factor for each column makes the order of a row's cells count.
        factors = rng.integers(2**64, size=matrix.shape[1], dtype=np.uint64) | np.uint64(1)
        step = 1 + _BLOCK // (1 + matrix.shape[1])
        for start in range(0, len(matrix), step):
            block = matrix[start : start + step] + 0  # Adding zero turns -0.0 into 0.0.
            mixed = pd.util.hash_array(block.ravel().view(f"u{block.itemsize}"))
            hashes[start : start + step] += mixed.reshape(block.shape) @ factors
    return pd.factorize(hashes)[0]


def _chance_of_equal(parts: Sequence[np.ndarray], counts: np.ndarray) -> float:
    """How likely two different rows are to agree on some columns. It is never quite zero."""
    weights = counts / counts.mean()
    totals = np.bincount(_equal_rows(parts), weights)
    pairs_with_itself = weights @ weights
    agreeing_pairs = totals @ totals - pairs_with_itself
    all_pairs = weights.sum() ** 2 - pairs_with_itself
    return float((agreeing_pairs + 2) / (all_pairs + 2))


def _as_matrices(arrays: Sequence[ArrayLike]) -> list[np.ndarray]:
    return [array.reshape(len(array), -1) for array in map(np.asarray, arrays)]


def copies(inputs: Sequence[ArrayLike], targets: Sequence[ArrayLike]) -> np.ndarray:
    """A number for each row, equal for rows that are copies of each other.

    Equal rows are separate observations where many of them would arise by chance, as with a few
    yes-or-no columns. Holding those out together would test on patterns that were never seen.
    """
    x, y = _as_matrices(inputs), _as_matrices(targets)
    rows = len(x[0])
    all_separate = np.arange(rows)
    if _equal_rows([x[0][:, :_FIRST_COLUMNS]]).max() == rows - 1:  # The rest need not be read.
        return all_separate
    same_inputs = _equal_rows(x)
    if same_inputs.max() == rows - 1:
        return all_separate

    same_rows = _equal_rows([same_inputs[:, None], *y])
    _, distinct_rows = np.unique(same_rows, return_index=True)
    targets_of_inputs = np.bincount(same_inputs[distinct_rows])
    if np.mean(targets_of_inputs[same_inputs] > 1) > _MANY:  # A copy would have the same target.
        return all_separate
    share_repeated = np.mean(np.bincount(same_rows)[same_rows] > 1)
    if share_repeated <= _MANY:
        return same_rows

    # Copying makes no two different rows agree, so the halves of the columns show what chance does.
    _, first, counts = np.unique(same_inputs, return_index=True, return_counts=True)
    left = _chance_of_equal([matrix[first, : matrix.shape[1] // 2] for matrix in x], counts)
    right = _chance_of_equal([matrix[first, matrix.shape[1] // 2 :] for matrix in x], counts)
    share_by_chance = rows * left * right
    return all_separate if share_by_chance > share_repeated / 3 else same_rows


def _group_codes(groups: ArrayLike, rows: int) -> np.ndarray:
    if np.shape(groups) != (rows,):
        raise ValueError(f"groups needs one label for each of the {rows} rows.")
    codes = pd.factorize(np.asarray(groups, object))[0]
    if (codes < 0).any():
        raise ValueError(f"groups has no label for row {int(np.argmin(codes))}.")
    return codes


def join_groups(duplicates: np.ndarray, groups: ArrayLike | None = None) -> np.ndarray:
    """Numbers the units that no split may cut: groups, joined wherever they share a duplicate."""
    if groups is None:
        return duplicates
    from scipy.sparse import coo_array, csgraph

    codes = _group_codes(groups, len(duplicates))
    # In this graph each row is an edge, from its group's node to the node of its duplicates.
    duplicate_nodes = codes.max() + 1 + duplicates
    size = duplicate_nodes.max() + 1
    edges = coo_array((np.ones(len(codes)), (codes, duplicate_nodes)), (size, size))
    _, component_of = csgraph.connected_components(edges, directed=False)
    return component_of[codes]


def make_folds(units: np.ndarray, labels: np.ndarray | None, folds: int, seed: int) -> list[Split]:
    """Shuffled folds, stratified by `labels` if given, that keep each unit on one side."""
    _, first_rows, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    if not 2 <= folds <= len(first_rows):
        raise ValueError(
            f"Cannot make {folds} folds from {len(first_rows)} distinct rows or groups. "
            "There must be at least 2 folds, and no more than that."
        )
    if labels is not None:
        labels = np.unique(labels, return_inverse=True)[1].reshape(-1)
    with _WARNINGS, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        held_out = _held_out_units(first_rows, unit_of_row, labels, folds, seed)
    splits = []
    for held in held_out:
        is_held = np.isin(unit_of_row, held)
        splits.append((np.flatnonzero(~is_held), np.flatnonzero(is_held)))
    return splits


def _held_out_units(
    first_rows: np.ndarray,
    unit_of_row: np.ndarray,
    labels: np.ndarray | None,
    folds: int,
    seed: int,
) -> list[np.ndarray]:
    """The units that each fold holds out, from the scikit-learn splitter that suits the labels."""
    from sklearn import model_selection  # A second to import, so only when it is needed.

    options = {"n_splits": folds, "shuffle": True, "random_state": seed % 2**32}
    if labels is not None and np.bincount(labels[first_rows]).max() >= folds:
        unit_labels = labels[first_rows]
        if (unit_labels[unit_of_row] == labels).all():  # Each unit has a single label.
            splits = model_selection.StratifiedKFold(**options).split(first_rows, unit_labels)
            return [held for _, held in splits]
        splits = model_selection.StratifiedGroupKFold(**options).split(labels, labels, unit_of_row)
        held_out = [unit_of_row[held] for _, held in splits]
        if all(map(len, held_out)):  # With few groups, this splitter may leave a fold empty.
            return held_out
    return [held for _, held in model_selection.KFold(**options).split(first_rows)]


def check_splits(
    splits: Iterable[Sequence[np.ndarray]], rows: int, groups: ArrayLike | None = None
) -> list[Split]:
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
