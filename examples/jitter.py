"""Input noise as a scaling of the units, and as weight decay: python examples/jitter.py [FIGURE]"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import whiteout_jax as wj


def root_mean_square(values):
    return np.sqrt(np.mean(values**2))


def surfaces(row, samples):
    """Plots a network's output without noise, its mean under jitter, and the formula for that."""
    model = wj.MLP(
        (2, 3, 1),
        activation=wj.theory.gaussian_cdf,
        noise={0: wj.Jitter(0.3)},
        kernel_init=nnx.initializers.normal(6.0),
        rngs=nnx.Rngs(2),
    )
    plain = wj.unconvert(model)
    side = np.linspace(-1, 1, 64)
    points = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
    sampled, spread = wj.predict_with_noise(model, jnp.asarray(points), key=0, samples=samples)
    scaled = wj.theory.shrunken(model)(points)
    responses = {"no noise": plain(points), "mean of samples": sampled, "scaled units": scaled}
    levels = np.linspace(responses["no noise"].min(), responses["no noise"].max(), 15)
    for axes, (title, response) in zip(row, responses.items(), strict=True):
        axes.contourf(side, side, response.reshape(64, 64), levels, cmap="RdBu", extend="both")
        axes.set(title=title, xticks=[], yticks=[])
    gap = root_mean_square(sampled - scaled)
    floor = root_mean_square(spread / samples**0.5)
    print(f"The two responses differ by {gap:.4f} RMS, where sampling alone gives {floor:.4f}")


def histograms(row, epochs):
    """Plots each layer's weights after long training on 31 points, without jitter and with it."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (31, 2))
    y = (np.hypot(*x.T) + 0.15 * rng.normal(size=31) > 0.8).astype(int)

    def build(noise, rngs):
        return wj.MLP((2, 50, 10, 1), activation=jax.nn.tanh, noise={0: noise}, rngs=rngs)

    result = wj.sweep(
        build,
        wj.grid(wj.Jitter, sigma=[0.0, 0.15]),
        x,
        y,
        validation=(x, y),
        optimizer=optax.adam(0.003),
        epochs=epochs,
        key=0,
        keep_models=True,
    )
    for index, label in enumerate(("overtrained", "jitter 0.15")):
        kernels = [np.ravel(layer.kernel) for layer in result.model(index).layers]
        print(f"{label}: SD of each layer's weights", [f"{k.std():.2f}" for k in kernels])
        for number, (axes, kernel) in enumerate(zip(row, kernels, strict=True), 1):
            axes.hist(kernel, 21, range=(-3, 3), histtype="step", label=label)
            axes.set_title(f"weights of layer {number}")
    row[0].legend(frameon=False, fontsize=7, loc="upper left")


def main(path="jitter.png", samples=2000, epochs=5000):
    figure = Figure((8, 5), layout="tight")
    top, bottom = figure.subplots(2, 3)
    surfaces(top, samples)
    histograms(bottom, epochs)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
