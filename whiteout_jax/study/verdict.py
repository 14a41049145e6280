"""Scores on outer folds, and what may honestly be concluded from them."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn import metrics

from whiteout_jax.tuning.statistics import paired

CLASS_METRICS: tuple[str, ...] = ("accuracy", "balanced_accuracy", "f1", "roc_auc", "log_loss")
QUANTITY_METRICS: tuple[str, ...] = ("rmse", "mae", "r2")
LOWER_IS_BETTER = ("log_loss", "rmse", "mae")
BASELINE = "baseline"


def score(y: np.ndarray, answers: np.ndarray, weight: np.ndarray) -> dict[str, float]:
    """The usual metrics, from probabilities or quantities. One that is undefined is NaN."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A small fold may lack a class.
        if answers.ndim == 1:
            functions = (
                metrics.root_mean_squared_error,
                metrics.mean_absolute_error,
                metrics.r2_score,
            )
            values = [function(y, answers, sample_weight=weight) for function in functions]
            return dict(zip(QUANTITY_METRICS, values, strict=True))
        guess, present = answers.argmax(1), np.unique(y)
        chance_of_truth = np.maximum(answers[np.arange(len(y)), y], 1e-15)
        areas = [
            metrics.roc_auc_score(y == c, answers[:, c], sample_weight=weight) for c in present
        ]
        values = [
            metrics.accuracy_score(y, guess, sample_weight=weight),
            metrics.balanced_accuracy_score(y, guess, sample_weight=weight),
            metrics.f1_score(y, guess, average="macro", sample_weight=weight),
            np.mean(areas),
            np.average(-np.log(chance_of_truth), weights=weight),
        ]
    return dict(zip(CLASS_METRICS, values, strict=True))


def _listed(names: Sequence[str] | pd.Index) -> str:
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"


def conclude(
    by_fold: pd.DataFrame,
    metric: str,
    held_out_ratio: float,
    level: float,
    skill_by_fold: pd.DataFrame | None = None,
) -> tuple[str, str | None, pd.DataFrame]:
    """From folds x methods to the verdict, the winner if any, and whiteout's gain over each.

    `skill_by_fold` is another score to test against chance, where guessing beats a constant.
    """
    merit = -by_fold if metric in LOWER_IS_BETTER else by_fold
    methods = merit.drop(columns=BASELINE)
    rivals = methods.drop(columns="whiteout")
    gains = paired(rivals.rsub(merit.whiteout, axis=0), held_out_ratio, level)
    tested = merit if skill_by_fold is None else skill_by_fold
    over_chance = tested[methods.columns].sub(tested[BASELINE], axis=0)
    skill = paired(over_chance, held_out_ratio, level)
    means, name = by_fold.mean(), metric.replace("_", " ")
    figures = (
        f"Whiteout's {name} is {means['whiteout']:.3g}, against {means[BASELINE]:.3g} for a "
        "constant guess."
    )
    if not ((skill.p < level) & (skill.difference > 0)).any():
        return f"Cannot tell: no method does reliably better than chance. {figures}", None, gains
    clear = gains[gains.p < level]
    beaten, better = clear.index[clear.difference > 0], clear.index[clear.difference < 0]
    tied = gains.index.difference(clear.index, sort=False)
    winner = None
    if len(better):
        winner = str(clear.difference.idxmin())
        opening = f"Whiteout does worse than {_listed(better)}."
    elif not len(tied):
        winner, opening = "whiteout", "Whiteout wins."
    else:
        opening = f"Cannot tell whether whiteout is better or worse than {_listed(tied)}."
    gain = f" It does better than {_listed(beaten)}." if len(beaten) else ""
    return f"{opening}{gain} {figures}", winner, gains
