"""scikit-learn classifiers, on the same rows as an experiment's networks."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import threadpoolctl
from sklearn import base, exceptions, linear_model

from whiteout_jax.data.folds import Split
from whiteout_jax.data.scaling import Scaler
from whiteout_jax.study.experiment.config import Protocol
from whiteout_jax.study.experiment.partitions import Design, Partition
from whiteout_jax.study.experiment.result import Outcome


def _accuracies(
    protocol: Protocol, design: Design, model: Any, split: Split, fits: Iterable[dict[str, Any]]
) -> Iterator[float]:
    """Fits the model with each of several options in turn."""
    x, x_held = (design.source.x[rows].reshape(len(rows), -1) for rows in split)
    y, y_held = (design.source.y[rows] for rows in split)
    if protocol.data.standardize:
        scale = Scaler.fit(x)
        x, x_held = scale(x), scale(x_held)
    for options in fits:
        # A rare class can leave a fold with a single one, which scikit-learn refuses.
        guesses = model.fit(x, y, **options).predict(x_held) if np.ptp(y) else y[0]
        yield np.mean(guesses == y_held)


def fit_estimator(protocol: Protocol, design: Design, estimator: Any) -> Outcome:
    """The estimator is fitted as it is, so it must tune itself."""
    splits = [(p.train, p.test) for p in design.partitions]
    accuracy = [next(_accuracies(protocol, design, base.clone(estimator), s, [{}])) for s in splits]
    return Outcome(accuracy, [""] * len(accuracy))


def fit_linear(protocol: Protocol, design: Design, penalties: Sequence[float]) -> Outcome:
    """Logistic regression, with its L2 penalty chosen on the networks' inner folds."""
    penalties = sorted(penalties, reverse=True)

    def path(split: Split, among: Sequence[float]) -> list[float]:
        model = linear_model.LogisticRegression(warm_start=True, max_iter=300)
        fits = ({"sample_weight": np.full(len(split[0]), 1 / penalty)} for penalty in among)
        return list(_accuracies(protocol, design, model, split, fits))

    def tune(partition: Partition) -> tuple[float, str]:
        scores = np.mean([path(split, penalties) for split in partition.inner], 0)
        best = penalties[scores.round(6).argmax()]
        return path((partition.train, partition.test), [best])[0], f"penalty={best:g}"

    with warnings.catch_warnings(), threadpoolctl.threadpool_limits(1):
        warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
        accuracy, chosen = zip(*map(tune, design.partitions), strict=True)
    return Outcome(accuracy, chosen)
