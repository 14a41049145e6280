"""Reads the column to predict, as classes or as a quantity."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from whiteout_jax.data import limits
from whiteout_jax.data.cells import Cells, Table
from whiteout_jax.data.columns import (
    holds_numbers,
    require_no_errors,
    require_one_spelling,
)
from whiteout_jax.data.faults import refusal
from whiteout_jax.data.values import MISSING

Task = Literal["classification", "regression"]
_MOST_NUMBERED_CLASSES = 20


def read_target(
    table: Table, position: int, task: Task | None, as_written: bool
) -> tuple[np.ndarray, Task]:
    """Each row's quantity or label, which is NaN or None where it is missing, and the task."""
    numbers = _as_numbers(table, position, task, as_written)
    if numbers is not None:
        if np.isnan(numbers).all():
            raise refusal(f"Column {table.names[position]!r} has no values to learn.")
        if task == "regression" or (task is None and not _are_classes(table, position, numbers)):
            return numbers, "regression"
    labels = _class_labels(table.cells(position), as_written, numbers)
    require_classes(len(set(labels) - {None}))
    return labels, "classification"


def _as_numbers(
    table: Table, position: int, task: Task | None, as_written: bool
) -> np.ndarray | None:
    """The target as numbers, or None if it is text."""
    is_text = as_written or table.padded[position] or table.is_categorical(position)
    if is_text and task != "regression":
        return None
    if table.plain[position]:
        return table.numbers[position].copy()
    cells = table.cells(position)
    if task == "regression" or holds_numbers(cells, as_target=True):
        return cells.numbers()[0]
    return None


def _are_classes(table: Table, position: int, numbers: np.ndarray) -> bool:
    """Whether a target's numbers are the names of classes, and no quantity."""
    known = numbers[~np.isnan(numbers)]
    count = len(pd.unique(known))
    if count <= 2:
        return True
    if count > min(_MOST_NUMBERED_CLASSES, len(known) / 4):
        return False
    if not (known % 1).any():
        return True
    spellings = (~table.cells(position).gaps).sum()
    return bool(spellings > count)  # 1.1 beside 1.10 shows that they are labels.


def _class_labels(cells: Cells, as_written: bool, numbers: np.ndarray | None) -> np.ndarray:
    if numbers is not None:
        words = cells.words
        if not (numbers % 1 > 0).any():  # pandas writes the class 1 as 1.0 in a column with gaps.
            words = [re.sub(r"[.,]0+$", "", word) for word in words]
        numbered = np.array(words, object)[cells.codes]
        numbered[np.isnan(numbers)] = None
        return numbered
    unknown = {""} if as_written else MISSING
    labels = [None if word.casefold() in unknown else word for word in cells.words]
    if not as_written:
        require_no_errors(cells)
        require_one_spelling(cells.name, sorted(filter(None, labels)))
    return np.array(labels, object)[cells.codes]


def require_classes(count: int) -> None:
    if count < 2:
        raise refusal(
            "The target has only one class, so there is nothing to learn. Check its column."
        )
    if count > limits.MOST_CLASSES:
        raise refusal(f"The target has {count} classes, and the limit is {limits.MOST_CLASSES}.")
