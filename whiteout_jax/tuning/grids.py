"""Labelled sequences of settings."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax import Array

from whiteout_jax.aliases import Setting
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.tuning import structures, trees
from whiteout_jax.tuning.grid_labels import (  # noqa: F401
    RESERVED,
    Coords,
    Dims,
    Label,
    coords_of,
    label,
    labels_of,
    named_leaves,
    rows_of,
    scalars_of_each,
    values_of,
    values_of_each,
)
from whiteout_jax.tuning.grid_settings import (
    Column,
    LazyNoises,
    LazySettings,
    Make,
    are_numbers,
    make_settings,
)


class Grid(Sequence[Setting]):
    """A labelled sequence of settings. Build one with `grid` or `random_grid`.

    Attributes:
        dims: The labels along each axis.
        coords: More labels, as `name: (axis, values)`.
        shape: The length of each axis.
        arms: If it joins named grids: the positions of each one's settings, in that one's shape.
    """

    def __init__(
        self,
        settings: Iterable[Setting],
        dims: Dims,
        coords: Coords | None = None,
        arms: dict[str, np.ndarray] | None = None,
    ) -> None:
        self.dims, self.coords, self.arms = dims, coords or {}, arms or {}
        self.shape = tuple(map(len, dims.values()))
        for name in [*self.dims, *self.coords]:
            if name in RESERVED:
                raise ValueError(f"Results use the name {name!r} themselves. Choose another.")
        self._settings = settings if isinstance(settings, LazySettings) else list(settings)
        if not self._settings:
            raise ValueError("The grid is empty: every axis needs at least one value.")

    def __len__(self) -> int:
        return len(self._settings)

    def __getitem__(self, index: int | slice) -> Setting:
        return self._settings[index]

    def __iter__(self) -> Iterator[Setting]:
        return iter(self._settings)

    def __repr__(self) -> str:
        if self.arms:
            sizes = {name: positions.size for name, positions in self.arms.items()}
        else:
            sizes = dict(zip(self.dims, self.shape, strict=True))
        return f"Grid({', '.join(f'{name}: {size}' for name, size in sizes.items())})"

    @property
    def settings(self) -> Setting:
        """All settings as one pytree with a leading axis, ready for `jax.vmap`.

        Examples:
            >>> import whiteout_jax as wj
            >>> wj.grid(wj.Whiteout, sigma2=[0.1, 0.4], lam=[0.0, 1.0]).settings.sigma2
            array([0.1, 0.1, 0.4, 0.4])
        """
        if isinstance(self._settings, LazyNoises):
            stacked = self._settings.stacked()
            if stacked is not None:
                return stacked
        splits = [structures.split(setting) for setting in self]
        if len({split.structure for split in splits}) > 1:
            raise ValueError("These settings differ in structure, so they form no single pytree.")
        columns = zip(*(split.numbers for split in splits), strict=True)
        return splits[0].structure.assemble(map(np.asarray, columns))


Axis = list[object] | Grid


def _as_axis(values: object) -> Axis | None:
    """The values to try, or None for an argument that is fixed."""
    if isinstance(values, Grid):
        return values
    if isinstance(values, np.ndarray | jax.Array) and values.ndim == 1:
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        return None
    listed: list[Setting] = list(values)
    if are_numbers(listed) and any(isinstance(value, float) for value in listed):
        return list(map(float, listed))  # An integer would be compiled on its own.
    return listed


def _is_one_value(make: Make, name: str, values: object) -> bool:
    """Whether a list is a single value of an argument that takes one, as `groups=[0, 0, 1]` is."""
    return isinstance(make, type) and issubclass(make, Noise) and make.is_one_value(name, values)


def _distinct_labels(values: list[object]) -> list[Label]:
    """Labels for an axis. Where texts repeat, as those of two lambdas do, all are numbered."""
    labels = labels_of(values)
    is_text = bool(labels) and isinstance(labels[0], str)
    if is_text and len(set(labels)) < len(labels):
        return [f"{index}: {text}" for index, text in enumerate(labels)]
    return labels


def _label_axes(axes: Mapping[str, Axis]) -> tuple[Dims, Coords]:
    """Labels a product. An inner grid keeps its own names, with a prefix if one of them clashes."""
    names = list(axes)
    for axis in axes.values():
        if isinstance(axis, Grid):
            names += [*axis.dims, *axis.coords]
    dims: Dims = {}
    coords: Coords = {}
    for name, axis in axes.items():
        if not isinstance(axis, Grid):
            dims[name] = _distinct_labels(axis)
            continue
        clashes = any(names.count(inner) > 1 for inner in [*axis.dims, *axis.coords])
        prefix = f"{name}_" if clashes else ""
        for dim, labels in axis.dims.items():
            dims[prefix + dim] = labels
        for coord, (dim, labels) in axis.coords.items():
            coords[prefix + coord] = (prefix + dim, labels)
    return dims, coords


def grid(make: Make | Sequence[Setting], /, **axes: object) -> Grid:
    """Every combination of the values in `axes`, each passed to `make`; or a list as a grid.

    A setting is any pytree. Its floats and arrays are mapped with `vmap`. Anything else (a mode,
    an integer width, a function) is structure, and each value of it is compiled in an outer loop.

    Args:
        make: A noise class, `dict`, or any function of the axes. Or a list of settings.
        **axes: A list, tuple, range, 1-D array or grid is an axis. Anything else is fixed.

    Returns:
        A sequence of settings in which the last axis changes fastest. Its `shape` has the length
        of each axis, and an inner grid contributes all of its own axes.

    Raises:
        ValueError: If an axis is empty, or `make` refuses one of the combinations.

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
    varied = {}
    for name, values in axes.items():
        axis = _as_axis(values)
        if axis is not None and not _is_one_value(make, name, values):
            varied[name] = axis
    shape = [len(axis) for axis in varied.values()]
    columns = {}
    for (name, axis), picks in zip(varied.items(), np.indices(shape), strict=True):
        columns[name] = Column(axis, picks.ravel())
    dims, coords = _label_axes(varied)
    settings = make_settings(make, axes, columns, math.prod(shape))
    return Grid(settings, dims or {"setting": [0]}, coords)


def _draw(name: str, spec: object, size: int, rng: np.random.Generator) -> Column | None:
    """Random values for one argument, or None if it is fixed."""
    if isinstance(spec, tuple):
        if len(spec) != 2 or not 0 < spec[0] < spec[1]:
            raise ValueError(f"{name} needs a range with 0 < low < high, not {spec}.")
        logarithms = rng.uniform(np.log(spec[0]), np.log(spec[1]), size)
        return Column(np.exp(logarithms).tolist(), np.arange(size))
    if hasattr(spec, "rvs"):
        return Column(spec.rvs(size, random_state=rng).tolist(), np.arange(size))
    axis = _as_axis(spec)
    if axis is None:
        return None
    drawn, picks = np.unique(rng.integers(len(axis), size=size), return_inverse=True)
    return Column([axis[index] for index in drawn.tolist()], picks)


def random_grid(make: Make, size: int, /, *, key: Array | int, **axes: object) -> Grid:
    """`size` settings whose arguments are drawn at random.

    Args:
        make: A noise class, `dict`, or any function of the axes.
        size: The number of settings.
        key: Seeds the draws.
        **axes: A tuple `(low, high)` is drawn log-uniformly, a list uniformly from its values,
            and a SciPy distribution from itself. Anything else is fixed.

    Returns:
        A grid of shape `(size,)`. Its `coords` hold the values that were drawn.

    Examples:
        >>> import whiteout_jax as wj
        >>> drawn = wj.random_grid(wj.Whiteout, 200, key=0, sigma2=(0.01, 1), gamma=[0.5, 1.0])
        >>> drawn, list(drawn.coords)
        (Grid(setting: 200), ['sigma2', 'gamma'])
    """
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    columns = {}
    coords: Coords = {}
    for name, spec in axes.items():
        column = None if _is_one_value(make, name, spec) else _draw(name, spec, size, rng)
        if column is not None:
            columns[name] = column
            labels = np.array(labels_of(column.values), object)
            coords[name] = ("setting", labels[column.picks].tolist())
    return Grid(make_settings(make, axes, columns, size), _one_axis(size), coords)


def _one_axis(size: int) -> Dims:
    return {"setting": list(range(size))}


def _from_list(settings: Iterable[Setting]) -> Grid:
    settings = list(settings)
    coords = coords_of(list(scalars_of_each(settings)))
    return Grid(settings, _one_axis(len(settings)), coords)


def _from_arms(arms: Mapping[str, Setting]) -> Grid:
    settings: list[Setting] = []
    rows: list[dict[str, Label]] = []
    arm_names: list[Label] = []
    positions = {}
    for name, given in arms.items():
        arm = as_grid(given if isinstance(given, Grid | list) else [given])
        positions[name] = len(settings) + np.arange(len(arm)).reshape(arm.shape)
        settings += arm
        rows += rows_of(arm.dims, arm.coords)
        arm_names += [name] * len(arm)

    # An axis of one arm may be a fixed value in another, which is then labelled with that value.
    axis_names = set().union(*rows)
    labelled = []
    for values in values_of_each(settings, rows):
        labelled.append({name: value for name, value in values.items() if name in axis_names})
    coords = coords_of(labelled)
    if "arm" in coords:
        raise ValueError("Results use the name 'arm' themselves. Choose another.")
    coords = {"arm": ("setting", arm_names), **coords}
    return Grid(settings, _one_axis(len(settings)), coords, positions)


def _is_arm(value: object) -> bool:
    """A grid, a list of settings, or a single noise (or None). A stack of noises is not."""
    if isinstance(value, Grid | list | None):
        return True
    return isinstance(value, Noise) and any(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(value))


def as_grid(settings: Grid | Setting) -> Grid:
    """A grid, from a grid, a list of settings, named arms, or a pytree of stacked leaves."""
    if isinstance(settings, Grid):
        return settings
    if isinstance(settings, list | range):
        return _from_list(settings)
    if isinstance(settings, Mapping) and all(map(_is_arm, settings.values())):
        return _from_arms(settings)
    leading_axes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(settings)}
    if len(leading_axes) != 1 or leading_axes == {()}:
        raise TypeError(f"Expected a grid or a list of settings, not {settings!r}.")
    (size,) = leading_axes.pop()
    stacked = jax.tree.map(np.asarray, settings)
    return _from_list(trees.take(stacked, row) for row in range(size))
