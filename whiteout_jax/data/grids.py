"""A file's cells, before anything is known of what they mean."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from whiteout_jax.data import limits

MARGIN = 100  # Rows and columns past a limit, for a title, a header, a footer or row names.
TEXT = pa.large_string()


@dataclasses.dataclass(frozen=True)
class CellGrid:
    """A rectangle of cells, as they stand in a file.

    Attributes:
        text: All cells in one array, column after column, with no space around a cell.
        rows: Each row's number in the file.
        widths: How many cells each row had, before it was padded.
        separator: What stands between the cells of a text file.
        native: A workbook's own values, columns x rows. In `text`, any but a string is "0".
    """

    text: pa.ChunkedArray
    rows: np.ndarray
    widths: np.ndarray
    separator: str = ""
    native: np.ndarray | None = None

    @functools.cached_property
    def filled(self) -> np.ndarray:
        """Columns x rows, true where a cell is not empty."""
        filled = pc.not_equal(self.text, "").to_numpy(zero_copy_only=False)
        return filled.reshape(-1, len(self.rows))

    def row(self, position: int) -> list[object]:
        if self.native is not None:
            return self.native[:, position].tolist()
        cells = range(position, len(self.text), len(self.rows))
        return [self.text[cell].as_py() for cell in cells]

    def column(self, position: int, start: int = 0, stop: int | None = None) -> list[object]:
        if self.native is not None:
            return self.native[position, start:stop].tolist()
        return self.column_text(position)[start:stop].to_pylist()

    def column_text(self, position: int) -> pa.ChunkedArray:
        return self.text.slice(position * len(self.rows), len(self.rows))

    def frame(self, columns: list[int], start: int, stop: int) -> pd.DataFrame:
        """Part of the grid, with no names yet. A workbook's numbers stay numbers."""
        if self.native is None:
            arrays = {}
            for position, column in enumerate(columns):
                arrays[position] = pd.arrays.ArrowStringArray(self.column_text(column)[start:stop])
            return pd.DataFrame(arrays, copy=False)
        cells = self.native[columns, start:stop]
        cells[~self.filled[columns, start:stop]] = None
        return pd.DataFrame(cells.T).infer_objects()

    def only(self, rows: np.ndarray) -> "CellGrid":
        """The grid with just the rows for which the mask `rows` is true."""
        if rows.all():
            return self
        text = self.text.filter(np.tile(rows, len(self.filled)))
        native = None if self.native is None else self.native[:, rows]
        return CellGrid(text, self.rows[rows], self.widths[rows], self.separator, native)

    def transposed(self) -> "CellGrid":
        width, height = self.filled.shape
        row_after_row = np.arange(width * height).reshape(width, height).T.ravel()
        text = self.text.take(row_after_row)
        native = None if self.native is None else self.native.T
        return CellGrid(
            text, np.arange(1, width + 1), np.full(width, height), self.separator, native
        )


def has_room(rows: int, columns: int, most_rows: int) -> bool:
    """A loose check, as the table may yet lose a title or be transposed."""
    area = (rows - min(MARGIN, rows // 10)) * (columns - 2)
    return max(rows, columns) <= most_rows + MARGIN and area <= limits.MOST_CELLS


def require_room(path: Path, rows: int, columns: int, most_rows: int) -> None:
    if not has_room(rows, columns, most_rows):
        found = f"{path} reaches at least row {rows:,} and column {columns:,}"
        raise limits.too_large(found, most_rows)


def too_many_bytes(path: Path, most: int = limits.MOST_BYTES) -> ValueError:
    return ValueError(f"{path} unpacks to more than the limit of {most >> 20} MiB.")


def too_long(path: Path, row: int) -> ValueError:
    return ValueError(
        f"{path}: row {row} is too long. The limits are {limits.MOST_CHARACTERS:,} characters in a "
        f"cell and {limits.MOST_LINE_BYTES >> 20} MiB in a row. Look for a quote that is left open."
    )
