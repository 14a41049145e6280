"""Results as arrays with a row for each setting and a column for each replica, and as xarray.

A replica is one combination of data set, seed and fold.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sized

import numpy as np
import xarray as xr

from whiteout_jax.data.storage import Arrays
from whiteout_jax.tuning.fits import Entry, Record
from whiteout_jax.tuning.grid_labels import Coords, Dims, Label, rows_of


@dataclasses.dataclass(frozen=True)
class Layout:
    """The axes of a sweep's results.

    Attributes:
        settings: The labels along each axis of the grid.
        coords: More labels along those axes.
        replicas: The same for the data sets, seeds and folds.
        stops: The epochs at which the fits are measured.
        held_out: The most validation rows in a fold, if predictions are kept.
    """

    settings: Dims
    coords: Coords
    replicas: dict[str, list[int]]
    stops: list[int]
    held_out: int | None = None

    def setting_labels(self) -> list[dict[str, Label]]:
        return rows_of(self.settings, self.coords)

    def replica_labels(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*self.replicas.values()))

    def replica(self, **place: int) -> int:
        """The position of a replica, given its `dataset`, `seed` and `fold`."""
        for name, index in place.items():
            if index not in self.replicas.get(name, [0]):
                raise IndexError(f"The sweep has no {name} {index}.")
        shape = [len(labels) for labels in self.replicas.values()]
        return int(np.ravel_multi_index([place[name] for name in self.replicas], shape))


class Scores:
    """What was measured of each fit at each stop.

    Attributes:
        done: Stops x settings x replicas: which fits were measured.
        arrays: By name: stops x settings x replicas x the shape of that output.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        settings = math.prod(map(len, layout.settings.values()))
        replicas = math.prod(map(len, layout.replicas.values()))
        self.done = np.zeros((len(layout.stops), settings, replicas), bool)
        self.arrays: Arrays = {}

    def record(self, epoch: int, places: np.ndarray, outputs: Arrays) -> None:
        """`places` has the setting and the replica of each row of the outputs."""
        index = (self.layout.stops.index(epoch), *places.T)
        for name, values in outputs.items():
            if name == "predictions" and self.layout.held_out:
                values = _with_rows(values, self.layout.held_out)
            self._array(name, values.shape[1:], values.dtype)[index] = values
        self.done[index] = True

    def record_entries(self, entries: Iterable[tuple[int, int, Entry]]) -> None:
        """The same from each fit's setting, replica and entry."""
        by_record: dict[Record, list[int]] = collections.defaultdict(list)
        for setting, replica, entry in entries:
            by_record[entry.record] += (setting, replica, entry.row)
        for record, numbers in by_record.items():
            table = np.reshape(numbers, (-1, 3))
            outputs = {name: array[table[:, 2]] for name, array in record.outputs.items()}
            self.record(record.epoch, table[:, :2], outputs)

    def add_output(self, name: str, shape: tuple[int, ...] = (), dtype: type = float) -> None:
        """Adds an output that no fit has given yet."""
        self._array(name, shape, np.dtype(dtype))

    def _array(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if name not in self.arrays:
            blank = np.nan if np.issubdtype(dtype, np.inexact) else 0
            self.arrays[name] = np.full(self.done.shape + shape, blank, dtype)
        known = self.arrays[name].shape[3:]
        if known != shape:
            raise ValueError(
                f"The output {name!r} has shape {known} for one setting and {shape} for another."
            )
        return self.arrays[name]

    def label(self, values: np.ndarray, name: str, *, by_epoch: bool = False) -> xr.DataArray:
        """Labels an array shaped like those in `arrays`: whole, or at its last stop."""
        axes: dict[str, Sized] = {**self.layout.settings, **self.layout.replicas}
        extra = values.shape[3:]
        if by_epoch:
            values, axes = np.moveaxis(values, 0, 2), {**axes, "epoch": self.layout.stops}
        else:
            values = values[-1]
        return xr.DataArray(
            values.reshape(*map(len, axes.values()), *extra),
            dims=[*axes, *(f"{name}_{axis}" for axis in range(len(extra)))],
            coords={**axes, **{name: tuple(coord) for name, coord in self.layout.coords.items()}},
            name=name,
        )

    def dataset(self, *, by_epoch: bool = False) -> xr.Dataset:
        taken = {*self.layout.settings, *self.layout.coords, *self.layout.replicas}
        variables = {}
        for name, values in {**self.arrays, "finished": self.done}.items():
            name = f"output_{name}" if name in taken else name
            variables[name] = self.label(values, name, by_epoch=by_epoch)
        return xr.Dataset(variables)


def _with_rows(predictions: np.ndarray, rows: int) -> np.ndarray:
    """Cuts or pads each fit's predictions, as folds differ in size."""
    widths = [(0, 0)] * predictions.ndim
    widths[1] = (0, max(rows - predictions.shape[1], 0))
    return np.pad(predictions[:, :rows], widths)
