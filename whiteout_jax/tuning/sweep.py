"""Cross-validates a model over a grid of settings."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from whiteout_jax.data import storage
from whiteout_jax.noise.sampling import as_key, derive
from whiteout_jax.train import losses, objectives
from whiteout_jax.train.batches import Rows, as_stream, peek, require_count
from whiteout_jax.tuning import replicas
from whiteout_jax.tuning.engine import Engine, Options, Replicas
from whiteout_jax.tuning.grids import as_grid
from whiteout_jax.tuning.result import SweepResult
from whiteout_jax.tuning.search import Criterion, Search
from whiteout_jax.tuning.training import Training

_DEFAULT_FOLDS = 4


def sweep(
    build: Callable[[Any, nnx.Rngs], nnx.Module],
    grid: Any,
    x: Any,
    y: Any = None,
    *,
    optimizer: Any,
    epochs: int,
    key: Array | int,
    batch_size: int | None = None,
    folds: Any = None,
    groups: Any = None,
    validation: tuple[Any, ...] | None = None,
    seeds: int = 1,
    stacked: bool = False,
    standardize: bool | replicas.Preprocess = False,
    loss: str | losses.Loss | None = None,
    objective: Any = None,
    sample_weight: Any = None,
    metrics: Mapping[str, losses.Loss] | None = None,
    select: str | None = None,
    maximize: bool | None = None,
    search: Search | None = None,
    curve_points: int = 1,
    keep_models: bool = False,
    keep_predictions: bool = False,
    trainable: Any = nnx.Param,
    directory: str | Path | None = None,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
    progress: bool | None = None,
) -> SweepResult:
    """Trains `build(setting, rngs)` for every setting, seed and fold, and scores each fit.

    The settings of one seed and fold share their initial weights, batches and random draws.
    Arguments that are not listed here are those of `fit` and `map_trials`.

    Args:
        build: Makes an NNX model. The setting's numbers are traced, so it cannot branch on them.
        grid: From `grid` or `random_grid`, or a list of settings.
        x: The inputs. A stream of batches needs `validation`, and is read once for each chunk.
        optimizer: An optax optimizer, or a function from the setting to one.
        folds: A number (4 by default), a scikit-learn splitter, or `(train, validation)` pairs
            of row numbers. A number gives shuffled folds, stratified for classes, that keep
            duplicate rows together.
        groups: A label for each row. No group is split between training and validation.
        validation: `(x, y)` or `(x, y, weight)`, as the single fold.
        seeds: Fits for each setting and fold.
        stacked: Whether the data have a leading axis of data sets, each with its own folds.
        standardize: Whether to centre and scale `x` by each fold's training rows, and to fill
            NaN with their mean.
        select: The metric that picks the best: by default "accuracy" for classes, else "loss".
        maximize: Whether more of it is better. Required for a metric of your own.
        search: `Halving()` or `Alternating()`. By default every setting is trained to the end.
        curve_points: How many times, at even intervals, the fits are scored.
        keep_models: Whether to keep the trained models, for `SweepResult.model`.
        keep_predictions: Whether to keep the outputs, for `SweepResult.predictions`.
        directory: Stores results, and the states of long fits. The same call carries on.
    """
    counts = {"epochs": epochs, "seeds": seeds, "curve_points": curve_points}
    for name, count in (
        counts | ({} if batch_size is None else {"batch_size": batch_size})
    ).items():
        require_count(name, count)
    if validation is not None and (folds is not None or groups is not None):
        raise ValueError("Pass either `validation`, or `folds` and `groups`.")
    grid, key = as_grid(grid), as_key(key)
    stream, sample = as_stream(x, y, math.inf), None
    held_out = _tables(validation, stacked, bool(standardize)) if validation else None
    if stream:
        if not held_out or stacked or standardize or sample_weight is not None:
            raise ValueError(
                "A stream needs `validation`, and takes no `stacked`, `standardize` or "
                "`sample_weight`."
            )
        sample, tables = peek(stream)[1], held_out
    else:
        tables = _tables((x, y, sample_weight), stacked, bool(standardize))
    objective = objectives.choose_objective(objective, loss, tables[0].y)
    classifies = getattr(objective, "loss", None) is losses.cross_entropy
    criterion = _criterion(select, maximize, classifies, metrics or {})

    if stream:
        by_table = [[replicas.Fold(tables[0], np.arange(0), np.arange(tables[0].count))]]
    else:
        folds = _DEFAULT_FOLDS if folds is None else folds
        folds = list(folds) if hasattr(folds, "__next__") else folds
        seed = int(jax.random.key_data(key).sum())
        by_table = [
            replicas.split_table(
                table, folds, groups, held_out[i] if held_out else None, classifies, seed
            )
            for i, table in enumerate(tables)
        ]
    sizes = {"dataset": len(tables), "seed": seeds, "fold": len(by_table[0])}
    places = np.array(list(itertools.product(*map(range, sizes.values()))))
    points = [math.ceil(epochs * (point + 1) / curve_points) for point in range(curve_points)]
    training = Training(
        build,
        optimizer,
        objective,
        folds=[by_table[dataset][fold] for dataset, _, fold in places],
        stops=sorted({*points, *(search.stops(epochs) if search else ())}),
        batch_size=batch_size,
        metrics=dict(metrics or {}),
        preprocess=replicas.standardized if standardize is True else standardize or None,
        stream=stream,
        streamed_sample=sample,
        trainable=trainable,
        keep_predictions=keep_predictions,
    )
    examples = [stack.setting(0) for stack in grid.stacks]
    kinds = training.prepare(examples, key, weighted=sample_weight is not None)
    dims = {n: list(range(size)) for n, size in sizes.items() if stacked or n != "dataset"}
    engine = Engine(
        training,
        grid,
        Replicas(dims, _replica_keys(key, places), kinds, training.load),
        Options(directory, chunk_size, memory_limit, progress),
    )

    def identity() -> dict[str, str]:
        splits = [part for table in by_table for fold in table for part in fold[1:]]
        streamed = [storage.digest(*jax.tree.leaves(b)) for b in stream(0)] if stream else []
        first = jax.tree.leaves((training.load(0, "train"), training.load(0, "validation")))
        return {
            "data": storage.digest(*jax.tree.leaves((tables, held_out)), *streamed),
            "folds or key": storage.digest(*splits),
            "epochs, search or batch size": repr((training.stops, batch_size)),
            "standardising": storage.digest(*first),
        }

    with engine.open(identity, "model, optimizer or loss"):
        if search:
            search.run(engine, criterion, keep_models)
        else:
            engine.run(keep=keep_models)
    return SweepResult(engine, training, criterion)


@jax.jit
def _replica_keys(key: Array, places: np.ndarray) -> Array:
    return jax.vmap(lambda place: derive(derive(derive(key, place[0]), place[1]), place[2]))(places)


def _tables(arrays: Sequence[Any], stacked: bool, missing: bool) -> list[Rows]:
    if not stacked:
        return [replicas.host_rows(*arrays, missing=missing)]
    every = replicas.host_rows(*arrays[:2], missing=missing)
    given = (every.x, every.y, *(np.asarray(w) for w in arrays[2:] if w is not None))
    return [
        replicas.host_rows(*jax.tree.map(lambda a, i=i: a[i], given), missing=missing)
        for i in range(every.count)
    ]


def _criterion(
    select: str | None, maximize: bool | None, classifies: bool, metrics: Mapping[str, Any]
) -> Criterion:
    if taken := {"diverged", "finished", "predictions"} & set(metrics):
        raise ValueError(f"Results use the name {taken.pop()!r} themselves. Choose another.")
    known = {"loss": False, **({"accuracy": True} if classifies else {})}
    select = select or list(known)[-1]
    if select not in {**known, **metrics}:
        raise ValueError(f"select={select!r} is not among the metrics {[*known, *metrics]}.")
    if maximize is None and select not in known:
        raise ValueError(f"Say whether more {select} is better: maximize=True or False.")
    return Criterion(select, known[select] if maximize is None else maximize)
