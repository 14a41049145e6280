"""Finds whiteout's best setting for a table, and a model to use."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from whiteout_jax.study import recipe as recipes
from whiteout_jax.study.model import TableModel
from whiteout_jax.study.networks import select_blends
from whiteout_jax.study.problem import Problem
from whiteout_jax.study.recipe import Recipe

TOP_FEATURES = 10


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """The outcome of `tune`. Its scores chose the winner, so they are optimistic.

    Attributes:
        model: The leading settings, refitted on all rows and averaged.
        table: Each setting that was tried, best first. "error" is the Brier score or the squared
            error, and strength 0 is the unregularised network.
        curves: The error by epoch, with a column for each row of `table`.
        features: By feature, most important first: its "importance", the "low" and "high" of that
            over the folds' models, and the "stability": how often it was among their first ten.
    """

    model: TableModel
    table: pd.DataFrame
    curves: pd.DataFrame
    features: pd.DataFrame
    notes: list[str]

    @property
    def best(self) -> dict[Any, Any]:
        """The best setting, as `WhiteoutClassifier` and `WhiteoutRegressor` take it."""
        return self.table[["sigma2", "lam", "gamma", "mode", "hidden_lam"]].iloc[0].to_dict()

    @property
    def metric(self) -> str:
        return "accuracy" if self.model.classes else "rmse"

    @property
    def scores(self) -> pd.Series:
        return self.table.accuracy if self.model.classes else self.table.error**0.5

    def summary(self) -> dict[str, Any]:
        plain = self.scores[self.table.strength == 0]
        return {
            "best": self.best,
            "metric": self.metric,
            "selection_score": float(self.scores.iloc[0]),
            "unregularised_selection_score": float(plain.iloc[0]) if len(plain) else None,
            "settings": self.table.to_dict("records"),
            "features": self.features.reset_index().to_dict("records"),
        }

    def leading(self, count: int = 5) -> pd.DataFrame:
        """The best settings and the unregularised one, for display."""
        table = self.table.assign(**{self.metric: self.scores})
        table = table.set_axis([str(rank) for rank in range(1, len(table) + 1)])
        plain = table[table.strength == 0].rename(index=lambda rank: f"{rank} (no noise)")
        shown = pd.concat([table.head(count).query("strength > 0"), plain])
        error = {"error": "Brier score" if self.model.classes else "squared error"}
        columns = ["sigma2", "lam", "gamma", "hidden_lam", "error", self.metric]
        return shown[columns].rename(columns=error).rename_axis("rank")


def tune(
    problem: Problem,
    recipe: Recipe | None = None,
    *,
    directory: str | Path | None = None,
    progress: bool | None = None,
) -> TuneResult:
    """Cross-validates whiteout over (σ², λ, γ), and refits the leading settings on all rows.

    Args:
        problem: The data.
        recipe: The network and the size of the search.
        directory: Stores the sweep, so that the same call resumes it.
        progress: Whether to show a bar. By default, only on a terminal.
    """
    recipe = recipe or Recipe()
    (selected,) = select_blends(
        problem,
        recipes.whiteout,
        [np.arange(len(problem.y))],
        recipe,
        baseline=recipes.whiteout(0.0, 0, recipe, 1),
        directory=Path(directory) / "tune" if directory else None,
        progress=progress,
    )
    by_fold = pd.concat([model.importance(problem.x) for model in selected.fold_models], axis=1)
    columns = {
        "importance": selected.model.importance(problem.x),
        "low": by_fold.min(axis=1),
        "high": by_fold.max(axis=1),
        "stability": (by_fold.rank(ascending=False) <= TOP_FEATURES).mean(axis=1),
    }
    features = (
        pd.DataFrame(columns).sort_values("importance", ascending=False).rename_axis("feature")
    )
    assert selected.curves is not None
    blend = f"The whiteout model is {selected.model.linear_share:.0%} linear, as the folds chose."
    return TuneResult(
        selected.model, selected.table, selected.curves, features, [*problem.notes, blend]
    )
