"""An RBM and an auto-encoder on MNIST digits, with and without whiteout, and their filters.

python examples/filters.py [FOLDER [FIGURE]]
"""

import sys

import numpy as np
import optax
from matplotlib.figure import Figure

import whiteout_jax as wj


def build_rbm(noise, rngs):
    return wj.RBM(784, 64, noise=noise, rngs=rngs)


def build_autoencoder(noise, rngs):
    return wj.AutoEncoder(784, 64, input_noise=noise, rngs=rngs)


def mosaic(kernel):
    """The first 18 units' weights as one image of 3 x 6 tiles, each scaled to [-1, 1]."""
    scaled = kernel / np.abs(kernel).max(0)
    tiles = scaled.T[:18].reshape(3, 6, 28, 28)
    return tiles.transpose(0, 2, 1, 3).reshape(3 * 28, 6 * 28)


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
    results = {}
    results["RBM"] = wj.sweep(
        build_rbm, grid, x, validation=(held_out,), objective=wj.ContrastiveDivergence(), **options
    )
    results["Auto-encoder"] = wj.sweep(
        build_autoencoder,
        grid,
        x,
        x,
        validation=(held_out, held_out),
        loss="squared_error",
        **options,
    )

    figure = Figure((8, 4.4), layout="tight")
    for row, (name, result) in zip(figure.subplots(2, 2), results.items(), strict=True):
        for index, axes in enumerate(row):
            model = result.model(index)
            weights = model.weights if name == "RBM" else model.encoder
            kernel = np.asarray(weights[...])
            title = f"{name}, σ² = {grid[index].sigma2:g}"
            axes.imshow(mosaic(kernel), cmap="RdBu", vmin=-1, vmax=1)
            axes.set(title=title, xticks=[], yticks=[])
            loss = result.scores[index].item()
            small = np.mean(np.abs(kernel) < 0.02)
            print(f"{title}: held-out loss {loss:.4f}, {small:.0%} of weights under 0.02")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
