"""Ways to find a good setting without training every one to the end."""

import dataclasses
import math
from typing import Protocol

import numpy as np

from whiteout_jax.tuning.grid_run import GridRun
from whiteout_jax.tuning.ranking import best_first
from whiteout_jax.tuning.scores import Scores

_NARROWEST_CHUNK = 8


@dataclasses.dataclass(frozen=True)
class Criterion:
    """The metric that settings are ranked by."""

    metric: str
    maximize: bool

    def ranking(self, scores: Scores, among: np.ndarray, epoch: int | None = None) -> np.ndarray:
        """Those of some settings whose fits all ended well, best first. The loss breaks ties."""
        stage = -1 if epoch is None else scores.layout.stops.index(epoch)
        means = scores.arrays[self.metric][stage, among].astype(float).mean(1)
        merit = means if self.maximize else -means
        order = best_first(-merit, scores.arrays["loss"][stage, among].mean(1))
        return among[order[~np.isnan(merit[order])]]


class Search(Protocol):
    """Decides which settings are trained, and how far."""

    def stops(self, epochs: int) -> list[int]:
        """The epochs, before the last, at which fits must be measured."""

    def run(self, fits: GridRun, positions: np.ndarray, criterion: Criterion, keep: bool) -> None:
        """Trains those that it chooses of the settings at `positions`, shaped as their grid."""


@dataclasses.dataclass(frozen=True)
class Halving:
    """Successive halving: each round keeps the best 1 / `factor`, and trains them that much longer.

    Survivors carry on from their states, and are repacked into full chunks. The first round takes
    `epochs / factor ** (rounds - 1)` epochs, and settings must already differ by then.

    Attributes:
        factor: By how much each round cuts the settings and lengthens the training.
        rounds: How many rounds there are. The last ends at the sweep's `epochs`.

    Examples:
        Pass it to `sweep` as `search=`. In a sweep of 160 epochs, it drops settings after these:

        >>> import whiteout_jax as wj
        >>> wj.Halving(factor=4, rounds=3).stops(160)
        [10, 40]
    """

    factor: float = 4.0
    rounds: int = 3

    def __post_init__(self) -> None:
        if self.factor <= 1 or self.rounds < 2:
            raise ValueError("Halving needs factor > 1 and rounds >= 2.")

    def stops(self, epochs: int) -> list[int]:
        """The epochs after which settings are dropped, in a sweep of `epochs` epochs."""
        return [math.ceil(epochs / self.factor**k) for k in range(self.rounds - 1, 0, -1)]

    def run(self, fits: GridRun, positions: np.ndarray, criterion: Criterion, keep: bool) -> None:
        epochs, alive = fits.scores.layout.stops[-1], positions.ravel()
        # Chunks as narrow as the last round's let all the rounds share one program.
        finalists = math.ceil(len(alive) / self.factor ** (self.rounds - 1))
        widest = max(finalists, _NARROWEST_CHUNK)
        for stop in sorted(set(self.stops(epochs)) - {epochs}):
            fits.run(alive, until=stop, keep=True, widest=widest)
            ranked = criterion.ranking(fits.scores, alive, stop)
            alive = np.sort(ranked[: math.ceil(len(alive) / self.factor)])
        fits.run(alive, keep=keep, widest=widest)


@dataclasses.dataclass(frozen=True)
class Alternating:
    """The paper's search (Section II-B): tune one axis of the grid with the others held, in turn.

    It starts from the middle of each axis, and ends when a whole cycle changes nothing.

    Attributes:
        cycles: The most times that it goes through the axes.

    Examples:
        >>> import optax, whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(32, 4))
        >>> y = (x[:, 0] > 0).astype(int)
        >>> result = wj.sweep(
        ...     lambda noise, rngs: wj.MLP((4, 2), noise=noise, rngs=rngs),
        ...     wj.grid(wj.Whiteout, sigma2=[0.1, 100.0]), x, y,
        ...     optimizer=optax.sgd(0.5), epochs=50, key=0, search=wj.Alternating(),
        ... )
        >>> result.best.sigma2
        0.1
    """

    cycles: int = 5

    def stops(self, epochs: int) -> list[int]:
        return []

    def run(self, fits: GridRun, positions: np.ndarray, criterion: Criterion, keep: bool) -> None:
        point = [(size - 1) // 2 for size in positions.shape]
        for _ in range(self.cycles):
            before = list(point)
            for axis in range(positions.ndim):
                line = np.moveaxis(positions, axis, -1)[tuple(np.delete(point, axis))]
                fits.run(line, keep=keep)
                ranked = criterion.ranking(fits.scores, line)
                if len(ranked):  # Otherwise the whole line diverged.
                    point[axis] = line.tolist().index(ranked[0])
            if point == before:
                return
