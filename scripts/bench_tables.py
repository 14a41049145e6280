"""The default recipe on the suite of 18 small tables, beside the peers' recorded accuracies.

    python scripts/bench_tables.py TABLES_DIR [--methods NAME ...] [--only TEXT ...] [--out FILE]

Each table has three fixed folds. "whiteout" is `WhiteoutClassifierCV()`, and the seconds are those
of its warm fits. The other methods are the ablation: the same recipe with one thing changed. With
--out, it resumes.
"""

import argparse
import dataclasses
import time
from pathlib import Path

import numpy as np
import pandas as pd

import whiteout_jax as wj
from whiteout_jax import estimators
from whiteout_jax.study import assessment, compare


class Restricted(wj.Recipe):
    """The recipe, with only those of its candidates that `keeps` accepts."""

    def __init__(self, keeps):
        super().__init__()
        object.__setattr__(self, "keeps", keeps)

    def candidates(self, *shape):
        return [candidate for candidate in super().candidates(*shape) if self.keeps(candidate)]


ESTIMATORS = {"whiteout": estimators.WhiteoutClassifierCV, "untuned": estimators.WhiteoutClassifier}
ABLATIONS = {
    **{name: (name, wj.Recipe()) for name in compare.RIVALS},
    "no pilot": ("whiteout", Restricted(lambda candidate: not candidate.pilot)),
    "pilot, one round": ("whiteout", dataclasses.replace(wj.Recipe(), rounds=1)),
    "no ramps": ("whiteout", Restricted(lambda candidate: candidate.encoding == "standard")),
    "compare's recipe": ("whiteout", compare.RECIPE),
}


def run(method, x, y, fold):
    """The mean accuracy over the folds, and the seconds of a fit."""
    if method in ABLATIONS:
        # Rows are kept as they are, so that the fixed folds apply.
        problem = wj.Problem.from_arrays(x, y, task="classification")
        every = np.arange(len(y))
        problem = dataclasses.replace(problem, x=x, y=y, weight=np.ones(len(y)), units=every)
        splits = [(every[fold != k], every[fold == k]) for k in range(3)]
        name, recipe = ABLATIONS[method]
        return assessment.assess(problem, name, splits, recipe).accuracy.mean(), np.nan
    accuracies, seconds = [], []
    for k in range(3):
        began = time.perf_counter()
        model = ESTIMATORS[method]().fit(x[fold != k], y[fold != k])
        seconds.append(time.perf_counter() - began)
        accuracies.append(model.score(x[fold == k], y[fold == k]))
    return np.mean(accuracies), np.median(seconds)  # Only the first fit compiles.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument(
        "--methods", nargs="+", default=["whiteout"], choices=[*ESTIMATORS, *ABLATIONS]
    )
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the tables' names")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    resumes = args.out and args.out.exists()
    rows = pd.read_csv(args.out).to_dict("records") if resumes else []
    for method in args.methods:
        for path in sorted(args.tables.glob("*-*.csv.gz")):
            name = path.name.removesuffix(".csv.gz")
            done = any((row["method"], row["table"]) == (method, name) for row in rows)
            if done or not any(part in name for part in args.only):
                continue
            frame = pd.read_csv(path)
            fold, y = frame.pop("fold").to_numpy(), pd.factorize(frame.pop("label"), sort=True)[0]
            accuracy, seconds = run(method, frame.to_numpy(float), y, fold)
            rows.append({"method": method, "table": name, "accuracy": 100 * accuracy, "s": seconds})
            print(f"{method}, {name}: {100 * accuracy:.1f}% in {seconds:.1f} s", flush=True)
            if args.out:
                pd.DataFrame(rows).to_csv(args.out, index=False)
    results = pd.DataFrame(rows)
    ours = results.pivot_table("accuracy", "table", "method", sort=False)
    table = ours.join(pd.read_csv(args.tables / "peers.csv", index_col="table").add_prefix("peer "))
    families = table.groupby(lambda name: name.split("-")[0]).mean()
    families.loc["mean"] = families.mean(skipna=False)
    seconds = results[results.method == "whiteout"].set_index("table").s
    print(table.assign(seconds=seconds).round(1).to_string(), families.T.round(1), sep="\n\n")


if __name__ == "__main__":
    main()
