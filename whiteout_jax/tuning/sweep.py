"""Cross-validates a model over a grid of settings."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from whiteout_jax.aliases import Data
from whiteout_jax.data import storage
from whiteout_jax.nn.silence import require_heard
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.train import losses, objectives
from whiteout_jax.train.batches import Rows, require_count
from whiteout_jax.train.checks import TargetCheck
from whiteout_jax.train.loop import Member
from whiteout_jax.train.streams import as_stream, checked, peek, validation_stream
from whiteout_jax.tuning import folds as folding
from whiteout_jax.tuning import streams, trees
from whiteout_jax.tuning.fits import Fit, Fold
from whiteout_jax.tuning.grid_run import Callback, GridRun, Replica
from whiteout_jax.tuning.grids import as_grid
from whiteout_jax.tuning.models import Models
from whiteout_jax.tuning.result import SweepResult
from whiteout_jax.tuning.runner import Options, Runner
from whiteout_jax.tuning.scores import Layout
from whiteout_jax.tuning.search import Criterion, Search
from whiteout_jax.tuning.training import Build, Optimizer, Training

_DEFAULT_FOLDS = 4
_RESERVED = {"diverged", "finished", "predictions", "train_loss", "best_epoch"}


def sweep(
    build: Build,
    grid: Any,
    x: Data,
    y: Data = None,
    *,
    optimizer: Optimizer,
    epochs: int,
    key: Array | int,
    batch_size: int | None = None,
    folds: Any = None,
    groups: Any = None,
    validation: Data = None,
    seeds: int = 1,
    stacked: bool = False,
    standardize: bool = False,
    loss: str | losses.Loss | None = None,
    objective: Any = None,
    sample_weight: Data = None,
    metrics: Mapping[str, losses.Loss] | None = None,
    select: str | None = None,
    maximize: bool | None = None,
    search: Search | None = None,
    patience: int | None = None,
    curve_points: int = 1,
    callback: Callback | None = None,
    keep_models: bool = False,
    keep_predictions: bool = False,
    trainable: nnx.filterlib.Filter = nnx.Param,
    directory: str | Path | None = None,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
    progress: bool | None = None,
) -> SweepResult:
    """Trains `build(setting, rngs)` for every setting, seed and fold, and scores each fit.

    The settings of one seed and fold share their initial weights, batches and random draws.
    Arguments that are not listed here are those of `fit` and `map_trials`.

    Args:
        build: Makes any model that `fit` takes. The setting's floats are traced. One that cannot
            be, such as the rate of an `nnx.Dropout`, is compiled once for each value instead.
        grid: From `grid` or `random_grid`, or a list of settings. Or a dict of those by name,
            such as `{"dropout": grid, "whiteout": grid}`, whose arms the result compares.
        x: The inputs. A stream of batches needs `validation`, and is read once for each chunk.
        optimizer: An optax optimizer, or a function from the setting to one.
        folds: A number (4 by default), a scikit-learn splitter, or `(train, validation)` pairs
            of row numbers. A number gives shuffled folds, stratified for classes, that keep
            duplicate rows together.
        groups: A label for each row. No group is split between training and validation.
        validation: `(x, y)` or `(x, y, weight)`, or a stream of such batches, as the single fold.
        seeds: Fits for each setting and fold.
        stacked: Whether the data have a leading axis of data sets, each with its own folds.
        standardize: Whether to centre and scale `x` by each fold's training rows, and to fill
            NaN with their mean.
        select: The metric that picks the best: by default "accuracy" for classes, else "loss".
        maximize: Whether more of it is better. Required for a metric of your own.
        search: `Halving()` or `Alternating()`. By default every setting is trained to the end.
        patience: Stops a fit after this many epochs with no better validation loss, and scores
            its best epoch.
        curve_points: How many times, at even intervals, the fits are scored.
        callback: Called as `callback(labels, metrics)` each time that a fit is scored, one call at
            a time. Both are dicts; the labels have the setting's, "seed", "fold" and "epoch".
        keep_models: Whether to keep the trained models, for `SweepResult.model`.
        keep_predictions: Whether to keep the outputs, for `SweepResult.predictions`.
        directory: Stores results, and the states of long fits. A later call, even one with more
            settings or seeds, trains only what is not there.
    """
    for name, count in {"epochs": epochs, "seeds": seeds, "curve_points": curve_points}.items():
        require_count(name, count)
    for name, option in {"batch_size": batch_size, "patience": patience}.items():
        require_count(name, 1 if option is None else option)
    if validation is not None and (folds is not None or groups is not None):
        raise ValueError("Pass either `validation`, or `folds` and `groups`.")
    grid, key = as_grid(grid), as_key(key)
    stream, sample = as_stream(x, y, math.inf), None
    held_out_stream = validation_stream(validation)
    if held_out_stream:
        if stacked or standardize or keep_predictions:
            raise ValueError(
                "A stream of validation batches takes no `stacked`, `standardize` or "
                "`keep_predictions`."
            )
        # Its first batch stands for it in the fold, to show the shapes.
        first = peek(held_out_stream)[1]
        validation = (first.x, first.y, np.ones_like(first.weight))
    held_out = _tables(validation, stacked, standardize) if validation else None
    if stream:
        if not held_out or stacked or standardize or sample_weight is not None:
            raise ValueError(
                "A stream needs `validation`, and takes no `stacked`, `standardize` or "
                "`sample_weight`."
            )
        sample, tables = peek(stream)[1].whole(), held_out
    else:
        tables = _tables((x, y, sample_weight), stacked, standardize)
    objective = objectives.choose_objective(objective, loss, tables[0].y)
    classifies = getattr(objective, "loss", None) is losses.cross_entropy
    criterion = _criterion(select, maximize, classifies, metrics or {})

    if stream:
        by_table = [[Fold(tables[0], np.arange(0), np.arange(tables[0].count))]]
    else:
        by_table = _folds(tables, held_out, folds, groups, key, classifies, standardize)
    sizes = {"dataset": len(tables), "seed": seeds, "fold": len(by_table[0])}
    replicas = [
        Replica((dataset, seed, fold), by_table[dataset][fold])
        for dataset, seed, fold in itertools.product(*map(range, sizes.values()))
    ]
    points = [math.ceil(epochs * (point + 1) / curve_points) for point in range(curve_points)]
    layout = Layout(
        grid.dims,
        grid.coords,
        {name: list(range(size)) for name, size in sizes.items() if stacked or name != "dataset"},
        stops=sorted({*points, *(search.stops(epochs) if search else ())}),
        held_out=max(len(fold.validation) for table in by_table for fold in table),
    )

    target_checks: list[TargetCheck] = []  # One for each structure of model that has been traced.

    def check(check_targets: TargetCheck) -> None:
        target_checks.append(check_targets)
        for table in () if stream else tables:
            check_targets.whole(table, weighted=sample_weight is not None)
        for table in held_out if held_out and not held_out_stream else ():
            check_targets.whole(table)

    def check_batch(rows: Rows) -> None:
        for check_targets in target_checks:
            check_targets.batch(rows)

    def question() -> dict[str, str]:
        splits = [rows for t in by_table for fold in t for rows in (fold.train, fold.validation)]
        streamed = streams.digest(stream, epochs) if stream else ""
        streamed += streams.digest(held_out_stream, 1) if held_out_stream else ""
        return {
            "data": storage.digest(*jax.tree.leaves((tables, held_out))),
            "batches from the stream": streamed,
            "folds or key": storage.digest(jax.random.key_data(key), *splits),
            "epochs, patience or batch size": f"{epochs} {patience} {batch_size}",
            "standardising": str(bool(standardize)),
        }

    for table in tables:
        objectives.check_inputs(objective, table.x)
    training = Training(
        build,
        optimizer,
        objective,
        batch_size=batch_size,
        metrics=tuple((metrics or {}).items()),
        trainable=trainable,
        patience=patience,
        keep_predictions=keep_predictions,
        training_loss=True,
        observe=getattr(search, "observe", None),
        check=check,
        stream=stream and checked(stream, check_batch),
        shared=sample,
        validation_stream=held_out_stream and checked(held_out_stream, check_batch),
    )
    runner = Runner(training, key, Options(directory, chunk_size, memory_limit, progress))
    tasks = runner.prepare([Fit(setting, *replicas[0]) for setting in grid])
    if any(check.has_idle_noise for check in target_checks):
        rows = trees.take((sample or tables[0]).x, slice(2))
        for fit in {task.plan: task.outcome.fit for task in tasks}.values():
            model = training.learner(Member(fit.setting, key, tables[0])).model
            require_heard(model, rows)
    fits = GridRun(runner, grid, replicas, layout, callback)
    fits.claim(question, "model, optimizer, loss or metrics")
    if search is None:
        fits.run(range(len(grid)), keep=keep_models)
    else:
        for positions in grid.arms.values() or [np.arange(len(grid)).reshape(grid.shape)]:
            search.run(fits, positions, criterion, keep_models)
    finished = {place: o for place, o in fits.outcomes.items() if o.epoch == epochs}
    models = Models(training, key, finished, tables[0])
    return SweepResult(grid, fits.scores, criterion, replicas, models)


def _folds(
    tables: Sequence[Rows],
    held_out: Sequence[Rows] | None,
    folds: Any,
    groups: Any,
    key: Array,
    stratify: bool,
    standardize: bool,
) -> list[list[Fold]]:
    """The folds of each data set."""
    folds = _DEFAULT_FOLDS if folds is None else folds
    folds = list(folds) if hasattr(folds, "__next__") else folds
    seed = int(jax.random.key_data(key).sum())
    preprocess = folding.standardized if standardize else None
    by_table = []
    for number, table in enumerate(tables):
        validation = held_out[number] if held_out else None
        split = folding.split_table(table, folds, groups, validation, stratify, seed)
        by_table.append([dataclasses.replace(fold, preprocess=preprocess) for fold in split])
    return by_table


def _tables(arrays: Sequence[Any], stacked: bool, missing: bool) -> list[Rows]:
    if not stacked:
        return [folding.host_rows(*arrays, missing=missing)]
    every = folding.host_rows(*arrays[:2], missing=missing)
    given = (every.x, every.y, *(np.asarray(w) for w in arrays[2:] if w is not None))
    return [folding.host_rows(*trees.take(given, i), missing=missing) for i in range(every.count)]


def _criterion(
    select: str | None, maximize: bool | None, classifies: bool, metrics: Mapping[str, Any]
) -> Criterion:
    if taken := _RESERVED & set(metrics):
        raise ValueError(f"Results use the name {taken.pop()!r} themselves. Choose another.")
    known = {"loss": False, **({"accuracy": True} if classifies else {})}
    select = select or list(known)[-1]
    if select not in {**known, **metrics}:
        raise ValueError(f"select={select!r} is not among the metrics {[*known, *metrics]}.")
    if maximize is None and select not in known:
        raise ValueError(f"Say whether more {select} is better: maximize=True or False.")
    return Criterion(select, known[select] if maximize is None else maximize)
