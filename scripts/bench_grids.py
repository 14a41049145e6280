"""Seconds to make a grid of 86,000 settings, and then to use every setting once.

python scripts/bench_grids.py
"""

import time

import numpy as np

import whiteout_jax as wj

AXES = {"sigma2": np.geomspace(1e-3, 1, 100), "lam": range(43), "gamma": np.linspace(0, 1.9, 20)}


class Bounded(wj.Whiteout):
    def validate(self):
        super().validate()
        if self.sigma2 + self.lam > 100:
            raise ValueError("The two strengths are too large together.")


CASES = {
    "grid, three axes": lambda: wj.grid(wj.Whiteout, **AXES),
    "grid, one axis": lambda: wj.grid(wj.Whiteout, sigma2=np.geomspace(1e-3, 1, 86_000)),
    "grid of dicts": lambda: wj.grid(dict, noise=wj.grid(wj.Whiteout, **AXES), rate=[0.1]),
    "random_grid": lambda: wj.random_grid(
        wj.Whiteout, 86_000, key=0, sigma2=(1e-3, 1), lam=(1e-3, 1), gamma=[0.5, 1.0]
    ),
    "grid of a lambda": lambda: wj.grid(lambda **fields: wj.Whiteout(**fields), **AXES),
    "grid of a noise with its own validate": lambda: wj.grid(Bounded, **AXES),
}


def main():
    wj.random_grid(wj.Whiteout, 1, key=0)  # Starts JAX.
    for name, make in CASES.items():
        began = time.process_time()
        grid = make()
        made = time.process_time()
        list(grid)
        print(f"{name}: {made - began:.3f} to make, {time.process_time() - made:.3f} to use")


if __name__ == "__main__":
    main()
