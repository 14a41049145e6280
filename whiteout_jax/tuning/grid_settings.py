"""Makes the settings of a grid from the values of its axes.

A user's function or class is called once for each setting, straight away: it may refuse any
combination of values, and may read variables that change later. `dict` and the built-in noises do
neither, so their settings are checked in bulk, and each is made when it is first asked for.
"""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, overload

import jax
import numpy as np

from whiteout_jax.aliases import Setting
from whiteout_jax.noise.base import Noise

Make = Callable[..., Setting]


class Column(NamedTuple):
    """An argument that varies: setting `i` is given `values[picks[i]]`."""

    values: Sequence[object]
    picks: np.ndarray

    def __call__(self, position: int) -> object:
        return self.values[self.picks.item(position)]


def are_numbers(values: Sequence[object]) -> bool:
    """Whether all of the values are real numbers."""
    if not isinstance(values, list):  # A grid within a grid holds settings.
        return False
    return all(issubclass(kind, numbers.Real) for kind in set(map(type, values)))


class LazySettings(Sequence[Setting]):
    """Settings that are made on first use and then kept, so that each has one identity."""

    def __init__(self, size: int) -> None:
        self._made: list[Setting | None] = [None] * size

    def _make(self, position: int) -> Setting:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._made)

    @overload
    def __getitem__(self, index: int) -> Setting: ...
    @overload
    def __getitem__(self, index: slice) -> list[Setting]: ...
    def __getitem__(self, index: int | slice) -> Setting:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        setting = self._made[index]
        if setting is None:
            setting = self._made[index] = self._make(int(index))
        return setting

    def __iter__(self) -> Iterator[Setting]:
        return map(self.__getitem__, range(len(self)))


class LazyDicts(LazySettings):
    """The settings of `grid(dict, ...)`."""

    def __init__(
        self, arguments: Mapping[str, object], columns: Mapping[str, Column], size: int
    ) -> None:
        super().__init__(size)
        self._arguments, self._columns = arguments, columns

    def _make(self, position: int) -> dict[str, object]:
        setting = dict(self._arguments)
        for name, column in self._columns.items():
            setting[name] = column(position)
        return setting


class LazyNoises(LazySettings):
    """The settings of a built-in noise, as copies of a few templates with other numbers in them.

    There is a template for each combination of the arguments that are not numbers, such as the
    mode. A built-in noise holds each of its numbers to an interval, whatever the other numbers
    are. So if it accepts the least and the greatest values, it accepts all of the settings.
    """

    def __init__(
        self,
        kind: type[Noise],
        arguments: Mapping[str, object],
        columns: Mapping[str, Column],
        size: int,
    ) -> None:
        super().__init__(size)
        fields = dataclasses.fields(kind)  # type: ignore[arg-type]
        traced = {field.name for field in fields if not field.metadata.get("static")}
        self._numbers: dict[str, np.ndarray] = {}
        others: dict[str, Column] = {}
        combination = np.zeros(size, int)
        for name, column in columns.items():
            if name in traced and are_numbers(column.values):
                self._numbers[name] = np.array(column.values, float)[column.picks]
            else:
                others[name] = column
                combination = combination * len(column.values) + column.picks

        # A NaN is both the least and the greatest value here, so it is refused too.
        least = {name: values.min().item() for name, values in self._numbers.items()}
        greatest = {name: values.max().item() for name, values in self._numbers.items()}
        _, firsts, self._template_of = np.unique(
            combination, return_index=True, return_inverse=True
        )
        self._templates = []
        for position in firsts.tolist():
            chosen = {name: column(position) for name, column in others.items()}
            self._templates.append(kind(**{**arguments, **chosen, **least}))
            if greatest != least:
                kind(**{**arguments, **chosen, **greatest})

    def _make(self, position: int) -> Noise:
        template = self._templates[self._template_of.item(position)]
        noise = object.__new__(type(template))  # Its values have been validated already.
        fields = vars(noise)
        fields.update(vars(template))
        for name, values in self._numbers.items():
            fields[name] = values.item(position)
        return noise

    def stacked(self) -> Noise | None:
        """All settings as one noise with a leading axis, if they differ only in their numbers."""
        if len(self._templates) > 1:
            return None
        noise = jax.tree.map(lambda leaf: np.repeat([leaf], len(self), axis=0), self._templates[0])
        vars(noise).update({name: values.copy() for name, values in self._numbers.items()})
        return noise


def make_settings(
    make: Make, arguments: Mapping[str, object], columns: Mapping[str, Column], size: int
) -> Sequence[Setting]:
    """`size` settings, each `make(**arguments)` with the columns' values in place of theirs."""
    if size == 0:
        return []
    if make is dict:
        return LazyDicts(arguments, columns, size)
    is_noise = isinstance(make, type) and issubclass(make, Noise)
    if is_noise and make.__module__.startswith("whiteout_jax.noise."):
        return LazyNoises(make, arguments, columns, size)  # type: ignore[arg-type]

    picked = {}
    for name, (values, picks) in columns.items():
        picked[name] = [values[pick] for pick in picks.tolist()]
    settings = []
    given = dict(arguments)
    for position in range(size):
        for name, values in picked.items():
            given[name] = values[position]
        settings.append(make(**given))
    return settings
