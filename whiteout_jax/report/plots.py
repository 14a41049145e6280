"""Figures of results. Each function returns a Matplotlib figure, and touches no global state.

Given `ax`, a function draws on those axes instead of a new figure.
"""

import math
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from whiteout_jax.report import sweep_plots
from whiteout_jax.report.heat_map import heat_map
from whiteout_jax.report.style import BLUE, GREY, canvas, text
from whiteout_jax.report.sweep_plots import SweepScores
from whiteout_jax.study.tune import TuneResult

if TYPE_CHECKING:  # They are slow to import, and the report of `tune` needs neither.
    from whiteout_jax.study.compare import Comparison
    from whiteout_jax.study.experiment.result import ExperimentResult

Study: TypeAlias = "TuneResult | Comparison"

_MOST_FEATURES = 20
_HISTOGRAMS_ACROSS = 4


def _is_study(result: object) -> bool:
    return hasattr(type(result), "summary")


def _tuning(result: object) -> TuneResult:
    tuning = getattr(result, "tuning", result)
    if not isinstance(tuning, TuneResult):
        raise TypeError(f"This figure takes a result of tune or compare, not {result!r:.40}.")
    return tuning


def _error_name(tuning: TuneResult) -> str:
    return "Brier score" if tuning.model.classes else "squared error"


def _setting_name(setting: pd.Series) -> str:
    parts = ["linear" if setting.linear else setting.encoding]
    if setting.pilot:
        parts.append("pilot")
    parts.append(f"λ = {setting.lam:.2g}")
    if setting.sigma2:
        parts += [f"σ² = {setting.sigma2:.2g}", f"γ = {setting.gamma:g}"]
    return ", ".join(parts)


def score_surface(
    result: "Study | SweepScores",
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    maximize: bool | None = None,
    across: str | None = None,
) -> Figure:
    """Each setting's mean score. A sweep's come with their standard errors.

    Args:
        result: From `sweep`, `open_sweep`, `map_trials`, `tune` or `compare`.
        ax: The axes to draw on.
        metric: Which of a sweep's scores. By default the one that selects, or else the accuracy,
            the loss or the first that there is.
        maximize: Whether more of it is better. By default, only of the accuracy.
        across: The axis of the grid that runs across. By default, the first.
    """
    if not _is_study(result):
        summary = sweep_plots.summarize(cast(SweepScores, result), metric, maximize)
        return sweep_plots.surface(summary, ax, across)
    tuning = _tuning(result)
    table = tuning.table[tuning.table.strength > 0].sort_index()
    table = table.assign(row=table.apply(_setting_name, axis=1))
    cells = table.pivot_table("error", "row", "rounds", sort=False)
    return heat_map(cells, None, _error_name(tuning), False, ax)


def learning_curves(
    result: "Study | SweepScores",
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    maximize: bool | None = None,
) -> Figure:
    """The score by epoch: of a sweep's leaders, or of a `tune` with and without whiteout.

    The arguments are those of `score_surface`.
    """
    if not _is_study(result):
        summary = sweep_plots.summarize(cast(SweepScores, result), metric, maximize)
        return sweep_plots.curves(summary, ax)
    tuning = _tuning(result)
    figure, ax = canvas(ax)
    noisy = tuning.table.index[tuning.table.strength > 0]
    plain = tuning.table.index[tuning.table.strength == 0]
    for rows, label, colour in (noisy, "best whiteout", BLUE), (plain, "no noise, one round", GREY):
        if len(rows):
            ax.plot(tuning.curves[rows[0]], "o-", label=label, color=colour)
    ax.set(xlabel="epoch", ylabel=f"validation {_error_name(tuning)}")
    ax.legend(frameon=False)
    return figure


def weight_distribution(result: Study, ax: Axes | None = None) -> Figure:
    """The first layer's weights in the whiteout model of a `tune` or `compare`."""
    figure, ax = canvas(ax, 2.8)
    members = _tuning(result).model.members
    weights = np.concatenate([member.layers[0][0].ravel() for member in members])
    counts, edges = np.histogram(weights, 81)
    ax.stairs(counts / len(weights), edges, fill=True, color=BLUE)
    ax.set(xlabel="weight from an encoded input", ylabel="share of the weights", yscale="log")
    ax.yaxis.set_major_formatter("{x:g}")  # Powers of ten would load the slow parser of formulas.
    ax.minorticks_off()
    return figure


def inputs_kept(result: Study, ax: Axes | None = None) -> Figure:
    """The selection score of a `tune` or `compare` against the number of features kept."""
    figure, ax = canvas(ax)
    tuning = _tuning(result)
    kept, selected = tuning.kept, int(tuning.features.selected.sum())
    scores = kept.accuracy if tuning.model.classes else kept.error**0.5
    ax.plot(scores, "o-", color=BLUE)
    ax.set(xscale="log", xlabel="features kept", ylabel=f"validation {tuning.metric}")
    ticks = kept.index.tolist()
    if len(ticks) > 2 and ticks[-1] < 1.5 * ticks[-2]:  # Their labels would overlap.
        del ticks[-2]
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()
    if selected:
        ax.axvline(selected, color=GREY, linestyle=":", label=f"{selected} selected")
        ax.legend(frameon=False)
    return figure


def selection_frequency(result: Study, ax: Axes | None = None) -> Figure:
    """How many of the inner folds' models selected each of the most important features."""
    features = _tuning(result).features.head(_MOST_FEATURES)[::-1]
    figure, ax = canvas(ax, 1.1 + 0.24 * len(features))
    rows = np.arange(len(features))
    ax.barh(rows, features.chosen, 0.7, color=np.where(features.selected, BLUE, GREY))
    ax.set_yticks(rows, map(text, features.index), parse_math=False, size=9)
    ax.set(
        xlabel="share of the folds that selected it (blue: the final model did)",
        xlim=(0, 1),
        ymargin=0.02,
    )
    return figure


def weight_histograms(experiment: "ExperimentResult") -> Figure:
    """Each method's input weights in one fit of an experiment, as in the paper's Figures 2 to 4."""
    weights = {name: w.ravel() for name, w in experiment.weights.items() if np.isfinite(w).all()}
    rows = max(math.ceil(len(weights) / _HISTOGRAMS_ACROSS), 1)
    figure = Figure((9, 2.1 * rows), layout="tight")
    for place, (name, values) in enumerate(weights.items(), 1):
        ax = figure.add_subplot(rows, _HISTOGRAMS_ACROSS, place)
        reach = np.abs(values).max()
        counts, edges = np.histogram(values, 41, (-reach, reach))
        ax.stairs(counts / len(values), edges, fill=True, color=BLUE)
        small = np.mean(np.abs(values) < 0.1 * values.std())
        ax.set_title(text(name), size=9, parse_math=False)
        ax.set_xlabel(f"{small:.0%} within 0.1 SD of 0", size=9)
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def feature_ranking(result: Study, ax: Axes | None = None) -> Figure:
    """The most important features of a `tune` or `compare`, with their range over the folds."""
    features = _tuning(result).features.head(_MOST_FEATURES)[::-1]
    figure, ax = canvas(ax, 1.1 + 0.24 * len(features))
    rows = np.arange(len(features))
    ax.hlines(rows, features.low, features.high, GREY, label="range over the folds")
    ax.plot(features.importance, rows, "o", color=BLUE, label="final model")
    ax.set_yticks(rows, map(text, features.index), parse_math=False, size=9)
    ax.set(xlabel="share of the model's response", xlim=(0, None))
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figure


def differences(comparison: "Comparison", ax: Axes | None = None) -> Figure:
    """Whiteout's gain over each rival in a `compare`, with its adjusted interval."""
    gains = comparison.differences[::-1]
    figure, ax = canvas(ax, 1.1 + 0.35 * len(gains))
    rows = np.arange(len(gains))
    ax.axvline(0, color=GREY)
    ax.hlines(rows, gains.low, gains.high, BLUE)
    ax.plot(gains.difference, rows, "o", color=BLUE)
    ax.set_yticks(rows, map(text, gains.index), parse_math=False)
    ax.set(xlabel=f"whiteout's gain in {comparison.metric.replace('_', ' ')}", ymargin=0.15)
    return figure
