"""Which features a model relies on, and how few of them would do."""

import dataclasses

import numpy as np
import pandas as pd

from whiteout_jax.data.features import Features
from whiteout_jax.study.ensemble import HeldOut, joined
from whiteout_jax.study.model import share_of_response
from whiteout_jax.study.nested import Candidate, Data, Job, Selection, Trainer

TOP_FEATURES = 10
_MOST_KEPT = 256
_LEAST_STANDARD_ERRORS = 2.5
_LEAST_RELEVANCE = 0.15  # Of that of a typical feature among those that share it.


def fold_relevance(selection: Selection) -> np.ndarray:
    """Inner folds x encoded columns: the relevance under each fold's own ensemble."""
    weighted = []
    for candidate, pick in selection.picks.items():
        by_fold = np.array([fit.relevance for fit in selection.tried[candidate]])
        weighted.append(pick.share * by_fold)
    return np.sum(weighted, 0)


def final_relevance(selection: Selection) -> np.ndarray:
    """Each encoded column's relevance under the refitted ensemble."""
    refits = selection.weighted_refits()
    return np.sum([pick.share * np.asarray(fit.relevance) for pick, fit in refits], 0)


def _ranks(relevance: np.ndarray, features: Features) -> np.ndarray:
    """Each feature's place, from 0 for the most relevant."""
    importance = share_of_response(relevance, features).to_numpy()
    return np.argsort(np.argsort(-importance, kind="stable"))


def scores_by_count(
    trainer: Trainer, data: Data, selection: Selection, best: Candidate, features: Features
) -> pd.DataFrame:
    """The held-out scores of one setting, retrained on each fold's own most relevant features."""
    total = len(features.columns)
    powers_of_two = [2**power for power in range(_MOST_KEPT.bit_length())]
    counts = [count for count in powers_of_two if count < total] + [total]
    candidates = [dataclasses.replace(best, pilot=False, rounds=1, kept=n) for n in counts]
    jobs = []
    for number, relevance in enumerate(fold_relevance(selection)):
        train, validation = selection.partition.inner[number]
        ranking = (_ranks(relevance, features)[features.sources], relevance)
        jobs.append(Job(number, train, validation, candidates, is_refit=False, ranking=ranking))
    by_fold = trainer(jobs)
    held = HeldOut.of(data, selection.partition)
    scores = []
    for candidate in candidates:
        answers = held.calibrated([fits[candidate] for fits in by_fold])
        scores.append(held.scores(answers))
    return pd.DataFrame(scores, pd.Index(counts, name="kept"))


def _beats_a_constant(selection: Selection, data: Data) -> bool:
    """Whether the ensemble's held-out answers are reliably better than a constant guess."""
    held = HeldOut.of(data, selection.partition)
    answers = sum(
        pick.share * pick.answers(joined(selection.tried[candidate]))
        for candidate, pick in selection.picks.items()
    )
    zeros = np.zeros_like(answers)
    constant = zeros - np.average(held.misses(zeros), 0, held.weight)  # The mean target.
    errors = held.row_errors(np.asarray(answers))
    return held.advantage(errors, held.row_errors(constant)) > _LEAST_STANDARD_ERRORS


def _stands_out(importance: pd.Series) -> pd.Series:
    relevance = importance**2 / ((importance**2).sum() or 1)
    typical = (relevance**2).sum()
    return relevance > _LEAST_RELEVANCE * typical


def feature_table(selection: Selection, data: Data, features: Features) -> pd.DataFrame:
    """See `TuneResult.features`. The rows are in the table's own order."""
    folds = [share_of_response(relevance, features) for relevance in fold_relevance(selection)]
    by_fold = pd.concat(folds, axis=1)
    importance = share_of_response(final_relevance(selection), features)
    # On noise too, the rounds gather the relevance on a few features.
    has_signal = _beats_a_constant(selection, data)
    columns = {
        "importance": importance,
        "low": by_fold.min(axis=1),
        "high": by_fold.max(axis=1),
        "stability": (by_fold.rank(ascending=False) <= TOP_FEATURES).mean(axis=1),
        "chosen": np.mean([_stands_out(fold) & has_signal for fold in folds], 0),
        "selected": _stands_out(importance) & has_signal,
    }
    return pd.DataFrame(columns).rename_axis("feature")
