"""Whiteout against its rivals, by repeated nested cross-validation."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from whiteout_jax.data.folds import Split
from whiteout_jax.study import recipe as recipes
from whiteout_jax.study import verdict
from whiteout_jax.study.linear import estimator_answers, select_linear
from whiteout_jax.study.model import TableModel
from whiteout_jax.study.networks import select_blends
from whiteout_jax.study.problem import Problem
from whiteout_jax.study.recipe import Recipe
from whiteout_jax.study.selection import Selected
from whiteout_jax.study.tune import TuneResult, tune
from whiteout_jax.train.batches import require_count
from whiteout_jax.train.loop import progress_bar

RIVALS = ("dropout", "shakeout", "weight decay", "no regularisation", "linear")
RECIPE = Recipe(folds=4, variants=3, refits=1)  # Smaller than tune's: it runs 10 times a method.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The outcome of `compare`. No score here comes from a row that chose a setting.

    Attributes:
        verdict: The conclusion in words.
        winner: "whiteout" if it reliably beats every rival, a rival that so beats it, or None.
        recommended: The method of `model`: the best on average, but for scikit-learn estimators.
        metric: The metric of the verdict.
        scores: Every metric, by method and outer fold. "baseline" is a constant guess.
        differences: Whiteout's gain over each rival, its interval and its adjusted p-value.
        model: The recommended method, tuned and fitted on all rows.
        tuning: Whiteout tuned on all rows.
    """

    verdict: str
    winner: str | None
    recommended: str
    metric: str
    level: float
    scores: pd.DataFrame
    differences: pd.DataFrame
    model: TableModel
    tuning: TuneResult

    @property
    def methods(self) -> pd.DataFrame:
        """Each method's mean metrics."""
        return self.scores.groupby("method", sort=False).mean()

    def summary(self) -> dict[str, Any]:
        return {
            **{
                n: getattr(self, n) for n in ("verdict", "winner", "recommended", "metric", "level")
            },
            "methods": self.methods.drop(verdict.BASELINE).to_dict("index"),
            "baseline": self.methods.loc[verdict.BASELINE].to_dict(),
            "differences": self.differences.to_dict("index"),
            "best": self.tuning.best,
            "features": self.tuning.summary()["features"],
        }


def outer_splits(problem: Problem, folds: int, repeats: int, seed: int) -> list[Split]:
    every = np.arange(len(problem.y))
    return [s for r in range(repeats) for s in problem.split(every, folds, seed + 1000 * (r + 1))]


def _select(
    problem: Problem, method: Any, trainings: Sequence[np.ndarray], recipe: Recipe, **options: Any
) -> list[Selected]:
    if method == "linear":
        return [select_linear(problem, rows, recipe, n) for n, rows in enumerate(trainings)]
    chosen = recipes.METHODS[method] if isinstance(method, str) else recipes.from_noise(method)
    return select_blends(problem, chosen, trainings, recipe, **options)


def assess(
    problem: Problem, method: Any, splits: Sequence[Split], recipe: Recipe, **options: Any
) -> pd.DataFrame:
    """Tunes a method on each split's training rows, and scores it on the others."""
    if hasattr(method, "fit"):
        answers = [estimator_answers(problem, method, *split, recipe) for split in splits]
    elif method == verdict.BASELINE:
        # From all rows: a training fold's majority is, by construction, rarer in its test fold.
        targets = np.eye(len(problem.classes))[problem.y] if problem.classes else problem.y
        guess = np.average(targets, 0, problem.weight)
        answers = [np.broadcast_to(guess, (len(test), *guess.shape)) for _, test in splits]
    else:
        selected = _select(problem, method, [train for train, _ in splits], recipe, **options)
        answers = [
            s.model.answers(problem.x[t]) for s, (_, t) in zip(selected, splits, strict=True)
        ]
    return pd.DataFrame(
        verdict.score(problem.y[test], answer, problem.weight[test])
        for answer, (_, test) in zip(answers, splits, strict=True)
    )


def compare(
    problem: Problem,
    recipe: Recipe = RECIPE,
    *,
    rivals: Sequence[str] = RIVALS,
    methods: Mapping[str, Any] | None = None,
    metric: str | None = None,
    outer_folds: int = 5,
    repeats: int = 2,
    level: float = 0.05,
    directory: str | Path | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Tunes each method inside each outer fold, and compares their scores on the rows left out.

    The networks share their splits, initial weights and number of settings. Only the regulariser
    differs.

    Args:
        problem: The data.
        recipe: The network and the size of each search.
        rivals: Which of the usual rivals to include.
        methods: Your own, by name: a function from a relative variance to a noise, which is tuned
            like dropout, or a scikit-learn estimator, which is fitted as it is.
        metric: What the verdict rests on. By default accuracy (balanced, under class weights) or
            the root mean squared error.
        outer_folds: Folds in each repetition.
        repeats: Repetitions.
        level: The chance of naming a winner where there is none.
        directory: Stores the sweeps, so that the same call resumes them.
        progress: Whether to show bars. By default, only on a terminal.
    """
    require_count("repeats", repeats)
    known = verdict.CLASS_METRICS if problem.classes else verdict.QUANTITY_METRICS
    metric = metric or known[bool(problem.classes and recipe.class_weight)]
    if metric not in known:
        raise ValueError(f"For this task, metric must be one of {known}, not {metric!r}.")
    methods = methods or {}
    reserved = {"whiteout", verdict.BASELINE, *rivals}
    if set(rivals) - set(RIVALS) or reserved & set(methods) or not (rivals or methods):
        raise ValueError(f"Choose rivals from {RIVALS}, and give your own methods other names.")
    every = {"whiteout": "whiteout", **{name: name for name in rivals}, **methods}
    splits = outer_splits(problem, outer_folds, repeats, recipe.seed)

    def options(name: str, stage: str) -> dict[str, Any]:
        folder = directory and Path(directory) / f"{stage}-{list(every).index(name)}"
        return {"directory": folder, "progress": progress}

    tuning = tune(problem, recipe, directory=directory, progress=progress)
    frames = {}
    for name in (bar := progress_bar(progress, iterable=every, unit="method")):
        bar.set_description(name)
        frames[name] = assess(problem, every[name], splits, recipe, **options(name, "nested"))
    frames[verdict.BASELINE] = assess(problem, verdict.BASELINE, splits, recipe)
    scores = pd.concat(frames, names=["method", "fold"])
    by_fold = pd.DataFrame({name: frame[metric] for name, frame in frames.items()})
    ratio = float(np.mean([len(test) / len(train) for train, test in splits]))
    skill = scores.balanced_accuracy.unstack("method") if metric == "f1" else None
    words, winner, differences = verdict.conclude(by_fold, metric, ratio, level, skill)
    means = by_fold[[name for name in every if not hasattr(every[name], "fit")]].mean().fillna(0)
    best = str(means.idxmin() if metric in verdict.LOWER_IS_BETTER else means.idxmax())
    model = tuning.model
    if best != "whiteout":
        all_rows = [np.arange(len(problem.y))]
        model = _select(problem, every[best], all_rows, recipe, **options(best, "final"))[0].model
    return Comparison(words, winner, best, metric, level, scores, differences, model, tuning)
