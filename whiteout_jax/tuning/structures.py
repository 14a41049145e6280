"""Splits a setting into its numbers, which `vmap` maps, and the rest, which a program fixes."""

import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from whiteout_jax.aliases import Setting


def is_number(leaf: object) -> bool:
    return isinstance(leaf, float | np.floating | np.ndarray | jax.Array)


class _Number(NamedTuple):
    shape: tuple[int, ...]
    kind: str


_FLOAT = _Number((), "f")


class _Fixed(NamedTuple):
    type: type  # So that 1 and True stay apart.
    value: Hashable


class Structure(NamedTuple):
    """What the settings that one program serves have in common."""

    tree: PyTreeDef
    leaves: tuple[_Number | _Fixed, ...]

    def assemble(self, numbers: Iterable[ArrayLike]) -> Setting:
        """The setting that has these numbers."""
        source = iter(numbers)
        leaves = [next(source) if isinstance(leaf, _Number) else leaf.value for leaf in self.leaves]
        return self.tree.unflatten(leaves)

    @property
    def name(self) -> str:
        """The same in every process, but not unique: all lambdas are named alike."""
        return re.sub(r" at 0x[0-9a-f]+", "", repr(self))


class Split(NamedTuple):
    structure: Structure
    numbers: list[ArrayLike]


def split(setting: Setting, fixed: Collection[int] = ()) -> Split:
    """`fixed` has the positions of leaves that are to be structure although they are numbers."""
    values, tree = jax.tree.flatten(setting)
    leaves: list[_Number | _Fixed] = []
    numbers: list[ArrayLike] = []
    for position, value in enumerate(values):
        if position in fixed:
            leaves.append(_Fixed(float, np.asarray(value).item()))
        elif isinstance(value, float):
            leaves.append(_FLOAT)
            numbers.append(value)
        elif is_number(value):
            leaves.append(_Number(value.shape, value.dtype.kind))
            numbers.append(value)
        else:
            leaves.append(_Fixed(type(value), value))
    return Split(Structure(tree, tuple(leaves)), numbers)


def which_vary(numbers: Sequence[Sequence[ArrayLike]], known: Sequence[bool]) -> tuple[bool, ...]:
    """For each number of some settings, whether it is `known` to vary or differs between them."""
    varies = list(known)
    for index, first in enumerate(numbers[0]):
        if not varies[index]:
            varies[index] = not all(_equal(own[index], first) for own in numbers)
    return tuple(varies)


def _equal(one: ArrayLike, other: ArrayLike) -> bool:
    if type(one) is float and type(other) is float:  # NumPy would take fifty times as long.
        return one is other or one == other
    return one is other or np.array_equal(one, other)
