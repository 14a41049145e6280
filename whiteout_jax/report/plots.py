"""Figures of results. Each function returns a Matplotlib figure, and touches no global state."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

_BLUE, _GREY = "#1f5fa8", "#8a8f98"
_MOST_FEATURES, _LONGEST_NAME = 20, 42


def _figure(height: float = 3.2) -> tuple[Figure, Any]:
    figure = Figure((7.5, height), layout="tight")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _tuning(result: Any) -> Any:
    return getattr(result, "tuning", result)


def _error_name(tuning: Any) -> str:
    return "Brier score" if tuning.model.classes else "squared error"


def _text(value: Any) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def _surface(result: Any) -> tuple[pd.DataFrame, str, bool]:
    if hasattr(result, "grid"):  # A sweep: its first axis runs across, and the others down.
        table, (across, *down) = result.table().sort_index(), result.grid.dims
        labels = [", ".join(f"{d} {_text(row[d])}" for d in down) for _, row in table.iterrows()]
        cells = table.assign(row=labels).pivot_table(
            "mean", "row", across, sort=False, dropna=False
        )
        return cells, result.metric, result.maximize
    table = _tuning(result).table.query("strength > 0").sort_values(["share", "gamma"])
    shapes = zip(table.share, table.gamma, strict=True)
    labels = [f"{s:.0%} from σ², γ = {g:g}" if s else "λ alone" for s, g in shapes]
    cells = table.assign(row=labels).pivot_table("error", "row", "strength", sort=False)
    return cells.sort_index(axis=1), _error_name(_tuning(result)), False


def score_surface(result: Any) -> Figure:
    """Each setting's validation score, for a `sweep`, `tune` or `compare`. Darker is better."""
    cells, metric, maximize = _surface(result)
    figure, axes = _figure(1.3 + 0.33 * len(cells))
    merit = cells.to_numpy(float) * (1 if maximize else -1)
    image = axes.imshow(merit, cmap="Blues", aspect="auto")
    for (row, column), value in np.ndenumerate(cells.to_numpy(float)):
        if np.isfinite(value) and cells.shape[1] <= 12:
            colour = "white" if image.norm(merit[row, column]) > 0.6 else "black"
            weight = "bold" if merit[row, column] == np.nanmax(merit) else "normal"
            axes.text(
                column, row, f"{value:.3g}", ha="center", va="center", c=colour, weight=weight
            )
    axes.set_xticks(range(cells.shape[1]), map(_text, cells.columns), parse_math=False)
    axes.set_yticks(range(len(cells)), cells.index, parse_math=False)
    axes.set(xlabel=cells.columns.name, title=f"Validation {metric} (darker is better)")
    return figure


def learning_curves(result: Any) -> Figure:
    """The validation score by epoch: of a sweep's leaders, or with and without whiteout."""
    figure, axes = _figure()
    if hasattr(result, "grid"):
        curves = result.curves[result.metric]
        means = curves.values.reshape(len(result.grid), -1, curves.sizes["epoch"]).mean(1)
        for index in result.ranking[:5]:
            axes.plot(curves.epoch, means[index], "o-", label=f"setting {index}")
        axes.set_ylabel(f"validation {result.metric}")
    else:
        tuning = _tuning(result)
        noisy = tuning.table.strength > 0
        for chosen, label, colour in ((noisy, "best whiteout", _BLUE), (~noisy, "no noise", _GREY)):
            for index in tuning.table.index[chosen][:1]:
                axes.plot(tuning.curves[index], "o-", label=label, color=colour)
        axes.set_ylabel(f"validation {_error_name(tuning)}")
    axes.set_xlabel("epoch")
    axes.legend(frameon=False)
    return figure


def weight_distribution(result: Any) -> Figure:
    """The first layer's weights in the whiteout model of a `tune` or `compare`."""
    figure, axes = _figure(2.8)
    weights = np.concatenate([layers[0][0].ravel() for layers in _tuning(result).model.members])
    counts, edges = np.histogram(weights, 81)
    axes.stairs(counts / len(weights), edges, fill=True, color=_BLUE)
    axes.set(xlabel="weight from a standardised input", ylabel="share of the weights")
    return figure


def weight_histograms(experiment: Any) -> Figure:
    """Each method's input weights in one fit of an experiment, as in the paper's Figures 2 to 4."""
    weights = {name: w.ravel() for name, w in experiment.weights.items() if np.isfinite(w).all()}
    rows = max(-(-len(weights) // 4), 1)
    figure = Figure((9, 2.1 * rows), layout="tight")
    for place, (name, values) in enumerate(weights.items(), 1):
        axes, reach = figure.add_subplot(rows, 4, place), np.abs(values).max()
        counts, edges = np.histogram(values, 41, (-reach, reach))
        axes.stairs(counts / len(values), edges, fill=True, color=_BLUE)
        small = np.mean(np.abs(values) < 0.1 * values.std())
        axes.set_title(_text(name), size=9, parse_math=False)
        axes.set_xlabel(f"{small:.0%} within 0.1 SD of 0", size=9)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def feature_ranking(result: Any) -> Figure:
    """The most important features of a `tune` or `compare`, with their range over the folds."""
    features = _tuning(result).features.head(_MOST_FEATURES)[::-1]
    figure, axes = _figure(1.1 + 0.24 * len(features))
    rows = np.arange(len(features))
    axes.hlines(rows, features.low, features.high, _GREY, label="range over the folds")
    axes.plot(features.importance, rows, "o", color=_BLUE, label="final model")
    axes.set_yticks(rows, map(_text, features.index), parse_math=False, size=9)
    axes.set(xlabel="share of the model's response", xlim=(0, None))
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figure


def differences(comparison: Any) -> Figure:
    """Whiteout's gain over each rival in a `compare`, with its adjusted interval."""
    gains = comparison.differences[::-1]
    figure, axes = _figure(1.1 + 0.35 * len(gains))
    rows = np.arange(len(gains))
    axes.axvline(0, color=_GREY)
    axes.hlines(rows, gains.low, gains.high, _BLUE)
    axes.plot(gains.difference, rows, "o", color=_BLUE)
    axes.set_yticks(rows, map(_text, gains.index), parse_math=False)
    axes.set(xlabel=f"whiteout's gain in {comparison.metric.replace('_', ' ')}", ymargin=0.15)
    return figure
