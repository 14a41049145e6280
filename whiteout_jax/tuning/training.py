"""Training a model, as a trial for the runner."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from whiteout_jax.aliases import PyTree, Setting
from whiteout_jax.data.storage import Arrays
from whiteout_jax.noise.sampling import derive
from whiteout_jax.programs.program import compiling_quickly
from whiteout_jax.train import objectives, optimizers, scoring
from whiteout_jax.train.batches import Batch, Rows
from whiteout_jax.train.checks import TargetCheck
from whiteout_jax.train.functional import Functional, Model, as_module
from whiteout_jax.train.loop import Loop, Member, PerFit
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.step import Learner, TrainState, all_finite
from whiteout_jax.train.streams import Stream
from whiteout_jax.tuning import folds as folding
from whiteout_jax.tuning import trees
from whiteout_jax.tuning.fits import Fold, Parts
from whiteout_jax.tuning.trial import Inspection, Lengths, Reads, Run, Traits, shapes_of

Build = Callable[[Setting, nnx.Rngs], Model]
Optimizer: TypeAlias = optimizers.Optimizer | Callable[[Setting], optimizers.Optimizer]
# observe(model, training rows) gives more outputs of a trained model, by name. Of a stream, it is
# given the first batch.
Observe = Callable[..., dict[str, Array]]

# A pure trial pads its rows to a multiple of this, so that its programs serve other tables too.
_PURE_ROW_MULTIPLE = 32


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


State = TrainState | Stopping


@dataclasses.dataclass(frozen=True)
class Training:
    """The `Trial` that trains `build(setting, rngs)` on a fold and scores it.

    Attributes:
        pure: Promises that every field is hashable, and that equal fields compute the same for the
            life of the process. That holds for this package's own code, and not for a closure.
        training_loss: Whether to score the training rows too.
        observe: Gives more outputs.
        folds: All that it will be given, if they have the same columns. One trace then covers all
            of a fit's code, and a later call whose trace is equal need trace nothing more.
        check: With `folds`, it is given each structure's check of targets during that trace.
        shared: A batch of the stream, if there is one.
        validation_stream: Is scored in place of the fold's validation rows.
        built: Within one trace, a learner to use in place of building another.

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
    folds: tuple[Fold, ...] = ()
    built: Learner | None = None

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
        if self.built:
            return self.built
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

    def _model_at(self, member: Member, state: State) -> nnx.Module:
        return self.learner(member).model_at(TrainState(*state[:4]))

    def sample(self, parts: Parts) -> Parts:
        if not self.pure or parts.train is None:
            return parts
        train = parts.train.padded(folding.round_up(len(parts.train.weight), _PURE_ROW_MULTIPLE))
        return Parts(train, train)  # So that a refit is named like a fit with validation rows.

    def _first_batch(self, member: Member, streamed: Batch | None) -> Batch:
        return streamed or trees.take(member.data.train.whole(), slice(self.batch_size))

    def inspect(self, member: Member, shared: Batch | None) -> Inspection:
        learner, batch = self.learner(member, shared), self._first_batch(member, shared)
        paddable = objectives.ignores_padding(learner.model, self.objective)
        traits = Traits(
            *shapes_of(jax.eval_shape(learner.start)._replace(optimizer=None)),
            paddable=paddable and not self.metrics and not self.stream,
            starts_from_rows=isinstance(learner.model, Functional),
        )
        if not self.folds:
            return Inspection(traits, self.objective(learner.model, batch, member.key))

        targets = TargetCheck(self.objective)
        loss = targets.trace(nnx.clone(learner.model), batch, member.key)
        if self.check:  # Its errors say more than those that tracing the rest would raise.
            self.check(targets)
        # Building takes a third of the time, so the rest uses the model that is at hand.
        rest = self if traits.starts_from_rows else dataclasses.replace(self, built=learner)
        if self.stream:
            return Inspection(traits, loss, lambda: rest.summary(member, shared), targets)
        lengths = sorted(set(self.lengths(self.folds, traits.paddable).values()))
        traits = dataclasses.replace(traits, traced_lengths=tuple(lengths))

        def remainder() -> PyTree:
            return [rest._whole_fit(member, one) for one in lengths]

        return Inspection(traits, loss, remainder, targets)

    def _whole_fit(self, member: Member, lengths: Lengths) -> PyTree:
        """All that a chunk's programs do to one fit, with rows of just the shapes that they see."""
        member = member._replace(data=Parts(*map(_blank_rows, member.data, lengths)))
        training = member._replace(data=member.data.train)
        state = self._start(training, None, None)
        latest = state.latest if isinstance(state, Stopping) else state
        trained, _ = self._loop(scanned=True).epochs(training, latest, state.step, state.step)
        if isinstance(state, Stopping):
            state = self._keep_best(member, state, state.step, PerFit({}))
        return state, trained, self._score(member, state, PerFit({}), None)

    def summary(self, member: Member, shared: Batch | None) -> PyTree:
        learner = self.learner(member, shared)
        state, _ = learner.step(learner.start(), self._first_batch(member, shared), member.key)
        scores = self._score(member, state, PerFit({}), shared)
        scores.pop("predictions", None)  # Keeping them changes no result.
        return state, scores, self.batch_size or 0, self.patience or 0

    def lengths(self, folds: Sequence[Fold], paddable: bool) -> Mapping[Hashable, Lengths]:
        folds = self.folds or folds  # A fold's padding should not depend on which others are left.
        if paddable:
            multiple = _PURE_ROW_MULTIPLE if self.pure else 1
            lengths = folding.common_lengths(folds, self.batch_size, multiple)
        else:
            lengths = [(len(fold.train), len(fold.validation)) for fold in folds]
        return dict(zip(folds, lengths, strict=True))

    def start(self, run: Run, weights: nnx.State | None) -> State:
        # Without the rows, one program starts the folds of every length.
        reads: Reads = "train" if run.traits.starts_from_rows else "nothing"
        with compiling_quickly():  # It does little but fill arrays.
            return run(self._start, weights, self.shared, reads=reads)

    def _start(self, member: Member, weights: nnx.State | None, streamed: Batch | None) -> State:
        state = self.learner(member, streamed).start(weights)
        if self.patience is None:
            return state
        latest = jax.tree.map(jnp.copy, state)
        return Stopping(*state, latest, jnp.float32(jnp.inf), jnp.int32(0))

    def _loop(self, *, scanned: bool, stream: Stream | None = None) -> Loop:
        return Loop(
            self.learner, batch_size=self.batch_size, stream=stream, scanned=scanned, history=False
        )

    def _training_stream(self, run: Run) -> Stream | None:
        stream = self.stream
        if stream is None or not run.is_dry:
            return stream
        return lambda epoch: itertools.islice(stream(epoch), 1)  # It may take hours to read.

    def advance(self, run: Run, state: State, first: int, last: int) -> State:
        scanned = not run.outline.convolves_on_cpu
        loop = self._loop(scanned=scanned, stream=self._training_stream(run))
        rows = run.lengths[0]
        if not isinstance(state, Stopping):
            return loop.advance(run, state, rows, first, last)[0]
        stopping: Stopping = state
        for epoch in range(first, last):
            if (epoch - np.asarray(stopping.best_epoch) >= self.patience).all():
                break
            latest, _ = loop.advance(run, stopping.latest, rows, epoch, epoch + 1)
            stopping = stopping._replace(latest=latest)
            known = self._in_batches(run, latest, "validation", scoring.Wanted(metrics=False))
            args = (np.int32(epoch + 1), PerFit(known))
            stopping = run(self._keep_best, stopping, *args, donate=True, reads="both")
        return stopping

    def _keep_best(self, member: Member, state: Stopping, epoch: Array, known: PerFit) -> Stopping:
        """A fit whose patience has run out trains on beside the others, but nothing more counts."""
        assert self.patience is not None
        scorer = scoring.Scorer(self._model_at, self.objective, {})
        scores = known.value or scorer.whole(member, state.latest, member.data.validation)
        loss = scores["loss"]
        better = (loss < state.best_loss) & (epoch - state.best_epoch <= self.patience)
        improved = Stopping(*state.latest, state.latest, loss.astype(jnp.float32), epoch)
        return jax.tree.map(lambda new, old: jax.lax.select(better, new, old), improved, state)

    def measure(self, run: Run, state: State) -> dict[str, Array]:
        wanted = scoring.Wanted(predictions=self.keep_predictions)
        known = {"validation": self._in_batches(run, state, "validation", wanted)}
        if self.training_loss:
            known["train"] = self._in_batches(run, state, "train", scoring.Wanted(metrics=False))
        return run(self._score, state, PerFit(known), self.shared, reads="both")

    def _in_batches(self, run: Run, state: State, part: str, wanted: scoring.Wanted) -> Arrays:
        """The scores on a part of the fold, or none if it is small enough to score at once."""
        batches = self._batches(run, part)
        if batches is None:
            return {}
        scorer = scoring.Scorer(self._model_at, self.objective, dict(self.metrics))
        on_batch = functools.partial(run, reads="both", new_shapes=True)
        return scorer.in_batches(on_batch, TrainState(*state[:4]), batches, wanted)

    def _batches(self, run: Run, part: str) -> Iterable[Rows | scoring.Window] | None:
        stream = self._training_stream(run) if part == "train" else self.validation_stream
        if stream:
            return stream(0)
        training_rows = len(self.shared.weight) if self.shared else run.lengths[0]
        step_rows = min(self.batch_size or training_rows, training_rows)
        rows = run.lengths[Parts._fields.index(part)]
        size = scoring.batch_rows(rows, run.outline, step_rows, step_rows)
        return scoring.windows(part, rows, size) if size else None

    def _score(
        self, member: Member, state: State, known: PerFit, streamed: Batch | None
    ) -> dict[str, Array]:
        """All the outputs of a fit. `known` has the scores of parts that were taken in batches."""
        model = self._model_at(member, state)
        train, validation = member.data

        def evaluate(rows: Rows, metrics: dict[str, Loss]) -> dict[str, Array]:
            return objectives.evaluate(model, self.objective, metrics, rows.whole(), member.key)

        scores = dict(known.value.get("validation", {}))
        predictions = scores.pop("predictions", None)
        if validation and not scores:
            scores = evaluate(validation, dict(self.metrics))
        healthy = all_finite((state.params, scores.get("loss")))
        if isinstance(state, Stopping):
            healthy &= state.best_epoch > 0
        if known.value.get("train"):
            scores["train_loss"] = known.value["train"]["loss"]
        elif self.training_loss and train:
            scores["train_loss"] = evaluate(train, {})["loss"]
        scores = {name: jnp.where(healthy, score, jnp.nan) for name, score in scores.items()}

        if isinstance(state, Stopping):
            scores["best_epoch"] = state.best_epoch
        if self.observe and (train or streamed):
            batch = streamed or train.whole()
            scores |= self.observe(objectives.evaluation_copy(model), batch)
        if self.keep_predictions:
            if predictions is None and validation:
                predictions = objectives.predict(model, validation.x)
            scores["predictions"] = jnp.zeros(0) if predictions is None else predictions
        return {**scores, "diverged": ~healthy}


def _blank_rows(like: Rows, length: int) -> Rows:
    """Rows of another length to trace with. Their values do not matter."""

    def blank(array: Array) -> Array:
        return jnp.zeros_like(array, shape=(length, *array.shape[1:]))

    x, y, weight = jax.tree.map(blank, like[:3])
    return Rows(x, y, weight, like.count)
