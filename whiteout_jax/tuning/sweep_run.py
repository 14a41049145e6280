"""Carries out one call of a sweep, prepared or not."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Self

import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data, PyTree, Setting
from whiteout_jax.nn.silence import require_noise_is_used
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
class _Arguments:
    @classmethod
    def picked_from(cls, arguments: Mapping[str, PyTree]) -> Self:
        """Takes its own fields from all the arguments of a call."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})


@dataclasses.dataclass(frozen=True, eq=False)
class Code(_Arguments):
    """The arguments of `sweep` that decide its programs. `prepare_sweep` takes these."""

    build: Build
    optimizer: Optimizer
    batch_size: int | None
    loss: str | losses.Loss | None
    objective: objectives.Objective | type[objectives.Supervised] | None
    trainable: nnx.filterlib.Filter
    patience: int | None
    metrics: Mapping[str, losses.Loss] | None
    select: str | None
    maximize: bool | None
    search: Search | None
    keep_predictions: bool
    chunk_size: int | None
    memory_limit: int | None

    def __post_init__(self) -> None:
        for name, count in {"batch_size": self.batch_size, "patience": self.patience}.items():
            if count is not None:
                require_count(name, count)


@dataclasses.dataclass(frozen=True, eq=False)
class Request(_Arguments):
    """The other arguments of `sweep`, which each call of a prepared sweep takes."""

    grid: Grid | Setting
    x: Data
    y: Data
    epochs: int
    key: Array | int
    folds: Folds | None
    groups: ArrayLike | None
    validation: Data
    seeds: int
    sample_weight: Data
    standardize: bool
    stacked: bool
    curve_points: int
    callback: Callback | None
    keep_models: bool
    progress: bool | None
    directory: str | Path | None
    share: tuple[int, int] | None

    def __post_init__(self) -> None:
        require_count("epochs", self.epochs)
        require_count("seeds", self.seeds)
        require_count("curve_points", self.curve_points)
        if self.validation is not None and (self.folds is not None or self.groups is not None):
            raise ValueError("Pass either `validation`, or `folds` and `groups`.")


class SweepRun:
    """One call's data, runner and fits: checked, traced and ready to train.

    Args:
        code: What is trained.
        request: On what, and for how long.
        prepared: The plans of this code, by the kind of data that they were made for. It uses
            those that are there, and adds those that it makes.
    """

    def __init__(
        self, code: Code, request: Request, prepared: dict[Hashable, Plans] | None = None
    ) -> None:
        options = Options(
            request.directory, code.chunk_size, code.memory_limit, request.progress, request.share
        )
        options.check()
        self._code, self._request = code, request
        grid, self._key = as_grid(request.grid), as_key(request.key)
        self._data = data = SweepData(
            request.x,
            request.y,
            request.sample_weight,
            request.validation,
            stacked=request.stacked,
            standardize=request.standardize,
        )
        objective = objectives.choose_objective(code.objective, code.loss, data.tables[0].y)
        classifies = getattr(objective, "loss", None) is losses.cross_entropy
        self._criterion = _criterion(code, classifies)
        data.split(request.folds, request.groups, self._key, stratify=classifies)
        for table in data.tables:
            objectives.check_inputs(objective, table.x)

        plans = Plans()
        if prepared is not None:
            # For one code, the targets decide nothing of the loss but whether it classifies.
            plans = prepared.setdefault((classifies, data.columns(), self._key.dtype), plans)
        self._training = self._training_of(objective)
        self._runner = Runner(self._training, self._key, options, plans)
        self._fits = GridRun(
            self._runner, grid, self._replicas(), self._layout(grid), request.callback
        )
        self._fits.plan()
        self._check_models()

    def _training_of(self, objective: objectives.Objective) -> Training:
        code, data = self._code, self._data
        return Training(
            code.build,
            code.optimizer,
            objective,
            batch_size=code.batch_size,
            metrics=tuple((code.metrics or {}).items()),
            trainable=code.trainable,
            patience=code.patience,
            keep_predictions=code.keep_predictions,
            training_loss=True,
            observe=getattr(code.search, "observe", None),
            folds=tuple(fold for folds in data.folds for fold in folds),
            check=data.check_targets,
            stream=data.checked_stream(),
            shared=data.first_batch,
            validation_stream=data.checked_validation_stream(code.keep_predictions),
        )

    def _replicas(self) -> list[Replica]:
        replicas = []
        for dataset, folds in enumerate(self._data.folds):
            for seed in range(self._request.seeds):
                for number, fold in enumerate(folds):
                    replicas.append(Replica((dataset, seed, number), fold))
        return replicas

    def _layout(self, grid: Grid) -> Layout:
        request, folds = self._request, self._data.folds
        sizes = {"dataset": len(folds), "seed": request.seeds, "fold": len(folds[0])}
        if not request.stacked:
            del sizes["dataset"]
        epochs, points = request.epochs, request.curve_points
        stops = {math.ceil(epochs * point / points) for point in range(1, points + 1)}
        if self._code.search:
            stops.update(self._code.search.stops(epochs))
        return Layout(
            grid.dims,
            grid.coords,
            {name: list(range(size)) for name, size in sizes.items()},
            stops=sorted(stops),
            held_out=max(len(fold.validation) for fold in self._training.folds),
        )

    def _check_models(self) -> None:
        """Checks the targets against each structure of model, and that its noise is applied."""
        data, planner = self._data, self._runner.planner
        for plan, fit in planner.first_fits.items():
            assert plan.targets
            if planner.is_from_earlier(plan):  # A new plan's trace has done this.
                data.check_targets(plan.targets)
            if plan.targets.has_idle_noise:
                model = self._training.learner(Member(fit.setting, self._key, data.tables[0])).model
                require_noise_is_used(
                    model, trees.take((data.first_batch or data.tables[0]).x, slice(2))
                )
            if self._request.keep_models:  # The result builds them with the code as it is now.
                planner.require_unchanged(plan)

    def calls(self, shape: Shape) -> list[Call]:
        """The programs of a chunk of this shape, for the first fold and structure of setting."""
        first = self._fits.replicas[0]
        return self._runner.calls([Fit(setting, *first) for setting in self._fits.grid], shape)

    def run(self) -> SweepResult:
        fits, criterion = self._fits, self._criterion
        fits.claim(self._inputs, "model, optimizer, loss or metrics")
        complete = self._train()
        if not fits.scores.arrays:  # This job had no fits, and no other has stored one yet.
            fits.scores.add_output("loss")
            fits.scores.add_output(criterion.metric)
            fits.scores.add_output("diverged", dtype=bool)
        epochs = self._request.epochs
        finished = {cell: one for cell, one in fits.outcomes.items() if one.epoch == epochs}
        models = Models(self._training, self._key, finished, self._data.tables[0])
        return SweepResult(fits.grid, fits.scores, criterion, fits.replicas, models, complete)

    def _inputs(self) -> dict[str, str]:
        """What a folder's fits depend on beside the code, by the names that a refusal gives."""
        code, epochs = self._code, self._request.epochs
        return {
            **self._data.digests(self._key, epochs),
            "epochs, patience or batch size": f"{epochs} {code.patience} {code.batch_size}",
            "standardising": str(bool(self._request.standardize)),
        }

    def _train(self) -> bool:
        """Returns whether the sweep is complete. Other jobs' fits may still be missing."""
        fits, search, keep = self._fits, self._code.search, self._request.keep_models
        parts = [np.arange(len(fits.grid)).reshape(fits.grid.shape)]
        if search and fits.grid.arms:  # Each arm is searched by itself.
            parts = list(fits.grid.arms.values())
        complete = True
        for positions in parts:
            try:
                if search:
                    search.run(fits, positions, self._criterion, keep)
                else:
                    fits.run(positions.ravel(), keep=keep)
            except Unfinished:
                complete = False
        return complete


def _criterion(code: Code, classifies: bool) -> Criterion:
    metrics = code.metrics or {}
    taken = _RESERVED & set(metrics)
    if taken:
        raise ValueError(f"Results use the name {taken.pop()!r} themselves. Choose another.")
    more_is_better = {"loss": False, "accuracy": True} if classifies else {"loss": False}
    select = code.select or ("accuracy" if classifies else "loss")
    if select not in more_is_better and select not in metrics:
        names = [*more_is_better, *metrics]
        raise ValueError(f"select={select!r} is not among the metrics {names}.")
    if code.maximize is not None:
        return Criterion(select, code.maximize)
    if select not in more_is_better:
        raise ValueError(f"Say whether more {select} is better: maximize=True or False.")
    return Criterion(select, more_is_better[select])
