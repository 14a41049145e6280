"""Tunes one method inside each outer fold, and scores it on that fold's test rows."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from whiteout_jax.data.folds import Split
from whiteout_jax.study import methods, verdict
from whiteout_jax.study.ensemble import Ensemble
from whiteout_jax.study.model import TableModel
from whiteout_jax.study.nested import Best, Candidate, Partition, Rule, Selection, Trainer, select
from whiteout_jax.study.own_methods import CheckedMethod, SklearnEstimator
from whiteout_jax.study.problem import Problem
from whiteout_jax.study.recipe import STRENGTHS, Recipe
from whiteout_jax.study.rivals import Estimator, Linear, tree_models
from whiteout_jax.study.rounds import Rounds
from whiteout_jax.study.tune import model_of
from whiteout_jax.tuning.runner import Options

# It shows what the rounds add. Being whiteout too, it has no part in the verdict.
NO_ROUNDS = "whiteout without rounds"
TREES: tuple[str, ...] = ("gradient boosting", "forest")
_PENALTIES = np.geomspace(1e4, 1e-3, 15).tolist()

Method: TypeAlias = str | CheckedMethod  # The name of a built-in one, or a user's own.


def assess(
    problem: Problem,
    method: Method,
    splits: Sequence[Split],
    recipe: Recipe,
    options: Options | None = None,
) -> pd.DataFrame:
    """Tunes a method on each split's training rows. Returns its test scores: splits x metrics."""
    if method == verdict.BASELINE:
        # From all rows: a training fold's majority is, by construction, rarer in its test fold.
        targets = np.eye(len(problem.classes))[problem.y] if problem.classes else problem.y
        guess = np.average(targets, 0, problem.weight)
        answers = [np.broadcast_to(guess, (len(test), *guess.shape)) for _, test in splits]
    else:
        selections = _select(problem, method, splits, recipe, options or Options())
        answers = [_test_answers(selection) for selection in selections]
    scores = []
    for answer, (_, test) in zip(answers, splits, strict=True):
        scores.append(verdict.score(problem.y[test], answer, problem.weight[test]))
    return pd.DataFrame(scores)


def fit_on_all_rows(
    problem: Problem, method: Method, recipe: Recipe, options: Options
) -> TableModel:
    """Tunes a network or the linear model on all rows."""
    no_test_rows = (np.arange(len(problem.y)), np.arange(0))
    (selection,) = _select(problem, method, [no_test_rows], recipe, options)
    return model_of(selection, problem)


def _select(
    problem: Problem, method: Method, splits: Sequence[Split], recipe: Recipe, options: Options
) -> list[Selection]:
    partitions = [recipe.partition(problem, *split, number) for number, split in enumerate(splits)]
    trainer, rule = _trainer_and_rule(problem, method, recipe, partitions, options)
    refits = recipe.refits if isinstance(trainer, Rounds) else 1
    return select(trainer, [rule], partitions, refits)[0]


def _trainer_and_rule(
    problem: Problem,
    method: Method,
    recipe: Recipe,
    partitions: Sequence[Partition],
    options: Options,
) -> tuple[Trainer, Rule]:
    data, nothing_to_choose = recipe.data(problem), Best([[Candidate()]])
    if isinstance(method, SklearnEstimator):
        return Estimator(data, method), nothing_to_choose
    if isinstance(method, str) and method in TREES:
        trees = tree_models(bool(problem.classes), recipe.seed)[method]
        return Estimator(data, trees, "unclipped", threaded=True), nothing_to_choose
    if method == "linear":
        return Linear(data), Best([[Candidate(decay=penalty)] for penalty in _PENALTIES])

    rows = max(len(partition.train) for partition in partitions)
    candidates = recipe.candidates(rows, problem.x.shape[1])
    regulariser: methods.Method
    if method == NO_ROUNDS:
        regulariser = methods.whiteout
        plain = [dataclasses.replace(one, pilot=False, rounds=1) for one in candidates]
        candidates = list(dict.fromkeys(plain))
    elif isinstance(method, str):
        regulariser = methods.METHODS[method]
    elif isinstance(method, list):
        # The user's noises take the place of the recipe's strengths.
        regulariser = methods.own_noise
        at_one_strength = candidates[: len(candidates) // len(STRENGTHS)]
        candidates = []
        for noise in method:
            candidates += [dataclasses.replace(one, own_noise=noise) for one in at_one_strength]
    else:
        regulariser = methods.from_noise(method)
    trainer = Rounds.for_partitions(data, recipe, regulariser, partitions, candidates, options)
    return trainer, Ensemble(data, candidates, recipe.leaders)


def _test_answers(selection: Selection) -> np.ndarray:
    parts = []
    for pick, refit in selection.weighted_refits():
        parts.append(pick.share * pick.answers(np.asarray(refit.outputs)))
    return np.sum(parts, 0)
