"""Finds whiteout's best settings for a table, the features that matter, and a model to use."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from whiteout_jax.data import storage
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.study import methods, questions, support
from whiteout_jax.study.ensemble import Ensemble, HeldOut, joined
from whiteout_jax.study.model import TableModel
from whiteout_jax.study.nested import Candidate, Fitted, Pick, Selection, select
from whiteout_jax.study.problem import Problem
from whiteout_jax.study.recipe import Recipe
from whiteout_jax.study.rounds import Rounds
from whiteout_jax.tuning.runner import Options

# What the untuned estimators take, from a candidate's noise and from the candidate itself.
_OF_THE_NOISE = ("sigma2", "lam", "gamma", "mode")
_OF_THE_CANDIDATE = ("hidden_lam", "linear", "encoding", "pilot", "rounds")


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """The outcome of `tune`. Its scores were used to select the winner, so they are optimistic.

    Attributes:
        model: The ensemble, refitted on all rows.
        table: Each setting that was tried, best first. "error" is the Brier score or the squared
            error, "weight" is its part in the ensemble, and "strength" is 0 without noise.
        curves: The error by epoch, with a column for each row of `table`.
        features: By feature, most important first: its "importance"; the "low" and "high" of that
            over the folds' models; the "stability", or how often it was among their first ten; how
            often it was "chosen" by a fold's model; and whether it is "selected" on all rows.
        kept: By the number of features kept: the best setting's scores, retrained on those alone.
        notes: What was inferred or left out, in words.
        question: What the result depends on.
    """

    model: TableModel
    table: pd.DataFrame
    curves: pd.DataFrame
    features: pd.DataFrame
    kept: pd.DataFrame
    notes: list[str]
    question: questions.Question

    @property
    def best(self) -> dict[str, float | str]:
        """The best single setting, as `WhiteoutClassifier` and `WhiteoutRegressor` take it."""
        parameters = self.table[[*_OF_THE_NOISE, *_OF_THE_CANDIDATE]]
        (first,) = parameters.head(1).to_dict("records")
        return {str(name): value for name, value in first.items()}

    @property
    def metric(self) -> str:
        """The name of the metric in `scores`: "accuracy", or "rmse" for a quantity."""
        return "accuracy" if self.model.classes else "rmse"

    @property
    def scores(self) -> pd.Series:
        """The selection score of each row of `table`."""
        return self.table.accuracy if self.model.classes else self.table.error**0.5

    def summary(self) -> dict[str, object]:
        """What `write_report` puts in `result.json`."""
        plain = self.scores[self.table.strength == 0]
        return {
            "best": self.best,
            "metric": self.metric,
            "selection_score": float(self.scores.iloc[0]),
            "unregularised_selection_score": float(plain.iloc[0]) if len(plain) else None,
            "settings": self.table.to_dict("records"),
            "features": self.features.reset_index().to_dict("records"),
            "kept": self.kept.reset_index().to_dict("records"),
        }

    def leading(self, count: int = 5) -> pd.DataFrame:
        """The top of `table`, for display.

        Args:
            count: How many of the best settings to show.

        Returns:
            A row for each, by its rank, and a last row for the network without noise.
        """
        table = self.table.assign(**{self.metric: self.scores})
        table = table.set_axis([str(rank) for rank in range(1, len(table) + 1)])
        best = table.head(count)
        plain = table[table.strength == 0].rename(index="{} (no noise)".format)
        shown = pd.concat([best[best.strength > 0], plain])
        columns = ["linear", "encoding", "pilot", "rounds"]
        if shown.sigma2.any():
            columns += ["sigma2", "gamma"]
        columns += ["lam", "weight", "error", self.metric]
        error = "Brier score" if self.model.classes else "squared error"
        return shown[columns].rename(columns={"error": error}).rename_axis("rank")


def model_of(selection: Selection, problem: Problem) -> TableModel:
    """The refits of a selection, as one model."""
    members, shares = [], []
    for pick, refit in selection.weighted_refits():
        assert refit.member is not None
        members.append(pick.calibrate(refit.member))
        shares.append(pick.share)
    return TableModel(problem.features, problem.classes, members, shares)


def fit_whiteout(
    problem: Problem,
    recipe: Recipe,
    candidates: Sequence[Candidate],
    options: Options,
    *,
    curves: bool = False,
) -> tuple[Rounds, Selection]:
    """Chooses an ensemble of the candidates on folds of all rows, and refits it on all rows."""
    data, partitions = recipe.data(problem), [recipe.whole(problem)]
    trainer = Rounds.for_partitions(data, recipe, methods.whiteout, partitions, candidates, options)
    train = functools.partial(trainer, curves=curves)
    rule = Ensemble(data, candidates, recipe.leaders)
    ((selection,),) = select(train, [rule], partitions, recipe.refits)
    return trainer, selection


def tune(
    problem: Problem,
    recipe: Recipe | None = None,
    *,
    directory: str | Path | None = None,
    progress: bool | None = None,
) -> TuneResult:
    """Cross-validates the recipe's settings of whiteout, and refits an ensemble of the best.

    Args:
        problem: The data.
        recipe: The network and the size of the search.
        directory: Stores the fits, so that a later call does not train them again.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        The model, every setting's selection score, and each feature's importance.

    Examples:
        >>> import whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(90, 6))
        >>> problem = wj.Problem.from_arrays(x, x[:, 2] > 0, task="classification")
        >>> quick = wj.Recipe(hidden=0, epochs=40, folds=2, variants=1, rounds=1)
        >>> result = wj.tune(problem, quick)
        >>> result.features.index[0], result.best["encoding"], len(result.leading())
        ('x2', 'ramps', 3)
    """
    if directory is not None:
        storage.require_local(directory)
    recipe = recipe or Recipe()
    no_noise = Candidate(Whiteout(mode=recipe.mode))
    candidates = [*recipe.candidates(*problem.x.shape), no_noise]
    options = Options(Path(directory) / "tune" if directory else None, progress=progress)
    trainer, selection = fit_whiteout(problem, recipe, candidates, options, curves=True)

    held = HeldOut.of(trainer.data, selection.partition)
    rows, curves = [], []
    for candidate in candidates:
        fits = selection.tried[candidate]
        outputs = joined(fits)
        calibration = held.calibration(outputs)
        rows.append(_setting_row(candidate, selection) | held.scores(calibration.answers(outputs)))
        curves.append(_curve(fits, calibration, held))
    table = pd.DataFrame(rows).dropna(subset="error").sort_values("error", kind="stable")
    best = candidates[table.index[0]]
    features = support.feature_table(selection, trainer.data, problem.features)
    return TuneResult(
        model=model_of(selection, problem),
        table=table,
        curves=pd.DataFrame({row: curves[row] for row in table.index}),
        features=features.sort_values("importance", ascending=False, kind="stable"),
        kept=support.scores_by_count(trainer, trainer.data, selection, best, problem.features),
        notes=problem.notes,
        question=questions.about_table("tune", problem, recipe),
    )


def _setting_row(candidate: Candidate, selection: Selection) -> dict[str, float | str]:
    row = {name: getattr(candidate.noise, name) for name in _OF_THE_NOISE}
    row |= {name: getattr(candidate, name) for name in _OF_THE_CANDIDATE}
    row["strength"] = row["lam"]
    row["weight"] = selection.picks[candidate].share if candidate in selection.picks else 0.0
    return row


def _curve(fits: Sequence[Fitted], calibration: Pick, held: HeldOut) -> dict[int, float]:
    """The held-out error after each number of epochs at which the fits were measured."""
    curve = {}
    for epoch in fits[0].history:
        outputs = np.concatenate([fit.history[epoch] for fit in fits])
        curve[epoch] = held.error(calibration.answers(outputs))
    return curve
