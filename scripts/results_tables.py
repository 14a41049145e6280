"""The tables and figures of docs/results.md, from the folders that `whiteout run` wrote.

python scripts/results_tables.py FOLDER ... [--figure PATH]
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

RIVALS = ["none", "dropout", "shakeout", "weight decay", "linear"]


def markdown(cells):
    rows = [["", *cells.columns], ["---"] * (cells.shape[1] + 1), *cells.itertuples()]
    return "\n".join("| " + " | ".join(row) + " |" for row in rows) + "\n"


def spread(frame, cells, across):
    return frame.assign(cell=cells).pivot_table("cell", "setting", across, "first", sort=False)


def tables(result):
    table, gains = (
        pd.DataFrame(result["table"]),
        pd.DataFrame(result["gains"]).astype({"wide_low": float, "wide_high": float}),
    )
    cells = [
        f"{row.mean:.1f} ± {row.se:.1f}"
        + (f" ({row.paper_mean:.1f})" if pd.notna(row.paper_mean) else "")
        for row in table.itertuples()
    ]
    yield markdown(spread(table, cells, "method"))
    for method, rows in gains.groupby("method", sort=False):
        cells = []
        for row in rows.itertuples():
            mark = "**" * (row.low * row.high > 0)
            text = f"{mark}{row.gain:+.1f}{mark} ± {row.high - row.gain:.1f}"
            cells.append(text + " †" * (row.wide_low * row.wide_high > 0))
        yield f"Gains of {method}:\n\n" + markdown(spread(rows, cells, "rival"))


def figure(results):
    figure = Figure((9, 3.3), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results)), results, strict=True):
        table = pd.DataFrame(result["table"]).dropna(subset="mean")
        table = table[table.setting.isin(table.dropna(subset="paper_mean").setting)]
        whiteout = "whiteout" if "whiteout" in set(table.method) else "additive whiteout"
        for place, method in enumerate([whiteout, *RIVALS]):
            rows = table[table.method == method]
            across = [i + (place - 2.5) / 10 for i in range(len(rows))]
            label = "whiteout" if method == whiteout else method
            axes.errorbar(across, rows["mean"], rows.se, fmt="oxs^vD"[place], ms=4, label=label)
        axes.set_xticks(range(len(rows)), rows.setting.str.removeprefix("sigma "), size=7)
        axes.set_title(result["title"], size=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("test accuracy, %")
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=6, frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--figure")
    args = parser.parse_args()
    results = [json.loads((folder / "result.json").read_text()) for folder in args.folders]
    for result in results:
        print(f"## {result['title']}\n", *tables(result), sep="\n")
    if args.figure:
        figure(results).savefig(args.figure, dpi=110)


if __name__ == "__main__":
    main()
