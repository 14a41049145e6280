"""A table of scores, drawn as shaded cells."""

import math

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from whiteout_jax.report.style import canvas, texts

# Past these sizes the numbers would not fit in their cells, so a colour bar takes their place.
_MOST_NUMBERED_ROWS, _MOST_NUMBERED_COLUMNS = 30, 8
_MOST_ROW_LABELS, _MOST_COLUMN_LABELS = 40, 20
_NO_SCORE = "#d9c7b0"


def heat_map(
    means: pd.DataFrame, errors: pd.DataFrame | None, metric: str, maximize: bool, ax: Axes | None
) -> Figure:
    """Shades each cell by its mean, darker for better, and marks the best.

    Args:
        means: Rows x columns, with the labels to show. A setting with no score has NaN.
        errors: Their standard errors, if they have any.
        metric: The name of the score.
        maximize: Whether more of it is better.
        ax: The axes to draw on.
    """
    values = means.to_numpy(float)
    rows, columns = values.shape
    is_numbered = rows <= _MOST_NUMBERED_ROWS and columns <= _MOST_NUMBERED_COLUMNS
    if is_numbered:
        height = 1.3 + rows * (0.33 if errors is None else 0.45)
    else:
        height = 2 + 0.2 * min(rows, _MOST_ROW_LABELS)
    figure, ax = canvas(ax, height)
    colours = matplotlib.colormaps["Blues" if maximize else "Blues_r"]
    image = ax.imshow(values, colours.with_extremes(bad=_NO_SCORE), aspect="auto")

    merit = np.where(np.isfinite(values), values if maximize else -values, np.nan)
    if is_numbered:
        _write_numbers(ax, values, errors, merit)
    else:
        ax.figure.colorbar(image, ax=ax)
        best_row, best_column = np.unravel_index(np.nanargmax(merit), merit.shape)
        ax.plot(best_column, best_row, "*", color="white", markersize=9)

    across = range(0, columns, math.ceil(columns / _MOST_COLUMN_LABELS))
    labels = texts(means.columns)[:: across.step]
    ax.set_xticks(across, labels, rotation=0 if is_numbered else 90, parse_math=False)
    down = range(0, rows, math.ceil(rows / _MOST_ROW_LABELS))
    ax.set_yticks(down, means.index[:: down.step], parse_math=False)
    ax.set_xlabel(str(means.columns.name), parse_math=False)
    missing = "; beige: no score" if np.isnan(merit).any() else ""
    ax.set_title(f"{metric} (darker is better{missing})", parse_math=False)
    return figure


def _write_numbers(
    ax: Axes, values: np.ndarray, errors: pd.DataFrame | None, merit: np.ndarray
) -> None:
    worst, best = np.nanmin(merit), np.nanmax(merit)
    dark = worst + 0.6 * (best - worst)
    for row, column in np.argwhere(~np.isnan(merit)):
        words = f"{values[row, column]:.3g}"
        if errors is not None and np.isfinite(errors.iat[row, column]):
            words += f"\n± {errors.iat[row, column]:.2g}"
        colour = "white" if merit[row, column] > dark else "black"
        weight = "bold" if merit[row, column] == best else "normal"
        ax.text(column, row, words, ha="center", va="center", c=colour, weight=weight, size=9)
