"""Decides what each column of a training table is."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from whiteout_jax.data import limits
from whiteout_jax.data.cells import Cells, Table, are_whole
from whiteout_jax.data.faults import Fault, TableError, listed, refusal, remedy
from whiteout_jax.data.features import Column, Features, read_answers
from whiteout_jax.data.identifiers import (
    FEW,
    is_identifier,
    is_numeric_identifier,
    mostly_distinct,
    named_as_identifier,
)
from whiteout_jax.data.values import GAPS, TICKS, YES, as_amount, other_mark, spelling

_CODE = re.compile(r"[A-Z].*\d.*|\d+[A-Za-z]|.*\d[-_/]\d.*")  # B12, 309a or 309_1.
_FORMULA_ERROR = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)")
_MANY_CATEGORIES = 20  # Past this many, a label that occurs once is not made a category.


@dataclasses.dataclass
class TypedColumns:
    """What the columns turned out to be.

    Attributes:
        columns: Those to learn from.
        values: Columns x rows: for each of them, what `Column.read` gives.
        identifiers: The positions of those that were left out as identifiers or free text.
        faulty: The positions of those that could not be read.
        notes: What was left out, in words.
        faults: What stops the table from being used.
    """

    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    values: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))
    identifiers: list[int] = dataclasses.field(default_factory=list)
    faulty: list[int] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    faults: list[Fault] = dataclasses.field(default_factory=list)


def type_columns(
    table: Table, positions: Iterable[int], keep: Collection[int], categorical: Collection[int]
) -> TypedColumns:
    """Types the columns at `positions`, and leaves out those that nothing can be learnt from."""
    values = table.numbers  # The columns that are not plain have free places here.
    lows, highs = np.fmin.reduce(values, 1).tolist(), np.fmax.reduce(values, 1).tolist()
    gap_counts = np.isnan(values).sum(1).tolist()
    whole = are_whole(values)
    typed = TypedColumns()
    used, empty = [], []
    for position in positions:
        name = table.names[position]
        as_written = position in categorical or table.is_categorical(position)
        low, high, gaps = lows[position], highs[position], gap_counts[position]
        padded = table.padded[position]
        # Among gaps, ones may be ticks. With no number at all, NA may be a label.
        may_be_labels = as_written or padded or (gaps and not low < high)
        try:
            if table.plain[position] and not may_be_labels:
                column = _with_range(Column(), low, high, gaps / len(table.rows))
                identifies = whole[position] and is_numeric_identifier(
                    name, values[position], high - low
                )
            else:
                cells = table.cells(position)
                if _is_empty(cells):
                    empty.append(name)
                    continue
                column, values[position] = _type_from_cells(cells, as_written, padded)
                identifies = is_identifier(cells, column, values[position])
        except TableError as error:
            typed.faults += error.faults
            typed.faulty.append(position)
            continue
        if identifies and not as_written and position not in keep:
            typed.identifiers.append(position)
        else:
            typed.columns[name] = column
            used.append(position)

    if used == list(range(len(used))):  # As when the target is last. A slice saves a copy.
        typed.values = values[: len(used)]
    else:
        typed.values = values[used]
    if typed.identifiers:
        typed.notes.append(_identifiers_note([table.names[at] for at in typed.identifiers]))
    if empty:
        typed.notes.append(f"Left out for having no values: {listed(empty, 20)}.")
    _fit_limits(typed, len(table.rows))
    return typed


def _identifiers_note(names: list[str]) -> str:
    if len(names) == 1:
        reason = "looks like an identifier or free text and was"
    else:
        reason = "look like identifiers or free text and were"
    return f"{listed(names, 20)} {reason} left out (undo with `keep`)."


def _is_empty(cells: Cells) -> bool:
    return bool(cells.gaps.all()) and len(set(cells.words)) == 1


def _with_range(column: Column, low: float, high: float, blank: float) -> Column:
    return column._replace(low=low, high=high, blank=blank, flags_gaps=blank > 0)


def _type_from_cells(cells: Cells, as_written: bool, padded: bool) -> tuple[Column, np.ndarray]:
    """The column's type, and its values as that type reads them."""
    column = None
    if not as_written and not padded:
        column = _as_answers(cells) or _as_quantity(cells)
    if column is None:
        column = Column("category", _categories(cells, as_written))
        return column, column.read(cells)
    values = column.read(cells)
    if np.isnan(values).all():
        return column, values
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    return _with_range(column, low, high, float(np.isnan(values).mean())), values


def _as_answers(cells: Cells) -> Column | None:
    """Yes and no, or ticks and blanks; or None for anything else."""
    words = {word.casefold() for word in cells.words} - GAPS
    if not 0 < len(words) < FEW:
        return None
    answers = read_answers(list(words))
    if np.isnan(answers).any():
        return None
    # Letters that would run together are labels, such as the chromosomes X and Y.
    mixes_ticks = words & TICKS and words & YES
    mixes_letters = words & {"t", "f"} and words - {"t", "f"}
    if mixes_ticks or mixes_letters:
        return None
    if cells.gaps.any() and (answers.all() or words & TICKS):
        return Column("tick")
    return Column("yes or no")


def _as_quantity(cells: Cells) -> Column | None:
    """Numbers or dates, or None for labels. A stray word among them is refused."""
    require_no_errors(cells)
    if holds_numbers(cells):
        return Column(unit=cells.numbers()[1])
    dated = ~np.isnan(np.fmax(*cells.days))
    if _is_most(dated[~cells.gaps], cells.counts[~cells.gaps]):
        return Column("date", day_first=cells.dates()[1])
    return None


def require_no_errors(cells: Cells) -> None:
    """Refuses cells such as #DIV/0!, which a spreadsheet's failed formulas leave."""
    errors = np.array([bool(_FORMULA_ERROR.fullmatch(word)) for word in cells.words])
    if errors.any():
        raise cells.stray_error(errors, "a spreadsheet's formulas")


def holds_numbers(cells: Cells, *, as_target: bool = False) -> bool:
    """Whether the column is meant as numbers, although some cells may need mending."""
    if any(isinstance(cell, bool | np.bool_) for cell in cells.distinct[:2]):
        return False
    present = np.flatnonzero(~cells.gaps)
    if not len(present):
        return False
    words = [cells.words[position] for position in present]
    amounts = [cells.amounts[position] for position in present]
    counts = cells.counts[present]
    numbers = [amount for amount in amounts if amount is not None]

    units = {number.unit for number in numbers if number.value != 0}
    if len(numbers) == len(words) and len(units) <= 1:
        has_leading_zeros = any(re.fullmatch(r"0\d+", word) for word in words)
        return not (has_leading_zeros and all(word.isdigit() for word in words))

    # A few repeated values, such as 0, 1, 2 and 3+, lose nothing but their order as labels.
    is_few = len(words) <= FEW and counts.sum() >= 3 * len(words)
    may_hide_gaps = as_target and any(re.fullmatch(r"\D+", word) for word in words)
    if is_few and not may_hide_gaps:
        return False
    codes = sum(bool(_CODE.fullmatch(word)) for word in words)
    is_coded = codes >= max(3, len(words) / 20) or named_as_identifier(cells.name)
    if is_coded and not any(number.value % 1 > 0 for number in numbers):
        return False  # Such as ticket numbers, some of which have letters.

    number_like = []
    for amount, word in zip(amounts, words, strict=True):
        mended = amount or as_amount(word.strip("<>≤≥~=*†+- "), other_mark(cells.mark))
        number_like.append(mended is not None)
    return _is_most(np.array(number_like), counts)


def _is_most(chosen: np.ndarray, counts: np.ndarray) -> bool:
    """Whether some distinct cells are most of the rows, or many and most of the distinct cells."""
    is_many = chosen.sum() >= FEW and chosen.mean() > 0.5
    return bool(is_many or 2 * counts[chosen].sum() > counts.sum())


def _categories(cells: Cells, as_written: bool) -> list[str]:
    counts: Counter[str] = Counter()
    for word, count in zip(cells.words, cells.counts.tolist(), strict=True):
        counts[word] += count
    # Last come the words for a gap, so that a file with NA gives the matrix of one with blanks.
    labels = sorted(counts, key=lambda label: (label.casefold() in GAPS, not label, label))
    if as_written or mostly_distinct(cells):
        return labels
    require_one_spelling(cells.name, [label for label in labels if label.casefold() not in GAPS])
    if len(labels) > _MANY_CATEGORIES:  # One row says nothing of its category.
        return [label for label in labels if counts[label] > 1]
    return labels


def require_one_spelling(name: str, labels: Iterable[str]) -> None:
    """Refuses labels that differ only in letter case or in a final full stop."""
    seen: dict[str, str] = {}
    for label in labels:
        other = seen.setdefault(spelling(label), label)
        if other != label:
            raise refusal(
                f"Column {name!r} has both {listed([other])} and {listed([label])}. If they mean "
                "the same, spell them alike.",
                remedy("if they differ", categorical=[name]),
            )


def _fit_limits(typed: TypedColumns, rows: int) -> None:
    """Drops the flags for gaps where they are of no use or do not fit, and checks the width."""
    flagged = {name: column for name, column in typed.columns.items() if column.flags_gaps}
    width = len(Features(typed.columns).sources)
    flags_fit = limits.fits(rows, width)
    for name, column in flagged.items():
        if not flags_fit or column.blank * rows < 1.5:  # A single gap cannot be learnt from.
            typed.columns[name] = column._replace(flags_gaps=False)
    if flags_fit:
        return
    if flagged:
        typed.notes.append("The table is too large for missing values to be features of their own.")
    width -= len(flagged)
    if not limits.fits(rows, width):
        name, widest = max(typed.columns.items(), key=lambda item: item[1].width)
        found = (
            f"With a column for each category, the table has {rows:,} rows and "
            f"{width:,} columns, of which {name!r} gives {widest.width:,}"
        )
        typed.faults.append(Fault(str(limits.too_large(found)), [remedy(ignore=[name])]))
