"""Section VI's training-loss traces, on LSVT: python examples/loss_traces.py [FOLDER [FIGURE]]

The noises are those of Table III at σ = 0.4.
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import whiteout_jax as wj

NOISES = {
    "dropout": wj.Dropout(8 / 33),
    "shakeout": wj.Shakeout(4 / 29, c=0.5),
    "multiplicative whiteout": wj.Whiteout(0.16, 0.16, mode="multiplicative"),
    "additive whiteout": wj.Whiteout(0.16, 0.16),
}


def main(folder=None, path="loss_traces.png", epochs=10_000, seeds=5, noises=NOISES):
    data = wj.load_lsvt(folder)
    x = (data.x - data.x.mean(0)) / data.x.std(0)
    network = {"activation": jax.nn.sigmoid, "kernel_init": nnx.initializers.normal(1.0)}
    figure = Figure((9, 2.6), layout="tight")
    row = figure.subplots(1, len(noises), sharey=True, squeeze=False)[0]
    for axes, (name, noise) in zip(row, noises.items(), strict=True):
        traces = []
        for seed in range(seeds):
            model = wj.MLP((310, 9, 6, 2), noise={0: noise}, rngs=nnx.Rngs(seed), **network)
            run = wj.fit(model, x, data.y, optimizer=optax.sgd(0.15, 0.15), epochs=epochs, key=seed)
            traces.append(run.history["loss"])
        axes.plot(traces[0], linewidth=0.3)
        axes.set(title=name, xlabel="epoch")
        # A difference between neighbouring epochs has no trend, and twice the variance of one.
        second_halves = np.array(traces)[:, epochs // 2 :]
        jumps = np.diff(second_halves).std(1) / 2**0.5
        print(f"{name}: fluctuation {jumps.mean():.4f} ± {jumps.std() / seeds**0.5:.4f}")
    row[0].set_ylabel("training loss")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
