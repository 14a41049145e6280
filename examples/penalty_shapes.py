"""What a weight costs at each γ: python examples/penalty_shapes.py [FIGURE]

Lines are Corollary 1's penalty for a linear model. Dots are the rise in its loss under the
paper's own algorithm.
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import whiteout_jax as wj


def main(path="penalty_shapes.png", draws=200_000):
    figure = Figure((8, 3), layout="tight")
    line, dots = np.linspace(-2, 2, 401), np.linspace(-2, 2, 9)  # Values of the weight.
    worst = 0.0
    for axes, lam in zip(figure.subplots(1, 2, sharey=True), (0.0, 0.3), strict=True):
        for gamma in (0.0, 0.5, 1.0, 1.5, 1.9):
            noise = wj.Whiteout(sigma2=1.0, lam=lam, gamma=gamma)
            noisy = wj.PerConnection(noise)(jax.random.key(0), np.ones((draws, 1)), dots[None])
            simulated = np.mean((noisy - dots) ** 2, 0) / 2
            (curve,) = axes.plot(line, noise.phi(line) / 2, label=f"γ = {gamma:g}")
            axes.plot(dots, simulated, ".", color=curve.get_color())
            worst = max(worst, np.abs(simulated - noise.phi(dots) / 2).max())
        axes.set(title=f"σ² = 1, λ = {lam:g}", xlabel="weight")
    figure.axes[0].set_ylabel("penalty")
    figure.axes[0].legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=100)
    print(f"Largest gap between the simulation and the formula: {worst:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
