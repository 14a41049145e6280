"""Runs settings of a grid on every replica, and labels what comes back."""

import collections
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from whiteout_jax.aliases import PyTree
from whiteout_jax.data import storage
from whiteout_jax.data.storage import Arrays
from whiteout_jax.tuning.fits import Fit, Fold, Outcome
from whiteout_jax.tuning.folder import Folder, StoredGrid
from whiteout_jax.tuning.grids import Grid, Label, values_of
from whiteout_jax.tuning.runner import Runner
from whiteout_jax.tuning.scores import Layout, Scores
from whiteout_jax.tuning.store import ID_BYTES

# callback(labels, metrics): the labels name the setting, the seed, the fold and the epoch.
Callback = Callable[[dict[str, Label], dict[str, float]], None]


class Replica(NamedTuple):
    """One combination of data set, seed and fold."""

    seed: tuple[int, ...]
    fold: Fold | None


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
        self.outcomes: dict[tuple[int, int], Outcome] = {}
        self._callback = callback
        self._folder = Folder(runner.store) if runner.store else None
        self._ids: list[bytes] = []

    def claim(self, question: Callable[[], dict[str, str]], code: str) -> None:
        """Takes the folder, if there is one, or refuses it. See `Folder.claim`."""
        if self._folder is None:
            return
        tasks = self.runner.prepare([Fit(setting, *self.replicas[0]) for setting in self.grid])
        programs: dict[str, list[str]] = {}
        for plan in dict.fromkeys(task.plan for task in tasks):
            programs.setdefault(plan.structure.name, []).append(plan.digest)
        repeats: collections.Counter[str] = collections.Counter()
        for task in tasks:  # A setting that is listed twice has two places.
            name = storage.digest(task.plan.digest, *task.numbers)
            repeats[name] += 1
            self._ids.append(hashlib.sha256(f"{name}{repeats[name]}".encode()).digest()[:ID_BYTES])
        labels = self.scores.layout.setting_labels()
        values = [values_of(setting, row) for setting, row in zip(self.grid, labels, strict=True)]
        grid = StoredGrid(self.scores.layout, list(self._ids), values)
        self._folder.claim(question(), code, programs, grid)

    def run(
        self,
        positions: Iterable[int],
        *,
        until: int | None = None,
        keep: bool = False,
        widest: int | None = None,
        setting_at: Callable[[int, int], PyTree] | None = None,
    ) -> None:
        """Trains some settings on every replica, carrying on from where they are.

        Args:
            positions: The settings' positions in the grid.
            until: One of the stops. By default, the last.
            keep: Whether to keep their states.
            widest: As for `Runner.run`.
            setting_at: From a position and a replica to a setting that replaces the grid's.
        """
        layout = self.scores.layout
        stops = [stop for stop in layout.stops if until is None or stop <= until]
        wanted = [int(p) for p in positions if not self.scores.done[len(stops) - 1, p].all()]
        places = [(p, replica) for replica in range(len(self.replicas)) for p in wanted]
        if not places:
            return
        fits = []
        for position, replica in places:
            setting = setting_at(position, replica) if setting_at else self.grid[position]
            earlier = self.outcomes.pop((position, replica), None)
            fits.append(Fit(setting, *self.replicas[replica], earlier=earlier))

        def announce(ids: list[bytes]) -> None:
            assert self._folder
            labels = layout.replica_labels()
            named = [(self._ids[position], labels[replica]) for position, replica in places]
            self._folder.place(dict(zip(named, ids, strict=True)))

        outcomes = self.runner.run(
            fits,
            stops,
            keep="state" if keep else None,
            report=self._reporter(places) if self._callback else None,
            announce=announce,
            widest=widest,
        )
        self.scores.record_entries(
            (*place, entry)
            for place, outcome in zip(places, outcomes, strict=True)
            for entry in map(outcome.measured, stops)
            if entry
        )
        if keep:
            self.outcomes.update(zip(places, outcomes, strict=True))

    def _reporter(self, places: Sequence[tuple[int, int]]) -> Callable[[int, int, Arrays], None]:
        layout = self.scores.layout
        settings, replicas = layout.setting_labels(), layout.replica_labels()

        def report(number: int, epoch: int, outputs: Arrays) -> None:
            assert self._callback
            position, replica = places[number]
            where = dict(zip(layout.replicas, replicas[replica], strict=True))
            metrics = {name: float(value) for name, value in outputs.items() if value.ndim == 0}
            self._callback({**settings[position], **where, "epoch": epoch}, metrics)

        return report
