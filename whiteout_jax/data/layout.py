"""Finds the table in a grid: below any title and units, and above any totals."""

import re
from pathlib import Path

import numpy as np

from whiteout_jax.data.cells import Table
from whiteout_jax.data.faults import refusal, remedy
from whiteout_jax.data.grids import CellGrid
from whiteout_jax.data.values import GAPS, as_amount, as_text, is_number

_SUMMARY = re.compile(
    r"(grand |column |overall )?(totals?|sum|means?|average|avg|median|s\.?d|std\.?( ?dev)?|stdev"
    r"|s\.?e\.?m?|min(imum)?|max(imum)?|n|count|summe|gesamt|mittelwert|moyenne|media)"
    r"( values?| \(.*\))?[.:]?",
    re.IGNORECASE,
)
_NEVER_A_NAME = re.compile(r"(grand )?(total|sum|mean|median|sd|std)", re.IGNORECASE)
_MOST_SUMMARY_ROWS = 8
_SAMPLE = 30  # This many columns, or rows, are enough to recognise units or totals.


def without_title(path: Path, grid: CellGrid) -> CellGrid:
    """The grid without its empty rows and its title, which has a cell or two in a table of many."""
    counts = grid.filled.sum(0) if len(grid.rows) else np.zeros(0)
    kept = counts > 0
    if not kept.any():
        raise ValueError(f"{path} is empty.")
    usual_count = int(np.median(counts[kept]))
    most_in_title = max(1, usual_count // 4)
    for row in np.flatnonzero(kept)[:-1]:
        # Over two columns, one name and one blank is a header, as pandas writes it.
        may_be_header = usual_count - (grid.widths[row] == 2) <= most_in_title
        if counts[row] > most_in_title or may_be_header or is_number(grid.row(row)[0]):
            break
        kept[row] = False
    return grid.only(kept)


def require_equal_rows(path: Path, grid: CellGrid, stop: int) -> None:
    """Each row before `stop` needs the first row's cells, and any more must be empty."""
    width = grid.widths[0]
    ends_with_blank = not grid.filled[width - 1, 0]
    too_short = grid.widths < width - ends_with_blank
    too_long = grid.filled[width:].any(0)
    uneven = (too_short | too_long)[:stop]
    if not uneven.any():
        return
    row = uneven.argmax()
    cause = (
        f"{path}: row {grid.rows[row]} has {grid.widths[row]} cells, but row {grid.rows[0]} "
        f"has {width}."
    )
    if 2 * uneven.sum() >= stop:  # So it is the first row that is odd.
        raise refusal(cause, remedy("if the table starts lower", skip_rows=int(grid.rows[0])))
    raise refusal(f"{cause} Mend that row.")


def _filled_cells(grid: CellGrid, column: int, start: int, stop: int) -> list[object]:
    return [cell for cell in grid.column(column, start, stop) if cell != ""]


def has_units(grid: CellGrid) -> bool:
    """Whether the row under the header has no number, but words above the columns of numbers."""
    if len(grid.rows) < 3:
        return False
    cells = grid.row(1)
    if any(not isinstance(cell, str) or is_number(cell) for cell in cells):
        return False
    words = [as_text(cell) for cell in cells]
    if len(words) > 1 and all(re.fullmatch("[-–]+", word) for word in words):
        return True  # No column has a unit.
    with_word = [column for column, word in enumerate(words) if word.casefold() not in GAPS]
    words_above_numbers = 0
    for column in with_word[:_SAMPLE]:
        below = _filled_cells(grid, column, 2, 2 + _SAMPLE)
        if cells[column] in below:  # A label like those below it, so this row is data.
            return False
        if 2 * sum(map(is_number, below)) > len(below):
            words_above_numbers += 1
        elif column == 0 and not re.match(r"(?i)[(\[]|unit", words[0]):
            return False  # A row with a name of its own, such as the classes in a table of genes.
    return words_above_numbers >= (2 if len(with_word) > 1 else 1)


def footer_start(path: Path, grid: CellGrid, start: int, mark: str) -> int:
    """The position of the first row of totals, means or footnotes, or else the number of rows.

    The data begin at the row `start`, and `mark` is the decimal mark.
    """
    first_note = len(grid.rows)
    while first_note > start + 1 and _is_footnote(grid, first_note - 1):
        first_note -= 1
    first_summary = first_note
    earliest = max(start + 2, first_note - _MOST_SUMMARY_ROWS)
    while first_summary > earliest and _summary_label(grid, start, first_summary - 1):
        first_summary -= 1

    # A label proves nothing, since "Average" may be a quality. The arithmetic must agree.
    labelled_rows = range(first_summary, first_note)
    if any(_sums_up(grid, start, first_summary, row, mark) for row in labelled_rows):
        return first_summary
    for row in labelled_rows:
        label = _summary_label(grid, start, row) or ""
        above = _filled_cells(grid, grid.row(row).index(label), start, first_summary)
        holds_categories = len(set(above)) < len(above)
        if _NEVER_A_NAME.match(label) and not holds_categories:
            raise ValueError(
                f"{path}: row {grid.rows[row]} is labelled {label!r}, so it seems to be a summary "
                "of the rows above it. Delete it, or rename it if it is data."
            )
    if _is_unlabelled_summary(grid, start, first_note - 1, mark):
        return first_note - 1
    return first_note


def _is_footnote(grid: CellGrid, row: int) -> bool:
    """Whether the row is a single cell of prose, in the first of three or more columns."""
    if grid.filled[:, row].sum() > 1 or grid.filled[:, 0].sum() < 3:
        return False
    text = as_text(grid.row(row)[grid.filled[:, 0].argmax()])
    return bool(re.search(r"\D{3} \D*\w|: ", text))


def _summary_label(grid: CellGrid, start: int, row: int) -> str | None:
    """A word like "Total" in the row, unless it is in a row above too, and so a category."""
    for column, cell in enumerate(grid.row(row)):
        is_label = isinstance(cell, str) and _SUMMARY.fullmatch(cell)
        if is_label and cell not in grid.column(column, start, row):
            return str(cell)
    return None


def _numbers(grid: CellGrid, column: int, start: int, stop: int, mark: str) -> np.ndarray:
    """The finite numbers in part of a column."""
    frame = grid.frame([column], start, stop)
    frame.attrs["decimal"] = mark
    table = Table(frame)
    numbers = table.numbers[0]
    if not table.plain[0]:
        cells = table.cells(0)
        numbers = cells.values[cells.codes]
    return numbers[np.isfinite(numbers)]


def _summarises(cell: object, above: np.ndarray, mark: str) -> bool:
    """Whether the cell is the sum or the mean of some numbers, to the digits that it shows."""
    amount = as_amount(cell, mark)
    if not amount or len(above) < 2 or above.min() == above.max():
        return False
    decimals = len(np.format_float_positional(amount.value).partition(".")[2])
    errors = abs(amount.value - np.array([above.sum(), above.mean()]))
    rounding = min(0.51 * 10.0**-decimals, above.std() / 10)
    return bool(errors.min() <= rounding + 1e-9 * abs(amount.value))


def _sums_up(grid: CellGrid, start: int, stop: int, row: int, mark: str) -> bool:
    """Whether `row` holds formulas, or sums or means of the rows from `start` to `stop`."""
    cells = grid.row(row)
    if any(as_text(cell).startswith("=") for cell in cells):
        return True
    numeric = [column for column, cell in enumerate(cells) if as_amount(cell, mark)]
    agreements = []
    for column in numeric[:5]:
        above = _numbers(grid, column, start, stop, mark)
        agreements.append(_summarises(cells[column], above, mark))
    if len(_summary_label(grid, start, row) or "") < 3:  # N may be a name, so it needs more proof.
        return bool(agreements) and all(agreements)
    return any(agreements)


def _is_unlabelled_summary(grid: CellGrid, start: int, row: int, mark: str) -> bool:
    """Whether the row has no category, and its numbers are all sums or means, and not all round."""
    if row - start < 3:
        return False
    cells = grid.row(row)
    filled = [column for column, cell in enumerate(cells) if cell != ""]
    sample = sorted({*filled[:_SAMPLE], filled[-1]})
    numeric = [column for column in sample if as_amount(cells[column], mark)]
    textual = [column for column in sample if column not in numeric]
    if any(cells[column] in grid.column(column, start, row) for column in textual):
        return False

    evidence = 0
    for column in numeric:
        above = _numbers(grid, column, start, row, mark)
        if not len(above) or above.min() == above.max():
            continue
        if not _summarises(cells[column], above, mark):
            return False
        # The centre of a designed experiment is a mean too, but a round one or a repeated one.
        (value,) = _numbers(grid, column, row, row + 1, mark)
        is_round = value % 0.5 == 0 and value <= above.max()
        if not is_round and value not in above:
            evidence += 1
    has_blanks = len(filled) < grid.filled[:, 0].sum()
    return evidence >= len(textual) + (1 if has_blanks else 2)
