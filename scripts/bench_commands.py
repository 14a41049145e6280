"""Whole-process times of the commands, with an empty compilation cache.

    python scripts/bench_commands.py DATA_DIR [tune] [scaling] [compare]

"tune" runs the command and its peer in turn, and prints the ratio of their median times. It also
times the command with a filled cache, and a process that only imports the libraries that it uses.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import whiteout_jax as wj

WHITEOUT = Path(sys.executable).with_name("whiteout")
REPEATS = 3
IMPORTS = "import pandas, pyarrow, optax, flax.nnx, sklearn.model_selection, matplotlib.figure"
# The same hidden units, epochs of Adam, folds and number of settings, on both cores. That is
# 31 x 4 + 1 = 125 fits. `tune` does about 170: it also refits an ensemble, and scores its best
# setting on fewer features. But a fifth of its settings are linear, and it reads 128 principal
# axes in float32, where the peer reads 312 columns in float64. The peer writes no report.
PEER = """
import sys, numpy as np, pandas as pd
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
path, hidden, epochs, folds, settings = sys.argv[1], *map(int, sys.argv[2:])
x = pd.read_csv(path)
y, groups = x.pop("class"), x.pop("subject")
network = MLPClassifier((hidden,), max_iter=epochs, n_iter_no_change=epochs)
grid = {"mlpclassifier__alpha": np.geomspace(1e-4, 10, settings)}
pipeline = make_pipeline(StandardScaler(), network)
search = GridSearchCV(pipeline, grid, cv=StratifiedGroupKFold(folds), n_jobs=-1)
search.fit(x, y, groups=groups)
"""


def run(label, *command, cache=None):
    """Prints and returns the seconds of a process. By default its compilation cache is empty."""
    with tempfile.TemporaryDirectory() as empty:
        settings = {"JAX_COMPILATION_CACHE_DIR": str(cache or empty), "PYTHONWARNINGS": "ignore"}
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    assert status == 0, command
    cpu, memory = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"{label:<28} {seconds:6.1f} s {cpu:6.1f} s of CPU {memory:6.0f} MiB", flush=True)
    return seconds


def tune_against_its_peer(lsvt, columns, out):
    tune, recipe = (WHITEOUT, "tune", lsvt, *columns, "--out"), wj.Recipe()
    ours, theirs = [], []
    for repeat in range(REPEATS):
        folder = out / f"tune-{repeat}"
        ours.append(run("tune", *tune, folder, cache=out / f"cache-{repeat}"))
        settings = len(json.loads((folder / "result.json").read_text())["settings"])
        peer = (sys.executable, "-c", PEER, lsvt, recipe.hidden, recipe.epochs, recipe.folds)
        theirs.append(run(f"GridSearchCV, {settings} settings", *peer, settings))
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    print(f"Medians: {ours:.1f} s against {theirs:.1f} s, or {ours / theirs:.2f}x")
    run("tune, with a filled cache", *tune, out / "again", cache=out / "cache-0")
    run("the libraries' imports alone", sys.executable, "-c", IMPORTS)
    run("predict", WHITEOUT, "predict", folder, lsvt)
    run("tune, sample data", WHITEOUT, "tune", "--out", out / "sample")


def main(data_dir, *parts):
    parts, lsvt = parts or ("tune", "scaling", "compare"), Path(data_dir) / "lsvt" / "lsvt.csv"
    columns = ("--target", "class", "--groups", "subject")
    compileall.compile_dir(Path(wj.__file__).parent, quiet=1)  # As installing a wheel does.
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        if "tune" in parts:
            tune_against_its_peer(lsvt, columns, out)
        if "scaling" in parts:
            frame, rng = pd.read_csv(lsvt), np.random.default_rng(0)
            labels = frame[["class", "subject"]]
            features = frame.drop(columns=labels.columns)
            copies = [features * rng.normal(1, 0.05, features.shape) for _ in range(10)]
            tables = {
                "rows": pd.concat([pd.concat([copy, labels], axis=1) for copy in copies]),
                "columns": pd.concat(
                    [*(c.add_suffix(f" {i}") for i, c in enumerate(copies)), labels], axis=1
                ),
            }
            for name, table in tables.items():
                table.to_csv(path := out / f"{name}.csv", index=False)
                run(f"tune, 10 x the {name}", WHITEOUT, "tune", path, *columns, "--out", out / name)
                run(f"predict, 10 x the {name}", WHITEOUT, "predict", out / name, path)
        if "compare" in parts:
            run("compare", WHITEOUT, "compare", lsvt, *columns, "--out", out / "compare")
            print(json.loads((out / "compare" / "result.json").read_text())["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
