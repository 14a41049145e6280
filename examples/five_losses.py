"""How the five losses meet, and when fits converge: python examples/five_losses.py [FIGURE]"""

import sys

import jax
import numpy as np
from flax import nnx
from matplotlib.figure import Figure

import whiteout_jax as wj

NOISE = wj.Whiteout(0.4, 0.4)
TRUTH = np.array([1.0, -0.5, 0.25, 0.0, 0.0])


def sample(key, rows):
    draws = jax.random.normal(key, (rows, 6))
    x, error = draws[:, :5], draws[:, 5:]
    return x, x @ TRUTH[:, None] + 0.5 * error


def gaps(sizes, seeds):
    """The RMS gaps between pairs of losses at frozen weights, for each `(rows, draws)`."""
    model = wj.MLP((5, 8, 1), activation=jax.nn.relu, noise=NOISE, rngs=nnx.Rngs(0))
    most_rows = max(rows for rows, _ in sizes)
    population = sample(jax.random.key(1), 150 * most_rows)
    # The population's losses are the same in every trial, so they are computed once.
    limits = wj.theory.five_losses(model, *population, population=population, key=2)

    def trial(size, key):
        rows, draws = size
        data = sample(jax.random.fold_in(key, 0), rows)
        losses = wj.theory.five_losses(model, *data, population=data, key=key, k=draws)
        return {
            "pelf - nm-pelf": losses.pelf - losses.nm_pelf,
            "nm-pelf - fm-pelf": losses.nm_pelf - limits.fm_pelf,
            "elf - ilf": losses.elf - limits.ilf,
        }

    found = wj.map_trials(trial, sizes, seeds=seeds, key=0)
    return {name: np.sqrt((gap**2).mean("seed").values) for name, gap in found.items()}


def weight_errors(sizes):
    """How far a linear fit is from the true weights, for each number of rows."""
    errors = {"fixed noise": [], "noise x n^-1/2": []}
    for rows in sizes:
        x, y = sample(jax.random.key(rows), rows)
        noises = [NOISE, wj.theory.vanishing(NOISE, rows)]
        fits = wj.fit_glm(x, y[:, 0], noises, family="gaussian")
        for name, coefficients in zip(errors, fits.coef, strict=True):
            errors[name].append(np.linalg.norm(coefficients - TRUTH))
    return errors


def main(path="five_losses.png", counts=(4, 16, 64, 256), seeds=200):
    rows = [25 * count for count in counts]
    by_draws = gaps([(100, k) for k in counts], seeds)
    by_rows = gaps([(n, 1) for n in rows], seeds)
    panels = [
        ("draws k, at n = 100", "RMS gap", counts, {"pelf - nm-pelf": by_draws["pelf - nm-pelf"]}),
        ("rows n, at k = 1", "RMS gap", rows, by_rows),
        ("rows n", "error of a linear fit's weights", rows, weight_errors(rows)),
    ]
    figure = Figure((9, 3), layout="tight")
    for axes, (xlabel, ylabel, sizes, curves) in zip(figure.subplots(1, 3), panels, strict=True):
        for name, values in curves.items():
            slope = np.polyfit(np.log(sizes), np.log(values), 1)[0]
            axes.loglog(sizes, values, "o-", label=f"{name} ({slope:.2f})")
            print(f"{name} against {xlabel}: slope {slope:.2f}, ending at {values[-1]:.3f}")
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.legend(frameon=False, fontsize=7, loc="lower left")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
