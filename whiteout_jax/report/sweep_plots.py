"""Draws labelled scores, whether they come from `sweep`, `open_sweep` or `map_trials`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from whiteout_jax.report.heat_map import heat_map
from whiteout_jax.report.style import BLUE, canvas, texts
from whiteout_jax.tuning import statistics

if TYPE_CHECKING:  # The report of `tune` should not wait for xarray.
    import xarray as xr

    from whiteout_jax.tuning.result import SweepResult

# What `sweep` returns, what `open_sweep` or `map_trials` returns, or one metric of those.
SweepScores: TypeAlias = "SweepResult | Mapping[Hashable, xr.DataArray] | xr.DataArray"

_MOST_LISTED, _CURVES = 30, 5


class Summary(NamedTuple):
    """A metric's "mean" and "se", with a row for each setting (and epoch).

    Attributes:
        axes: The columns of `table` that are the axes of the grid.
    """

    table: pd.DataFrame
    axes: list[str]
    metric: str
    maximize: bool

    def at_the_end(self) -> pd.DataFrame:
        """The last epoch's rows, in the order of the grid."""
        table = self.table
        if "epoch" in table:
            table = table[table.epoch == table.epoch.max()]
        if not np.isfinite(table["mean"]).any():
            raise ValueError(
                f"No setting has a {self.metric} to draw: each had a fit that diverged or that "
                "has not finished."
            )
        return table

    def best_first(self) -> pd.DataFrame:
        """The last epoch's rows, without those that have no score."""
        scored = self.at_the_end().dropna(subset="mean")
        return scored.sort_values("mean", ascending=not self.maximize, kind="stable")

    @property
    def labels(self) -> list[str]:
        """The columns that tell the settings apart. A list's positions serve only if none does."""
        columns = [name for name in self.table if name not in ("mean", "se", "epoch", "setting")]
        return [str(name) for name in columns] or self.axes


def _names(table: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Each row's setting, in the names that its grid was given."""
    parts: list[list[str]] = [[] for _ in range(len(table))]
    for column in columns:
        for own, value in zip(parts, texts(table[column]), strict=True):
            if column == "arm":
                own.append(value)
            elif value not in ("nan", "None"):  # This row's arm has no such field.
                own.append(f"{column} {value}")
    return [", ".join(own) for own in parts]


def summarize(result: SweepScores, metric: str | None, maximize: bool | None) -> Summary:
    """See `plots.score_surface` for the arguments."""
    import xarray as xr

    if isinstance(result, xr.DataArray):
        scores = result
    elif isinstance(result, Mapping):
        scores = _metric_of(result, metric)
    else:
        scores = _metric_of(result.curves, metric or result.metric)
        if maximize is None and scores.name == result.metric:
            maximize = result.maximize
    if maximize is None:
        maximize = scores.name == "accuracy"
    history = f"{scores.name}_0"
    if "epoch" not in scores.dims and history in scores.dims:  # A trial returned a vector.
        scores = scores.rename({history: "epoch"})
    mean, error = statistics.mean_and_error(statistics.repeats(scores.astype(float)))
    table = xr.Dataset({"mean": mean, "se": error}).to_dataframe(list(mean.dims)).reset_index()
    axes = [str(dim) for dim in mean.dims if dim != "epoch"]
    return Summary(table, axes, str(scores.name), maximize)


def _metric_of(metrics: "Mapping[Hashable, xr.DataArray]", name: str | None) -> "xr.DataArray":
    known = [one for one in metrics if one not in ("finished", "diverged")]
    usual = [one for one in ("accuracy", "loss") if one in known]
    if name is None:
        return metrics[[*usual, *known][0]]
    if name not in metrics:
        raise ValueError(f"metric must be one of {known}, not {name!r}.")
    return metrics[name]


def surface(summary: Summary, ax: Axes | None, across: str | None) -> Figure:
    """A heat map with one axis of the grid across it, or a list if the grid has only one."""
    across = across or summary.axes[0]
    if across not in summary.axes:
        raise ValueError(f"across must be one of {summary.axes}, not {across!r}.")
    if len(summary.axes) == 1:
        return _listed(summary, ax)
    table = summary.at_the_end()
    down = [axis for axis in summary.axes if axis != across]
    # By number and not by name, since two long names may be cut to the same label.
    table = table.assign(row=table.groupby(down, sort=False, dropna=False).ngroup())
    names = _names(table.drop_duplicates("row"), down)

    def cells(column: str) -> pd.DataFrame:
        return table.pivot_table(column, "row", across, sort=False, dropna=False).set_axis(names)

    return heat_map(cells("mean"), cells("se"), summary.metric, summary.maximize, ax)


def _listed(summary: Summary, ax: Axes | None) -> Figure:
    """A row for each setting, in the order of the grid. Of a long list, only the best are shown."""
    ranked, total = summary.best_first(), len(summary.at_the_end())
    table = ranked.head(_MOST_LISTED).sort_index(ascending=False)
    figure, ax = canvas(ax, 1.4 + 0.27 * len(table))
    rows = np.arange(len(table))
    ax.errorbar(table["mean"], rows, xerr=table.se, fmt="o", color=BLUE)
    ax.set_yticks(rows, _names(table, summary.labels), parse_math=False)
    for label, mean in zip(ax.get_yticklabels(), table["mean"], strict=True):
        label.set_fontweight("bold" if mean == ranked["mean"].iloc[0] else "normal")
    ax.set_xlabel(f"{summary.metric} ± standard error", parse_math=False)
    title = "higher is better" if summary.maximize else "lower is better"
    if len(table) < total:
        title = f"the best {len(table)} of {total} settings; {title}"
    ax.set_title(title, size=10)
    return figure


def curves(summary: Summary, ax: Axes | None) -> Figure:
    """The best settings, or each arm's best, with a band of one standard error."""
    if "epoch" not in summary.table:
        raise ValueError("These scores have no epochs. Pass curve_points=, or return a history.")
    best = summary.best_first()
    best = best.drop_duplicates("arm") if "arm" in best else best.head(_CURVES)
    figure, ax = canvas(ax, 3.2 + 0.22 * len(best))
    names = _names(best, summary.labels)
    for (_, setting), name in zip(best.iterrows(), names, strict=True):
        is_this_setting = (summary.table[summary.axes] == setting[summary.axes]).all(axis=1)
        own = summary.table[is_this_setting]
        marker = "o" if len(own) <= _MOST_LISTED else ""
        (line,) = ax.plot(own.epoch, own["mean"], marker=marker, label=name)
        low, high = own["mean"] - own.se, own["mean"] + own.se
        ax.fill_between(own.epoch, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.set_xlabel("epoch")
    ax.set_ylabel(f"{summary.metric} ± standard error", parse_math=False)
    # Above the axes, since the names are long and would lie across the curves.
    legend = ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure
