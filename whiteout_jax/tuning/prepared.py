"""A sweep that keeps what it traced and compiled, for many calls."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict, Unpack

from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data, Setting
from whiteout_jax.tuning.folds import Folds
from whiteout_jax.tuning.grid_run import Callback
from whiteout_jax.tuning.grids import Grid, as_grid
from whiteout_jax.tuning.result import SweepResult
from whiteout_jax.tuning.sweep_run import Arguments, SweepRun


class Changes(TypedDict, total=False):
    """The arguments of `sweep` that each call of a prepared sweep may replace."""

    key: Array | int
    epochs: int
    seeds: int
    folds: Folds | None
    groups: ArrayLike | None
    validation: Data
    sample_weight: Data
    curve_points: int
    callback: Callback | None
    keep_models: bool
    directory: str | Path | None
    share: tuple[int, int] | None
    progress: bool | None


class PreparedSweep:
    """A sweep whose code has been traced and compiled. Make one with `prepare_sweep`."""

    def __init__(self, arguments: Arguments) -> None:
        if isinstance(arguments.folds, Iterator):  # Each call reads them.
            arguments = dataclasses.replace(arguments, folds=list(arguments.folds))
        self._arguments = dataclasses.replace(arguments, grid=as_grid(arguments.grid))
        options = dataclasses.replace(
            arguments.options(), directory=None, share=None, alone=True, only_compile=True
        )
        first = SweepRun(self._arguments, options)
        first.train()
        self._preparation = first.preparation()

    def __call__(
        self,
        grid: Grid | Setting = None,
        x: Data = None,
        y: Data = None,
        **changes: Unpack[Changes],
    ) -> SweepResult:
        """Runs the sweep. Whatever is left out is as it was given to `prepare_sweep`.

        Args:
            grid: Other settings.
            x: Other inputs, with the same columns and dtypes.
            y: Other targets, likewise.
            **changes: Other values for any of `key`, `epochs`, `seeds`, `folds`, `groups`,
                `validation`, `sample_weight`, `curve_points`, `callback`, `keep_models`,
                `directory`, `share` and `progress`.

        Returns:
            What `sweep` would return for these arguments.
        """
        for name in changes.keys() - Changes.__annotations__.keys():
            raise TypeError(f"A prepared sweep cannot change {name!r}. Call `prepare_sweep` again.")
        positional = {"grid": grid, "x": x, "y": y}
        given = {name: value for name, value in positional.items() if value is not None}
        arguments = dataclasses.replace(self._arguments, **given, **changes)
        return SweepRun(arguments, arguments.options(), self._preparation).run()
