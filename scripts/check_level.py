"""How often `compare` names a winner on tables whose labels are shuffled.

    python scripts/check_level.py [TABLES]

The tables are laid end to end, so that each method runs as one sweep. Each keeps its own splits,
and its scores go through the same functions as in `compare`. The network is a small one.
"""

import dataclasses
import sys

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer

import whiteout_jax as wj
from whiteout_jax.study import verdict
from whiteout_jax.study.compare import RECIPE, RIVALS, assess, outer_splits

ROWS, LEVEL = 40, 0.05


def main(count=100):
    rng, data = np.random.default_rng(0), load_breast_cancer()
    tables = []
    for _ in range(int(count)):
        rows = rng.choice(len(data.target), ROWS, replace=False)
        x, y = data.data[rows, :16], rng.permutation(data.target[rows])
        tables.append(wj.Problem.from_arrays(x, y, task="classification"))
    splits = [outer_splits(table, 5, 2, seed) for seed, table in enumerate(tables)]
    joined = {
        name: np.concatenate([getattr(t, name) for t in tables]) for name in ("x", "y", "weight")
    }
    every = dataclasses.replace(tables[0], **joined, units=np.arange(ROWS * len(tables)))
    shifted = [(a + ROWS * i, b + ROWS * i) for i, own in enumerate(splits) for a, b in own]
    recipe = dataclasses.replace(RECIPE, hidden=16, epochs=50, folds=3, variants=1)
    scores = pd.DataFrame(
        {m: assess(every, m, shifted, recipe).accuracy for m in ("whiteout", *RIVALS)}
    )
    baselines = (
        assess(t, verdict.BASELINE, own, recipe) for t, own in zip(tables, splits, strict=True)
    )
    scores[verdict.BASELINE] = pd.concat(baselines).accuracy.to_numpy()
    outcomes = [
        verdict.conclude(part, "accuracy", 0.25, LEVEL)
        for _, part in scores.groupby(scores.index // 10)
    ]
    print(scores.mean().round(3).to_string())
    print("Reported chance:", sum("better than chance" in words for words, *_ in outcomes))
    print("Named a winner:", sum(winner is not None for _, winner, _ in outcomes))
    print("Any reliable difference:", sum((gains.p < LEVEL).any() for *_, gains in outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
