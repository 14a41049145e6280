"""A data frame's cells, read quickly: plain numbers in bulk, and the rest by distinct value."""

import dataclasses
import difflib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray

from whiteout_jax.data.faults import TableError, listed, refusal, remedy
from whiteout_jax.data.values import (
    GAPS,
    Amount,
    as_amount,
    as_days,
    as_text,
    has_year_last,
    spelling,
)

_BATCH = 100_000  # Cells that are converted in one call.
_SAMPLE = 200  # Cells that are enough to show what most columns are like.
_NUMBER_START = re.compile(r"[+-]?[.,]?\d")


@dataclasses.dataclass(frozen=True)
class Cells:
    """One column, as its distinct cells.

    Attributes:
        name: The column's name.
        rows: What to call each row in a message.
        codes: For each row, a position in `distinct`.
        distinct: Each different cell, once.
        words: The distinct cells as text, with "" for a blank or a word declared missing.
        mark: The decimal mark.
        missing_numbers: Codes such as -999 that were declared missing.
        day_first: Whether 01/02/2024 is in February, if the user has said.
    """

    name: str
    rows: pd.Index
    codes: np.ndarray
    distinct: Sequence[object]
    words: list[str]
    mark: str
    missing_numbers: Sequence[float]
    day_first: bool | None

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How many rows have each distinct cell."""
        return np.bincount(self.codes, minlength=len(self.words))

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """Which distinct cells would be missing values among numbers."""
        return np.array([word.casefold() in GAPS for word in self.words], bool)

    @functools.cached_property
    def amounts(self) -> list[Amount | None]:
        """Each distinct cell as a number: NaN for a gap, and None for other text."""
        amounts = []
        for cell, is_gap in zip(self.distinct, self.gaps, strict=True):
            amount = as_amount(cell, self.mark)
            if is_gap or (amount and amount.value in self.missing_numbers):
                amount = Amount(np.nan)
            amounts.append(amount)
        return amounts

    @property
    def values(self) -> np.ndarray:
        """Each distinct cell as a number without its unit, or else as NaN."""
        return np.array([amount.value if amount else np.nan for amount in self.amounts])

    @functools.cached_property
    def days(self) -> tuple[np.ndarray, np.ndarray]:
        """Each distinct cell as a date or NaN: with the month first, and with the day first."""
        by_month = as_days(self.words, day_first=False)
        if any(map(has_year_last, self.words)):
            return by_month, as_days(self.words, day_first=True)
        return by_month, by_month

    def labels(self) -> np.ndarray:
        """Each row's text."""
        return np.array(self.words, object)[self.codes]

    def first(self, chosen: np.ndarray) -> str:
        """Says where the first of the chosen distinct cells is, as in "row 3 has 'lost'"."""
        row = chosen[self.codes].argmax()
        return f"row {self.rows[row]} has {listed([self.words[self.codes[row]]])}"

    def stray_error(self, is_stray: np.ndarray, holds: str) -> TableError:
        """The error for some distinct cells that do not belong in a column that `holds` others."""
        words = list(itertools.compress(self.words, is_stray))
        remedies = [remedy("to leave the column out", ignore=[self.name])]
        if len(words) <= 3:
            # A word with a digit, such as <0.5, is more than a missing value. #DIV/0! is not.
            has_digit = any(re.search(r"\d", word) for word in words if word[0] != "#")
            as_missing = remedy("to count it as missing", missing=words)
            remedies.insert(1 if has_digit else 0, as_missing)
        remedies.append(remedy("if its values are labels", categorical=[self.name]))
        others = f", and other rows have {listed(words[1:], 3)}" if len(words) > 1 else ""
        cause = f"Column {self.name!r} holds {holds}, but {self.first(is_stray)}{others}."
        return refusal(cause, *remedies)

    def numbers(self) -> tuple[np.ndarray, str]:
        """Each row's number, and their one unit. Anything else is refused."""
        values = self.values
        if np.isinf(values).any():
            row = np.isinf(values)[self.codes].argmax()
            raise refusal(
                f"Column {self.name!r} is infinity in row {self.rows[row]}.",
                remedy("to count it as missing", missing=[self.words[self.codes[row]]]),
            )
        is_text = np.array([amount is None for amount in self.amounts])
        units = [amount.unit if amount else "" for amount in self.amounts]
        needs_unit = ~np.isnan(values) & (values != 0)  # Zero is the same in any unit.
        rows_with: Counter[str] = Counter()
        for position in np.flatnonzero(needs_unit):
            rows_with[units[position]] += self.counts[position]
        unit = max(rows_with, key=rows_with.__getitem__, default="")
        is_stray = is_text | (needs_unit & (np.array(units) != unit))
        if is_stray.any():
            raise self.stray_error(is_stray, f"numbers in {unit}" if unit else "numbers")
        return values[self.codes], unit

    def dates(self, usual: bool | None = None) -> tuple[np.ndarray, bool | None]:
        """Each row's days since 1970, and whether the day comes first, where that matters.

        `usual` is whether it came first in training, which counts if no date here shows it.
        """
        by_month, by_day = self.days
        day_first = self.day_first
        if day_first is None and not np.array_equal(by_month, by_day, equal_nan=True):
            day_first = self._infer_day_first(usual)
        days = by_day if day_first else by_month
        is_stray = np.isnan(days) & ~self.gaps
        if is_stray.any():
            raise self.stray_error(is_stray, "dates")
        return days[self.codes], day_first

    def _infer_day_first(self, usual: bool | None) -> bool:
        by_month, by_day = self.days
        invalid_by_month, invalid_by_day = np.isnan(by_month).sum(), np.isnan(by_day).sum()
        if invalid_by_month != invalid_by_day:
            return bool(invalid_by_day < invalid_by_month)
        if usual is not None:
            return usual
        if not any(has_year_last(word, "-/") for word in self.words):
            return True  # Those who write dates with points put the day first.
        raise refusal(
            f"In column {self.name!r}, {self.first(np.abs(by_month - by_day) > 0)}, and "
            "no date shows whether the day or the month comes first.",
            remedy("for the day", day_first=True),
            remedy("for the month", day_first=False),
        )


class Table:
    """The columns of a frame, with the conventions that `read_table` left in its `attrs`.

    Attributes:
        names: The columns' names.
        rows: What to call each row in a message.
        repeated: The names that several columns have.
        numbers: Columns x rows. Only the columns that are `plain` have values.
        plain: Whether a column holds nothing but bare, finite numbers and gaps.
        padded: Whether a plain column has a number with leading zeros, such as 007.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        self.names = [str(name) for name in frame.columns.tolist()]
        self.rows = frame.index
        self.repeated = [name for name, count in Counter(self.names).items() if count > 1]
        self._positions = {name: position for position, name in enumerate(self.names)}
        self._arrays = [column.array for _, column in frame.items()]
        self._mark = frame.attrs.get("decimal", ".")
        self._day_first = frame.attrs.get("day_first")
        self._missing = {as_text(word).casefold() for word in frame.attrs.get("missing", ())}
        amounts = (as_amount(word, self._mark) for word in self._missing)
        self._missing_numbers = [amount.value for amount in amounts if amount]  # Such as -999.
        self._cells: dict[int, Cells] = {}
        self.numbers = np.zeros(frame.shape[::-1])
        self.plain = np.zeros(len(self.names), bool)
        self.padded = np.zeros(len(self.names), bool)
        self._read_plain_numbers()

    def find(self, name: str) -> int:
        """The position of the column `name`, in any letter case if that is not ambiguous."""
        if name in self._positions:
            return self._positions[name]
        alike = self._by_spelling.get(spelling(name), [])
        if len(alike) == 1:
            return alike[0]
        raise self.no_column([name])

    def has(self, name: str) -> bool:
        return name in self._positions or len(self._by_spelling.get(spelling(name), [])) == 1

    def no_column(self, names: Sequence[str]) -> TableError:
        """The error for names that the table lacks, with a hint at what was meant."""
        cause = f"The table has no column {listed(names)}."
        if self.names and spelling(names[0]) in map(spelling, self.cells(0).words):
            return transposed(f"{cause} Its first column has that name")
        near = difflib.get_close_matches(names[0], self.names, 3) or self.names[-5:]
        return refusal(f"{cause} Among its columns are {listed(near)}.")

    def is_categorical(self, position: int) -> bool:
        return isinstance(self._arrays[position], pd.Categorical)

    def cells(self, position: int) -> Cells:
        if position not in self._cells:
            codes, distinct = _factorize(self._arrays[position])
            words = [as_text(cell) for cell in distinct]
            self._cells[position] = Cells(
                self.names[position],
                self.rows,
                codes,
                distinct,
                ["" if word.casefold() in self._missing else word for word in words],
                self._mark,
                self._missing_numbers,
                self._day_first,
            )
        return self._cells[position]

    @functools.cached_property
    def _by_spelling(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for name, position in self._positions.items():
            positions.setdefault(spelling(name), []).append(position)
        return positions

    def _read_plain_numbers(self) -> None:
        """A shortcut: `Cells.numbers` gives the same values, at a hundred times the cost."""
        if not len(self.rows):
            return
        gap_words = GAPS | self._missing
        texts = {}
        for position, array in enumerate(self._arrays):
            if isinstance(array, pd.arrays.ArrowStringArray):
                first = str(array[0])
                if _NUMBER_START.match(first) or first.casefold() in gap_words:
                    texts[position] = array.__arrow_array__().chunks
            elif array.dtype.kind in "fiu":
                self.numbers[position] = array.to_numpy(float, na_value=np.nan)
                self.plain[position] = True

        spellings = []
        for word in gap_words:
            spellings += [word.lower(), word.upper(), word.title()]
        convert = functools.partial(self._convert, texts=texts, gaps=pa.array(spellings))
        positions = list(texts)
        step = max(1, _BATCH // len(self.rows))
        batches = [positions[start : start + step] for start in range(0, len(positions), step)]
        with ThreadPoolExecutor(min(4, pa.cpu_count())) as threads:  # Arrow releases the GIL.
            list(threads.map(convert, batches))
        if self._missing_numbers:
            self.numbers[np.isin(self.numbers, self._missing_numbers)] = np.nan
        self.plain &= ~np.isinf(self.numbers).any(1)

    def _convert(
        self, positions: list[int], texts: dict[int, list[pa.Array]], gaps: pa.Array
    ) -> None:
        """Converts columns of text in one call, and records those that hold plain numbers."""
        chunks = []
        for position in positions:
            chunks += texts[position]
        text = pa.concat_arrays(chunks)
        # Looking for gaps costs half as much as converting, so it waits until there is a reason.
        sample = text[:: len(text) // _SAMPLE + 1]
        expects_gaps = bool(self._missing or pc.is_in(sample, gaps).true_count)
        numbers = None if expects_gaps else _as_floats(text, self._mark)
        if numbers is None:
            is_gap = pc.is_in(text, gaps)
            if is_gap.true_count or expects_gaps:  # Otherwise it would only fail again.
                text = pc.if_else(is_gap, None, text)
                numbers = _as_floats(text, self._mark)
        if numbers is None:
            half = len(positions) // 2
            if half:  # Halving finds the columns that hold other text.
                self._convert(positions[:half], texts, gaps)
                self._convert(positions[half:], texts, gaps)
            return

        numbers = numbers.reshape(len(positions), -1)
        self.numbers[positions] = numbers
        self.plain[positions] = True
        whole = are_whole(numbers)
        if whole.any():
            zero_first = pc.starts_with(text, "0").fill_null(False).to_numpy(zero_copy_only=False)
            padded = zero_first.reshape(numbers.shape) & (numbers >= 1)
            self.padded[positions] = whole & padded.any(1)


def _as_floats(text: pa.Array, mark: str) -> np.ndarray | None:
    """Bare numbers as floats and nulls as NaN; or None, if there is anything else."""
    if mark == ",":  # A point then marks thousands, which must not convert here.
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    try:
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def are_whole(columns: np.ndarray) -> np.ndarray:
    """For columns x rows: whether each column holds only whole numbers and NaN."""
    first_rows = columns[:, :_SAMPLE]  # Most measurements show a fraction at once.
    whole = ~(np.floor(first_rows) < first_rows).any(1)
    undecided = columns[whole]
    whole[whole] = ~(np.floor(undecided) < undecided).any(1)
    return whole


def _factorize(array: ExtensionArray) -> tuple[np.ndarray, list[object]]:
    """Each row's position among the distinct cells, where "" stands for every kind of null."""
    try:
        codes, uniques = array.factorize()
    except (TypeError, pa.ArrowNotImplementedError):  # Cells that hold lists, say.
        codes, uniques = pd.array([str(cell) for cell in array]).factorize()
    distinct = list(np.asarray(uniques, object))
    if (codes < 0).any():
        return np.where(codes < 0, len(distinct), codes), [*distinct, ""]
    return codes, distinct


def transposed(evidence: str) -> TableError:
    """The error for a table that seems to lie on its side."""
    return refusal(
        f"{evidence}, so it seems to have a row for each feature, such as a gene, and a column "
        "for each sample.",
        remedy("to swap them", transpose=True),
    )
