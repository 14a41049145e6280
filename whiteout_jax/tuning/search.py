"""Ways to find a good setting without training every one to the end."""

import dataclasses
import math
from typing import Protocol

import numpy as np

from whiteout_jax.tuning.engine import Engine


@dataclasses.dataclass(frozen=True)
class Criterion:
    """The metric that settings are ranked by."""

    metric: str
    maximize: bool

    def merits(self, engine: Engine, stage: int = -1) -> np.ndarray:
        """Settings x replicas. Higher is better, and a diverged or missing fit is NaN."""
        arrays = engine.outputs.arrays
        if self.metric not in arrays:
            raise ValueError(f"select={self.metric!r} is not among the metrics {list(arrays)}.")
        return arrays[self.metric][stage].astype(float) * (1 if self.maximize else -1)

    def ranking(self, engine: Engine, stage: int = -1) -> np.ndarray:
        """The settings whose fits all ended well, best first. The loss breaks ties."""
        merit = self.merits(engine, stage).mean(1)
        order = np.lexsort((engine.outputs.arrays["loss"][stage].mean(1), -merit.round(6)))
        return order[~np.isnan(merit[order])]


class Search(Protocol):
    def stops(self, epochs: int) -> list[int]:
        """The epochs, before the last, at which fits must be measured."""

    def run(self, engine: Engine, criterion: Criterion, keep: bool) -> None:
        """Trains whichever settings it chooses."""


def _only(engine: Engine, settings: np.ndarray) -> np.ndarray:
    return np.isin(np.arange(len(engine.grid)), settings)[:, None]


@dataclasses.dataclass(frozen=True)
class Halving:
    """Successive halving: each round keeps the best 1 / `factor`, and trains them that much longer.

    Survivors carry on from their states, and are repacked into full chunks. The first round takes
    `epochs / factor ** (rounds - 1)` epochs, and settings must already differ by then.
    """

    factor: float = 4.0
    rounds: int = 3

    def __post_init__(self) -> None:
        if self.factor <= 1 or self.rounds < 2:
            raise ValueError("Halving needs factor > 1 and rounds >= 2.")

    def stops(self, epochs: int) -> list[int]:
        return [math.ceil(epochs / self.factor**k) for k in range(self.rounds - 1, 0, -1)]

    def run(self, engine: Engine, criterion: Criterion, keep: bool) -> None:
        stops, alive = list(engine.trial.stops), np.arange(len(engine.grid))
        widest = max(math.ceil(len(alive) / self.factor ** (self.rounds - 1)), 8)
        for stop in sorted(set(self.stops(stops[-1])) - {stops[-1]}):
            engine.run(_only(engine, alive), stage := stops.index(stop), widest=widest)
            ranked = criterion.ranking(engine, stage)
            alive = ranked[np.isin(ranked, alive)][: math.ceil(len(alive) / self.factor)]
        engine.run(_only(engine, alive), keep=keep, widest=widest)


@dataclasses.dataclass(frozen=True)
class Alternating:
    """The paper's search (Section II-B): tune one axis of the grid with the others held, in turn.

    It starts from the middle of each axis, and ends when a whole cycle changes nothing.
    """

    cycles: int = 5

    def stops(self, epochs: int) -> list[int]:
        return []

    def run(self, engine: Engine, criterion: Criterion, keep: bool) -> None:
        shape = engine.grid.shape
        numbers = np.arange(len(engine.grid)).reshape(shape)
        point = [(size - 1) // 2 for size in shape]
        for _ in range(self.cycles):
            before = list(point)
            for axis in range(len(shape)):
                line = np.moveaxis(numbers, axis, -1)[tuple(np.delete(point, axis))]
                engine.run(_only(engine, line), keep=keep)
                ranked = criterion.ranking(engine)
                for best in ranked[np.isin(ranked, line)][:1]:
                    point[axis] = line.tolist().index(best)
            if point == before:
                return
