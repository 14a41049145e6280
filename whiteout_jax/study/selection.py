"""How settings are scored on held-out rows, and what choosing among them leaves."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from whiteout_jax.data.folds import Split
from whiteout_jax.study.model import Preparation, TableModel, softmax
from whiteout_jax.study.problem import Problem
from whiteout_jax.study.recipe import Recipe

_TEMPERATURES = np.geomspace(1 / 4, 8, 16)


def balanced(y: np.ndarray, weight: np.ndarray, recipe: Recipe) -> np.ndarray:
    """The rows' weights, with the recipe's class weights in them."""
    if recipe.class_weight is None or y.dtype.kind == "f":
        return weight
    return weight / np.bincount(y, weight)[y]


class HeldOut:
    """The validation rows of some folds, end to end, and how well outputs for them score."""

    def __init__(self, problem: Problem, folds: Sequence[Split], recipe: Recipe) -> None:
        self.problem, self.folds = problem, folds
        rows = np.concatenate([held for _, held in folds])
        self.y = problem.y[rows]
        self.weight = balanced(self.y, problem.weight[rows], recipe)

    def answers(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """From each fold's ... x rows x outputs to probabilities or quantities for all rows."""
        if self.problem.classes:
            return softmax(np.concatenate(outputs, -2).astype(float))
        y, weight = self.problem.y, self.problem.weight
        scales = (Preparation.fit(y[t, None], y[t], weight[t]) for t, _ in self.folds)
        return np.concatenate(
            [p.answers(o, False) for p, o in zip(scales, outputs, strict=True)], -1
        )

    def error(self, answers: np.ndarray) -> np.ndarray:
        """The Brier score or the squared error. One wild row cannot decide it, unlike log loss."""
        if not self.problem.classes:
            return np.average((answers - self.y) ** 2, -1, self.weight)
        misses = answers - np.eye(answers.shape[-1])[self.y]
        return np.average((misses**2).sum(-1), -1, self.weight)

    def accuracy(self, answers: np.ndarray) -> np.ndarray:
        return np.average(answers.argmax(-1) == self.y, -1, self.weight)

    def calibrated(self, outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each setting's answers at its best temperature, which divides its logits, and that."""
        if not self.problem.classes:
            return self.answers(outputs), np.ones(len(outputs[0]))
        errors = [self.error(self.answers([o / t for o in outputs])) for t in _TEMPERATURES]
        temperatures = _TEMPERATURES[np.argmin(errors, 0)]
        return self.answers([o / temperatures[:, None, None] for o in outputs]), temperatures


@dataclasses.dataclass(frozen=True)
class Selected:
    """A method's outcome on one training set.

    Attributes:
        model: The leading settings, refitted on all its rows and averaged.
        table: The settings that were tried, best first, with their "error" and any "accuracy".
        held: The folds that chose them.
        answers: The leaders' average answers for the rows held out there.
        curves: If asked for: each such setting's error as training goes on.
        fold_models: If asked for: the leaders' model from each fold.
    """

    model: TableModel
    table: pd.DataFrame
    held: HeldOut | None = None
    answers: np.ndarray | None = None
    curves: pd.DataFrame | None = None
    fold_models: Sequence[TableModel] = ()
