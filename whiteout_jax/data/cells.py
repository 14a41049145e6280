"""Types a column's cells as numbers or as labels."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
_MISSING_NUMBER = ("-", "--", ".", "none")  # In a text column these can be labels.
GROUPED = {mark: rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+" for mark in ",."}
_DRESSED_NUMBER = r"[^\w\s]{0,2}\s?\d[\d\s.,'’]*\s?[^\w\s]?"


def as_text(cell: Any) -> str:
    """A cell as a label. A whole number reads the same from a workbook and from text."""
    whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell)) if whole else " ".join(unicodedata.normalize("NFC", str(cell)).split())


def to_labels(column: pd.Series, *, as_written: bool = False) -> pd.Series:
    """The cells as text, with None where they are missing. `as_written` keeps words like NA."""
    usual = ("",) if as_written else _MISSING
    absent = {*usual, *(word.casefold() for word in column.attrs.get("missing", ()))}
    texts = (as_text(cell) for cell in column.astype(object).where(column.notna(), ""))
    labels = [None if text.casefold() in absent else text for text in texts]
    return pd.Series(labels, column.index, object, column.name)


def to_numbers(column: pd.Series, *, required: bool = False) -> np.ndarray | None:
    """The cells as floats with NaN where they are missing, or None for a column of text."""
    mark, plain = column.attrs.get("decimal", "."), not column.attrs.get("missing")
    values = None
    if plain and (mark == "." or column.dtype != object) and column.dtype.kind in "fiubO":
        try:
            cells = column.to_numpy(na_value=np.nan)
            if cells.dtype != object or "_" not in "".join(map(str, cells)):  # float("1_2") is 12.
                values = cells.astype(float)
        except (TypeError, ValueError):
            pass
    if isinstance(column.dtype, pd.CategoricalDtype) and not required:
        return None
    if values is None and (values := _parse(column, mark, required)) is None:
        return None
    if np.isinf(values).any():
        row = column.index[np.isinf(values).argmax()]
        raise ValueError(f"Column {column.name!r} is infinity in row {row}. Mend or blank it.")
    return values


def _parse(column: pd.Series, mark: str, required: bool) -> np.ndarray | None:
    other = "." if mark == "," else ","
    thousands = re.compile(rf"{GROUPED[other]}(\{mark}\d+)?")

    def parse(cell: Any, text: str | None) -> float | None:
        if text is None or text.casefold() in _MISSING_NUMBER:
            return np.nan
        if isinstance(cell, int | float):
            return float(cell)
        text = text.replace("−", "-")
        text = text.replace(other, "") if thousands.fullmatch(text) else text
        try:
            return None if other in text or "_" in text else float(text.replace(mark, "."))
        except ValueError:
            return None

    labels = to_labels(column)
    parsed = list(map(parse, column, labels))
    strays = labels[[value is None for value in parsed]]
    if strays.empty:
        codes = [parse(word, word) for word in column.attrs.get("missing", ())]  # Such as -999.
        values = np.array(parsed, float)
        return np.where(np.isin(values, np.array(codes, float)), np.nan, values)
    numbers = sum(value is not None and not np.isnan(value) for value in parsed)
    dressed = strays.str.fullmatch(_DRESSED_NUMBER).sum()
    if required or 2 * (numbers + dressed) > numbers + len(strays):
        raise ValueError(
            f"Column {column.name!r} holds numbers, but row {strays.index[0]} has "
            f"{strays.iloc[0]!r}. Mend it, or pass --missing WORD"
            + ("." if required else ", --categorical COLUMN or --ignore COLUMN.")
        )
    return None
