"""Runs settings of a grid on every replica, and labels what comes back."""

import collections
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from whiteout_jax.aliases import Setting
from whiteout_jax.data.storage import Arrays
from whiteout_jax.tuning.fits import Fit, Fold, Outcome
from whiteout_jax.tuning.folder import Folder, StoredGrid
from whiteout_jax.tuning.grid_labels import Label, values_of_each
from whiteout_jax.tuning.grids import Grid
from whiteout_jax.tuning.runner import Planned, Runner
from whiteout_jax.tuning.scores import Layout, Scores
from whiteout_jax.tuning.store import ID_BYTES
from whiteout_jax.tuning.tasks import Report

# callback(labels, metrics): the labels name the setting, the seed, the fold and the epoch.
Callback = Callable[[dict[str, Label], dict[str, float]], None]
Cell = tuple[int, int]  # The position of a setting in the grid, and the position of a replica.


class Replica(NamedTuple):
    """One combination of data set, seed and fold."""

    seed: tuple[int, ...]
    fold: Fold | None


class Unfinished(Exception):
    """Some fits are not there, because they are another job's. A search cannot go on yet."""


class _Cells:
    """Some settings on each replica in turn. A list of them would cost memory for every fit."""

    def __init__(self, positions: Sequence[int], replicas: int) -> None:
        self._positions, self._replicas = positions, replicas

    def __iter__(self) -> Iterator[Cell]:
        for replica in range(self._replicas):
            for position in self._positions:
                yield position, replica

    def __getitem__(self, number: int) -> Cell:
        replica, index = divmod(number, len(self._positions))
        return self._positions[index], replica


class GridRun:
    """What `sweep`, its searches and `map_trials` work with.

    Attributes:
        scores: All that has been measured.
        outcomes: By setting and replica: the fits whose states were kept.
    """

    def __init__(
        self,
        runner: Runner,
        grid: Grid,
        replicas: Sequence[Replica],
        layout: Layout,
        callback: Callback | None = None,
    ) -> None:
        self.runner, self.grid, self.replicas = runner, grid, replicas
        self.scores = Scores(layout)
        self.outcomes: dict[Cell, Outcome] = {}
        self._settings, self._callback = list(grid), callback
        self._folder = Folder(runner.store) if runner.store else None
        self._ids: list[bytes] = []

    def plan(self) -> list[Planned]:
        """Traces each structure of setting in the grid."""
        return self.runner.plan(self._settings, Fit(None, *self.replicas[0]))

    def claim(self, inputs: Callable[[], dict[str, str]], code: str) -> None:
        """Takes the folder, if there is one, or refuses it. See `Folder.claim`."""
        if self._folder is None:
            return
        planned = self.plan()
        programs: dict[str, list[str]] = {}
        for plan in dict.fromkeys(one.plan for one in planned):
            programs.setdefault(plan.structure.name, []).append(self.runner.planner.digest(plan))

        repeats: collections.Counter[str] = collections.Counter()
        for one in planned:  # A setting that is listed twice has two places.
            repeats[one.digest] += 1
            name = f"{one.digest}{repeats[one.digest]}"
            self._ids.append(hashlib.sha256(name.encode()).digest()[:ID_BYTES])

        layout = self.scores.layout
        values = list(values_of_each(self._settings, layout.setting_labels()))
        self._folder.claim(inputs(), code, programs, StoredGrid(layout, list(self._ids), values))

    def run(
        self,
        positions: Iterable[int],
        *,
        until: int | None = None,
        keep: bool = False,
        widest: int | None = None,
        setting_at: Callable[[int, int], Setting] | None = None,
    ) -> None:
        """Trains some settings on every replica, carrying on from where they are.

        Args:
            positions: The settings' positions in the grid.
            until: One of the stops. By default, the last.
            keep: Whether to keep their states.
            widest: As for `Runner.run`.
            setting_at: From a position and a replica to a setting that replaces the grid's.

        Raises:
            Unfinished: After recording the rest, if some of the fits are left to other jobs.
        """
        stops = [stop for stop in self.scores.layout.stops if until is None or stop <= until]
        done = self.scores.done[len(stops) - 1]
        asked = np.fromiter(positions, int)
        wanted = asked[~done[asked].all(1)].tolist()
        if not wanted:
            return

        cells, fits = _Cells(wanted, len(self.replicas)), []
        for cell in cells:
            position, replica = cell
            setting = setting_at(position, replica) if setting_at else self._settings[position]
            earlier = self.outcomes.pop(cell, None)
            fits.append(Fit(setting, *self.replicas[replica], earlier=earlier))

        outcomes = self.runner.run(
            fits,
            stops,
            keep="state" if keep else None,
            report=self._reporter(cells) if self._callback else None,
            announce=lambda identities: self._place(cells, identities),
            widest=widest,
        )
        self.scores.record_entries(
            (position, replica, entry)
            for (position, replica), outcome in zip(cells, outcomes, strict=True)
            for entry in map(outcome.measured, stops)
            if entry
        )
        if keep:
            self.outcomes.update(zip(cells, outcomes, strict=True))
        if not done[wanted].all():
            raise Unfinished

    def _place(self, cells: _Cells, identities: dict[int, bytes]) -> None:
        """Notes in the folder where in the grid each of these fits belongs."""
        assert self._folder
        replicas, places = self.scores.layout.replica_labels(), {}
        for number, identity in identities.items():
            position, replica = cells[number]
            places[self._ids[position], replicas[replica]] = identity
        self._folder.place(places)

    def _reporter(self, cells: _Cells) -> Report:
        layout = self.scores.layout
        settings, replicas = layout.setting_labels(), layout.replica_labels()

        def report(number: int, epoch: int, outputs: Arrays) -> None:
            assert self._callback
            position, replica = cells[number]
            where = dict(zip(layout.replicas, replicas[replica], strict=True))
            metrics = {name: float(value) for name, value in outputs.items() if value.ndim == 0}
            self._callback({**settings[position], **where, "epoch": epoch}, metrics)

        return report
