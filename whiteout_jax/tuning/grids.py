"""Grids of settings, held as stacked pytrees."""

import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from whiteout_jax.noise.sampling import as_key

_RESERVED = ("seed", "fold", "dataset", "epoch")


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating | np.ndarray | jax.Array)


@dataclasses.dataclass(frozen=True)
class Stack:
    """Settings that differ only in their floats and arrays, so that one program serves them all.

    Attributes:
        members: Their positions in the grid.
        structure: The pytree of one setting.
        leaves: For each leaf, its static value, or an array with a row for each member.
        varies: For each leaf, whether it differs between the members.
    """

    members: np.ndarray
    structure: Any
    leaves: list[Any]
    varies: list[bool]

    def setting(self, row: int) -> Any:
        def pick(leaf: Any) -> Any:
            if not _is_traced(leaf):
                return leaf
            return leaf[row].item() if leaf.ndim == 1 else leaf[row]

        return self.structure.unflatten(map(pick, self.leaves))

    def varying(self, rows: np.ndarray) -> list[np.ndarray]:
        return [leaf[rows] for leaf, varies in zip(self.leaves, self.varies, strict=True) if varies]

    def constant(self) -> list[np.ndarray]:
        pairs = zip(self.leaves, self.varies, strict=True)
        return [leaf[0] for leaf, varies in pairs if _is_traced(leaf) and not varies]

    def assemble(self, varying: Sequence[Any], constant: Sequence[Any]) -> Any:
        sources = {True: iter(varying), False: iter(constant)}
        return self.structure.unflatten(
            next(sources[varies]) if _is_traced(leaf) else leaf
            for leaf, varies in zip(self.leaves, self.varies, strict=True)
        )


def _stack(settings: Iterable[Any]) -> list[Stack]:
    kinds: dict[Any, tuple[list[int], list[list[Any]]]] = {}
    for index, setting in enumerate(settings):
        leaves, structure = jax.tree.flatten(setting)
        kind = tuple(
            (True, getattr(leaf, "shape", ())) if _is_traced(leaf) else (False, leaf)
            for leaf in leaves
        )
        members, columns = kinds.setdefault((structure, kind), ([], [[] for _ in leaves]))
        members.append(index)
        for column, leaf in zip(columns, leaves, strict=True):
            column.append(leaf)
    stacks = []
    for (structure, _), (members, columns) in kinds.items():
        leaves = [_stack_column(column) for column in columns]
        varies = [_is_traced(a) and a.strides[0] > 0 and bool((a != a[0]).any()) for a in leaves]
        stacks.append(Stack(np.array(members), structure, leaves, varies))
    return stacks


def _stack_column(column: list[Any]) -> Any:
    first = column[0]
    if not _is_traced(first):
        return first
    if all(leaf is first for leaf in column):  # Pilot weights are not copied for each setting.
        return np.broadcast_to(first, (len(column), *np.shape(first)))
    return np.asarray(column)


def label(value: Any) -> Any:
    """A value as it appears in the coordinates of a result."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        return value.item()
    if isinstance(value, numbers.Real | str):
        return value
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _labels(values: Iterable[Any]) -> list[Any]:
    labels = [label(value) for value in values]
    mixed = len({isinstance(one, str) for one in labels}) > 1
    return [str(one) for one in labels] if mixed else labels


class Grid(Sequence[Any]):
    """A labelled sequence of settings. Build one with `grid` or `random_grid`.

    Attributes:
        dims: The labels along each axis.
        coords: More labels, as `name: (axis, values)`.
        stacks: The settings, grouped by the program that they need.
    """

    def __init__(
        self,
        settings: Iterable[Any],
        dims: dict[str, list[Any]],
        coords: dict[str, tuple[str, list[Any]]] | None = None,
    ) -> None:
        if taken := [name for name in [*dims, *(coords or {})] if name in _RESERVED]:
            raise ValueError(f"Results use the name {taken[0]!r} themselves. Choose another.")
        self.dims, self.coords, self.stacks = dims, coords or {}, _stack(settings)
        if not self.stacks:
            raise ValueError("The grid is empty: every axis needs at least one value.")
        self.shape = tuple(map(len, dims.values()))
        self._place = np.empty((len(self), 2), np.int32)
        for number, stack in enumerate(self.stacks):
            self._place[stack.members, 0] = number
            self._place[stack.members, 1] = np.arange(len(stack.members))

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        number, row = self._place[index]
        return self.stacks[number].setting(row)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Grid({', '.join(f'{name}: {len(values)}' for name, values in self.dims.items())})"

    @property
    def settings(self) -> Any:
        """All settings as one pytree with a leading axis, ready for `jax.vmap`."""
        if len(self.stacks) > 1:
            raise ValueError("These settings differ in structure, so they form no single pytree.")
        return self.stacks[0].structure.unflatten(self.stacks[0].leaves)


def _from_list(settings: Sequence[Any]) -> Grid:
    settings = list(settings)
    fields = [dict(_named_leaves(setting)) for setting in settings]
    coords = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(fields)):
        values = _labels(field.get(name, math.nan) for field in fields)
        if len(set(values)) > 1 and name not in (*_RESERVED, "setting"):
            coords[name] = ("setting", values)
    return Grid(settings, {"setting": list(range(len(settings)))}, coords)


def _named_leaves(setting: Any) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(setting):
        yield "kind", type(setting).__name__
        if hasattr(setting, "mode"):
            yield "mode", setting.mode
    for path, leaf in jax.tree.leaves_with_path(setting):
        if np.ndim(leaf) == 0:
            yield jax.tree_util.keystr(path, simple=True, separator="_") or "value", leaf


def _axis(values: Any) -> list[Any] | Grid | None:
    """The values to try, or None for an argument that is fixed."""
    if isinstance(values, Grid):
        return values
    if isinstance(values, np.ndarray | jax.Array) and values.ndim == 1:
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        return None
    numeric = all(isinstance(value, numbers.Real) for value in values)
    floats = numeric and any(isinstance(value, float) for value in values)
    return [float(value) for value in values] if floats else list(values)


def grid(make: Callable[..., Any] | Sequence[Any], /, **axes: Any) -> Grid:
    """The product of `axes`, each combination passed to `make`; or a grid from a list of settings.

    A setting is any pytree. Its floats and arrays are mapped with `vmap`. Anything else (a mode,
    an integer width, a function) is structure, and each value of it is compiled in an outer loop.

    Args:
        make: A noise class, `dict`, or any function of the axes. Or a list of settings.
        **axes: A list, tuple, range, 1-D array or grid is an axis. Anything else is fixed.

    Examples:
        >>> import whiteout_jax as wj
        >>> wj.grid(wj.Whiteout, sigma2=[0.1, 0.4], gamma=[0.5, 1.0, 1.5], lam=0.1)
        Grid(sigma2: 2, gamma: 3)
        >>> wj.grid(lambda s: wj.Whiteout(s, s), s=[0.1, 0.4])[1].lam
        0.4
        >>> wj.grid(dict, noise=wj.grid(wj.Dropout, rate=[0.1, 0.5]), lr=[0.01, 0.1])
        Grid(rate: 2, lr: 2)
    """
    if not callable(make):
        if axes:
            raise TypeError("Give either a list of settings, or a function and its axes.")
        return _from_list(make)
    varied = {name: axis for name, values in axes.items() if (axis := _axis(values)) is not None}
    inner = [n for a in varied.values() if isinstance(a, Grid) for n in (*a.dims, *a.coords)]
    dims: dict[str, list[Any]] = {}
    coords: dict[str, tuple[str, list[Any]]] = {}
    for name, axis in varied.items():
        if not isinstance(axis, Grid):
            dims[name] = labels = _labels(axis)
            if isinstance(next(iter(labels), 0), str) and len(set(labels)) < len(labels):
                dims[name] = [f"{index}: {text}" for index, text in enumerate(labels)]
            continue
        clashes = any(inner.count(n) > 1 or n in varied for n in (*axis.dims, *axis.coords))
        prefix = f"{name}_" if clashes else ""
        dims |= {prefix + dim: values for dim, values in axis.dims.items()}
        coords |= {prefix + n: (prefix + dim, values) for n, (dim, values) in axis.coords.items()}
    settings = (
        make(**{**axes, **dict(zip(varied, values, strict=True))})
        for values in itertools.product(*varied.values())
    )
    return Grid(settings, dims or {"setting": [0]}, coords)


def random_grid(make: Callable[..., Any], size: int, /, *, key: Array | int, **axes: Any) -> Grid:
    """`size` random settings.

    Args:
        make: As for `grid`.
        size: The number of settings.
        key: Seeds the draws.
        **axes: A tuple `(low, high)` is drawn log-uniformly, a list uniformly from its values,
            and a SciPy distribution from itself. Anything else is fixed.
    """
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    drawn = {}
    for name, spec in axes.items():
        if isinstance(spec, tuple):
            if len(spec) != 2 or not 0 < spec[0] < spec[1]:
                raise ValueError(f"{name} needs a range with 0 < low < high, not {spec}.")
            drawn[name] = np.exp(rng.uniform(np.log(spec[0]), np.log(spec[1]), size)).tolist()
        elif hasattr(spec, "rvs"):
            drawn[name] = spec.rvs(size, random_state=rng).tolist()
        elif (values := _axis(spec)) is not None:
            drawn[name] = [values[index] for index in rng.integers(len(values), size=size)]
    settings = (make(**{**axes, **{n: v[i] for n, v in drawn.items()}}) for i in range(size))
    coords = {name: ("setting", _labels(values)) for name, values in drawn.items()}
    return Grid(settings, {"setting": list(range(size))}, coords)


def as_grid(settings: Any) -> Grid:
    """A grid, from a grid, a list of settings, or a pytree whose leaves are all stacked."""
    if isinstance(settings, Grid):
        return settings
    if isinstance(settings, list | range):
        return _from_list(settings)
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(settings)}
    if len(lengths) != 1 or lengths == {()}:
        raise TypeError(f"Expected a grid or a list of settings, not {settings!r}.")
    stacked = jax.tree.map(np.asarray, settings)
    return _from_list([jax.tree.map(lambda a, i=i: a[i], stacked) for i in range(*lengths.pop())])
