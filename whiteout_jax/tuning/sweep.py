"""Cross-validates a model over a grid of settings."""

import inspect
from collections.abc import Mapping
from pathlib import Path

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data, Setting
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.objectives import Objective, Supervised
from whiteout_jax.tuning.chunks import Shape
from whiteout_jax.tuning.folds import Folds
from whiteout_jax.tuning.grid_run import Callback
from whiteout_jax.tuning.grids import Grid
from whiteout_jax.tuning.result import SweepResult
from whiteout_jax.tuning.runs import Call
from whiteout_jax.tuning.search import Search
from whiteout_jax.tuning.sweep_run import Code, Request, SweepRun
from whiteout_jax.tuning.training import Build, Optimizer


def sweep(
    build: Build,
    grid: Grid | Setting,
    x: Data,
    y: Data = None,
    *,
    # Training.
    optimizer: Optimizer,
    epochs: int,
    key: Array | int,
    batch_size: int | None = None,
    loss: str | Loss | None = None,
    objective: Objective | type[Supervised] | None = None,
    trainable: nnx.filterlib.Filter = nnx.Param,
    patience: int | None = None,
    # Data and folds.
    folds: Folds | None = None,
    groups: ArrayLike | None = None,
    validation: Data = None,
    seeds: int = 1,
    sample_weight: Data = None,
    standardize: bool = False,
    stacked: bool = False,
    # Scoring and choosing.
    metrics: Mapping[str, Loss] | None = None,
    select: str | None = None,
    maximize: bool | None = None,
    search: Search | None = None,
    # What is reported and kept.
    curve_points: int = 1,
    callback: Callback | None = None,
    keep_models: bool = False,
    keep_predictions: bool = False,
    progress: bool | None = None,
    # Storage and hardware.
    directory: str | Path | None = None,
    share: tuple[int, int] | None = None,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
) -> SweepResult:
    """Trains `build(setting, rngs)` for every setting, seed and fold, and scores each fit.

    The settings of one seed and fold share their initial weights, batches and random draws. Only
    the first four arguments, `optimizer`, `epochs` and `key` are needed. The rest fall into five
    groups, and the first line of each group below names it.

    Args:
        build: Makes any model that `fit` takes. The setting's floats are traced. One that cannot
            be, such as the rate of an `nnx.Dropout`, is compiled once for each value instead.
        grid: From `grid` or `random_grid`, or a list of settings. Or a dict of those by name,
            such as `{"dropout": grid, "whiteout": grid}`, whose arms the result compares.
        x: The inputs: an array or a pytree of arrays, with a row for each example. A stream of
            batches needs `validation`, and is read once for each chunk.
        y: The targets, with a row for each example.

        optimizer: **Training.** An optax optimizer, or a function from the setting to one.
        epochs: How many passes each fit makes over its training rows.
        key: Decides the folds, the initial weights, the batches and the noise.
        batch_size: The rows of a step. By default, all of them.
        loss: As for `fit`. By default, cross-entropy for classes and squared error for quantities.
        objective: As for `fit`: what the step minimises, in place of `loss`.
        trainable: An NNX filter for the variables that are trained.
        patience: Stops a fit after this many epochs with no better validation loss, and scores
            its best epoch.

        folds: **Data and folds.** A number (4 by default), a scikit-learn splitter, or
            `(train, validation)` pairs of row numbers. A number gives shuffled folds, stratified
            for classes, that keep duplicate rows together.
        groups: A label for each row. No group is split between training and validation.
        validation: `(x, y)` or `(x, y, weight)`, or a stream of such batches, as the single fold.
        seeds: How many fits there are for each setting and fold.
        sample_weight: A weight for each row, or a mask with one for each target.
        standardize: Whether to centre and scale `x` by each fold's training rows, and to fill
            NaN with their mean.
        stacked: Whether the data have a leading axis of data sets, each with its own folds.

        metrics: **Scoring and choosing.** More functions `metric(outputs, y)`, by name.
        select: The metric that picks the best: by default "accuracy" for classes, else "loss".
        maximize: Whether more of it is better. Required for a metric of your own.
        search: `Halving()` or `Alternating()`. By default every setting is trained to the end.

        curve_points: **What is reported and kept.** How many times, at even intervals, the fits
            are scored.
        callback: Called as `callback(labels, metrics)` each time that a fit is scored, one call at
            a time. Both are dicts; the labels have the setting's, "seed", "fold" and "epoch".
        keep_models: Whether to keep the trained models, for `SweepResult.model`.
        keep_predictions: Whether to keep the outputs, for `SweepResult.predictions`.
        progress: Whether to show a bar. By default, only on a terminal.

        directory: **Storage and hardware.** Stores results, and the states of long fits. A later
            call, even one with more settings or seeds, trains only what is not there.
        share: `(i, n)` makes this call the i-th of n independent jobs, counted from 0. It trains
            only its own part of the fits, and needs a `directory` that all the jobs use. See
            `SweepResult.complete`.
        chunk_size: The most fits side by side on a device. By default it follows from the memory
            that the compiled programs need.
        memory_limit: The bytes that a device may use. By default, 80% of what is free.

    Returns:
        The scores, with the shape grid x seeds x folds, and the best setting.

    Examples:
        >>> import numpy as np, optax, whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(32, 4))
        >>> y = (x[:, 0] > 0).astype(int)
        >>> def build(noise, rngs):
        ...     return wj.MLP((4, 2), noise=noise, rngs=rngs)
        >>> grid = wj.grid(wj.Whiteout, sigma2=[0.1, 100.0])
        >>> result = wj.sweep(build, grid, x, y, optimizer=optax.sgd(0.5), epochs=50, key=0)
        >>> dict(result.scores.sizes), result.best.sigma2
        ({'sigma2': 2, 'seed': 1, 'fold': 4}, 0.1)
    """
    arguments = locals()
    return SweepRun(Code.picked_from(arguments), Request.picked_from(arguments)).run()


def chunk_calls(shape: Shape, *args: object, **options: object) -> dict[str, Call]:
    """The programs of one chunk of `sweep(*args, **options)`, for tools that study them.

    Nothing is compiled or run. The chunk has the first fold and the first structure of setting.

    Args:
        shape: Its rows, and its width: how many settings share a fold and a seed.
        *args: As for `sweep`.
        **options: Likewise.

    Returns:
        By name: "_start", "_score", and "epochs" or, where Python drives the loop, its steps.
    """
    bound = inspect.signature(sweep).bind(*args, **options)
    bound.apply_defaults()
    run = SweepRun(Code.picked_from(bound.arguments), Request.picked_from(bound.arguments))
    return {call.name: call for call in run.calls(shape)}
