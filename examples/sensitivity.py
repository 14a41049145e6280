"""Does more noise make a network less sensitive? python examples/sensitivity.py [FIGURE]"""

import sys

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import whiteout_jax as wj


def build(noise, rngs):
    return wj.MLP((50, 10, 5), activation=jax.nn.sigmoid, noise={0: noise}, rngs=rngs)


def main(path="sensitivity.png", strengths=(0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0), epochs=5000):
    teacher = wj.make_teacher((50, 10, 5), seed=0)
    x, y = teacher.sample(100, seed=1)
    x_new, y_new = teacher.sample(5000, seed=2)
    result = wj.sweep(
        build,
        wj.grid(lambda s: wj.Whiteout(s, s), s=strengths),
        x,
        y,
        validation=(x_new, y_new),
        optimizer=optax.sgd(0.2, momentum=0.5),
        epochs=epochs,
        key=0,
        keep_models=True,
    )
    rows = x_new[:500]
    parts = np.empty((len(strengths), 2))
    for index in range(len(strengths)):
        probabilities = nnx.Sequential(result.model(index), jax.nn.softmax)
        found = wj.theory.sensitivity(probabilities, rows)
        parts[index] = found.inputs / len(rows), found.noise / len(rows)
    accuracy = 100 * result.scores.values.ravel()
    figure = Figure((8, 3), layout="tight")
    left, right = figure.subplots(1, 2)
    left.loglog(strengths, parts, "o-", label=["to the inputs", "to its own noise"])
    left.set(xlabel="σ² = λ in training", ylabel="sensitivity, a row")
    left.legend(frameon=False)
    right.semilogx(strengths, accuracy, "o-")
    right.set(xlabel="σ² = λ in training", ylabel="accuracy on new rows, %")
    figure.savefig(path, dpi=100)
    for strength, (to_inputs, _), score in zip(strengths, parts, accuracy, strict=True):
        print(f"σ² = λ = {strength:g}: sensitivity {to_inputs:.2e}, accuracy {score:.1f}%")


if __name__ == "__main__":
    main(*sys.argv[1:])
