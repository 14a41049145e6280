"""Chooses and refits a network method's settings, within each of several training sets at once."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from whiteout_jax.study.model import Layers, Preparation, TableModel
from whiteout_jax.study.problem import Problem
from whiteout_jax.study.recipe import CORE, STRENGTHS, Candidate, Method, Recipe, for_linear
from whiteout_jax.study.selection import HeldOut, Selected, balanced
from whiteout_jax.train.batches import Rows
from whiteout_jax.tuning.engine import Engine
from whiteout_jax.tuning.grids import Grid
from whiteout_jax.tuning.search import Criterion
from whiteout_jax.tuning.sweep import sweep

_CHUNK_WIDTH = 4
_LINEAR_SHARES = np.linspace(0, 1, 5)


def _candidates(method: Method | Candidate, recipe: Recipe, inputs: int) -> pd.DataFrame:
    if isinstance(method, Candidate):
        return pd.DataFrame([{"level": CORE[0], "candidate": method}])
    return pd.DataFrame(
        {"level": level, "candidate": method(strength, variant, recipe, inputs)}
        for level, strength in enumerate(STRENGTHS)
        for variant in range(recipe.variants)
    )


class _Selection:
    """A search over the folds [inner folds..., refits...] of each training set in turn."""

    def __init__(
        self, held: list[HeldOut], levels: np.ndarray, recipe: Recipe, detailed: bool
    ) -> None:
        self.held, self.levels, self.recipe, self.detailed = held, levels, recipe, detailed
        ends = np.cumsum([len(h.folds) + recipe.refits for h in held])
        self.refits = [range(end - recipe.refits, end) for end in ends]
        self.inner = [
            range(r.start - len(h.folds), r.start) for r, h in zip(self.refits, held, strict=True)
        ]
        self.leaders: list[np.ndarray] = []
        self.tried = np.tile(np.isin(levels, [*CORE, -1]), (len(held), 1))

    def stops(self, epochs: int) -> list[int]:
        return []

    def outputs(self, number: int, stage: int = -1) -> list[np.ndarray]:
        predictions = self._engine.outputs.arrays["predictions"][stage]
        folds = zip(self.inner[number], self.held[number].folds, strict=True)
        return [predictions[:, fold, : len(rows)] for fold, (_, rows) in folds]

    def ranking(self, number: int) -> np.ndarray:
        """The settings that were tried and did not diverge, best first."""
        held = self.held[number]
        errors = np.where(
            self.tried[number], held.error(held.calibrated(self.outputs(number))[0]), np.nan
        )
        if not np.isfinite(errors).any():
            raise FloatingPointError("Every fit diverged. Lower the learning rate.")
        return np.argsort(errors, kind="stable")[: np.isfinite(errors).sum()]

    def _mask(self, settings: Sequence[Any], folds: Sequence[range]) -> np.ndarray:
        mask = np.zeros(self._engine.outputs.done.shape[1:], bool)
        for chosen, among in zip(settings, folds, strict=True):
            mask[chosen, among.start : among.stop] = True
        return mask

    def run(self, engine: Engine, criterion: Criterion, keep: bool) -> None:
        self._engine, before = engine, None
        while before is None or (before != self.tried).any():
            before = self.tried.copy()
            engine.run(self._mask(list(self.tried), self.inner))
            rankings = [self.ranking(number) for number in range(len(self.held))]
            for tried, ranking in zip(self.tried, rankings, strict=True):
                best = self.levels[ranking[self.levels[ranking] >= 0][:1]]
                tried |= np.isin(self.levels, [best - 1, best + 1])  # New only past an edge.
        self.leaders = [ranking[: self.recipe.leaders] for ranking in rankings]
        wanted = self._mask(self.leaders, self.refits)
        if self.detailed:
            wanted |= self._mask(self.leaders, self.inner)
        engine.run(wanted, keep=True)


def _preprocess(recipe: Recipe, width: int, train: Rows) -> Any:
    preparation = Preparation.fit(train.x, train.y, train.weight.astype(float))

    def transform(rows: Rows) -> Rows:
        x = np.pad(preparation.inputs(rows.x), [(0, 0), (0, width - rows.x.shape[1])])
        weight = balanced(rows.y, rows.weight, recipe)
        weight = (weight / weight.mean()).astype(np.float32)
        return Rows(x.astype(np.float32), preparation.targets(rows.y), weight, rows.count)

    return transform


def select_networks(
    problem: Problem,
    method: Method | Candidate,
    trainings: Sequence[np.ndarray],
    recipe: Recipe,
    *,
    baseline: Candidate | None = None,
    detailed: bool = False,
    directory: Path | None = None,
    progress: bool | None = None,
) -> list[Selected]:
    """Cross-validates a method within each set of training rows, and refits its leaders there.

    Args:
        problem: The data.
        method: A family of settings, or a single one.
        trainings: The sets of rows. No other row affects the outcome on a set.
        recipe: The network and the size of the search.
        baseline: One more setting to try.
        detailed: Whether to keep learning curves and the folds' models.
        directory: Where the sweep is stored, to resume from.
        progress: Whether to show a bar.
    """
    rows, inputs = problem.x.shape
    table = _candidates(method, recipe, inputs)
    if baseline is not None:
        table = pd.DataFrame([*table.to_dict("records"), {"level": -1, "candidate": baseline}])
    held = [
        HeldOut(problem, problem.split(training, recipe.folds, recipe.seed + number), recipe)
        for number, training in enumerate(trainings)
    ]
    network = recipe.network(max(map(len, trainings)), inputs, len(problem.classes or ()))
    selection = _Selection(held, table.level.to_numpy(), recipe, detailed)
    # A refit has no rows left to validate on, so it is given a spare copy of the first.
    x, y, weight = (np.concatenate([a, a[:1]]) for a in (problem.x, problem.y, problem.weight))
    folds = [
        split
        for inner, training in zip(held, trainings, strict=True)
        for split in (*inner.folds, *[(training, np.array([rows]))] * recipe.refits)
    ]
    settings = [
        {"noise": network.noises(c), "decay": c.decay, "inputs": float(inputs)}
        for c in table.candidate
    ]
    result = sweep(
        network,
        Grid(settings, {"setting": list(range(len(settings)))}),
        x,
        y,
        sample_weight=weight,
        loss="cross_entropy" if problem.classes else "squared_error",
        folds=folds,
        standardize=functools.partial(_preprocess, recipe, network.sizes[0]),
        optimizer=network.optimizer,
        epochs=network.epochs,
        batch_size=network.batch_size,
        search=selection,
        curve_points=6 if detailed else 1,
        keep_predictions=True,
        chunk_size=min(_CHUNK_WIDTH, len(settings)),
        key=recipe.seed,
        directory=directory,
        progress=progress,
    )

    def model(chosen: Sequence[int], among: Sequence[int], temperatures: np.ndarray) -> TableModel:
        train = folds[among[0]][0]
        preparation = Preparation.fit(x[train], y[train], weight[train])
        members = [
            _layers(result.state(index, fold=fold), inputs, temperatures[index])
            for index in chosen
            for fold in among
        ]
        if not all(np.isfinite(w).all() for layers in members for w, _ in layers):
            raise FloatingPointError("The refit diverged. Lower the learning rate.")
        return TableModel(
            problem.features, problem.classes, preparation, members, network.activation
        )

    def outcome(number: int) -> Selected:
        inner, leaders, order = held[number], selection.leaders[number], selection.ranking(number)
        answers, temperatures = inner.calibrated(selection.outputs(number))
        scores = pd.DataFrame([c.label for c in table.candidate]).assign(error=inner.error(answers))
        if problem.classes:
            scores["accuracy"] = inner.accuracy(answers)
        refitted = model(list(leaders), selection.refits[number], temperatures)
        selected = Selected(refitted, scores.loc[order], inner, answers[leaders].mean(0))
        if not detailed:
            return selected
        epochs = result.curves.epoch.values
        errors = [
            inner.error(inner.calibrated(selection.outputs(number, s))[0])
            for s in range(len(epochs))
        ]
        return dataclasses.replace(
            selected,
            curves=pd.DataFrame(errors, epochs)[order],
            fold_models=[
                model(list(leaders), [fold], temperatures) for fold in selection.inner[number]
            ],
        )

    return [outcome(number) for number in range(len(trainings))]


def _layers(state: dict[str, np.ndarray], inputs: int, temperature: float) -> Layers:
    names = (f"params.layers.{k}" for k in range(2))
    layers = [
        (state[f"{name}.weight.value"], state[f"{name}.bias.value"])
        for name in names
        if f"{name}.bias.value" in state
    ]
    layers[0] = (layers[0][0][:, :inputs], layers[0][1])
    layers[-1] = (layers[-1][0] / float(temperature), layers[-1][1] / float(temperature))
    return layers


def select_blends(
    problem: Problem,
    method: Method | Candidate,
    trainings: Sequence[np.ndarray],
    recipe: Recipe,
    *,
    baseline: Candidate | None = None,
    directory: Path | None = None,
    progress: bool | None = None,
) -> list[Selected]:
    """`select_networks`, with each model blended with one of no hidden layer under the same method.

    A hidden layer averages its units' noise away, so it cannot be regularised as hard as a very
    wide table may need. The folds choose the linear model's share. A baseline brings the details.
    """

    def select(part: str, method: Any, recipe: Recipe, **more: Any) -> list[Selected]:
        folder, more["detailed"] = directory and directory / part, baseline is not None
        return select_networks(problem, method, trainings, recipe, directory=folder, **more)

    def blend(deep: Selected, flat: Selected) -> Selected:
        assert deep.held and deep.answers is not None and flat.answers is not None
        mixes = np.array([(1 - s) * deep.answers + s * flat.answers for s in _LINEAR_SHARES])
        share = float(_LINEAR_SHARES[deep.held.error(mixes).argmin()])
        by_fold = [
            a.blended(b, share) for a, b in zip(deep.fold_models, flat.fold_models, strict=True)
        ]
        return dataclasses.replace(
            deep, model=deep.model.blended(flat.model, share), fold_models=by_fold
        )

    linear = dataclasses.replace(recipe, hidden=0, refits=1)
    # The linear sweep is mostly compilation, which uses one core, so it runs beside the other.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        flat = pool.submit(select, "linear", for_linear(method), linear, progress=False)
        networks = select("network", method, recipe, baseline=baseline, progress=progress)
        return list(map(blend, networks, flat.result()))
