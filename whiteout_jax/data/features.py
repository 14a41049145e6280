"""From a table's columns to a matrix of numbers."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from whiteout_jax.data.cells import Cells, Table
from whiteout_jax.data.faults import Fault, TableError, collecting, listed, refusal
from whiteout_jax.data.values import GAPS, NO, TICKS, YES, spelling

Kind = Literal["number", "date", "yes or no", "tick", "category"]
Stored = Mapping[str, str | float | Sequence[str] | None]


class Column(NamedTuple):
    """How one column of a table is read.

    Attributes:
        kind: What its cells are read as.
        categories: In the order of their columns in the matrix. A blank is "".
        literal: Whether a cell must be spelt as its category is, letter case aside.
        flags_gaps: Whether a second column of the matrix is 1 where the value is missing.
        unit: As written beside the numbers.
        day_first: Whether 01/02/2024 was in February, where that came up.
        low: The least training value, where it is known. A date's is in days since 1970.
        high: The greatest.
        blank: The share of the training rows that had no value.
    """

    kind: Kind = "number"
    categories: Sequence[str] = ()
    literal: bool = False
    flags_gaps: bool = False
    unit: str = ""
    day_first: bool | None = None
    low: float | None = None
    high: float | None = None
    blank: float = 0.0

    @property
    def width(self) -> int:
        """How many columns of the matrix it becomes."""
        return len(self.categories) if self.kind == "category" else 1 + self.flags_gaps

    def read(self, cells: Cells) -> np.ndarray:
        """Each row's quantity, or its category's position. NaN is missing or unseen."""
        if self.kind == "category":
            return self._positions(cells.words)[cells.codes]
        if self.kind == "date":
            return cells.dates(self.day_first)[0]
        answers = read_answers(cells.words)
        if self.kind == "tick":
            answers[cells.gaps] = 0
        if self.kind != "number":
            return answers[cells.codes]
        # What was 0 and 1 in training may now be written as no and yes.
        was_zero_or_one = self.low in (0, 1) and self.high in (0, 1)
        if was_zero_or_one and not np.isnan(answers[~cells.gaps]).any():
            return answers[cells.codes]
        numbers, unit = cells.numbers()
        self.require_unit(cells.name, numbers, unit)
        return numbers

    def require_unit(self, name: str, numbers: np.ndarray, unit: str) -> None:
        """A unit may be left off. So may a per cent sign, where a workbook gives 12% as 0.12."""
        if unit == self.unit:
            return
        if self.unit == "%" and not unit:
            agrees = not (np.abs(numbers) > max(1, 2 * (self.high or 0))).any()
        elif unit == "%" and not self.unit:
            agrees = self.high is not None and self.high <= 2
        else:
            agrees = not (unit and self.unit)
        if not agrees:
            now = f"in {unit}" if unit else "bare numbers"
            then = f"in {self.unit}" if self.unit else "bare numbers"
            raise refusal(f"Column {name!r} is {now}, but in training it was {then}.")

    def _positions(self, words: Sequence[str]) -> np.ndarray:
        """Each word's category: matched exactly, or else by spelling, or else loosely."""
        exact = {label: position for position, label in enumerate(self.categories)}
        if all(word in exact for word in words):
            return np.array([exact[word] for word in words], float)
        folded = {spelling(label): position for label, position in exact.items()}
        loose = {} if self.literal else {_loosely(label): at for label, at in exact.items()}
        if "" not in exact:
            folded.pop("", None)  # A lone full stop has the spelling of a blank.
        positions = np.empty(len(words))
        for index, word in enumerate(words):
            if word in exact:
                positions[index] = exact[word]
            elif spelling(word) in folded:
                positions[index] = folded[spelling(word)]
            else:
                positions[index] = loose.get(_loosely(word), np.nan)
        return positions

    def details(self) -> str:
        """Its categories, or its range and its gaps, in words."""
        if self.kind == "category":
            return listed([label or "(blank)" for label in self.categories], 10)
        parts = ["a blank means no"] if self.kind == "tick" else []
        if self.kind == "date" and self.low is not None and self.high is not None:
            first, last = (np.datetime64(int(days // 1), "D") for days in (self.low, self.high))
            parts.append(f"{first} to {last}")
        elif self.kind == "number" and self.low is not None and self.high is not None:
            scale = 100 if self.unit == "%" else 1
            parts.append(f"{scale * self.low:.6g} to {scale * self.high:.6g} {self.unit}".strip())
        if self.day_first is not None:
            parts.append("day first" if self.day_first else "month first")
        if self.blank:
            also = ", which is a feature too" if self.flags_gaps else ""
            parts.append(f"{100 * self.blank:.2g}% missing{also}")
        return "; ".join(parts)


def _loosely(label: str) -> str:
    """What survives a trip through pandas or a spreadsheet, which rewrite NA, 007 and 7."""
    if label.casefold() in GAPS:
        return ""
    whole = re.fullmatch(r"0*(\d+)(\.0*)?", label)
    return whole[1] if whole else label


def read_answers(words: Sequence[str]) -> np.ndarray:
    """1 for a yes or a tick, 0 for a no, and NaN for anything else."""
    answers = dict.fromkeys(YES | TICKS, 1.0) | dict.fromkeys(NO, 0.0)
    return np.array([answers.get(_loosely(word).casefold(), np.nan) for word in words])


@dataclasses.dataclass(frozen=True)
class Features:
    """The columns that a model reads, by the table's own names and in its order."""

    columns: dict[str, Column]

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """For each column of the matrix, the position of the table column that it comes from."""
        widths = [column.width for column in self.columns.values()]
        return np.repeat(np.arange(len(widths)), widths)

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """Turns a table into the numbers that a model reads.

        Args:
            frame: A table with all of these columns, in any order. Others are ignored.

        Returns:
            Rows x inputs. Quantities are as they were, categories are one-hot, and NaN stands for
            whatever is missing or unseen.

        Examples:
            >>> features = Features({"age": Column(), "sex": Column("category", ["f", "m"])})
            >>> features.encode(pd.DataFrame({"sex": ["m"], "age": [40]})).tolist()
            [[40.0, 0.0, 1.0]]
        """
        return self.to_matrix(self.read(Table(frame)))

    def read(self, table: Table) -> np.ndarray:
        """Columns x rows of quantities and of categories' positions."""
        faults: list[Fault] = []
        absent = [name for name in self.columns if not table.has(name)]
        if absent:
            raise table.no_column(absent)
        positions = [table.find(name) for name in self.columns]
        twice = {table.names[position] for position in positions} & set(table.repeated)
        if twice:
            faults.append(repeated_names(sorted(twice)))
        values = table.numbers[positions]
        for index, column in enumerate(self.columns.values()):
            position = positions[index]
            is_read_already = column.kind == "number" and not column.unit and table.plain[position]
            if not is_read_already:
                with collecting(faults):
                    values[index] = column.read(table.cells(position))
        if faults:  # The model has settled what each column is, so only some remedies are left.
            raise TableError(*(fault.without("ignore", "categorical") for fault in faults))
        return values

    def to_matrix(self, values: np.ndarray) -> np.ndarray:
        """What `read` gave as a matrix of rows x inputs, with one-hot categories and gap flags."""
        matrix = values if len(self.sources) == len(values) else values[self.sources]
        start = 0
        for row, column in zip(values, self.columns.values(), strict=True):
            if column.kind == "category":
                one_hot = row == np.arange(column.width)[:, None]
                matrix[start : start + column.width] = np.where(np.isnan(row), np.nan, one_hot)
            elif column.flags_gaps:
                matrix[start + 1] = np.isnan(row)
            start += column.width
        return matrix.T

    def describe(self) -> pd.DataFrame:
        """Says how each column was read.

        Returns:
            A row for each column, under the headings "column", "read as" and "details".

        Examples:
            >>> Features({"age": Column(low=18, high=65)}).describe()
              column read as   details
            0    age  number  18 to 65
        """
        rows = [(name, column.kind, column.details()) for name, column in self.columns.items()]
        return pd.DataFrame(rows, columns=["column", "read as", "details"])

    def to_json(self) -> list[Stored]:
        """Plain lists and dictionaries, which `from_json` turns back."""
        defaults = Column._field_defaults
        stored: list[Stored] = []
        for name, column in self.columns.items():
            fields = column._asdict()
            changed = {field: value for field, value in fields.items() if value != defaults[field]}
            stored.append({"name": name, **changed})
        return stored

    @classmethod
    def from_json(cls, value: Sequence[Stored] | Mapping[str, Sequence[str] | None]) -> "Features":
        """Takes what `to_json` gave, or the "columns" of a model of format 1."""
        columns = {}
        if isinstance(value, Mapping):
            for name, labels in value.items():
                if labels is None:
                    columns[name] = Column()
                else:
                    columns[name] = Column("category", labels, literal=True)
        else:
            for stored in value:
                defaults = Column._field_defaults
                fields = [stored.get(field, default) for field, default in defaults.items()]
                columns[str(stored["name"])] = Column._make(fields)
        return cls(columns)


def repeated_names(names: Sequence[str]) -> Fault:
    return Fault(f"The table has two columns named {listed(names)}. Give each a name of its own.")
