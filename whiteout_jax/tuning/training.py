"""Training a model, as a trial for the runner."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from whiteout_jax.aliases import PyTree
from whiteout_jax.data.storage import Arrays
from whiteout_jax.noise.sampling import derive
from whiteout_jax.train import objectives, optimizers, scoring
from whiteout_jax.train.batches import Batch, Rows
from whiteout_jax.train.checks import TargetCheck
from whiteout_jax.train.functional import Model, as_module
from whiteout_jax.train.loop import Loop, Member, PerFit
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.step import Learner, TrainState, all_finite
from whiteout_jax.train.streams import Stream
from whiteout_jax.tuning import folds as folding
from whiteout_jax.tuning import trees
from whiteout_jax.tuning.fits import Fold, Parts
from whiteout_jax.tuning.job import Chunk
from whiteout_jax.tuning.trial import Lengths, Run, Sketch

Build = Callable[[PyTree, nnx.Rngs], Model]
Optimizer: TypeAlias = optimizers.Optimizer | Callable[[PyTree], optimizers.Optimizer]
# observe(model, training rows) gives more outputs of a trained model, by name. Of a stream, it is
# given the first batch.
Observe = Callable[[Any, Batch], dict[str, Array]]

# A pure trial pads its rows further, so that its programs serve other tables too.
_ROW_MULTIPLE, _PURE_ROW_MULTIPLE = 8, 32


def initial_rngs(key: Array) -> nnx.Rngs:
    return nnx.Rngs(derive(key, 2))  # The loop takes 0 and 1.


class Stopping(NamedTuple):
    """The state under early stopping. It begins with the fields of the best epoch's state."""

    params: nnx.State
    carried: nnx.State
    optimizer: optax.OptState
    step: Array
    latest: TrainState
    best_loss: Array
    best_epoch: Array


@dataclasses.dataclass(frozen=True)
class Training:
    """Trains `build(setting, rngs)` on a fold and scores it.

    Attributes:
        pure: Promises that every field is hashable, and that equal fields compute the same for the
            life of the process. That holds for this package's own code, and not for a closure.
        training_loss: Whether to score the training rows too.
        observe: Gives more outputs.
        check: Is given each structure's check of targets, once that has seen the model.
        shared: A batch of the stream, if there is one.
        validation_stream: Is scored in place of the fold's validation rows.

    The other fields are the arguments of `sweep`.
    """

    build: Build
    optimizer: Optimizer
    objective: objectives.Objective
    batch_size: int | None = None
    metrics: tuple[tuple[str, Loss], ...] = ()
    trainable: nnx.filterlib.Filter = nnx.Param
    patience: int | None = None
    keep_predictions: bool = False
    training_loss: bool = False
    observe: Observe | None = None
    check: Callable[[TargetCheck], None] | None = None
    stream: Stream | None = None
    shared: Batch | None = None
    pure: bool = False
    validation_stream: Stream | None = None

    @property
    def parallel(self) -> bool:
        # A loader may have a single cursor, as an open file has.
        return self.stream is None and self.validation_stream is None

    @property
    def required(self) -> set[str]:
        return {"predictions"} if self.keep_predictions else set()

    def key(self, root: Array, seed: Array) -> Array:
        for index in seed:
            root = derive(root, index)
        return root

    def learner(self, member: Member, streamed: Batch | None = None) -> Learner:
        optimizer = self.optimizer
        if not isinstance(optimizer, optax.GradientTransformation) and callable(optimizer):
            optimizer = optimizer(member.setting)
        model = self.build(member.setting, initial_rngs(member.key))
        if not isinstance(model, nnx.Module):
            x = self._inputs(member, streamed)
            model = as_module(model, member.key, x, tracing=True, setting=member.setting)
        return Learner(model, optimizer, self.objective, self.trainable)

    def _inputs(self, member: Member, streamed: Batch | None) -> PyTree:
        """What a Linen model or a pair is initialised on. Later, only its shape counts."""
        if streamed:
            return streamed.x
        if self.shared:
            return jax.tree.map(jnp.zeros_like, self.shared.x)
        rows = member.data.train if isinstance(member.data, Parts) else member.data
        assert rows is not None
        return trees.take(rows.x, slice(self.batch_size))

    def _model_at(self, member: Member, state: TrainState | Stopping) -> nnx.Module:
        return self.learner(member).model_at(TrainState(*state[:4]))

    def sample(self, parts: Parts) -> Parts:
        if not self.pure:
            return parts

        def rounded(rows: Rows | None) -> Rows | None:
            return rows and rows.padded(folding.round_up(len(rows.weight), _PURE_ROW_MULTIPLE))

        train = rounded(parts.train)
        return Parts(train, train)  # So that a refit is named like a fit with validation rows.

    def _first_batch(self, member: Member, streamed: Batch | None) -> Batch:
        return streamed or trees.take(member.data.train.whole(), slice(self.batch_size))

    def sketch(self, member: Member, shared: Batch | None) -> tuple[Sketch, Array]:
        learner, batch = self.learner(member, shared), self._first_batch(member, shared)
        paddable = objectives.ignores_padding(learner.model, self.objective)
        paddable &= not self.metrics and not self.stream
        start = jax.eval_shape(learner.start)
        sketch = Sketch.of(start._replace(optimizer=None), paddable=paddable)
        if self.check is None:
            return sketch, self.objective(learner.model, batch, member.key)
        check_targets = TargetCheck(self.objective)
        loss = check_targets.trace(learner.model, batch, member.key)
        self.check(check_targets)
        return sketch, loss

    def summary(self, member: Member, shared: Batch | None) -> PyTree:
        learner = self.learner(member, shared)
        state, _ = learner.step(learner.start(), self._first_batch(member, shared), member.key)
        scores = self._score(member, state, PerFit({}), shared)
        scores.pop("predictions", None)  # Keeping them changes no result.
        return state, scores, self.batch_size or 0, self.patience or 0

    def lengths(self, folds: Sequence[Fold], paddable: bool) -> list[Lengths]:
        if not paddable:
            return [(len(fold.train), len(fold.validation)) for fold in folds]
        multiple = _PURE_ROW_MULTIPLE if self.pure else _ROW_MULTIPLE
        return folding.common_lengths(folds, self.batch_size, multiple)

    def start(self, run: Run, weights: nnx.State | None) -> TrainState | Stopping:
        return run(self._start, weights, self.shared)

    def _start(
        self, member: Member, weights: nnx.State | None, streamed: Batch | None
    ) -> TrainState | Stopping:
        state = self.learner(member, streamed).start(weights)
        if self.patience is None:
            return state
        latest = jax.tree.map(jnp.copy, state)
        return Stopping(*state, latest, jnp.float32(jnp.inf), jnp.int32(0))

    def advance(self, run: Run, state: Any, first: int, last: int) -> TrainState | Stopping:
        loop = Loop(
            self.learner,
            batch_size=self.batch_size,
            stream=self.stream,
            scanned=not run.convolves_on_cpu,
            history=False,
        )
        if self.patience is None:
            return loop.advance(run, state, run.lengths[0], first, last)[0]
        for epoch in range(first, last):
            if (epoch - np.asarray(state.best_epoch) >= self.patience).all():
                break
            latest, _ = loop.advance(run, state.latest, run.lengths[0], epoch, epoch + 1)
            state = state._replace(latest=latest)
            known = self._in_batches(run, latest, "validation", scoring.Wanted(metrics=False))
            args = (np.int32(epoch + 1), PerFit(known))
            state = run(self._keep_best, state, *args, donate=True, scoring=True)
        return state

    def _keep_best(self, member: Member, state: Stopping, epoch: Array, known: PerFit) -> Stopping:
        """A fit whose patience has run out trains on beside the others, but nothing more counts."""
        assert self.patience is not None
        scorer = scoring.Scorer(self._model_at, self.objective, {})
        loss = (known.value or scorer.whole(member, state.latest, member.data.validation))["loss"]
        better = (loss < state.best_loss) & (epoch - state.best_epoch <= self.patience)
        improved = Stopping(*state.latest, state.latest, loss.astype(jnp.float32), epoch)
        return jax.tree.map(lambda new, old: jax.lax.select(better, new, old), improved, state)

    def measure(self, run: Run, state: TrainState | Stopping) -> Arrays:
        wanted = scoring.Wanted(predictions=self.keep_predictions)
        known = {"validation": self._in_batches(run, state, "validation", wanted)}
        if self.training_loss:
            known["train"] = self._in_batches(run, state, "train", scoring.Wanted(metrics=False))
        scores = run(self._score, state, PerFit(known), self.shared, scoring=True)
        return trees.named_arrays(scores)

    def _in_batches(
        self, run: Run, state: TrainState | Stopping, part: str, wanted: scoring.Wanted
    ) -> Arrays:
        """The scores on a part of the fold, or none if it is small enough to score at once."""
        batches = self._batches(run, part)
        if batches is None:
            return {}
        scorer = scoring.Scorer(self._model_at, self.objective, dict(self.metrics))
        weights = TrainState(*state[:4])
        return scorer.in_batches(functools.partial(run, scoring=True), weights, batches, wanted)

    def _batches(self, run: Run, part: str) -> Iterable[Rows | scoring.Window] | None:
        if stream := self.stream if part == "train" else self.validation_stream:
            return stream(0)
        training_rows = len(self.shared.weight) if self.shared else run.lengths[0]
        step_rows = min(self.batch_size or training_rows, training_rows)
        rows, outline = run.lengths[Parts._fields.index(part)], cast(Chunk, run).plan.outline
        size = scoring.batch_rows(rows, outline, step_rows, step_rows)
        return scoring.windows(part, rows, size) if size else None

    def _score(
        self, member: Member, state: TrainState | Stopping, known: PerFit, streamed: Batch | None
    ) -> dict[str, Array]:
        """All the outputs of a fit. `known` has the scores of parts that were taken in batches."""
        model, (train, validation) = self._model_at(member, state), member.data

        def evaluate(rows: Rows, metrics: dict[str, Loss]) -> dict[str, Array]:
            return objectives.evaluate(model, self.objective, metrics, rows.whole(), member.key)

        scores = dict(known.value.get("validation", {}))
        predictions = scores.pop("predictions", None)
        if validation and not scores:
            scores = evaluate(validation, dict(self.metrics))
        healthy = all_finite((state.params, scores.get("loss")))
        if isinstance(state, Stopping):
            healthy &= state.best_epoch > 0
        if self.training_loss and (train or known.value.get("train")):
            scores["train_loss"] = (known.value.get("train") or evaluate(train, {}))["loss"]
        scores = {name: jnp.where(healthy, score, jnp.nan) for name, score in scores.items()}
        if isinstance(state, Stopping):
            scores["best_epoch"] = state.best_epoch
        if self.observe and (seen := train.whole() if train else streamed):
            scores |= self.observe(objectives.evaluation_copy(model), seen)
        if self.keep_predictions and predictions is None:
            predictions = objectives.predict(model, validation.x) if validation else jnp.zeros(0)
        if self.keep_predictions:
            scores["predictions"] = predictions
        return {**scores, "diverged": ~healthy}
