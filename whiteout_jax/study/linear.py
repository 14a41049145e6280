"""The tuned linear rival, and scikit-learn estimators as rivals."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import threadpoolctl
from sklearn import base, exceptions, linear_model, utils

from whiteout_jax.study.model import Preparation, TableModel
from whiteout_jax.study.problem import Problem
from whiteout_jax.study.recipe import CORE, Recipe
from whiteout_jax.study.selection import HeldOut, Selected, balanced

_ABSENT_LOGIT = -30.0


def _path(problem: Problem, rows: np.ndarray, penalties: Any, recipe: Recipe) -> list[TableModel]:
    """Ridge or logistic regression at each penalty, from the strongest down."""
    preparation = Preparation.fit(problem.x[rows], problem.y[rows], problem.weight[rows])
    x, y = preparation.inputs(problem.x[rows]), preparation.targets(problem.y[rows])
    weight = balanced(y, problem.weight[rows], recipe)
    weight = weight / weight.mean()
    # An L2 solution lies in the span of the rows, so a wide table is solved in that basis.
    basis = np.linalg.qr(x.T)[0] if x.shape[1] > len(x) else np.eye(x.shape[1])
    logistic, present = linear_model.LogisticRegression(warm_start=True, max_iter=300), np.unique(y)
    models, x = [], x @ basis
    for penalty in penalties:
        if not problem.classes:
            ridge = linear_model.Ridge(penalty).fit(x, y, weight)
            coef, bias = ridge.coef_[None], np.array([ridge.intercept_])
        else:
            count = len(problem.classes)
            coef, bias = np.zeros((count, x.shape[1])), np.full(count, _ABSENT_LOGIT)
            bias[present] = 0
            if len(present) > 1:
                # Through the weights, as scikit-learn's versions name the penalty differently.
                logistic.fit(x, y, weight / penalty)
                fitted = present[-len(logistic.coef_) :]
                coef[fitted], bias[fitted] = logistic.coef_, logistic.intercept_
        members = [[(coef @ basis.T, bias)]]
        models.append(TableModel(problem.features, problem.classes, preparation, members))
    return models


def select_linear(problem: Problem, training: np.ndarray, recipe: Recipe, number: int) -> Selected:
    """Tries as many penalties as a network method starts with settings, on the same folds."""
    held = HeldOut(problem, problem.split(training, recipe.folds, recipe.seed + number), recipe)
    penalties = np.geomspace(1e4, 1e-3, len(CORE) * recipe.variants)
    with warnings.catch_warnings(), threadpoolctl.threadpool_limits(1):
        warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
        by_fold = [
            np.stack([m.answers(problem.x[rows]) for m in _path(problem, train, penalties, recipe)])
            for train, rows in held.folds
        ]
        errors = held.error(np.concatenate(by_fold, 1))
        model = _path(problem, training, penalties[: errors.argmin() + 1], recipe)[-1]
    return Selected(
        model, pd.DataFrame({"penalty": penalties, "error": errors}).sort_values("error")
    )


def estimator_answers(
    problem: Problem, estimator: Any, train: np.ndarray, test: np.ndarray, recipe: Recipe
) -> np.ndarray:
    """Fits a copy of a scikit-learn estimator on the prepared training rows. It tunes itself."""
    y = problem.y[train]
    preparation = Preparation.fit(problem.x[train], y, problem.weight[train])
    weight, options = balanced(y, problem.weight[train], recipe), {}
    if np.ptp(weight) and utils.validation.has_fit_parameter(estimator, "sample_weight"):
        options["sample_weight"] = weight / weight.mean()
    fitted = base.clone(estimator).fit(preparation.inputs(problem.x[train]), y, **options)
    x = preparation.inputs(problem.x[test])
    if not problem.classes:
        return np.ravel(fitted.predict(x))
    one_hot = np.eye(len(problem.classes))
    if hasattr(fitted, "predict_proba"):
        return fitted.predict_proba(x) @ one_hot[fitted.classes_]
    return one_hot[fitted.predict(x)]
