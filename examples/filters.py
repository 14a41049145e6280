"""An RBM and an auto-encoder on MNIST digits, with and without whiteout, and their filters.

python examples/filters.py [FOLDER [FIGURE]]
"""

import sys

import numpy as np
import optax
from matplotlib.figure import Figure

import whiteout_jax as wj


def main(folder=None, path="filters.png", rows=5000, epochs=30):
    images = wj.load_mnist(folder).x[: rows + 500].reshape(-1, 784).round()
    x, held_out = images[:rows], images[rows:]
    grid = wj.grid(wj.Whiteout, sigma2=[0.0, 0.3])
    options = {
        "optimizer": optax.adam(0.005),
        "epochs": epochs,
        "batch_size": 100,
        "key": 0,
        "keep_models": True,
    }
    rbms = wj.sweep(
        lambda noise, rngs: wj.RBM(784, 64, noise=noise, rngs=rngs),
        grid, x, validation=(held_out,), objective=wj.ContrastiveDivergence(), **options,
    )  # fmt: skip
    encoders = wj.sweep(
        lambda noise, rngs: wj.AutoEncoder(784, 64, input_noise=noise, rngs=rngs),
        grid, x, x, validation=(held_out, held_out), loss="squared_error", **options,
    )  # fmt: skip
    figure = Figure((8, 4.4), layout="tight")
    for row, name, result in zip(
        figure.subplots(2, 2), ("RBM", "Auto-encoder"), (rbms, encoders), strict=True
    ):
        for index, axes in enumerate(row):
            model = result.model(index)
            kernel = np.asarray((model.weights if name == "RBM" else model.encoder)[...])
            tiles = (kernel / np.abs(kernel).max(0)).T[:18].reshape(3, 6, 28, 28)
            axes.imshow(tiles.transpose(0, 2, 1, 3).reshape(84, 168), cmap="RdBu", vmin=-1, vmax=1)
            axes.set(title=f"{name}, σ² = {grid[index].sigma2:g}", xticks=[], yticks=[])
            small = np.mean(np.abs(kernel) < 0.02)
            print(
                f"{axes.get_title()}: held-out loss {result.scores[index].item():.4f},",
                f"{small:.0%} of weights under 0.02",
            )
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
