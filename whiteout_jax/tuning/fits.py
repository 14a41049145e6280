"""What one fit is, and what it returns."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from flax import nnx

from whiteout_jax.aliases import Setting
from whiteout_jax.data.storage import Arrays
from whiteout_jax.train.batches import Rows
from whiteout_jax.train.step import TrainState
from whiteout_jax.tuning import trees

# Is fitted on a fold's training rows, and gives the transform for both of its parts.
Preprocess = Callable[[Rows], Callable[[Rows], Rows]]


class Parts(NamedTuple):
    """A fold's rows, ready for the model. A part with no rows is None."""

    train: Rows | None
    validation: Rows | None

    def padded(self, lengths: tuple[int, int]) -> "Parts":
        train, validation = self
        return Parts(
            train.padded(lengths[0]) if train else None,
            validation.padded(lengths[1]) if validation else None,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Fold:
    """The rows of a fit, as row numbers into a table.

    A refit has no validation rows, and a fit on a stream has no training rows.
    """

    table: Rows
    train: np.ndarray
    validation: np.ndarray
    preprocess: Preprocess | None = None

    def load(self) -> Parts:
        train = self.rows(self.train, "training")
        validation = self.rows(self.validation, "validation")
        if self.preprocess is None or train is None:
            return Parts(train, validation)
        transform = self.preprocess(train)
        return Parts(transform(train), transform(validation) if validation else None)

    def rows(self, index: np.ndarray, name: str = "training") -> Rows | None:
        """Some rows of the table, before any preprocessing."""
        if not len(index):
            return None
        x, y, weight = trees.take(self.table[:3], index)
        if not weight.any():
            raise ValueError(f"A fold's {name} rows all have zero weight.")
        return Rows(x, y, weight / weight.mean(), np.int32(len(index)))


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Fit:
    """One training run. Fits with the same `seed` and `fold` share their random draws.

    Attributes:
        setting: Any pytree, which the model and the optimizer are built from.
        seed: Integers that, with the runner's key, decide all of its randomness.
        fold: Its rows.
        weights: Weights to start from, as `Outcome.weights` gives them.
        earlier: The outcome of this same fit after fewer epochs, to carry on from.
    """

    setting: Setting
    seed: tuple[int, ...]
    fold: Fold | None = None
    weights: nnx.State | None = None
    earlier: "Outcome | None" = None


@dataclasses.dataclass(eq=False)
class Record:
    """What is known of a chunk's fits after some epochs. Each array has a row for each fit.

    Attributes:
        epoch: The number of epochs.
        outputs: What was measured. A checkpoint has nothing.
        load_state: Gives the training state, if that was kept.
        resumable: Whether that state includes the optimizer's.
    """

    epoch: int
    outputs: Arrays
    load_state: Callable[[], Arrays] | None = None
    resumable: bool = False


class Entry(NamedTuple):
    """One fit's row of a record."""

    record: Record
    row: int

    def state(self) -> Arrays:
        assert self.record.load_state
        arrays = self.record.load_state()
        return {name: np.array(array[self.row]) for name, array in arrays.items()}


@dataclasses.dataclass(eq=False, slots=True)
class Outcome:
    """What a fit gave.

    Attributes:
        fit: The fit.
        epoch: How long it was trained.
        template: The shapes of its weights.
        entries: All that is known of it, at this and other epochs.
        process: Which process, or which independent job, runs it.
    """

    fit: Fit
    epoch: int
    template: TrainState | None
    entries: tuple[Entry, ...]
    process: int = 0

    def measured(self, epoch: int) -> Entry | None:
        """Its latest measurement after that many epochs."""
        for entry in reversed(self.entries):
            if entry.record.epoch == epoch and entry.record.outputs:
                return entry
        return None

    def kept(self) -> Entry | None:
        """The entry that has its final state."""
        for entry in self.entries:
            if entry.record.epoch == self.epoch and entry.record.load_state:
                return entry
        return None

    def outputs(self, epoch: int | None = None) -> Arrays:
        """Its metrics and other outputs, at the end or at an earlier stop."""
        entry = self.measured(self.epoch if epoch is None else epoch)
        if entry is None:
            raise ValueError(f"The fit was not measured after {epoch} epochs.")
        return {name: array[entry.row] for name, array in entry.record.outputs.items()}

    def predictions(self, epoch: int | None = None) -> np.ndarray:
        """The model's outputs on the validation rows."""
        assert self.fit.fold
        return self.outputs(epoch)["predictions"][: len(self.fit.fold.validation)]

    def state(self) -> Arrays:
        """Its training state, as arrays by their paths."""
        entry = self.kept()
        if entry is None:
            raise ValueError("The fit was run without `keep=`.")
        return entry.state()

    @property
    def weights(self) -> nnx.State:
        """The trained model's own pytree, as `nnx.update` takes it."""
        return trees.fill(self.template, self.state()).weights
