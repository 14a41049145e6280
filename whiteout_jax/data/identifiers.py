"""Recognises columns that only tell the rows apart, by their names and their values."""

import re

import numpy as np

from whiteout_jax.data.cells import Cells
from whiteout_jax.data.features import Column

FEW = 10  # Below this many distinct values, a column is never taken to identify its rows.

_SUBJECT_NAME = re.compile(
    r"(subj|subject|patient|participant|person|donor|speaker|sample)"
    r"[\W_]*(id|no|nr|nbr|num|number|idx|index|code|name)?\.?",
    re.IGNORECASE,
)
_IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|identifier)|id[\W_].*|index|name|row|unnamed: 0)|.*[a-z](ID|Id)"
)
_TIME_NAME = re.compile(r"(.*[\W_])?(age|year|month|week|day|hour|time)s?([\W_].*)?", re.IGNORECASE)


def named_as_identifier(name: str) -> bool:
    return bool(_SUBJECT_NAME.fullmatch(name) or _IDENTIFIER_NAME.fullmatch(name))


def mostly_distinct(cells: Cells) -> bool:
    """Whether few rows share a value, as in a column of names or of free text."""
    counts = cells.counts[~cells.gaps]
    if len(counts) == len(cells.codes) > 3:  # Every row has a value of its own.
        return True
    return bool(len(counts) >= FEW and 2 * len(counts) > counts.sum())


def is_identifier(cells: Cells, column: Column, values: np.ndarray) -> bool:
    """Whether a column identifies its rows, given its type and the values read with that type."""
    if column.kind == "category":
        return mostly_distinct(cells) or _is_identifier_by_name(cells.name, cells.counts)
    if column.kind != "number" or column.unit or (values % 1 > 0).any():
        return False
    span = (column.high or 0) - (column.low or 0)
    return is_numeric_identifier(cells.name, values, span)


def _is_identifier_by_name(name: str, counts: np.ndarray) -> bool:
    if _SUBJECT_NAME.fullmatch(name):
        return True
    # A few values that repeat under a name like store_id are categories all the same.
    are_categories = len(counts) < FEW and counts.sum() >= 2 * len(counts)
    return bool(_IDENTIFIER_NAME.fullmatch(name)) and not are_categories


def is_numeric_identifier(name: str, numbers: np.ndarray, span: float) -> bool:
    """Whether whole numbers identify their rows: by their name, or by counting the rows off."""
    is_named = named_as_identifier(name)
    may_count_rows = 0.8 * len(numbers) <= span < 1.5 * len(numbers)
    if not is_named and not may_count_rows:
        return False
    distinct, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if is_named:
        return _is_identifier_by_name(name, counts)
    if len(distinct) < max(FEW, 0.9 * len(numbers)):
        return False
    if counts.max() > 1 and np.mean(np.diff(numbers) > 0) < 0.9:  # Ranks, with ties.
        return False
    first, last = distinct[0], distinct[-1]
    may_be_ages = first > 2 and last <= 120
    may_be_years = first >= 1500 and last <= 2200
    return not (first < 0 or may_be_ages or may_be_years or _TIME_NAME.fullmatch(name))
