"""Simulated classes from a random network (Section V of the paper)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

_PROBE_ROWS, _MOST_DRAWS = 10_000, 5_000


class Teacher(NamedTuple):
    """A sigmoid network without biases, whose largest output is the class.

    Attributes:
        kernels: Each layer's weights, inputs x units.
    """

    kernels: list[np.ndarray]

    def features(self, x: np.ndarray) -> np.ndarray:
        """What the output layer reads."""
        for kernel in self.kernels[:-1]:
            x = expit(x @ kernel)
        return x

    def sample(self, rows: int, seed: int | Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Standard normal inputs and their labels. Asking for more rows keeps the earlier ones."""
        x = np.random.default_rng(seed).standard_normal((rows, len(self.kernels[0])), np.float32)
        return x, (self.features(x) @ self.kernels[-1]).argmax(1).astype(np.int32)


def make_teacher(
    sizes: Sequence[int], *, seed: int, dead_inputs: int = 0, tolerance: float = 0.02
) -> Teacher:
    """A network of N(0, 1) weights whose classes are about equally common.

    One class's output weights at a time are drawn again, and kept if the balance improves.

    Args:
        sizes: The widths, from the inputs to the classes.
        seed: Decides the weights.
        dead_inputs: How many of the last inputs have weights of exactly zero.
        tolerance: How far a class's share may be from even.

    Examples:
        >>> x, y = make_teacher((50, 10, 5), seed=0).sample(100, seed=1)
        >>> x.shape, int(y.max())
        ((100, 50), 4)
    """
    if len(sizes) < 2 or min(sizes) < 1 or sizes[-1] < 2 or not 0 <= dead_inputs < sizes[0]:
        raise ValueError(
            f"A teacher needs a live input and two classes, not sizes {list(sizes)} with "
            f"{dead_inputs} dead inputs."
        )
    rng, classes = np.random.default_rng(seed), sizes[-1]
    teacher = Teacher([rng.standard_normal(shape) for shape in itertools.pairwise(sizes)])
    live = np.arange(sizes[0]) < sizes[0] - dead_inputs
    features = teacher.features(rng.standard_normal((_PROBE_ROWS, sizes[0])) * live)

    def misses(kernel: np.ndarray) -> np.ndarray:
        counts = np.bincount((features @ kernel).argmax(1), minlength=classes)
        return counts / _PROBE_ROWS - 1 / classes

    best = misses(teacher.kernels[-1])
    for draw in range(_MOST_DRAWS):
        if np.abs(best).max() <= tolerance:
            teacher.kernels[0][~live] = 0
            return teacher
        kernel = teacher.kernels[-1].copy()
        kernel[:, draw % classes] = rng.standard_normal(len(kernel))
        if np.square(new := misses(kernel)).sum() < np.square(best).sum():
            teacher.kernels[-1], best = kernel, new
    raise ValueError(
        f"No teacher of sizes {list(sizes)} had its classes within {tolerance} of even. Widen "
        "its last hidden layer, or try another seed."
    )
