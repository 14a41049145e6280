"""Whole-process times of the commands, with an empty compilation cache.

python scripts/bench_commands.py DATA_DIR [tune] [scaling] [compare]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import whiteout_jax as wj

WHITEOUT = Path(sys.executable).with_name("whiteout")
# The same network, epochs, folds and number of settings. It fits no linear model.
PEER = """
import sys, numpy as np, pandas as pd
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
path, hidden, epochs, folds, settings = sys.argv[1], *map(int, sys.argv[2:])
x = pd.read_csv(path)
y, groups = x.pop("class"), x.pop("subject")
network = MLPClassifier((hidden,), max_iter=epochs, n_iter_no_change=epochs, activation="tanh")
grid = {"mlpclassifier__alpha": np.geomspace(1e-4, 10, settings)}
pipeline = make_pipeline(StandardScaler(), network)
search = GridSearchCV(pipeline, grid, cv=StratifiedGroupKFold(folds), n_jobs=-1)
search.fit(x, y, groups=groups)
"""


def run(label, *command):
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": cache, "PYTHONWARNINGS": "ignore"}
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    print(
        f"{label:<28} {time.perf_counter() - began:6.1f} s {usage.ru_maxrss / 1024:6.0f} MiB",
        flush=True,
    )


def main(data_dir, *parts):
    parts, lsvt = parts or ("tune", "scaling", "compare"), Path(data_dir) / "lsvt" / "lsvt.csv"
    columns, recipe = ("--target", "class", "--groups", "subject"), wj.Recipe()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        if "tune" in parts:
            run("tune", WHITEOUT, "tune", lsvt, *columns, "--out", out / "tune")
            settings = len(json.loads((out / "tune" / "result.json").read_text())["settings"])
            sizes = (recipe.hidden, recipe.epochs, recipe.folds, settings)
            run(f"GridSearchCV, {settings} settings", sys.executable, "-c", PEER, lsvt, *sizes)
            run("predict", WHITEOUT, "predict", out / "tune", lsvt)
            run("tune, sample data", WHITEOUT, "tune", "--out", out / "sample")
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
