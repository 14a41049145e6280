"""Results as arrays with a row for each setting and a column for each replica, and as xarray."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from whiteout_jax.tuning.store import Arrays, Store


class Outputs:
    """What was measured of each fit at each stage.

    Attributes:
        layout: The "settings" and "replicas" axes with their labels, more "coords", and the
            "stops": the epochs at which the stages end.
        done: Stages x settings x replicas: which fits were measured.
        arrays: By name: stages x settings x replicas x the shape of that output.
    """

    def __init__(self, layout: dict[str, Any]) -> None:
        self.layout = layout
        sizes = [math.prod(map(len, layout[axes].values())) for axes in ("settings", "replicas")]
        self.done = np.zeros((len(layout["stops"]), *sizes), bool)
        self.arrays: Arrays = {}

    def allocate(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if name not in self.arrays:
            blank = np.nan if np.issubdtype(dtype, np.inexact) else 0
            self.arrays[name] = np.full(self.done.shape + shape, blank, dtype)
        if (known := self.arrays[name].shape[3:]) != shape:
            raise ValueError(
                f"The output {name!r} has shape {known} for one setting and {shape} for another."
            )
        return self.arrays[name]

    def record(self, stage: int, fits: np.ndarray, outputs: Arrays) -> None:
        for name, values in outputs.items():
            self.allocate(name, values.shape[1:], values.dtype)[stage, *fits.T] = values
        self.done[stage, *fits.T] = True

    def label(self, values: np.ndarray, name: str, *, staged: bool = False) -> xr.DataArray:
        """Labels settings x replicas x ..., which has the stages in front if `staged`."""
        axes = {**self.layout["settings"], **self.layout["replicas"]}
        if staged:
            values, axes = np.moveaxis(values, 0, 2), {**axes, "epoch": self.layout["stops"]}
        extra = values.shape[2 + staged :]
        return xr.DataArray(
            values.reshape(*map(len, axes.values()), *extra),
            dims=[*axes, *(f"{name}_{axis}" for axis in range(len(extra)))],
            coords={**axes, **{n: tuple(coord) for n, coord in self.layout["coords"].items()}},
            name=name,
        )

    def dataset(self, *, staged: bool = False) -> xr.Dataset:
        named = {**self.arrays, "finished": self.done}
        return xr.Dataset(
            {n: self.label(a if staged else a[-1], n, staged=staged) for n, a in named.items()}
        )


def open_sweep(directory: str | Path) -> xr.Dataset:
    """The results in the folder of a `sweep` or `map_trials`, finished or not, as xarray.

    None of the code that made them is needed. "finished" marks the fits that have a result, and
    `.to_dataframe()` gives a table. A sweep that was measured more than once has an "epoch" axis.
    """
    store = Store(directory)
    if not (manifests := store.manifests()):
        raise FileNotFoundError(f"{directory} holds no sweep.")
    outputs = Outputs(manifests[0]["layout"])
    for result in store.results():
        outputs.record(*result)
    return outputs.dataset(staged=len(outputs.done) > 1).assign_attrs(manifests[0]["versions"])
