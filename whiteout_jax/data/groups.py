"""Rows that belong together: as the user says, and as the table gives away."""

import functools
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from whiteout_jax.data import folds, leaks
from whiteout_jax.data.cells import Cells, Table
from whiteout_jax.data.columns import TypedColumns
from whiteout_jax.data.faults import Fault, refusal, remedy
from whiteout_jax.data.identifiers import FEW, named_as_identifier

# The part of an identifier that may name a group: 309 in 309_1, in 309_left_2 and in 309a.
_GROUP_PATTERNS = (r"(.+?)[-_./:]", r"(.+)[-_./:]", r"(.*?\d+)\D")
_MOST_TRIED = 5  # This many suspects are compared, to choose the one to offer as the groups.

# Gives a number for each row, equal for rows that no split may part. It is costly, so it is lazy.
Units = Callable[[], np.ndarray]


class _Suspect(NamedTuple):
    """A column, or the part of it that `pattern` finds, that seems to be a group or a leak."""

    name: str
    codes: np.ndarray
    cause: str
    pattern: str | None = None


def group_codes(cells: Cells, pattern: str | None = None) -> np.ndarray:
    """A number for each row's group: its label, or the part of that which `pattern` finds."""
    blank = np.array(cells.words, object) == ""
    if blank.any():
        row = cells.rows[blank[cells.codes].argmax()]
        raise refusal(f"Column {cells.name!r} names no group in row {row}. Fill it in.")
    try:
        parts = _group_names(cells.words, pattern)
    except re.error as error:
        raise refusal(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
    if None in parts:
        unmatched = cells.first(np.array([part is None for part in parts]))
        raise refusal(f"In column {cells.name!r}, {unmatched}, where {pattern!r} finds no group.")
    return pd.factorize(np.array(parts, object))[0][cells.codes]


def _group_names(words: list[str], pattern: str | None) -> list[str | None]:
    """What the pattern's first bracket matches, or without one what all of it matches."""
    # Letter case is ignored, because joining two groups is safe and parting one is not.
    if pattern is None:
        return [word.casefold() for word in words]
    compiled = re.compile(pattern)
    bracket = 1 if compiled.groups else 0
    names: list[str | None] = []
    for word in words:
        match = compiled.search(word)
        name = match[bracket] if match else None
        names.append(None if name is None else name.casefold())
    return names


def _codes_or_nan(cells: Cells, pattern: str | None = None) -> np.ndarray:
    """As `group_codes`, with NaN for a row that names no group."""
    codes = pd.factorize(np.array(_group_names(cells.words, pattern), object))[0]
    return np.where(cells.gaps | (codes < 0), np.nan, codes)[cells.codes]


def _joined(units: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The units, joined wherever they share a code."""
    own_codes = -1 - np.arange(len(codes))  # A row with no code is joined to nothing.
    return folds.join_groups(units, np.where(np.isnan(codes), own_codes, codes))


def _has_repeats(codes: np.ndarray) -> bool:
    return bool(pd.Series(codes).dropna().duplicated().any())


def _share_in_several_units(codes: np.ndarray, units: Units) -> float:
    """The share of the rows whose code is also in another unit."""
    if not _has_repeats(codes):
        return 0.0
    units_with_code = pd.Series(units()).groupby(codes).transform("nunique")
    return float((units_with_code > 1).mean())


class GroupSearch:
    """Looks for groups that the user has not named.

    Args:
        table: The training rows.
        typed: Their columns.
        outcome: Their target.
        groups: The position of the user's column of groups, if any.
        keep: The positions of the columns that the user has kept or ignored, and so has judged.
    """

    def __init__(
        self,
        table: Table,
        typed: TypedColumns,
        outcome: leaks.Outcome,
        groups: int | None,
        keep: Collection[int],
    ) -> None:
        self.table, self.typed, self.outcome, self.groups = table, typed, outcome, groups
        self.kept = {table.names[position] for position in keep}
        self.names = list(typed.columns)
        self.candidates = leaks.screen(typed.values, outcome)

    def run(self, members: np.ndarray | None, y: np.ndarray) -> np.ndarray | None:
        """Adds its faults and notes to `typed`. Returns the groups, perhaps with rows joined."""

        @functools.cache
        def units() -> np.ndarray:  # Most tables never need them.
            unread = [self.table.cells(position).codes for position in self.typed.faulty]
            copies = folds.copies([self.typed.values.T, *unread], [pd.factorize(y)[0]])
            return folds.join_groups(copies, members)

        suspects = list(self._suspects(units))
        if suspects:
            self.typed.faults += self._faults(suspects, units())
        for cells in map(self.table.cells, self.typed.identifiers):
            # Where only some identifiers repeat, keeping those rows together costs nothing.
            if not named_as_identifier(cells.name):
                continue
            codes = _codes_or_nan(cells)
            if _share_in_several_units(codes, units) > 0:
                members = _joined(np.arange(len(y)) if members is None else members, codes)
                self.typed.notes.append(f"Rows that share a value of {cells.name!r} stay together.")
        return members

    def _faults(self, suspects: list[_Suspect], units: np.ndarray) -> list[Fault]:
        """One fault that offers the best suspect as the groups, and one for each that is left."""
        if self.groups is not None:
            named = self.table.names[self.groups]
            choices = [suspect for suspect in suspects if suspect.name == named]
        else:
            choices = suspects[:_MOST_TRIED]
        if not choices:
            return [self._fault(suspect) for suspect in suspects]

        def left_after(choice: _Suspect) -> list[_Suspect]:
            """What was measured once for each group is a suspect only until they are known."""
            joined = _joined(units, choice.codes)
            return [other for other in self._suspects(lambda: joined) if other.name != choice.name]

        def rank(choice: _Suspect) -> tuple[int, int]:
            return len(left_after(choice)), -pd.Series(choice.codes).nunique()

        best = min(choices, key=rank)
        pattern = {"group_pattern": best.pattern} if best.pattern else {}
        together = remedy("if those rows belong together", groups=best.name, **pattern)
        first = Fault(best.cause, [together, *self._fault(best).remedies])
        return [first, *map(self._fault, left_after(best))]

    def _fault(self, suspect: _Suspect) -> Fault:
        name = suspect.name
        ignore = remedy("to leave the column out", ignore=[name])
        return Fault(suspect.cause, [ignore, remedy("if it truly predicts", keep=[name])])

    def _suspects(self, units: Units) -> Iterator[_Suspect]:
        """The likeliest to name the groups come first."""
        own = [] if self.groups is None else [self.groups]
        for cells in map(self.table.cells, [*own, *self.typed.identifiers]):
            suspect = None if cells.name in self.kept else self._suspect_identifier(cells, units)
            if suspect is not None:
                yield suspect

        values = self.typed.values
        is_quantity = np.array(
            [column.kind != "category" for column in self.typed.columns.values()]
        )
        leaking = set(
            leaks.leaking_columns(values, is_quantity, self.outcome, units, self.candidates)
        )
        for column in self.candidates:  # With a name like cage_id, a few values are enough.
            is_named = named_as_identifier(self.names[column])
            if is_named and self._determines_target(values[column], units, least=2):
                leaking.add(column)

        def rank(column: int) -> tuple[bool, bool, int]:
            """A label or a whole number is likelier to name a group than a measurement is."""
            has_fractions = bool(np.any(values[column] % 1 > 0))
            return has_fractions, is_quantity[column], column

        for column in sorted(leaking, key=rank):
            name = self.names[column]
            if name not in self.kept:
                yield _Suspect(name, values[column], _leak_cause(f"a value of {name!r}"))

    def _suspect_identifier(self, cells: Cells, units: Units) -> _Suspect | None:
        name, codes = cells.name, _codes_or_nan(cells)
        if named_as_identifier(name) and _share_in_several_units(codes, units) > 0.5:
            cause = f"Column {name!r} looks like an identifier, and its values repeat."
            return _Suspect(name, codes, cause)
        if self._determines_target(codes, units):
            return _Suspect(name, codes, _leak_cause(f"a value of {name!r}"))
        for pattern in _GROUP_PATTERNS:
            example = re.match(pattern, cells.words[0])
            if example is None:
                continue
            codes = _codes_or_nan(cells, pattern)
            if self._determines_target(codes, units):
                shared = f"the start of {name!r}, such as {example[1]!r} in {cells.words[0]!r},"
                return _Suspect(name, codes, _leak_cause(shared), pattern)
        return None

    def _determines_target(self, codes: np.ndarray, units: Units, least: int = FEW) -> bool:
        if not _has_repeats(codes):
            return False
        found = leaks.measure_repeats(codes, self.outcome, units(), least)
        return bool(found and found.determine_target(tests=1 + len(self.typed.identifiers)))


def _leak_cause(shared: str) -> str:
    return (
        f"Rows that share {shared} have alike targets far beyond chance, so it marks groups or "
        "leaks the target, and scores would be too good."
    )
