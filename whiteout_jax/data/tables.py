"""Reads a table as people save it, or says what is wrong with it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from whiteout_jax.data import layout, limits
from whiteout_jax.data.binary_files import parquet_frame, sheet_grid
from whiteout_jax.data.cells import transposed
from whiteout_jax.data.decimals import decimal_mark
from whiteout_jax.data.faults import refusal, remedy
from whiteout_jax.data.grids import CellGrid
from whiteout_jax.data.text_files import text_grid
from whiteout_jax.data.values import as_text, is_number

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclasses.dataclass(frozen=True)
class Format:
    """How to read a file. An option that is None is inferred, where that is safe.

    Attributes:
        sheet: A workbook's sheet, by name or by number from 1.
        header: Whether the first row names the columns. If not, they are "1", "2", and so on.
        decimal: The decimal mark.
        skip_rows: Rows to skip at the top.
        encoding: The encoding of a text file.
        missing: More words that mean a missing value.
        usual_decimal: The mark in related files. A file that is not clearly otherwise is refused,
            rather than read with the other mark.
        transpose: Whether the file has a row for each feature and a column for each sample.
        day_first: Whether 01/02/2024 is in February.

    Examples:
        >>> Format(sheet="Results", decimal=",", missing="n.d.").missing
        ('n.d.',)
    """

    sheet: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    skip_rows: int = 0
    encoding: str = "utf-8-sig"
    missing: Sequence[str] = ()
    usual_decimal: str | None = None
    transpose: bool = False
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(self.missing, str):
            object.__setattr__(self, "missing", (self.missing,))
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.skip_rows < 0:
            raise ValueError(f"Cannot skip {self.skip_rows} rows.")


def read_table(
    path: str | Path,
    form: Format | None = None,
    expected: Sequence[str] = (),
    *,
    most_rows: int = limits.MOST_ROWS_READ,
) -> pd.DataFrame:
    """Reads CSV, TSV, a workbook or Parquet. `Problem.from_table` then types the columns.

    A text file's cells stay text, so that a label like 007 keeps its spelling. The index holds
    each row's number in the file.

    Args:
        path: The file. A text file whose name ends in .gz is unpacked.
        form: What is known of its format.
        expected: Names that, if found in the first row, show that it is a header.
        most_rows: A file with more rows is refused without being read to its end.

    Returns:
        A data frame of rows x columns, without any title, row of units or totals. Its `attrs`
        hold the decimal mark and the other conventions that typing the columns needs.

    Raises:
        ValueError: If the file can be read in two ways, is damaged, or is past a limit.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "agents.csv")
        ...     _ = path.write_text("agent;height\\n007;1,83\\n")
        ...     read_table(path).to_dict("index")
        {2: {'agent': '007', 'height': '1,83'}}
    """
    path, form = Path(path), form or Format()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    size = path.stat().st_size
    if size > limits.MOST_BYTES:
        most = limits.MOST_BYTES >> 20
        raise ValueError(f"{path} has {size >> 20} MiB, and the limit is {most} MiB.")
    mark: str | None = form.decimal
    notes: list[str] = []
    if path.suffix.lower() in (".parquet", ".pq"):
        frame = _from_parquet(parquet_frame(path, most_rows), form)
    else:
        grid = _read_grid(path, form, most_rows)
        mark = mark or decimal_mark(grid, form.usual_decimal)
        frame, notes = _from_grid(path, grid, form, expected, mark or ".", most_rows)
    attrs = {"decimal": mark, "missing": form.missing, "day_first": form.day_first, "notes": notes}
    # pandas copies these for every column that it hands out, so they hold only what is unusual.
    frame.attrs = {name: value for name, value in attrs.items() if value not in (None, (), [])}
    return frame


def _read_grid(path: Path, form: Format, most_rows: int) -> CellGrid:
    """The cells of a workbook or a text file, from the header on, with a row for each sample."""
    if path.suffix.lower() in _WORKBOOKS:
        grid = sheet_grid(path, form.sheet, form.skip_rows, most_rows)
    else:
        most_columns = most_rows if form.transpose else limits.MOST_COLUMNS
        grid = text_grid(path, form.encoding, form.skip_rows, most_rows, most_columns)
    grid = layout.without_title(path, grid)
    if form.transpose:
        layout.require_equal_rows(path, grid, len(grid.rows))
        grid = layout.without_title(path, grid.transposed())
    return grid


def _from_parquet(frame: pd.DataFrame, form: Format) -> pd.DataFrame:
    if any(frame.index.names):
        frame = frame.reset_index()
    if form.transpose:
        first = frame.columns[0]
        frame = frame.set_index(first).T.rename_axis(first).infer_objects().reset_index()
    return frame.rename(columns=as_text).set_axis(pd.RangeIndex(1, len(frame) + 1))


def _from_grid(
    path: Path, grid: CellGrid, form: Format, expected: Sequence[str], mark: str, most_rows: int
) -> tuple[pd.DataFrame, list[str]]:
    """The rows of data as a frame, and notes on the rows that were left out."""
    notes = []
    has_header = form.header is not False
    start = 1 if has_header else 0
    if has_header and layout.has_units(grid):
        notes.append(f"Row {grid.rows[1]} holds units, and was left out.")
        start += 1
    stop = layout.footer_start(path, grid, start, mark)
    if stop < len(grid.rows):
        notes.append(
            f"From row {grid.rows[stop]} on are totals, means or notes. They were left out."
        )
    layout.require_equal_rows(path, grid, stop)
    if has_header:
        columns = np.flatnonzero(grid.filled[:, :stop].any(1))
        names = _column_names(path, grid, columns, form, expected)
    else:
        columns = np.arange(grid.widths[0])
        names = [str(column + 1) for column in columns]
    if start >= stop:
        raise ValueError(f"{path} has a header and no rows.")
    limits.require_size(stop - start, len(columns), most_rows)
    frame = grid.frame(columns.tolist(), start, stop)
    frame.index, frame.columns = pd.Index(grid.rows[start:stop]), pd.Index(names)
    return frame, notes


def _column_names(
    path: Path, grid: CellGrid, columns: np.ndarray, form: Format, expected: Sequence[str]
) -> list[str]:
    header, header_number = grid.row(0), int(grid.rows[0])
    names = [as_text(header[column]) for column in columns.tolist()]
    wanted = {name.casefold() for name in expected if not is_number(name)}
    if form.header is None and not any(name.casefold() in wanted for name in names):
        if wanted and not form.transpose:
            _require_not_in_column(path, grid.column(columns[0], 1), wanted)
        sample = names[:: len(names) // 100 + 1]
        if 2 * sum(map(is_number, sample)) >= len(sample):
            raise refusal(
                f"{path}: row {header_number} is mostly numbers.",
                remedy(f"if it is data (the columns are then 1 to {len(names)})", header=False),
                remedy("if it names the columns", header=True),
            )
    if not names[0]:  # As pandas and R leave it.
        names[0] = "Unnamed: 0" if "index" in names else "index"
    if "" in names:
        column = columns[names.index("")]
        first_filled = grid.filled[column].argmax()
        remedies = []
        if grid.filled[column, 1]:
            remedies.append(remedy("if the table starts lower", skip_rows=header_number))
        raise refusal(
            f"{path}: column {column + 1} has no name in row {header_number}, but has a value in "
            f"row {grid.rows[first_filled]}. Name it, or clear it.",
            *remedies,
        )
    return names


def _require_not_in_column(path: Path, first_column: list[object], names: set[str]) -> None:
    """Refuses a table that has the expected names down its side, and so is transposed."""
    found = names & {as_text(cell).casefold() for cell in first_column}
    if found:
        raise transposed(f"{path} has {min(found)!r} in its first column, not in its header")
