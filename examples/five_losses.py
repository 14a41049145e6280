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
    x, error = jax.numpy.split(jax.random.normal(key, (rows, 6)), [5], 1)
    return x, x @ TRUTH[:, None] + 0.5 * error


def gaps(sizes, seeds):
    """The RMS gaps between pairs of losses at frozen weights, for each `(n, k)`."""
    model = wj.MLP((5, 8, 1), activation=jax.nn.relu, noise=NOISE, rngs=nnx.Rngs(0))
    population = sample(jax.random.key(1), 150 * max(n for n, _ in sizes))
    whole = wj.theory.five_losses(model, *population, population=population, key=jax.random.key(2))

    def trial(size, key):
        rows = sample(jax.random.fold_in(key, 0), size[0])
        at = wj.theory.five_losses(model, *rows, population=rows, key=key, k=size[1])
        return {
            "pelf - nm-pelf": at.pelf - at.nm_pelf,
            "nm-pelf - fm-pelf": at.nm_pelf - whole.fm_pelf,
            "elf - ilf": at.elf - whole.ilf,
        }

    found = wj.map_trials(trial, sizes, seeds=seeds, key=0)
    return {name: (gap**2).mean("seed").values ** 0.5 for name, gap in found.items()}


def weight_errors(sizes):
    errors = []
    for n in sizes:
        x, y = sample(jax.random.key(n), n)
        fits = wj.fit_glm(x, y[:, 0], [NOISE, wj.theory.vanishing(NOISE, n)], family="gaussian")
        errors.append(np.linalg.norm(fits.coef - TRUTH, axis=1))
    return dict(zip(("fixed noise", "noise x n^-1/2"), np.transpose(errors), strict=True))


def main(path="five_losses.png", counts=(4, 16, 64, 256), seeds=200):
    rows = [25 * count for count in counts]
    by_draws = {"pelf - nm-pelf": gaps([(100, k) for k in counts], seeds)["pelf - nm-pelf"]}
    panels = [
        ("draws k, at n = 100", "RMS gap", counts, by_draws),
        ("rows n, at k = 1", "RMS gap", rows, gaps([(n, 1) for n in rows], seeds)),
        ("rows n", "error of a linear fit's weights", rows, weight_errors(rows)),
    ]
    figure = Figure((9, 3), layout="tight")
    for axes, (across, up, sizes, curves) in zip(figure.subplots(1, 3), panels, strict=True):
        for name, values in curves.items():
            slope = np.polyfit(np.log(sizes), np.log(values), 1)[0]
            axes.loglog(sizes, values, "o-", label=f"{name} ({slope:.2f})")
            print(f"{name} against {across}: slope {slope:.2f}, ending at {values[-1]:.3f}")
        axes.set(xlabel=across, ylabel=up)
        axes.legend(frameon=False, fontsize=7, loc="lower left")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
