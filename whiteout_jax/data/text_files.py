"""Cuts CSV and its relatives into cells."""

import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from whiteout_jax.data import limits
from whiteout_jax.data.faults import refusal, remedy
from whiteout_jax.data.grids import MARGIN, TEXT, CellGrid, require_room, too_long, too_many_bytes
from whiteout_jax.data.values import is_number

_SAMPLE_ROWS = 20  # The separator is inferred from this many rows.
_SEPARATORS = "\t;,|"  # A tie goes to the earlier one, which is rarer inside cells.
_CELLS_AT_ONCE = 100_000  # Python holds this many, and Arrow the rest in far less memory.
_WIDEST_FOR_ARROW = 500  # It has a cost in time and memory for each column.

Rows = list[list[str]]


def text_grid(
    path: Path, encoding: str, skip_rows: int, most_rows: int, most_columns: int
) -> CellGrid:
    """Reads CSV and its relatives, plain or compressed by gzip."""
    data = _read_as_utf8(path, encoding)
    _require_short_lines(path, data)
    if skip_rows:
        data = b"".join(data.split(b"\n", skip_rows)[skip_rows:])
    separator, sample = _infer_separator(path, data)
    if _has_row_names(sample):  # Their column gets an empty header.
        data = b'""' + separator.encode() + data.lstrip(b"\r\n")

    lines, separators = _count(data, "\n"), _count(data, separator)
    width = max(map(len, sample), default=1)
    if width > most_columns + MARGIN:
        raise limits.too_large(f"{path} has {width:,} columns", most_rows)
    # Empty rows do not count, and are dropped as they are read. This bounds the time for that.
    if lines > 2 * limits.MOST_ROWS_READ or separators > 2 * limits.MOST_CELLS:
        found = f"{path} has {lines:,} lines and {separators:,} separators"
        raise limits.too_large(found, most_rows)
    ends_with_data = re.search(rb"\w", data[-1000:])  # So its size is not that of empty rows.
    if ends_with_data:
        require_room(path, min(lines, separators // width, most_rows), width, most_rows)

    grid = None
    if lines <= most_rows + MARGIN and width <= _WIDEST_FOR_ARROW:
        grid = _regular_grid(data, separator, width, lines)
    if grid is None:
        grid = _ragged_grid(path, _rows(path, data, separator), most_rows)
    return dataclasses.replace(grid, rows=grid.rows + skip_rows, separator=separator)


def _require_short_lines(path: Path, data: bytes) -> None:
    for start in range(0, len(data) - limits.MOST_LINE_BYTES, 2**20):
        if data.find(b"\n", start, start + limits.MOST_LINE_BYTES) < 0:
            raise too_long(path, data.count(b"\n", 0, start) + 1)


def _count(data: bytes, character: str) -> int:
    """`data.count(character)`, several times faster. Each block stays within the cache."""
    blocks = np.array_split(np.frombuffer(data, np.uint8), 1 + len(data) // 2**18)
    return sum(int(np.count_nonzero(block == ord(character))) for block in blocks)


def _read_as_utf8(path: Path, encoding: str) -> bytes:
    """The file's text in UTF-8, with a line feed alone at the end of each line."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            data = file.read(limits.MOST_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or was not compressed by gzip: {error}.") from None
    if len(data) > limits.MOST_BYTES:
        raise too_many_bytes(path)
    try:
        if not (encoding.startswith("utf-8") and data.isascii()):
            data = data.decode(encoding).encode()
        if b"\0" in data:  # As in UTF-16 with no byte-order mark.
            raise UnicodeError
    except (UnicodeError, LookupError):
        raise refusal(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its "
            "encoding.",
            remedy("for Excel's CSV on Windows", encoding="cp1252"),
            remedy("for its Unicode text", encoding="utf-16"),
        ) from None
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _rows(path: Path, data: bytes, separator: str) -> Iterator[list[str]]:
    lines = map(bytes.decode, io.BytesIO(data))
    number = 1
    try:
        for row in csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True):
            yield row
            number += 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(path, number) from None
        raise ValueError(f"{path}: row {number} has a stray or open quote: {error}.") from None


def _first_rows(path: Path, data: bytes, separator: str) -> Rows:
    """The first rows that are not empty, as far as they can be read with this separator."""
    sample: Rows = []
    with contextlib.suppress(ValueError):  # Quotes look stray under the wrong separator.
        for row in itertools.islice(_rows(path, data, separator), MARGIN):
            if row:
                sample.append(row)
            if len(sample) == _SAMPLE_ROWS:
                break
    return sample


def _rows_of_equal_width(sample: Rows) -> int:
    """How many rows have the commonest width, among those with more than one cell."""
    widths = Counter(len(row) for row in sample if len(row) > 1)
    return max(widths.values(), default=0)


def _infer_separator(path: Path, data: bytes) -> tuple[str, Rows]:
    """The separator that cuts the most of the first rows equally, and those rows."""
    samples = {separator: _first_rows(path, data, separator) for separator in _SEPARATORS}
    best = max(samples, key=lambda separator: _rows_of_equal_width(samples[separator]))
    best_score = _rows_of_equal_width(samples[best])

    # Spaces are common inside cells, so they need far better evidence.
    spaced = _first_rows(path, data, " ")
    if len(spaced) > 1 and len(spaced[0]) > 1 and any(map(is_number, spaced[-1])):
        needed = max(len(spaced) - 1, 2 * best_score)
        if _rows_of_equal_width(spaced) >= needed:
            return " ", spaced
    if not best_score:  # A single column.
        best = ","
    return best, samples[best]


def _has_row_names(sample: Rows) -> bool:
    """R's write.table starts each row with its name, and gives that column no header."""
    if len(sample) < 2 or len(sample[0]) < 2:
        return False
    header, *rows = sample
    if any(len(row) != len(header) + 1 for row in rows):
        return False
    if not any(row[-1] for row in rows):  # The rows merely end with a separator.
        return False
    names = {row[0] for row in rows if row[0] and not re.fullmatch(r"-?\d+[.,]\d+", row[0])}
    may_be_title = len(header) <= 3 and not any(map(is_number, rows[0]))
    return len(names) == len(rows) and not may_be_title


def _regular_grid(data: bytes, separator: str, width: int, lines: int) -> CellGrid | None:
    """Reads rows of one width with Arrow, which is several times faster than `csv`.

    Arrow is lax about quotes, so this returns None wherever the two might disagree.
    """
    has_spaces = b" " in data
    has_space_before_quote = has_spaces and b'"' in data and f'{separator} "'.encode() in data
    if separator == " " or has_space_before_quote:
        return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    height = len(table)
    if height != lines + (not data.endswith(b"\n")):  # A quote spans lines, or is left open.
        return None
    chunks = []
    for column in table:
        chunks += column.chunks
    if any(map(_has_long_cell, chunks)):
        return None
    text = pa.chunked_array(chunks, TEXT)
    has_tabs_in_cells = separator != "\t" and b"\t" in data
    if has_spaces or has_tabs_in_cells or not data.isascii():
        text = pc.utf8_trim_whitespace(text)
    return CellGrid(text, np.arange(1, height + 1), np.full(height, width))


def _has_long_cell(chunk: pa.Array) -> bool:
    characters = chunk.buffers()[2]
    if characters.size <= limits.MOST_CHARACTERS:
        return False
    return bool(pc.max(pc.binary_length(chunk)).as_py() > limits.MOST_CHARACTERS)


def _ragged_grid(path: Path, rows: Iterable[list[str]], most_rows: int) -> CellGrid:
    """Takes rows of any widths. It drops the empty ones, and pads the rest to the widest."""
    row_numbers, widths, parts = [], [], []
    cells: list[str] = []
    widest = 0
    for number, row in enumerate(rows, 1):
        if any(row):
            row_numbers.append(number)
            widths.append(len(row))
            cells += row
            widest = max(widest, len(row))
            require_room(path, len(row_numbers), widest, most_rows)
        if len(cells) > _CELLS_AT_ONCE:
            parts.append(pc.utf8_trim_whitespace(pa.array(cells, TEXT)))
            cells = []
    parts.append(pc.utf8_trim_whitespace(pa.array([*cells, ""], TEXT)))
    row_after_row = pa.concat_arrays(parts)
    del parts  # It is as large as the file.

    empty_cell = len(row_after_row) - 1
    counts = np.array(widths, np.int32)
    row_starts = counts.cumsum(dtype=np.int32) - counts
    columns = np.arange(widest, dtype=np.int32)[:, None]
    positions = np.where(columns < counts, row_starts + columns, empty_cell)
    text = pa.chunked_array([row_after_row.take(positions.ravel())])
    return CellGrid(text, np.array(row_numbers, int), counts)
