"""Opens workbooks and Parquet files, which can unpack to far more than their size."""

import functools
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from whiteout_jax.data import limits
from whiteout_jax.data.faults import listed, refusal, remedy
from whiteout_jax.data.grids import TEXT, CellGrid, has_room, too_long, too_many_bytes

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData
    from python_calamine import CalamineSheet, CalamineWorkbook


def sheet_grid(path: Path, sheet: str | None, skip_rows: int, most_rows: int) -> CellGrid:
    """Reads a workbook's sheet. Hidden sheets are read only when they are asked for."""
    import python_calamine as calamine

    try:
        _require_small_sheets(path, most_rows)
        book = calamine.load_workbook(path)

        @functools.lru_cache(1)  # Most workbooks have one sheet, which is then parsed once.
        def load(name: str) -> "CalamineSheet":
            return book.get_sheet_by_name(name, load_merged_cells=False)

        chosen = load(_choose_sheet(path, book, sheet, load))
        last_row, last_column = chosen.end or (0, 0)
        if not has_room(last_row + 1, last_column + 1, most_rows):
            raise _too_far(path, last_row + 1, last_column + 1, most_rows)
        rows = chosen.to_python(skip_empty_area=False, preserve_errors=True)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a readable workbook: {error}") from None
    return _as_grid(rows, skip_rows)


def _choose_sheet(
    path: Path, book: "CalamineWorkbook", asked: str | None, load: Callable[[str], "CalamineSheet"]
) -> str:
    """The sheet that was asked for by name or number, or else the only one with cells in it."""
    from python_calamine import SheetVisibleEnum

    if asked is not None:
        names = {str(number): name for number, name in enumerate(book.sheet_names, 1)}
        names.update({name.casefold(): name for name in book.sheet_names})
        if str(asked).casefold() in names:
            return names[str(asked).casefold()]
    areas = {}
    for about in book.sheets_metadata:
        if about.visible == SheetVisibleEnum.Visible:
            areas[about.name] = load(about.name).height * load(about.name).width
    filled = [name for name, area in areas.items() if area]
    filled.sort(key=lambda name: -areas[name])
    if asked is not None or len(filled) > 1:
        cause = f"{path} has the sheets {listed(filled, 20)}. Choose one."
        raise refusal(cause, *(remedy(sheet=name) for name in filled[:3]))
    return filled[0] if filled else book.sheet_names[0]


def _as_grid(rows: Sequence[Sequence[object]], skip_rows: int) -> CellGrid:
    from python_calamine import CellError

    kept = {}
    for number, row in enumerate(rows, 1):
        if number > skip_rows and row.count("") < len(row):
            kept[number] = row
    native = np.array(list(kept.values()), object).T
    cells = native.ravel()
    text = np.full(len(cells), "", object)
    for position in np.flatnonzero(cells != "").tolist():
        cell = cells[position]
        if isinstance(cell, str):
            cells[position] = text[position] = cell.strip()
        elif isinstance(cell, CellError):
            cells[position] = text[position] = cell.value
        else:
            text[position] = "0"
    return CellGrid(
        pa.chunked_array([text], TEXT),
        rows=np.array(list(kept), int),
        widths=np.full(len(kept), len(native)),
        native=cells.reshape(native.shape),
    )


def _too_far(path: Path, rows: int, columns: int, most_rows: int) -> ValueError:
    found = f"A sheet of {path} reaches row {rows:,} and column {columns:,}"
    return limits.too_large(f"{found}, perhaps through one stray cell", most_rows)


def _require_small_sheets(path: Path, most_rows: int) -> None:
    """Calamine makes room for the whole rectangle around a sheet's cells, so look at it first."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > 2 * limits.MOST_BYTES:
            raise too_many_bytes(path, 2 * limits.MOST_BYTES)
        for name in archive.namelist():
            if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                continue
            with archive.open(name) as part:
                stated = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', part.read(4096))
            if stated and int(stated[2]) * _column_number(stated[1]) <= limits.MOST_CELLS:
                continue
            # The stated size counts cells that are only formatted, which take no room.
            last_row, letters = b"0", set()
            for cell in re.finditer(rb'<c r="([A-Z]+)(\d+)"[^>/]*><[vif]', archive.read(name)):
                letters.add(cell[1])
                last_row = cell[2]
            columns = max(map(_column_number, letters), default=0)
            if int(last_row) * columns > limits.MOST_CELLS:
                raise _too_far(path, int(last_row), columns, most_rows)


def _column_number(letters: bytes) -> int:
    """1 for the column A, 26 for Z, 27 for AA, and so on."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def parquet_frame(path: Path, most_rows: int) -> pd.DataFrame:
    """Reads Parquet, which stores a repeated value once. Text is measured before it is expanded."""
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(path)
        _require_small_parquet(path, metadata, most_rows)
        schema = metadata.schema.to_arrow_schema()
        text_types = (pa.string(), TEXT, pa.binary(), pa.large_binary())
        text_columns = [field.name for field in schema if field.type in text_types]
        with parquet.ParquetFile(path, read_dictionary=text_columns) as file:
            table = file.read()
        _require_short_text(path, [table[name] for name in text_columns])
        return table.cast(schema).replace_schema_metadata(table.schema.metadata).to_pandas()
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


def _require_small_parquet(path: Path, metadata: "FileMetaData", most_rows: int) -> None:
    limits.require_size(metadata.num_rows, metadata.num_columns, most_rows)
    values = size = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            values += chunk.num_values
            size += chunk.total_uncompressed_size
    if values > limits.MOST_CELLS:
        raise limits.too_large(f"{path} holds {values:,} values", most_rows)
    if size > limits.MOST_BYTES:
        raise too_many_bytes(path)


def _require_short_text(path: Path, columns: Sequence[pa.ChunkedArray]) -> None:
    """Checks the size that dictionary-encoded columns will have as plain text."""
    size = 0
    for column in columns:
        parts = []
        for chunk in column.chunks:
            parts.append(pc.binary_length(chunk.dictionary).take(chunk.indices).cast(pa.int64()))
        lengths = pa.chunked_array(parts, pa.int64())
        first_long = pc.index(pc.greater(lengths, limits.MOST_CHARACTERS), True).as_py()
        if first_long >= 0:
            raise too_long(path, first_long + 1)
        size += pc.sum(lengths).as_py() or 0
        if size > limits.MOST_BYTES:
            raise too_many_bytes(path)
