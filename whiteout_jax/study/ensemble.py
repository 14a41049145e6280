"""Scores on held-out rows, and the ensemble that they choose."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from whiteout_jax.study.nested import Candidate, Data, Fitted, Partition, Pick, Tried

_OCTAVES = (-2, 3)  # The range of the temperature's base-2 logarithm.
_CLEARLY_WORSE = 2.0  # In standard errors.


class HeldOut:
    """Some rows that a model has not seen, and how well answers for them score."""

    def __init__(self, data: Data, rows: np.ndarray) -> None:
        self.y, self.weight, self.classes = data.y[rows], data.weights(rows), data.classes
        units = rows if data.units is None else data.units[rows]
        self._units = np.unique(units, return_inverse=True)[1]
        self._targets = self.y[:, None]
        if self.classes:
            self._targets = self._targets == np.arange(self.classes)

    @classmethod
    def of(cls, data: Data, partition: Partition) -> "HeldOut":
        """The validation rows of a partition's inner folds, end to end."""
        return cls(data, np.concatenate([rows for _, rows in partition.inner]))

    def misses(self, answers: np.ndarray) -> np.ndarray:
        """The answers less the truth: rows x outputs."""
        return answers.reshape(self._targets.shape) - self._targets

    def row_errors(self, answers: np.ndarray) -> np.ndarray:
        return (self.misses(answers) ** 2).sum(1)

    def error(self, answers: np.ndarray) -> float:
        """The Brier score or the squared error. One wild row cannot decide it, unlike log loss."""
        return float((self.weight * self.row_errors(answers)).sum() / self.weight.sum())

    def accuracy(self, answers: np.ndarray) -> float:
        return float(np.average(answers.argmax(1) == self.y, weights=self.weight))

    def cross_entropy(self, answers: np.ndarray) -> float:
        right = np.maximum(answers[np.arange(len(self.y)), self.y], 1e-15)
        return float(np.average(-np.log(right), weights=self.weight))

    def scores(self, answers: np.ndarray) -> dict[str, float]:
        accuracy = {"accuracy": self.accuracy(answers)} if self.classes else {}
        return {"error": self.error(answers), **accuracy}

    def advantage(self, errors: np.ndarray, others: np.ndarray) -> float:
        """How far the first row errors are below the others, in standard errors over units."""
        gains = np.bincount(self._units, self.weight * (others - errors))
        return float(gains.mean() * np.sqrt(len(gains)) / (gains.std() + 1e-300))

    def calibration(self, outputs: np.ndarray) -> Pick:
        """The temperature of least error."""
        centre = 0.0 if self.classes else float(np.average(self.y, weights=self.weight))

        def error(octaves: float) -> float:
            return self.error(Pick(1.0, 2**octaves, centre).answers(outputs))

        if not np.isfinite(outputs).all():
            return Pick()
        best = optimize.minimize_scalar(error, bounds=_OCTAVES, options={"xatol": 0.02})
        return Pick(1.0, float(2**best.x), centre)

    def calibrated(self, fits: Sequence[Fitted]) -> np.ndarray:
        """From a candidate's fit on each fold to its answers for all rows."""
        outputs = joined(fits)
        return self.calibration(outputs).answers(outputs)


def joined(fits: Sequence[Fitted]) -> np.ndarray:
    """The outputs of a candidate's fit on each inner fold, end to end."""
    return np.concatenate([np.asarray(fit.outputs) for fit in fits])


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """The best few candidates with equal shares, but for any that is clearly worse than the best.

    Shares that were fitted to the held-out rows did worse on small tables, whose rows are too few.

    Attributes:
        data: The rows.
        candidates: What it chooses among.
        leaders: The most that it takes.
    """

    data: Data
    candidates: Sequence[Candidate]
    leaders: int

    def to_try(self, tried: Tried) -> Sequence[Candidate]:
        return self.candidates

    def choose(self, partition: Partition, tried: Tried) -> dict[Candidate, Pick]:
        held = HeldOut.of(self.data, partition)
        picks, errors = {}, {}
        for candidate in self.candidates:
            outputs = joined(tried[candidate])
            if np.isfinite(outputs).all():
                picks[candidate] = held.calibration(outputs)
                errors[candidate] = held.row_errors(picks[candidate].answers(outputs))
        if not picks:
            raise FloatingPointError("Every fit diverged. Lower the learning rate.")
        leaders = sorted(picks, key=lambda one: held.weight @ errors[one])[: self.leaders]
        best = errors[leaders[0]]
        chosen = [one for one in leaders if held.advantage(best, errors[one]) < _CLEARLY_WORSE]
        return {one: picks[one]._replace(share=1 / len(chosen)) for one in chosen}
