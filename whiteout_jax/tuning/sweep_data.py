"""The data of a sweep: read, checked, cut into folds, and named for a folder."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data
from whiteout_jax.data import storage
from whiteout_jax.train.batches import Batch, Rows
from whiteout_jax.train.checks import TargetCheck
from whiteout_jax.train.streams import Stream, as_stream, checked, peek, validation_stream
from whiteout_jax.tuning import folds as folding
from whiteout_jax.tuning import streams, trees
from whiteout_jax.tuning.fits import Fold

_DEFAULT_FOLDS = 4
_NOT_WITH_A_VALIDATION_STREAM = (
    "A stream of validation batches takes no `stacked`, `standardize` or `keep_predictions`."
)


class SweepData:
    """Its arguments are those of `sweep`.

    Attributes:
        tables: The rows of each data set. Beside a training stream, these are its validation rows.
        first_batch: Of the training stream, if there is one.
        folds: Those of each data set, once `split` has made them.
    """

    def __init__(
        self,
        x: Data,
        y: Data,
        sample_weight: Data,
        validation: Data,
        *,
        stacked: bool,
        standardize: bool,
    ) -> None:
        self._standardize, self._weighted = standardize, sample_weight is not None
        self._checks: list[TargetCheck] = []
        self._stream = as_stream(x, y, math.inf)
        self._validation_stream = validation_stream(validation)
        self.folds: list[list[Fold]] = []
        self.first_batch: Batch | None = None

        if self._validation_stream:
            if stacked or standardize:
                raise ValueError(_NOT_WITH_A_VALIDATION_STREAM)
            # Its first batch stands for it in the fold, to show the shapes.
            first = peek(self._validation_stream)[1]
            validation = (first.x, first.y, np.ones_like(first.weight))
        self._held_out = _tables(validation, stacked, standardize) if validation else None

        if self._stream is None:
            self.tables = _tables((x, y, sample_weight), stacked, standardize)
        elif self._held_out and not (stacked or standardize or self._weighted):
            self.tables, self.first_batch = self._held_out, peek(self._stream)[1].whole()
        else:
            raise ValueError(
                "A stream needs `validation`, and takes no `stacked`, `standardize` or "
                "`sample_weight`."
            )

    def split(
        self, folds: folding.Folds | None, groups: ArrayLike | None, key: Array, *, stratify: bool
    ) -> None:
        """Makes the folds of each data set."""
        if self._stream:
            (table,) = self.tables
            self.folds = [[Fold(table, np.arange(0), np.arange(table.count))]]
            return
        if folds is None:
            folds = _DEFAULT_FOLDS
        elif isinstance(folds, Iterator):  # Each data set reads them.
            folds = list(folds)
        seed = int(np.asarray(jax.random.key_data(key)).sum(dtype=np.uint32))
        preprocess = folding.standardized if self._standardize else None
        for number, table in enumerate(self.tables):
            if self._held_out:
                split = [folding.held_out_fold(table, self._held_out[number])]
            else:
                split = folding.split_table(table, folds, groups, stratify, seed)
            self.folds.append([dataclasses.replace(fold, preprocess=preprocess) for fold in split])

    def columns(self) -> Hashable:
        """All that a trace sees of the data, apart from how many rows there are."""
        table = self.folds[0][0].table
        arrays, structure = jax.tree.flatten((table[:3], self.first_batch))
        dtypes = [jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays]
        shapes = [array.shape[1:] for array in arrays]
        return structure, *shapes, *dtypes, self._validation_stream is None

    def check_targets(self, check: TargetCheck) -> None:
        """Checks the rows in memory against a model now, and a stream's batches as they come."""
        self._checks.append(check)
        if self._stream is None:
            for table in self.tables:
                check.whole(table, weighted=self._weighted)
        if self._held_out and self._validation_stream is None:
            for table in self._held_out:
                check.whole(table)

    def _check_batch(self, rows: Rows) -> None:
        for check in self._checks:
            check.batch(rows)

    def checked_stream(self) -> Stream | None:
        return checked(self._stream, self._check_batch) if self._stream else None

    def checked_validation_stream(self, keep_predictions: bool) -> Stream | None:
        if self._validation_stream is None:
            return None
        if keep_predictions:
            raise ValueError(_NOT_WITH_A_VALIDATION_STREAM)
        return checked(self._validation_stream, self._check_batch)

    def digests(self, key: Array, epochs: int) -> dict[str, str]:
        """Names the rows and the folds, under the names that a folder's refusal gives."""
        streamed = ""
        if self._stream:
            streamed += streams.digest(self._stream, epochs)
        if self._validation_stream:
            streamed += streams.digest(self._validation_stream, 1)
        row_numbers = []
        for folds in self.folds:
            for fold in folds:
                row_numbers += [fold.train, fold.validation]
        return {
            "data": storage.digest(*jax.tree.leaves((self.tables, self._held_out))),
            "batches from the stream": streamed,
            "folds or key": storage.digest(jax.random.key_data(key), *row_numbers),
        }


def _tables(arrays: Sequence[Data], stacked: bool, missing: bool) -> list[Rows]:
    """The rows of each data set, from `(x, y)` or `(x, y, weight)`."""
    if not stacked:
        return [folding.host_rows(*arrays, missing=missing)]
    every = folding.host_rows(*arrays[:2], missing=missing)
    weights = [np.asarray(weight) for weight in arrays[2:] if weight is not None]
    stacks = (every.x, every.y, *weights)
    return [folding.host_rows(*trees.take(stacks, i), missing=missing) for i in range(every.count)]
