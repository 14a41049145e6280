"""Prints the tables of docs/results.md, from the folders that `whiteout run` wrote.

python scripts/results_tables.py FOLDER ... [--figure PATH]
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

RIVALS = ["none", "dropout", "shakeout", "weight decay", "linear"]
MARKERS = "oxs^vD"


def markdown(rows, cells, across):
    """A table with a line for each setting, and a column for each value of `across`."""
    table = rows.assign(cell=cells).pivot_table("cell", "setting", across, "first", sort=False)
    lines = [["", *table.columns], ["---"] * (table.shape[1] + 1), *table.itertuples()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def mean_cell(row):
    text = f"{row.mean:.1f} ± {row.se:.1f}"
    if pd.notna(row.paper_mean):
        text += f" ({row.paper_mean:.1f})"
    return text


def gain_cell(row):
    """Bold if the interval leaves out zero, with a dagger if the widened interval does too."""
    gain = f"{row.gain:+.1f}"
    if row.low * row.high > 0:
        gain = f"**{gain}**"
    dagger = " †" if row.wide_low * row.wide_high > 0 else ""
    return f"{gain} ± {row.high - row.gain:.1f}{dagger}"


def print_tables(result):
    print(f"## {result['title']}\n")
    means = pd.DataFrame(result["table"])
    print(markdown(means, [mean_cell(row) for row in means.itertuples()], "method"))
    gains = pd.DataFrame(result["gains"]).astype({"wide_low": float, "wide_high": float})
    for method, rows in gains.groupby("method", sort=False):
        print(f"Gains of {method}:\n")
        print(markdown(rows, [gain_cell(row) for row in rows.itertuples()], "rival"))


def plot_means(axes, result):
    """Additive whiteout and its rivals, in the settings that the paper has."""
    table = pd.DataFrame(result["table"]).dropna(subset="mean")
    published = table.dropna(subset="paper_mean").setting
    table = table[table.setting.isin(published)]
    table = table.replace({"method": {"additive whiteout": "whiteout"}})
    for place, method in enumerate(["whiteout", *RIVALS]):
        rows = table[table.method == method]
        across = [column + (place - 2.5) / 10 for column in range(len(rows))]
        axes.errorbar(across, rows["mean"], rows.se, fmt=MARKERS[place], ms=4, label=method)
    axes.set_xticks(range(len(rows)), rows.setting.str.removeprefix("sigma "), size=7)
    axes.set_title(result["title"], size=10)
    axes.spines[["top", "right"]].set_visible(False)


def draw_figure(results):
    figure = Figure((9, 3.3), layout="constrained")
    (row_of_axes,) = figure.subplots(1, len(results), squeeze=False)
    for axes, result in zip(row_of_axes, results, strict=True):
        plot_means(axes, result)
    figure.axes[0].set_ylabel("test accuracy, %")
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=6, frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--figure", help="where to save a plot of the means")
    args = parser.parse_args()
    results = [json.loads((folder / "result.json").read_text()) for folder in args.folders]
    for result in results:
        print_tables(result)
    if args.figure:
        draw_figure(results).savefig(args.figure, dpi=110)


if __name__ == "__main__":
    main()
