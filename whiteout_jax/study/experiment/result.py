"""What an experiment found: its scores, their means, and the paired gains between methods."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from whiteout_jax.study import questions
from whiteout_jax.study.experiment.schema import Experiment, Setting
from whiteout_jax.tuning.statistics import paired

_SIGNIFICANCE_LEVEL = 0.05


class Outcome(NamedTuple):
    """How one method did in one setting.

    Attributes:
        accuracy: Its test accuracy on each partition, from 0 to 1.
        chosen: The candidate that it chose on each partition, as text.
        weights: The first layer's weights on the first partition, if it trained an MLP.
    """

    accuracy: Sequence[float]
    chosen: Sequence[str]
    weights: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class ExperimentResult:
    """The test scores of an experiment, in per cent. `run_experiment` returns it.

    Attributes:
        config: The experiment, with the scale's keys applied.
        settings: The settings that were run, by their names in the tables.
        scores: A row for each refit, with the columns "setting", "method", "repetition", "fold",
            "score" and "chosen".
        rivals: For each whiteout method and each of your own, the methods that it is compared with.
        overlaps: For each setting, the ratio of test to training rows if its repetitions reuse one
            table, and otherwise NaN.
        weights: For each method, the first layer's weights in the first refit of the config's
            `histogram` setting, as units x inputs.
        notes: What to know before citing the figures.
        record: The scale, the seed, the versions and the hardware.

    Examples:
        >>> import whiteout_jax as wj
        >>> config = {
        ...     "data": {"source": "teacher", "sizes": [4, 2]},
        ...     "training": {"epochs": 100, "learning_rate": 0.01},
        ...     "splits": {"train_rows": 40, "test_rows": 100},
        ...     "methods": {"linear": {"kind": "linear", "penalty": 1}},
        ...     "repetitions": 3,
        ... }
        >>> result = wj.run_experiment(config)
        >>> result.table[["setting", "method", "repetitions", "usual_choice"]]
          setting  method  repetitions usual_choice
        0     all  linear            3    penalty=1
        >>> result.overview().shape, len(result.summary()["scores"]["score"])
        ((1, 1), 3)
    """

    config: Experiment
    settings: dict[str, Setting]
    scores: pd.DataFrame
    rivals: dict[str, list[str]]
    overlaps: dict[str, float]
    weights: dict[str, np.ndarray]
    notes: list[str]
    record: dict[str, object]

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each setting and method, with its mean test score.

        "sd" is the standard deviation over all refits, and "se" the standard error over the
        repetitions. "paper_mean" and "paper_sd" are the config's published figures, and
        "usual_choice" is the candidate that was chosen most often.
        """
        rows = []
        for (setting, method), refits in self.scores.groupby(["setting", "method"], sort=False):
            # A diverged fit scores NaN, which must show in the mean.
            by_repetition = refits.groupby("repetition").score.mean(skipna=False)
            published = self.settings[str(setting)].paper
            paper_mean, paper_sd = published.get(str(method), [np.nan, np.nan])
            rows.append(
                {
                    "setting": setting,
                    "method": method,
                    "mean": by_repetition.mean(skipna=False),
                    "sd": refits.score.std(skipna=False),
                    "paper_mean": paper_mean,
                    "paper_sd": paper_sd,
                    "se": by_repetition.sem(skipna=False),
                    "repetitions": len(by_repetition),
                    "usual_choice": refits.chosen.mode()[0],
                }
            )
        return pd.DataFrame(rows)

    @functools.cached_property
    def gains(self) -> pd.DataFrame:
        """A row for each setting, method and rival, with the method's paired gain in points.

        A gain above zero favours the method, whether the metric is accuracy or error. "low" and
        "high" bound its 95% interval, which is adjusted across the rivals by Holm's method and
        covers the luck of the splits and of training. "wide_low" and "wide_high" also allow for
        reusing one table (Nadeau and Bengio). They are NaN where the data have their own test set.
        """
        frames = []
        for setting, refits in self.scores.groupby("setting", sort=False):
            scores = refits.pivot(index=["repetition", "fold"], columns="method", values="score")
            scores = scores.dropna(axis=1)  # A method that diverged is compared with nothing.
            for method, rivals in self.rivals.items():
                present = [rival for rival in rivals if rival in scores]
                if method in scores and present:
                    frames.append(self._gains_of(str(setting), method, present, scores))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    def _gains_of(
        self, setting: str, method: str, rivals: list[str], scores: pd.DataFrame
    ) -> pd.DataFrame:
        gains = pd.DataFrame({rival: scores[method] - scores[rival] for rival in rivals})
        if self.config.metric == "error":
            gains = -gains
        plain = paired(gains.groupby("repetition").mean(), 0, _SIGNIFICANCE_LEVEL)
        wide = paired(gains, self.overlaps[setting], _SIGNIFICANCE_LEVEL)
        return pd.DataFrame(
            {
                "setting": setting,
                "method": method,
                "rival": rivals,
                "gain": plain.difference,
                "low": plain.low,
                "high": plain.high,
                "p": plain.p,
                "wide_low": wide.low,
                "wide_high": wide.high,
            }
        )

    def overview(self) -> pd.DataFrame:
        """The results as they are printed.

        Returns:
            Settings x methods. A cell is text such as "42.1 ± 0.5 (44.5)", which gives the mean,
            its standard error and any published mean.
        """
        figures = self.table[["mean", "se", "paper_mean"]].itertuples(index=False)
        with_cells = self.table.assign(cell=[_cell(*row) for row in figures])
        return with_cells.pivot_table(
            "cell", index="setting", columns="method", aggfunc="first", fill_value="", sort=False
        )

    @property
    def question(self) -> questions.Question:
        """What a folder of results must have in common with this one to be reused."""
        return questions.about_experiment(self.config.model_dump(exclude_unset=True))

    def summary(self) -> dict[str, object]:
        """The results as `write_report` stores them in `result.json`.

        Returns:
            The tables, the config and the record, as lists and dicts.
        """
        return {
            "title": self.config.title,
            "metric": self.config.metric,
            "table": self.table.to_dict("records"),
            "gains": self.gains.to_dict("records"),
            "scores": self.scores.to_dict("list"),
            **self.record,
            "experiment": self.config.model_dump(exclude_unset=True),
        }


def _cell(mean: float, standard_error: float, paper_mean: float) -> str:
    text = f"{mean:.1f}"
    if not math.isnan(standard_error):
        text += f" ± {standard_error:.1f}"
    if not math.isnan(paper_mean):
        text += f" ({paper_mean:.1f})"
    return text
