"""The default recipe beside tuned scikit-learn models, under the same outer folds.

    python scripts/bench_recipe.py [NAME ...] [--data-dir DIR] [--repeats N] [--out DIR]

By default it runs the five test data sets of `small_data.py`. It resumes from --out.
Every peer gets the recipe's preprocessing, and tunes itself by 5-fold cross-validation.
"""

import argparse
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import small_data
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

import whiteout_jax as wj
from whiteout_jax.study.assessment import assess
from whiteout_jax.study.compare import outer_splits


def peers(problem):
    inputs = problem.x.shape[1]
    folds = (StratifiedKFold if problem.classes else KFold)(5, shuffle=True, random_state=0)

    def tuned(model, **grid):
        return GridSearchCV(model, grid, cv=folds, n_jobs=-1)

    if not problem.classes:
        pls = tuned(PLSRegression(), n_components=range(1, min(inputs, 20) + 1))
        return {"RidgeCV": RidgeCV(np.logspace(-3, 5, 33)), "PLS": pls}
    return {
        "MLP": tuned(MLPClassifier(random_state=0), alpha=np.logspace(-3, 1, 5)),
        "SVC": tuned(SVC(), C=np.logspace(-1, 3, 5), gamma=np.logspace(-2, 1, 7) / inputs),
        "logistic": tuned(LogisticRegression(max_iter=1000), C=np.logspace(-3, 3, 13)),
        "forest": RandomForestClassifier(500, n_jobs=-1, random_state=0),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=small_data.TEST)
    parser.add_argument("--data-dir")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/recipe"))
    args = parser.parse_args()
    os.environ["PYTHONWARNINGS"] = "ignore"  # The peers' workers warn about convergence.
    warnings.simplefilter("ignore")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        task = "regression" if name in small_data.REGRESSION else "classification"
        problem = wj.Problem.from_arrays(*small_data.load(name, args.data_dir), task=task)
        splits, means = outer_splits(problem, 5, args.repeats, seed=0), {}
        for label, method in {"whiteout": "whiteout", **peers(problem)}.items():
            path = args.out / f"{name}-{label}-{args.repeats}.csv"
            if not path.exists():
                assess(problem, method, splits, wj.Recipe()).to_csv(path)
            scores = pd.read_csv(path)["accuracy" if problem.classes else "r2"]
            means[label] = f"{100 * scores.mean():.1f}"
        print(name, problem.x.shape, means, flush=True)


if __name__ == "__main__":
    main()
