"""Trains one model."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

from whiteout_jax.noise.sampling import as_key
from whiteout_jax.train import objectives
from whiteout_jax.train.batches import (
    Rows,
    as_stream,
    make_rows,
    padded_length,
    peek,
    require_count,
)
from whiteout_jax.train.loop import Loop, Member, Pace, progress_bar
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.programs import Outline, Program
from whiteout_jax.train.step import Learner, all_finite


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The outcome of `fit`.

    Attributes:
        model: The trained copy, in evaluation mode.
        history: An entry per epoch of "loss" (the objective, so with noise) and, given validation
            data, of "val_loss" and "val_" plus each metric's name.
        epoch: How many epochs `model` was trained for. Early stopping makes it the best one.
    """

    model: Any
    history: dict[str, np.ndarray]
    epoch: int


def fit(
    model: nnx.Module,
    x: Any,
    y: Any = None,
    *,
    optimizer: optax.GradientTransformation,
    epochs: int,
    key: Array | int,
    batch_size: int | None = None,
    loss: str | Loss | None = None,
    objective: Any = None,
    sample_weight: Any = None,
    validation: tuple[Any, ...] | None = None,
    metrics: Mapping[str, Loss] | None = None,
    patience: int | None = None,
    trainable: Any = nnx.Param,
    progress: bool | None = None,
) -> FitResult:
    """Trains a copy of any NNX model with any optax optimizer.

    Args:
        model: Called as `model(x)`. It is not changed.
        x: The inputs, as an array or a dict or tuple of arrays. With no `y` it may instead be a
            stream of `(x, y)` or `(x, y, weight)` batches: an iterable, or a function from the
            epoch to one.
        y: Integer labels or one-hot rows for classification, or floats for regression.
        optimizer: An optax optimizer.
        epochs: Passes over the data.
        key: Decides the shuffling and every random stream in the model.
        batch_size: Rows per step, or None for all. Each row is used once an epoch.
        loss: "cross_entropy", "squared_error", or `loss(outputs, y)` giving a value per row or
            a scalar. By default it follows from `y`.
        objective: Instead of `loss`: `objective(model, batch, key)`, or `NoiseFree`.
        sample_weight: A weight for each row.
        validation: `(x, y)` or `(x, y, weight)`, scored without noise after each epoch.
        metrics: More functions like `loss` to score on it, by name.
        patience: Stop after this many epochs with no better validation loss, and keep the best.
        trainable: An NNX filter for what the optimizer changes.
        progress: Whether to show a bar. By default, only on a terminal.

    Raises:
        FloatingPointError: If training diverges with no earlier epoch to fall back on.
    """
    require_count("epochs", epochs)
    require_count("batch_size", 1 if batch_size is None else batch_size)
    require_count("patience", patience or 1)
    if validation is None and (patience is not None or metrics):
        raise ValueError("patience and metrics need `validation=(x, y)`.")
    key, stream = as_key(key), as_stream(x, y, epochs)
    rows: Rows | None = None
    if stream:
        if sample_weight is not None:
            raise ValueError("Put a stream's weights in its batches: (x, y, weight).")
        stream, sample = peek(stream)
    else:
        rows = make_rows(x, y, sample_weight)
        sample = rows.whole()
    objective = objectives.choose_objective(objective, loss, sample.y)
    learner = Learner(model, optimizer, objective, trainable)
    objectives.check_inputs(objective, sample.x)
    objectives.check_targets(model, objective, sample, weighted=sample_weight is not None)
    held_out = None if validation is None else make_rows(*validation).whole()
    if held_out:
        objectives.check_targets(model, objective, held_out, weighted=False)
    if rows and objectives.ignores_padding(model, objective):
        rows = rows.padded(padded_length(len(rows.weight), batch_size))

    graph, variables = nnx.split(model)
    member = Member(variables, key, jax.device_put(rows))
    forward = jax.make_jaxpr(lambda batch: objective(nnx.clone(learner.model), batch, key))(sample)
    loop = Loop(
        lambda member: Learner(
            nnx.merge(graph, member.setting, copy=True), optimizer, objective, trainable
        ),
        batch_size=batch_size,
        stream=stream,
        scanned=not Outline.of(forward).convolves_on_cpu,
        history=True,
    )

    def score(member: Member, state: Any, batch: Any) -> dict[str, Array]:
        trained = loop.learner(member).model_at(state)
        return objectives.evaluate(trained, objective, dict(metrics or {}), batch, member.key)

    with progress_bar(progress, total=epochs, unit="epoch") as bar:
        state, history = _train(
            loop, member, epochs, held_out and (score, jax.device_put(held_out)), patience, bar
        )
    trained = learner.model_at(state[1], jax.random.fold_in(key, epochs))
    trained.eval()
    return FitResult(trained, history, state[0])


def _train(
    loop: Loop, member: Member, epochs: int, scorer: Any, patience: int | None, bar: Any
) -> tuple[tuple[int, Any], dict[str, np.ndarray]]:
    @functools.cache
    def program(function: Any, donate: bool) -> Program:
        return Program(lambda s, m, *args: function(m, s, *args), donate_first=donate)

    def run(function: Any, state: Any, *args: Any, donate: bool = False) -> Any:
        return program(function, donate)(state, member, *args)

    rows = len(member.data.weight) if member.data else 0
    state = run(loop.start, None)
    history: dict[str, list[Any]] = {"loss": []}
    best, best_loss = None, np.inf
    single_epochs = ((epoch, epoch + 1) for epoch in range(epochs))
    for first, last in single_epochs if scorer else Pace().segments(0, epochs):
        state, losses = loop.advance(run, state, rows, first, last)
        history["loss"].extend(losses)
        bar.set_postfix(loss=f"{losses[-1]:.4g}", refresh=False)
        bar.update(last - first)
        if scorer:
            for name, value in run(scorer[0], state, scorer[1]).items():
                history.setdefault(f"val_{name}", []).append(float(value))
        if patience is not None:
            if history["val_loss"][-1] < best_loss:
                best, best_loss = (last, run(_copy, state)), history["val_loss"][-1]
            elif best and last - best[0] >= patience:
                break
        if not np.isfinite(losses).all() and not _finite(state):
            break
    if best is None and not _finite(state):
        raise FloatingPointError(
            f"Training diverged by epoch {len(history['loss'])}. Lower the learning rate or the "
            "noise, or standardise the inputs."
        )
    return best or (epochs, state), {name: np.asarray(values) for name, values in history.items()}


def _copy(_: Member, state: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.copy(), state)


def _finite(state: Any) -> bool:
    return bool(Program(all_finite)(state.params))
