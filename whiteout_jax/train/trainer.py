"""Takes a single fit through its epochs, always holding a good state to hand back."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jax import Array
from tqdm.auto import tqdm

from whiteout_jax.train.loop import LONGEST_SEGMENT, Segmenter
from whiteout_jax.train.step import TrainState

# advance(state, first, last) trains from epoch `first` up to `last`, and leaves `state` as it was.
# It returns the new state, each epoch's loss, and whether every weight is still finite.
Advance = Callable[[TrainState, int, int], tuple[TrainState, np.ndarray, bool]]
Validate = Callable[[TrainState], Mapping[str, Array | np.ndarray]]


class Checkpoint(NamedTuple):
    """The state after some epochs, in buffers that no later step overwrites."""

    epoch: int
    state: TrainState


class Trainer:
    """The epochs of `fit`.

    Attributes:
        good: The last epoch after which every weight was finite.
        best: With patience, the epoch of the lowest validation loss.
        history: The losses and scores of the epochs up to `good`.
    """

    def __init__(
        self, start: TrainState, advance: Advance, validate: Validate | None, patience: int | None
    ) -> None:
        self._advance, self._validate, self._patience = advance, validate, patience
        self.good = Checkpoint(0, start)
        self.best: Checkpoint | None = None
        self.history: dict[str, list[float]] = {"loss": []}
        self._best_loss = np.inf

    def resume(self, checkpoint: Checkpoint, history: Mapping[str, np.ndarray]) -> None:
        self.good = checkpoint
        self.history = {name: list(values[: checkpoint.epoch]) for name, values in history.items()}
        if self._patience and "val_loss" in history:
            self.best, self._best_loss = checkpoint, history["val_loss"][checkpoint.epoch - 1]

    def train(self, epochs: int, bar: tqdm, *, streamed: bool) -> None:
        """Trains until there are `epochs` in all, or patience runs out."""
        bar.update(self.good.epoch)
        one_by_one = streamed or self._validate is not None
        stayed_finite = self._train(epochs, Segmenter(1 if one_by_one else LONGEST_SEGMENT), bar)
        if not stayed_finite and not one_by_one:
            # Repeats the bad segment, to find its last good epoch.
            stayed_finite = self._train(epochs, Segmenter(1), bar)
        if not stayed_finite and self.best is None:
            raise FloatingPointError(
                f"Training diverged in epoch {self.good.epoch + 1}. Lower the learning rate or "
                "the noise, or standardise the inputs."
            )

    def _train(self, epochs: int, segmenter: Segmenter, bar: tqdm) -> bool:
        """Returns whether the weights stayed finite."""
        for first, last in segmenter.segments(self.good.epoch, epochs):
            state, losses, is_finite = self._advance(self.good.state, first, last)
            if not is_finite:
                return False
            scores = self._scores(state)
            self.good = Checkpoint(last, state)
            self._record(first, losses, scores)
            bar.set_postfix(loss=f"{losses[-1]:.4g}", refresh=False)
            bar.update(last - first)
            if self._patience is None:
                continue
            if scores["loss"] < self._best_loss:
                self.best, self._best_loss = self.good, scores["loss"]
            if self.best and last - self.best.epoch >= self._patience:
                break
        return True

    def _scores(self, state: TrainState) -> dict[str, float]:
        if self._validate is None:
            return {}
        return {name: float(value) for name, value in self._validate(state).items()}

    def _record(self, first: int, losses: np.ndarray, scores: Mapping[str, float]) -> None:
        self.history["loss"].extend(losses)
        for name, score in scores.items():
            values = self.history.setdefault(f"val_{name}", [])
            values += [np.nan] * (first - len(values))  # A resumed run may have had no validation.
            values.append(score)
