"""The names and values by which results and stored sweeps refer to settings."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from whiteout_jax.aliases import Setting

Label = float | str
Dims = dict[str, list[Label]]  # The labels along each axis.
Coords = dict[str, tuple[str, list[Label]]]  # More labels, as `name: (axis, values)`.
RESERVED = ("seed", "fold", "dataset", "epoch")  # Results have axes of these names already.

_PLAIN_NUMBERS = {bool, int, float}


def label(value: object) -> Label:
    """A value as it appears in the coordinates of a result."""
    if type(value) is float:  # By far the commonest, and the next test is slow.
        return value
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        return value.item()
    if isinstance(value, int | float | str):
        return value
    name = getattr(value, "__name__", None)
    return name or re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def labels_of(values: Iterable[Setting]) -> list[Label]:
    """The labels of several values: all numbers, or else all text."""
    given = list(values)
    if set(map(type, given)) <= _PLAIN_NUMBERS:
        return given
    labels = [label(value) for value in given]
    if any(isinstance(one, str) for one in labels):
        return [str(one) for one in labels]
    return labels


def _leaf_names(setting: Setting) -> list[str]:
    paths = [path for path, _ in jax.tree.leaves_with_path(setting)]
    return [jax.tree_util.keystr(path, simple=True, separator="_") or "value" for path in paths]


def scalars_of_each(settings: Iterable[Setting]) -> Iterator[dict[str, Label]]:
    """The single values of each setting, by name. Arrays are left out."""
    names: dict[PyTreeDef, list[str]] = {}  # Paths are slow to find, and most settings share them.
    for setting in settings:
        scalars: dict[str, Label] = {}
        if dataclasses.is_dataclass(setting):
            scalars["kind"] = type(setting).__name__
            if hasattr(setting, "mode"):
                scalars["mode"] = setting.mode
        leaves, tree = jax.tree.flatten(setting)
        if tree not in names:
            names[tree] = _leaf_names(setting)
        for name, leaf in zip(names[tree], leaves, strict=True):
            if type(leaf) is float or np.ndim(leaf) == 0:
                scalars[name] = label(leaf)
        yield scalars


def named_leaves(setting: Setting) -> Iterable[tuple[str, Label]]:
    """One setting's single values, with their names."""
    return next(scalars_of_each([setting])).items()


def values_of_each(
    settings: Iterable[Setting], rows: Iterable[Mapping[str, Label]]
) -> Iterator[dict[str, Label]]:
    """The single values of each setting, together with its labels in a grid.

    A label of "nan" stands for a name that only other settings have, and is left out.
    """
    for values, row in zip(scalars_of_each(settings), rows, strict=True):
        for name, value in row.items():
            if value == value and value != "nan":  # A NaN differs from itself.
                values[name] = value
        yield values


def values_of(setting: Setting, labels: Mapping[str, Label]) -> dict[str, Label]:
    """`values_of_each` for one setting."""
    return next(values_of_each([setting], [labels]))


def rows_of(dims: Dims, coords: Coords) -> list[dict[str, Label]]:
    """The labels of each setting of a grid."""
    rows = []
    for indices in itertools.product(*(range(len(labels)) for labels in dims.values())):
        index = dict(zip(dims, indices, strict=True))
        row = {name: labels[index[name]] for name, labels in dims.items()}
        for name, (dim, labels) in coords.items():
            row[name] = labels[index[dim]]
        rows.append(row)
    return rows


def coords_of(rows: Sequence[Mapping[str, Label]]) -> Coords:
    """The labels that differ within a list of settings."""
    coords = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
        values = labels_of(row.get(name, math.nan) for row in rows)
        if len(set(values)) > 1 and name not in (*RESERVED, "setting"):
            coords[name] = ("setting", values)
    return coords
