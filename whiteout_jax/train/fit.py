"""Trains one model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

from whiteout_jax.aliases import Data
from whiteout_jax.nn.silence import require_heard
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.train import objectives, scoring, streams
from whiteout_jax.train.batches import Batch, Rows, make_rows, padded_length, require_count
from whiteout_jax.train.checks import TargetCheck
from whiteout_jax.train.functional import Model, as_module
from whiteout_jax.train.loop import Loop, Member, progress_bar
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.modes import end_training
from whiteout_jax.train.optimizers import Optimizer
from whiteout_jax.train.signals import termination_raises
from whiteout_jax.train.step import Learner
from whiteout_jax.train.traces import Outline
from whiteout_jax.train.trainer import Trainer, Validate


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The outcome of `fit`.

    Attributes:
        model: The trained copy, in evaluation mode. For a Linen model or a pair it is a module
            that is called as `model(x)`, and whose `variables` are what your own `apply` takes.
        history: An entry per epoch of "loss" (the objective, so with noise) and, given validation
            data, of "val_loss" and "val_" plus each metric's name.
        epoch: How many epochs `model` was trained for. Early stopping makes it the best one.
        optimizer_state: The optimizer's state after that epoch.
        step: How many batches those epochs had.
    """

    model: Any
    history: dict[str, np.ndarray]
    epoch: int
    optimizer_state: optax.OptState
    step: int

    def __repr__(self) -> str:
        scores = [f"{name}={values[self.epoch - 1]:.4g}" for name, values in self.history.items()]
        parts = [type(self.model).__name__, f"epoch={self.epoch}", *scores]
        return f"FitResult({', '.join(parts)})"


def fit(
    model: Model,
    x: Data,
    y: Data = None,
    *,
    optimizer: Optimizer,
    epochs: int,
    key: Array | int,
    batch_size: int | None = None,
    loss: str | Loss | None = None,
    objective: objectives.Objective | type[objectives.Supervised] | None = None,
    sample_weight: Data = None,
    validation: Data = None,
    metrics: Mapping[str, Loss] | None = None,
    patience: int | None = None,
    trainable: nnx.filterlib.Filter = nnx.Param,
    resume: FitResult | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Trains a copy of a model with an optax optimizer.

    Args:
        model: An NNX model, called as `model(x)`. Or a Linen model or its `convert_linen` wrapper,
            alone or as `(model, variables)`. Or a pair of `init(key, x)` and
            `apply(params, key, x)`, whose key is None in evaluation. It is not changed.
        x: The inputs, as an array or a dict or tuple of arrays. With no `y` it may instead be a
            stream of `(x, y)` or `(x, y, weight)` batches: an iterable, or a function from the
            epoch to one.
        y: Integer labels or one-hot rows for classification, or floats for regression. Where
            a row has a label for each token, those of -100 are ignored.
        optimizer: An optax optimizer.
        epochs: Passes over the data.
        key: Decides the shuffling and every random stream in the model.
        batch_size: Rows per step, or None for all. Each row is used once an epoch.
        loss: "cross_entropy", "squared_error", or `loss(outputs, y)` giving a value per row or
            a scalar. By default it follows from `y`.
        objective: Instead of `loss`: `objective(model, batch, key)`, or `NoiseFree`.
        sample_weight: A weight for each row, or a mask or weight for each token.
        validation: `(x, y)` or `(x, y, weight)`, or a stream of such batches. It is scored
            without noise after each epoch.
        metrics: More functions like `loss` to score on it, by name.
        patience: Stop after this many epochs with no better validation loss, and keep the best.
        trainable: An NNX filter for what the optimizer changes.
        resume: The result of an earlier call, to carry on from until there are `epochs` in all.
        progress: Whether to show a bar. By default, only on a terminal.

    Raises:
        FloatingPointError: If training diverges, unless `patience` has a best epoch to return.
            This and any other exception during training, such as Ctrl-C's, has an attribute
            `result`: the `FitResult` of the last good epoch, or None if there was none.

    Examples:
        >>> import whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(40, 3))
        >>> model = wj.MLP((3, 2), noise=wj.Whiteout(0.01), rngs=nnx.Rngs(0))
        >>> run = wj.fit(model, x, x[:, 0] > 0, optimizer=optax.sgd(0.5), epochs=50, key=0)
        >>> run.model(np.array([[2.0, 0, 0], [-2.0, 0, 0]])).argmax(1).tolist()
        [1, 0]
    """
    require_count("epochs", epochs)
    require_count("batch_size", 1 if batch_size is None else batch_size)
    require_count("patience", patience or 1)
    if validation is None and (patience is not None or metrics):
        raise ValueError("patience and metrics need `validation=(x, y)`.")
    if resume and epochs <= resume.epoch:
        raise ValueError(f"epochs counts the {resume.epoch} that are done, so it must be more.")
    key, stream = as_key(key), streams.as_stream(x, y, epochs)
    held_out_stream = streams.validation_stream(validation)
    held_out = None
    if validation is not None:  # Before the training stream is opened: they may share a cursor.
        held_out = streams.peek(held_out_stream)[1] if held_out_stream else make_rows(*validation)
    if stream is None:
        rows = make_rows(x, y, sample_weight)
    elif sample_weight is None:
        stream, rows = streams.peek(stream, resume.epoch if resume else 0)
    else:
        raise ValueError("Put a stream's weights in its batches: (x, y, weight).")
    sample, step_rows = rows.whole(), min(batch_size or len(rows.weight), len(rows.weight))
    module = as_module(model, key, jax.tree.map(lambda array: array[:step_rows], sample.x))
    chosen = objectives.choose_objective(objective, loss, sample.y)
    learner = Learner(module, optimizer, chosen, trainable)
    check, outline = _trace(learner, sample, key)
    if not stream:
        check.whole(rows, weighted=sample_weight is not None)
    if held_out:
        (check.batch if held_out_stream else check.whole)(held_out)
    if not stream and objectives.ignores_padding(module, chosen):
        rows = rows.padded(padded_length(len(rows.weight), batch_size))

    graph, variables = nnx.split(module)
    member = Member(variables, key, None if stream else jax.device_put(rows))
    loop = Loop(
        lambda member: Learner(
            nnx.merge(graph, member.setting, copy=True), optimizer, chosen, trainable
        ),
        batch_size=batch_size,
        stream=stream and streams.checked(stream, check.batch),
        scanned=not outline.convolves_on_cpu,
        history=True,
    )
    scorer = scoring.Scorer(
        lambda member, state: loop.learner(member).model_at(state), chosen, metrics or {}
    )
    validate = None
    if held_out_stream:
        validate = _in_batches(scorer, streams.checked(held_out_stream, check.batch))
    elif held_out:
        size = scoring.batch_rows(len(held_out.weight), outline, len(sample.weight), step_rows)
        validate = _in_memory(scorer, held_out, size)

    def result(trainer: Trainer) -> FitResult:
        epoch, state = trainer.best or trainer.good
        trained = learner.model_at(state, jax.random.fold_in(key, epochs))
        end_training(trained)
        history = {name: np.asarray(values) for name, values in trainer.history.items()}
        return FitResult(trained, history, epoch, state.optimizer, int(state.step))

    trainer = Trainer(loop, member, validate, patience)
    if resume:
        state = learner.state_of(resume.model, resume.optimizer_state, resume.step)
        trainer.resume(resume.epoch, state, resume.history)
    try:
        with termination_raises(), progress_bar(progress, total=epochs, unit="epoch") as bar:
            trainer.train(epochs, bar)
    except BaseException as error:
        vars(error)["result"] = good = result(trainer) if trainer.good.epoch else None
        if good:
            error.add_note(f"This exception's `result` has the model after epoch {good.epoch}.")
        raise
    return result(trainer)


def _trace(learner: Learner, sample: Batch, key: Array) -> tuple[TargetCheck, Outline]:
    """From one trace of the objective: a check for any rows, and the size of a forward pass."""
    model, check_targets = learner.model, TargetCheck(learner.objective)
    trace = jax.make_jaxpr(lambda batch: check_targets.trace(nnx.clone(model), batch, key))
    outline = Outline.of(trace(sample))
    if check_targets.has_idle_noise:
        require_heard(model, jax.tree.map(lambda array: array[:2], sample.x))
    return check_targets, outline


def _in_batches(scorer: scoring.Scorer, stream: streams.Stream) -> Validate:
    return lambda run, state: scorer.in_batches(run, state, stream(0), scoring.Wanted())


def _in_memory(scorer: scoring.Scorer, rows: Rows, batch_rows: int | None) -> Validate:
    if batch_rows:
        batches = jax.device_put(rows.split(batch_rows))
        return _in_batches(scorer, lambda _: batches)
    rows = jax.device_put(rows)
    return lambda run, state: run(scorer.whole, state, rows)
