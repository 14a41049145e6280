"""Infers whether a file writes a half as 0.5 or as 0,5."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from whiteout_jax.data.faults import refusal, remedy
from whiteout_jax.data.grids import CellGrid
from whiteout_jax.data.values import CURRENCY, other_mark


class _Evidence(NamedTuple):
    """The numbers that contain a point, or those that contain a comma.

    Attributes:
        decimals: Those in which it must mark decimals, such as 12,5.
        ambiguous: Those in which it may mark thousands as well, such as 1,234.
        has_millions: Whether one has it twice, as 1,234,567 does, so that it marks thousands.
    """

    decimals: pa.ChunkedArray
    ambiguous: pa.ChunkedArray
    has_millions: bool


def decimal_mark(grid: CellGrid, usual: str | None) -> str | None:
    """The decimal mark, or None if the file has nothing that depends on it.

    A number like 1,234 or 1.234 can be read both ways, so the other numbers must decide. `usual`
    is the mark of related files, such as the one that a model was trained on.
    """
    comma = _evidence(grid.text, ",")
    may_be_comma = grid.separator == ";" or usual == ","
    if not (len(comma.decimals) or len(comma.ambiguous) or may_be_comma):
        return "." if comma.has_millions else None  # Most files end here, with points unexamined.
    point = _evidence(grid.text, ".")

    decimal_commas = comma.decimals
    if usual == "," and not len(decimal_commas):
        decimal_commas = comma.ambiguous
    if len(decimal_commas) and len(point.decimals):
        because = f", as the table also holds {point.decimals[0].as_py()!r}"
        raise _undecided(decimal_commas[0], usual or ".", because)
    if len(decimal_commas):
        return ","
    if len(point.decimals) or comma.has_millions:
        return "."
    if point.has_millions:
        return ","

    if len(comma.ambiguous):
        example = comma.ambiguous[0]
        is_money = "$" in example.as_py() or "£" in example.as_py()
        if grid.separator == "," and (is_money or _beside_hundreds(grid, comma.ambiguous)):
            return "."
        likelier = "," if grid.separator == ";" else "."
        raise _undecided(example, usual or likelier)
    if not len(point.ambiguous):
        return None
    if usual != "," and not _beside_hundreds(grid, point.ambiguous):
        return "."
    if usual is None:
        return ","
    raise _undecided(point.ambiguous[0], "." if grid.separator == "," else usual)


def _cells_with(text: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    for chunk in text.chunks:  # Searching the raw bytes first is far quicker than cell by cell.
        if mark.encode() in bytes(chunk.buffers()[2] or b""):
            return text.filter(pc.match_substring(text, mark))
    return text[:0]


def _evidence(text: pa.ChunkedArray, mark: str) -> _Evidence:
    cells = _cells_with(text, mark)

    def is_amount_of(digits: str) -> pa.ChunkedArray:
        sign = rf"[+−-]?({CURRENCY} ?-?)?"
        unit = rf"( ?(%|{CURRENCY}|°?[A-Za-zµ/]+))?"
        return pc.match_substring_regex(cells, rf"^\(?{sign}{digits}{unit}\)?$")

    whole_part = rf"(\d*|\d{{1,3}}([{other_mark(mark)} '\x{{a0}}]\d{{3}})+)"
    may_be_decimal = is_amount_of(rf"{whole_part}[{mark}]\d+([eE][+-]?\d+)?")
    may_be_thousands = is_amount_of(rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}")
    # Exactly twice, because an IP address has the mark three times.
    millions = rf"^\D{{0,4}}[1-9]\d{{0,2}}([{mark}]\d{{3}}){{2}}\D{{0,4}}$"
    decimals = cells.filter(pc.and_not(may_be_decimal, may_be_thousands))
    has_millions = False
    if not len(decimals):  # Otherwise those settle the matter, and the search is saved.
        has_millions = bool(pc.any(pc.match_substring_regex(cells, millions)).as_py())
    return _Evidence(decimals, cells.filter(may_be_thousands), has_millions)


def _beside_hundreds(grid: CellGrid, ambiguous: pa.ChunkedArray) -> bool:
    """Whether some column mixes numbers like 1.234 with whole ones like 980."""
    is_ambiguous = pc.is_in(grid.text, ambiguous)
    is_hundreds = pc.match_substring_regex(grid.text, r"^\D{0,4}[1-9]\d{1,2}\D{0,4}$")
    is_ambiguous = is_ambiguous.to_numpy(zero_copy_only=False).reshape(grid.filled.shape)
    is_hundreds = is_hundreds.to_numpy(zero_copy_only=False).reshape(grid.filled.shape)
    below_header = is_hundreds[:, 1:]
    return bool((is_ambiguous.any(1) & below_header.any(1)).any())


def _undecided(cell: pa.Scalar, likelier: str, because: str = "") -> ValueError:
    text = cell.as_py()
    name = "comma" if "," in text else "point"
    marks = [likelier, other_mark(likelier)]
    return refusal(
        f"The {name} in {text!r} may mark decimals or thousands{because}.",
        *(remedy(f"if a half is 0{mark}5", decimal=mark) for mark in marks),
    )
