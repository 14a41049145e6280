"""What all the candidates of one job share: its encodings, its pilot, and its padded rows."""

from typing import NamedTuple

import numpy as np

from whiteout_jax.study.inputs import MOST_PIECES
from whiteout_jax.study.nested import Candidate, Data, Job
from whiteout_jax.study.pilot import pilot_relevance
from whiteout_jax.study.preprocessing import RAMPS, Encoding, TargetScale
from whiteout_jax.train.batches import Rows
from whiteout_jax.tuning.fits import Fold

_PILOT_ROWS, _PILOT_CELLS = 1000, 2**23


class Padding(NamedTuple):
    """The lengths that every job's rows are padded to, so that one program serves all jobs."""

    train: int = 0
    validation: int = 0


class JobRows:
    """A job's preprocessing, which is fitted on its training rows alone.

    Attributes:
        shuffled: The training rows in a random order, so that the first may stand for all.
        target: The scale of a quantity.
        encodings: By kind, those that the job's candidates read.
        pilot: Each column's relevance by the pilot, or ones if the job needs no pilot.
        padded: The training rows and then the validation rows, each with its padding.
    """

    def __init__(self, data: Data, job: Job, seed: int, padding: Padding) -> None:
        self.job = job
        self.shuffled = np.random.default_rng([seed, job.number]).permutation(job.train)
        self.target = TargetScale.fit(data.y[job.train], data.weights(job.train))
        kinds = {candidate.encoding for candidate in job.candidates}
        self.encodings = {kind: data.encoding(kind, job.train) for kind in kinds}
        self.pilot = np.ones(data.x.shape[1])
        # Where a round cannot take every column, the pilot says which, whatever the candidate.
        too_wide = data.x.shape[1] * RAMPS > MOST_PIECES
        if too_wide or any(candidate.pilot for candidate in job.candidates):
            self.pilot = self._pilot(data)

        # The padding repeats a training row. It has no weight in training, and its predictions
        # are dropped. It does have one in validation, where the runner refuses all zeros.
        more_train = job.train[:1].repeat(max(padding.train - len(job.train), 0))
        more_validation = job.train[:1].repeat(max(padding.validation - len(job.validation), 0))
        self.padded = np.concatenate([job.train, more_train, job.validation, more_validation])
        self._training_rows = len(job.train) + len(more_train)
        y = self.target.standardize(data.y[self.padded])
        self._y = y.astype(np.int32 if data.classes else np.float32)
        weights = [
            data.weights(job.train),
            np.zeros(len(more_train)),
            data.weights(job.validation),
            np.ones(len(more_validation)),
        ]
        self._weight = np.concatenate(weights).astype(np.float32)

    def _pilot(self, data: Data) -> np.ndarray:
        columns = data.x.shape[1]
        rows = self.shuffled[: min(_PILOT_ROWS, _PILOT_CELLS // columns)]
        kind = "ramps" if len(rows) * columns * RAMPS <= _PILOT_CELLS else "standard"
        encoding: Encoding = self.encodings.get(kind) or data.encoding(kind, self.job.train)
        pieces = encoding.scaled(data.x, rows, 1.0).reshape(len(rows), columns, -1)
        y = self.target.standardize(data.y[rows])
        targets = np.eye(data.classes)[y] if data.classes else y[:, None]
        return pilot_relevance(pieces, targets)

    def first_relevance(self, candidate: Candidate) -> np.ndarray:
        """Each column's relevance in a candidate's first round."""
        if candidate.kept is not None and self.job.ranking is not None:
            rank, relevance = self.job.ranking
            return np.where(rank < candidate.kept, relevance + 1e-9, 0)
        return self.pilot if candidate.pilot else np.ones(len(self.pilot))

    def fold(self, inputs: np.ndarray) -> Fold:
        """The runner's fold, given a network's inputs for the `padded` rows."""
        table = Rows(inputs, self._y, self._weight, len(inputs))
        every_row = np.arange(len(inputs))
        return Fold(table, every_row[: self._training_rows], every_row[self._training_rows :])
