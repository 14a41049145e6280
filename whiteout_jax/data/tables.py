"""Reads a table as people save it, or says what is wrong with it."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from whiteout_jax.data.cells import GROUPED, as_text

MOST_BYTES = 200 * 2**20
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DIALECT_SAMPLE = 10_000
_COMMA_DECIMAL = re.compile(r"[+-]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][+-]?\d+)?")
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Format:
    """How to read a file. What is None is inferred, where that is safe.

    Attributes:
        sheet: A workbook's sheet, by name or by number from 1.
        header: Whether the first row names the columns. If not, they are "1", "2", and so on.
        decimal: The decimal mark.
        skip_rows: Rows to skip at the top.
        encoding: Of a text file.
        missing: More words that mean a missing value.
        usual_decimal: The mark in related files. If it is a comma, 1.250 is ambiguous.
    """

    sheet: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    skip_rows: int = 0
    encoding: str = "utf-8-sig"
    missing: Sequence[str] = ()
    usual_decimal: str = "."

    def __post_init__(self) -> None:
        if isinstance(self.missing, str):
            object.__setattr__(self, "missing", (self.missing,))
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")


def _text_rows(path: Path, form: Format) -> list[list[Any]]:
    import clevercsv

    try:
        text = path.read_text(form.encoding)
        if "\0" in text:  # As in UTF-16 with no byte-order mark.
            raise UnicodeError
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path} is not {form.encoding.removesuffix('-sig')} text. Save it as UTF-8, or name "
            "its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    body = "".join(text.splitlines(True)[form.skip_rows :]) if form.skip_rows else text
    sample = body[:_DIALECT_SAMPLE]
    dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    if dialect is None and body.strip():
        raise ValueError(f"Cannot tell what separates the columns of {path}. Save it as CSV.")
    separator = dialect.delimiter if dialect and dialect.delimiter else ","
    rows: list[list[Any]] = [[]] * form.skip_rows
    try:
        rows.extend(
            csv.reader(io.StringIO(body), delimiter=separator, strict=True, skipinitialspace=True)
        )
    except csv.Error as error:
        raise ValueError(
            f"{path}: row {len(rows) + 1} has a stray or open quote: {error}."
        ) from None
    return rows


def _sheet_rows(path: Path, form: Format) -> list[list[Any]]:
    import python_calamine

    try:
        book = python_calamine.load_workbook(path)
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} is not a readable workbook: {error}") from None
    sheets = {n: book.get_sheet_by_name(n).to_python(False) for n in book.sheet_names}
    filled = [name for name, rows in sheets.items() if rows]
    names = {str(i + 1): n for i, n in enumerate(sheets)} | {n.casefold(): n for n in sheets}
    chosen = names.get(form.sheet.casefold()) if form.sheet else None
    if chosen is None and (form.sheet or len(filled) > 1):
        raise ValueError(f"{path} has the sheets {filled}. Choose one with --sheet.")
    rows = sheets[chosen or filled[0]] if filled else []
    return [[] if number < form.skip_rows else row for number, row in enumerate(rows)]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[\d.,]*\d[\d.,]*([eE][+-]?\d+)?", cell))


def _sums_up(frame: pd.DataFrame) -> bool:
    """Whether the last row holds a column's sum or mean, or a formula for it."""
    text = frame.astype(str)
    numbers = text.replace(",", ".", regex=True).apply(pd.to_numeric, errors="coerce")
    above, last = numbers.iloc[:-1], numbers.iloc[-1]
    matches = np.isclose(last, above.sum(), 5e-3) | np.isclose(last, above.mean(), 5e-3)
    return bool((matches & (above.nunique() > 1)).any() or text.iloc[-1].str.startswith("=").any())


def _frame(
    path: Path, rows: list[list[Any]], form: Format, expected: Sequence[str]
) -> pd.DataFrame:
    """Cells under their column names, indexed by their row numbers in the file."""
    cells = ([c.strip() if isinstance(c, str) else c for c in row] for row in rows)
    kept = {n: row for n, row in enumerate(cells, 1) if row.count("") < len(row)}
    filled = {n: len(row) - row.count("") for n, row in kept.items()}
    usual = int(np.median(list(filled.values()) or [0]))
    for number in list(kept)[:-1]:  # A title has a cell or two, in a table of many.
        is_title = filled[number] <= max(1, usual // 4) < usual - (len(kept[number]) == 2)
        if not is_title or _is_number(as_text(kept[number][0])):
            break
        del kept[number]
    if not kept:
        raise ValueError(f"{path} is empty.")
    (top, first), last = next(iter(kept.items())), max(kept)
    for number, row in kept.items():
        shorter, longer = sorted((row, first), key=len)
        if len(row) < len(first) - (first[-1] == "") or any(longer[len(shorter) :]):
            raise ValueError(
                f"{path}: row {number} has {len(row)} cells, but row {top} has {len(first)}. Mend "
                "that row, or pass over a title with --skip-rows."
            )
    frame = pd.DataFrame(list(kept.values()), list(kept), dtype=object).fillna("")
    if _SUMMARY.fullmatch(as_text(frame.iloc[-1, 0])) and _sums_up(frame):
        raise ValueError(f"{path}: row {last} is a summary of the rows above it. Delete it.")
    if form.header is False:
        return frame.set_axis([str(column + 1) for column in range(frame.shape[1])], axis=1)
    frame = frame.loc[:, (frame.to_numpy() != "").any(0)]
    names = [as_text(cell) for cell in frame.iloc[0]]
    words = {name.casefold() for name in names if not _is_number(name)}
    named = words & {name.casefold() for name in expected}
    if form.header is None and not named and 2 * sum(map(_is_number, names)) >= len(names):
        raise ValueError(
            f"{path}: row {top} is mostly numbers. Pass --no-header if it is data (the columns are "
            f"then 1 to {len(names)}), or --header if it names the columns."
        )
    names[0] = names[0] or "index"  # As pandas and R leave it.
    if "" in names:
        raise ValueError(
            f"{path}: column {names.index('') + 1} has no name in row {top}. Name it, or pass over "
            "a title with --skip-rows."
        )
    if len(frame) == 1:
        raise ValueError(f"{path} has a header and no rows.")
    return frame.iloc[1:].set_axis(names, axis=1)


def _decimal_mark(frame: pd.DataFrame, usual: str) -> str:
    cells = [cell for cell in frame.to_numpy().ravel() if isinstance(cell, str) and "," in cell]
    commas = [cell for cell in cells if _COMMA_DECIMAL.fullmatch(cell)]
    if not commas and usual == ".":
        return "."
    texts = (cell for cell in frame.to_numpy().ravel() if isinstance(cell, str) and "." in cell)
    points = [cell for cell in texts if "," not in cell and _is_number(cell)]
    pointed = next(iter(points), None)
    if not commas:
        if points and all(re.fullmatch(GROUPED["."], cell) for cell in points):
            raise ValueError(
                f"The point in {pointed!r} may mark decimals or thousands. Pass --decimal."
            )
        return "."
    if pointed or all(re.fullmatch(GROUPED[","], cell) for cell in commas):
        raise ValueError(
            f"The comma in {commas[0]!r} may mark decimals or thousands"
            + (f", as the table also holds {pointed!r}" if pointed else "")
            + ". Say which with --decimal , or --decimal ."
        )
    return ","


def read_table(
    path: str | Path, form: Format | None = None, expected: Sequence[str] = ()
) -> pd.DataFrame:
    """Reads CSV, TSV, a workbook or Parquet. `Problem.from_table` then types the columns.

    Args:
        path: The file.
        form: What is known of its format.
        expected: Names that, if found in the first row, show that it is a header.
    """
    path, form = Path(path), form or Format()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ValueError(f"{path} has {size >> 20} MiB, and the limit is {MOST_BYTES >> 20} MiB.")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        frame = pd.read_parquet(path).rename(columns=as_text)
        frame = frame.reset_index() if any(frame.index.names) else frame
        frame.index = pd.RangeIndex(1, len(frame) + 1)
    else:
        rows = (_sheet_rows if suffix in _WORKBOOKS else _text_rows)(path, form)
        frame = _frame(path, rows, form, expected)
    if (twice := frame.columns[frame.columns.duplicated()]).size:
        raise ValueError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    frame.attrs = {
        "decimal": form.decimal or _decimal_mark(frame, form.usual_decimal),
        "missing": tuple(form.missing),
    }
    return frame
