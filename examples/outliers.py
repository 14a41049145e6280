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

MODES = ["additive", "multiplicative"]
STRENGTHS = [0.05, 0.15, 0.4, 1.2, 3.0]
CORRUPTED = 10  # The first inputs.
TRAIN, VALIDATION, TEST = 100, 500, 2000  # Rows.


def build(noise, rngs):
    return wj.MLP((50, 10, 5), activation=jax.nn.sigmoid, noise={0: noise}, rngs=rngs)


def corrupted_data(size, repetitions):
    """A stack of data sets, whose outliers have the standard deviation `size`."""
    teacher = wj.make_teacher((50, 10, 5), seed=0)
    samples = [teacher.sample(TRAIN + VALIDATION + TEST, seed) for seed in range(repetitions)]
    x = np.stack([inputs for inputs, _ in samples])
    y = np.stack([labels for _, labels in samples])
    rng = np.random.default_rng(0)
    shape = x[..., :CORRUPTED].shape
    outliers = size * rng.normal(size=shape)
    x[..., :CORRUPTED] += outliers * (rng.random(shape) < 0.05)
    return x, y


def measure(size, repetitions, epochs):
    """The test accuracy and the corrupted inputs' relative weights, each modes x repetitions."""
    x, y = corrupted_data(size, repetitions)
    grid = wj.grid(lambda mode, s: wj.Whiteout(s, s, mode=mode), mode=MODES, s=STRENGTHS)
    result = wj.sweep(
        build,
        grid,
        x[:, :TRAIN],
        y[:, :TRAIN],
        validation=(x[:, TRAIN:], y[:, TRAIN:]),
        stacked=True,
        optimizer=optax.sgd(0.2, momentum=0.5),
        epochs=epochs,
        key=0,
        keep_models=True,
        keep_predictions=True,
    )
    accuracy = np.empty((len(MODES), repetitions))
    weight_ratio = np.empty_like(accuracy)
    positions = np.arange(len(grid)).reshape(grid.shape)
    for dataset in range(repetitions):
        is_right = result.predictions(dataset=dataset).argmax(-1) == y[dataset, TRAIN:]
        validation_accuracy = is_right[:, :VALIDATION].mean(1)
        for mode, candidates in enumerate(positions):
            best = candidates[validation_accuracy[candidates].argmax()]
            accuracy[mode, dataset] = 100 * is_right[best, VALIDATION:].mean()
            weights = np.abs(result.model(best, dataset=dataset).layers[0].kernel)
            weight_ratio[mode, dataset] = weights[:CORRUPTED].mean() / weights[CORRUPTED:].mean()
    return accuracy, weight_ratio


def main(path="outliers.png", sizes=(0, 5, 10, 20, 40), repetitions=20, epochs=3000):
    found = np.array([measure(size, repetitions, epochs) for size in sizes])
    accuracy, weight_ratio = found[:, 0], found[:, 1]  # Each is sizes x modes x repetitions.
    panels = {"test accuracy, %": accuracy, "weights of corrupted / other inputs": weight_ratio}
    figure = Figure((8, 3), layout="tight")
    for axes, (label, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for mode, name in enumerate(MODES):
            axes.errorbar(sizes, values[:, mode].mean(1), stats.sem(values[:, mode], 1), label=name)
        axes.set(xlabel="SD of the outliers", ylabel=label)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)
    for size, (additive, multiplicative) in zip(sizes, accuracy, strict=True):
        low, high = stats.ttest_rel(multiplicative, additive).confidence_interval()
        print(f"SD {size}: multiplicative gains {(low + high) / 2:.1f} ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
