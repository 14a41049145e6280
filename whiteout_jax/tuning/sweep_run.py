"""Carries out one call of a sweep, prepared or not."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data, Setting
from whiteout_jax.nn.silence import require_heard
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.train import losses, objectives
from whiteout_jax.train.batches import require_count
from whiteout_jax.train.loop import Member
from whiteout_jax.tuning import trees
from whiteout_jax.tuning.chunks import Shape
from whiteout_jax.tuning.fits import Fit
from whiteout_jax.tuning.folds import Folds
from whiteout_jax.tuning.grid_run import Callback, GridRun, Replica, Unfinished
from whiteout_jax.tuning.grids import Grid, as_grid
from whiteout_jax.tuning.models import Models
from whiteout_jax.tuning.plans import Plans
from whiteout_jax.tuning.result import SweepResult
from whiteout_jax.tuning.runner import Options, Runner
from whiteout_jax.tuning.runs import Call
from whiteout_jax.tuning.scores import Layout
from whiteout_jax.tuning.search import Criterion, Search
from whiteout_jax.tuning.sweep_data import SweepData
from whiteout_jax.tuning.training import Build, Optimizer, Training

_RESERVED = {"diverged", "finished", "predictions", "train_loss", "best_epoch"}


@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    """The arguments of `sweep`, which describes them."""

    build: Build
    grid: Grid | Setting
    x: Data
    y: Data
    optimizer: Optimizer
    epochs: int
    key: Array | int
    batch_size: int | None
    folds: Folds | None
    groups: ArrayLike | None
    validation: Data
    seeds: int
    stacked: bool
    standardize: bool
    loss: str | losses.Loss | None
    objective: objectives.Objective | type[objectives.Supervised] | None
    sample_weight: Data
    metrics: Mapping[str, losses.Loss] | None
    select: str | None
    maximize: bool | None
    search: Search | None
    patience: int | None
    curve_points: int
    callback: Callback | None
    keep_models: bool
    keep_predictions: bool
    trainable: nnx.filterlib.Filter
    directory: str | Path | None
    share: tuple[int, int] | None
    chunk_size: int | None
    memory_limit: int | None
    progress: bool | None

    def options(self) -> Options:
        return Options(
            self.directory, self.chunk_size, self.memory_limit, self.progress, self.share
        )

    def check(self) -> None:
        for name in ("epochs", "seeds", "curve_points"):
            require_count(name, getattr(self, name))
        for name in ("batch_size", "patience"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.validation is not None and (self.folds is not None or self.groups is not None):
            raise ValueError("Pass either `validation`, or `folds` and `groups`.")
        self.options().check()


class Preparation(NamedTuple):
    """The plans of a run, and what they assume of the data."""

    plans: Plans
    kind_of_data: Hashable


class SweepRun:
    """One call's data, runner and fits, checked and ready to train.

    Args:
        arguments: Of the call.
        options: For its runner.
        prepared: What an earlier run of the same code has traced.
    """

    def __init__(
        self, arguments: Arguments, options: Options, prepared: Preparation | None = None
    ) -> None:
        arguments.check()
        self._arguments, self._key = arguments, as_key(arguments.key)
        grid = as_grid(arguments.grid)
        self._data = data = SweepData(
            arguments.x,
            arguments.y,
            arguments.sample_weight,
            arguments.validation,
            stacked=arguments.stacked,
            standardize=arguments.standardize,
        )
        objective = objectives.choose_objective(
            arguments.objective, arguments.loss, data.tables[0].y
        )
        loss = getattr(objective, "loss", None)
        classifies = loss is losses.cross_entropy
        self._criterion = _criterion(arguments, classifies)
        data.split(arguments.folds, arguments.groups, self._key, stratify=classifies)
        for table in data.tables:
            objectives.check_inputs(objective, table.x)

        self._training = self._training_of(objective)
        # Given the prepared options, the targets decide nothing of the loss but `classifies`.
        self._kind_of_data = (classifies, data.columns(), self._key.dtype)
        if prepared and prepared.kind_of_data != self._kind_of_data:
            raise ValueError(
                "These data or this key differ in kind from those of `prepare_sweep`: in their "
                "columns, their dtypes, or whether they are classes or a stream. Prepare another."
            )
        known = prepared.plans if prepared else None
        self._runner = Runner(self._training, self._key, options, known)
        self._fits = GridRun(
            self._runner, grid, self._replicas(), self._layout(grid), arguments.callback
        )
        self._fits.plan()
        self._check_models(known)

    def _training_of(self, objective: objectives.Objective) -> Training:
        arguments, data = self._arguments, self._data
        return Training(
            arguments.build,
            arguments.optimizer,
            objective,
            batch_size=arguments.batch_size,
            metrics=tuple((arguments.metrics or {}).items()),
            trainable=arguments.trainable,
            patience=arguments.patience,
            keep_predictions=arguments.keep_predictions,
            training_loss=True,
            observe=getattr(arguments.search, "observe", None),
            folds=tuple(fold for folds in data.folds for fold in folds),
            check=data.check_targets,
            stream=data.checked_stream(),
            shared=data.first_batch,
            validation_stream=data.checked_validation_stream(arguments.keep_predictions),
        )

    def _replicas(self) -> list[Replica]:
        replicas = []
        for dataset, folds in enumerate(self._data.folds):
            for seed in range(self._arguments.seeds):
                for number, fold in enumerate(folds):
                    replicas.append(Replica((dataset, seed, number), fold))
        return replicas

    def _layout(self, grid: Grid) -> Layout:
        arguments, folds = self._arguments, self._data.folds
        sizes = {"dataset": len(folds), "seed": arguments.seeds, "fold": len(folds[0])}
        if not arguments.stacked:
            del sizes["dataset"]
        epochs, points = arguments.epochs, arguments.curve_points
        stops = {math.ceil(epochs * point / points) for point in range(1, points + 1)}
        if arguments.search:
            stops.update(arguments.search.stops(epochs))
        return Layout(
            grid.dims,
            grid.coords,
            {name: list(range(size)) for name, size in sizes.items()},
            stops=sorted(stops),
            held_out=max(len(fold.validation) for fold in self._training.folds),
        )

    def _check_models(self, prepared: Plans | None) -> None:
        """Checks the targets against each structure of model, and that its noise is applied."""
        data = self._data
        for plan, fit in self._runner.planner.first_fits.items():
            targets = plan.targets
            assert targets
            if prepared and plan.structure in prepared.by_structure:
                data.check_targets(targets)  # For a new plan, tracing it has done this.
            elif targets.has_idle_noise:
                model = self._training.learner(Member(fit.setting, self._key, data.tables[0])).model
                require_heard(model, trees.take((data.first_batch or data.tables[0]).x, slice(2)))

    def preparation(self) -> Preparation:
        return Preparation(self._runner.planner.plans, self._kind_of_data)

    def calls(self, shape: Shape) -> list[Call]:
        """The programs of a chunk of this shape, for the first fold and structure of setting."""
        first = self._fits.replicas[0]
        return self._runner.calls([Fit(setting, *first) for setting in self._fits.grid], shape)

    def train(self) -> bool:
        """Returns whether the sweep is complete. Other jobs' fits may still be missing."""
        arguments, fits, grid = self._arguments, self._fits, self._fits.grid
        if arguments.keep_models:  # The result will build them with today's code.
            self._runner.planner.require_unchanged()
        fits.claim(self._inputs, "model, optimizer, loss or metrics")
        searches: Sequence[np.ndarray] = [np.arange(len(grid)).reshape(grid.shape)]
        if arguments.search and grid.arms:
            searches = list(grid.arms.values())
        complete = True
        for positions in searches:
            try:
                if arguments.search:
                    arguments.search.run(fits, positions, self._criterion, arguments.keep_models)
                else:
                    fits.run(positions.ravel(), keep=arguments.keep_models)
            except Unfinished:
                complete = False
        return complete

    def _inputs(self) -> dict[str, str]:
        """What a folder's fits depend on beside the code, by the names that a refusal gives."""
        arguments = self._arguments
        lengths = f"{arguments.epochs} {arguments.patience} {arguments.batch_size}"
        return {
            **self._data.digests(self._key, arguments.epochs),
            "epochs, patience or batch size": lengths,
            "standardising": str(bool(arguments.standardize)),
        }

    def run(self) -> SweepResult:
        complete, fits, criterion = self.train(), self._fits, self._criterion
        if not fits.scores.arrays:  # This job had no fits, and no other has stored one yet.
            for name in {"loss", criterion.metric}:
                fits.scores.add_output(name)
            fits.scores.add_output("diverged", dtype=bool)
        epochs = self._arguments.epochs
        finished = {cell: one for cell, one in fits.outcomes.items() if one.epoch == epochs}
        models = Models(self._training, self._key, finished, self._data.tables[0])
        return SweepResult(fits.grid, fits.scores, criterion, fits.replicas, models, complete)


def _criterion(arguments: Arguments, classifies: bool) -> Criterion:
    metrics = arguments.metrics or {}
    taken = _RESERVED & set(metrics)
    if taken:
        raise ValueError(f"Results use the name {taken.pop()!r} themselves. Choose another.")
    more_is_better = {"loss": False, "accuracy": True} if classifies else {"loss": False}
    select = arguments.select or ("accuracy" if classifies else "loss")
    if select not in more_is_better and select not in metrics:
        names = [*more_is_better, *metrics]
        raise ValueError(f"select={select!r} is not among the metrics {names}.")
    if arguments.maximize is not None:
        return Criterion(select, arguments.maximize)
    if select not in more_is_better:
        raise ValueError(f"Say whether more {select} is better: maximize=True or False.")
    return Criterion(select, more_is_better[select])
