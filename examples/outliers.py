"""Does multiplicative noise resist outliers (Section II-C)? python examples/outliers.py [FIGURE]

In 10 of 50 inputs, one value in twenty is corrupted by a normal of a growing size, in training and
in testing. Each mode's strength is chosen on rows of its own.
"""

import sys

import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from scipy import stats

import whiteout_jax as wj

MODES, STRENGTHS, WILD = ["additive", "multiplicative"], [0.05, 0.15, 0.4, 1.2, 3.0], 10
TRAIN, CHOOSE, TEST = 100, 500, 2000


def build(noise, rngs):
    return wj.MLP((50, 10, 5), activation=jax.nn.sigmoid, noise={0: noise}, rngs=rngs)


def measure(size, repetitions, epochs):
    """By mode and repetition: the test accuracy, and the corrupted inputs' relative weights."""
    teacher, rng = wj.make_teacher((50, 10, 5), seed=0), np.random.default_rng(0)
    samples = [teacher.sample(TRAIN + CHOOSE + TEST, seed) for seed in range(repetitions)]
    x, y = map(np.stack, zip(*samples, strict=True))
    shape = x[..., :WILD].shape
    x[..., :WILD] += size * rng.normal(size=shape) * (rng.random(shape) < 0.05)
    result = wj.sweep(
        build, wj.grid(lambda mode, s: wj.Whiteout(s, s, mode=mode), mode=MODES, s=STRENGTHS),
        x[:, :TRAIN], y[:, :TRAIN], validation=(x[:, TRAIN:], y[:, TRAIN:]), stacked=True,
        optimizer=optax.sgd(0.2, momentum=0.5), epochs=epochs, key=0,
        keep_models=True, keep_predictions=True,
    )  # fmt: skip
    found = np.empty((2, len(MODES), repetitions))
    for mode, number in np.ndindex(len(MODES), repetitions):
        among = np.arange(len(STRENGTHS)) + mode * len(STRENGTHS)
        right = result.predictions(dataset=number).argmax(-1) == y[number, TRAIN:]
        best = among[right[among, :CHOOSE].mean(1).argmax()]
        sizes = np.abs(result.model(best, dataset=number).layers[0].kernel).mean(1)
        ratio = sizes[:WILD].mean() / sizes[WILD:].mean()
        found[:, mode, number] = 100 * right[best, CHOOSE:].mean(), ratio
    return found


def main(path="outliers.png", sizes=(0, 5, 10, 20, 40), repetitions=20, epochs=3000):
    found = np.array([measure(size, repetitions, epochs) for size in sizes])
    figure = Figure((8, 3), layout="tight")
    labels = ("test accuracy, %", "weights of corrupted / other inputs")
    for axes, label, values in zip(
        figure.subplots(1, 2), labels, found.swapaxes(0, 1), strict=True
    ):
        for mode, name in enumerate(MODES):
            axes.errorbar(sizes, values[:, mode].mean(1), stats.sem(values[:, mode], 1), label=name)
        axes.set(xlabel="SD of the outliers", ylabel=label)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)
    for size, ((additive, multiplicative), _) in zip(sizes, found, strict=True):
        low, high = stats.ttest_rel(multiplicative, additive).confidence_interval()
        print(f"SD {size}: multiplicative gains {(low + high) / 2:.1f} ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
