"""Whiteout against its rivals, by repeated nested cross-validation."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from whiteout_jax.data import storage
from whiteout_jax.data.folds import Split
from whiteout_jax.study import questions, verdict
from whiteout_jax.study.assessment import NO_ROUNDS, TREES, Method, assess, fit_on_all_rows
from whiteout_jax.study.model import TableModel
from whiteout_jax.study.own_methods import OwnMethod, SklearnEstimator, check_methods
from whiteout_jax.study.problem import Problem
from whiteout_jax.study.recipe import Recipe
from whiteout_jax.study.tune import TuneResult, tune
from whiteout_jax.train.batches import require_count
from whiteout_jax.train.loop import progress_bar
from whiteout_jax.tuning.runner import Options

RIVALS = (NO_ROUNDS, "dropout", "shakeout", "weight decay", "no regularisation", "linear", *TREES)
RECIPE = Recipe(folds=3, variants=2)  # Smaller than tune's: it runs 10 times a method.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The outcome of `compare`. Every score is on test rows, which had no part in tuning.

    Attributes:
        verdict: The conclusion in words.
        winner: "whiteout" if it reliably beats every rival, a rival that so beats it, or None.
        recommended: The method of `model`: the best on average, but for scikit-learn estimators.
        metric: The metric of the verdict.
        level: The chance of naming a winner where there is none.
        scores: (Methods x outer folds) x metrics. "baseline" is a constant guess.
        differences: A row for each rival: whiteout's mean gain over it ("difference"), the "low"
            and "high" of that gain's interval, and the adjusted "p".
        model: The recommended method, tuned and fitted on all rows.
        tuning: Whiteout tuned on all rows.
        question: What the result depends on.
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
    question: questions.Question

    @property
    def methods(self) -> pd.DataFrame:
        """Methods x metrics: the means over the outer folds."""
        return self.scores.groupby("method", sort=False).mean()

    def summary(self) -> dict[str, object]:
        """What `write_report` puts in `result.json`."""
        tuning = self.tuning.summary()
        return {
            "verdict": self.verdict,
            "winner": self.winner,
            "recommended": self.recommended,
            "metric": self.metric,
            "level": self.level,
            "methods": self.methods.drop(verdict.BASELINE).to_dict("index"),
            "baseline": self.methods.loc[verdict.BASELINE].to_dict(),
            "differences": self.differences.to_dict("index"),
            "best": tuning["best"],
            "features": tuning["features"],
            "kept": tuning["kept"],
        }


def outer_splits(problem: Problem, folds: int, repeats: int, seed: int) -> list[Split]:
    """The training and test rows of every outer fold, one repetition after another."""
    every_row = np.arange(len(problem.y))
    splits = []
    for repetition in range(1, repeats + 1):
        splits += problem.split(every_row, folds, seed + 1000 * repetition)
    return splits


def _checked_metric(problem: Problem, recipe: Recipe, metric: str | None) -> str:
    if not problem.classes:
        known, default = verdict.QUANTITY_METRICS, "rmse"
    elif recipe.class_weight:
        known, default = verdict.CLASS_METRICS, "balanced_accuracy"
    else:
        known, default = verdict.CLASS_METRICS, "accuracy"
    if metric and metric not in known:
        raise ValueError(f"For this task, metric must be one of {known}, not {metric!r}.")
    return metric or default


def question(
    problem: Problem,
    recipe: Recipe,
    *,
    names: Sequence[str] = RIVALS,
    metric: str | None = None,
    outer_folds: int = 5,
    repeats: int = 2,
    level: float = 0.05,
) -> questions.Question:
    """What a comparison depends on."""
    metric = _checked_metric(problem, recipe, metric)
    options = {"metric": metric, "outer_folds": outer_folds, "repeats": repeats, "level": level}
    return questions.about_table("compare", problem, recipe, rivals=list(names), **options)


def compare(
    problem: Problem,
    recipe: Recipe = RECIPE,
    *,
    rivals: Sequence[str] = RIVALS,
    methods: Mapping[str, OwnMethod] | None = None,
    metric: str | None = None,
    outer_folds: int = 5,
    repeats: int = 2,
    level: float = 0.05,
    directory: str | Path | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Tunes each method inside each outer fold, and compares their scores on the rows left out.

    The networks share their splits, encodings, rounds, initial weights and kind of ensemble. Only
    the regulariser differs.

    Args:
        problem: The data.
        recipe: The network and the size of each search.
        rivals: Which of the usual rivals to include.
        methods: Methods of your own, by name, as in `run_experiment`. Each is a noise, which is
            applied to both layers as it is; a list or grid of noises to choose among; a function
            from a relative variance to a noise, which is tuned like dropout; or a scikit-learn
            estimator, which is fitted as it is.
        metric: What the verdict rests on. By default accuracy (balanced, under class weights) or
            the root mean squared error.
        outer_folds: Folds in each repetition.
        repeats: Repetitions.
        level: The chance of naming a winner where there is none.
        directory: Stores the networks' fits, so that a later call does not train them again.
        progress: Whether to show bars. By default, only on a terminal.

    Returns:
        The verdict, every method's scores, and a model that was fitted on all rows.

    Examples:
        >>> import whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(90, 6))
        >>> problem = wj.Problem.from_arrays(x, x[:, 2] > 0, task="classification")
        >>> quick = wj.Recipe(hidden=0, epochs=40, folds=2, variants=1, rounds=1)
        >>> comparison = wj.compare(problem, quick, rivals=["linear"], repeats=1)
        >>> print(comparison.verdict)  # doctest: +ELLIPSIS
        Cannot tell whether whiteout is better or worse than linear. ...
        >>> comparison.methods.accuracy.index.tolist()
        ['whiteout', 'linear', 'baseline']
    """
    if directory is not None:
        storage.require_local(directory)
    require_count("repeats", repeats)
    every = _all_methods(rivals, methods)
    metric = _checked_metric(problem, recipe, metric)
    splits = outer_splits(problem, outer_folds, repeats, recipe.seed)

    options = {}
    for number, name in enumerate(every):
        folder = Path(directory) / f"method-{number}" if directory else None
        options[name] = Options(folder, progress=progress)
    tuning = tune(problem, recipe, directory=directory, progress=progress)
    frames = {}
    bar = progress_bar(progress, iterable=every, unit="method")
    for name in bar:
        bar.set_description(name)
        frames[name] = assess(problem, every[name], splits, recipe, options[name])
    frames[verdict.BASELINE] = assess(problem, verdict.BASELINE, splits, recipe)
    scores = pd.concat(frames, names=["method", "fold"])

    def by_fold(metric: str) -> pd.DataFrame:
        columns = {name: frame[metric] for name, frame in frames.items() if name != NO_ROUNDS}
        return pd.DataFrame(columns)

    held_out_ratio = float(np.mean([len(test) / len(train) for train, test in splits]))
    skill = by_fold("balanced_accuracy") if metric == "f1" else None
    words, winner, differences = verdict.conclude(
        by_fold(metric), metric, held_out_ratio, level, skill
    )
    best = _best_savable(every, scores, metric)
    model = tuning.model
    if best != "whiteout":
        model = fit_on_all_rows(problem, every[best], recipe, options[best])
    asked = question(
        problem,
        recipe,
        names=list(every)[1:],
        metric=metric,
        outer_folds=outer_folds,
        repeats=repeats,
        level=level,
    )
    return Comparison(words, winner, best, metric, level, scores, differences, model, tuning, asked)


def _all_methods(
    rivals: Sequence[str], methods: Mapping[str, OwnMethod] | None
) -> dict[str, Method]:
    """Whiteout, the rivals and the user's own, by name. The user's may replace a tree model."""
    own = check_methods(methods)
    unknown = set(rivals) - set(RIVALS)
    reserved = {"whiteout", verdict.BASELINE, *rivals} - set(TREES)
    has_rival = {*rivals, *own} - {NO_ROUNDS}
    if unknown or reserved & set(own) or not has_rival:
        raise ValueError(f"Choose rivals from {RIVALS}, and give your own methods other names.")
    return {"whiteout": "whiteout", **{name: name for name in rivals}, **own}


def _best_savable(methods: Mapping[str, Method], scores: pd.DataFrame, metric: str) -> str:
    """The best on average, but for scikit-learn's models, which could be saved only as pickles."""
    savable = []
    for name, method in methods.items():
        if not isinstance(method, SklearnEstimator) and method not in TREES:
            savable.append(name)
    means = scores[metric].groupby("method").mean()[savable].fillna(0)
    return str(means.idxmin() if metric in verdict.LOWER_IS_BETTER else means.idxmax())
