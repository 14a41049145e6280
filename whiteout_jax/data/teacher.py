"""Simulated classes from a random network (Section V of the paper)."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_PROBE_ROWS = 10_000  # The classes' shares are measured on this many rows.
_MOST_DRAWS = 5_000
_DRAWS_AT_ONCE = 32
_ROWS_AT_ONCE = 1024  # Their hidden units fit in the processor's cache.


class Teacher(NamedTuple):
    """A sigmoid network without biases, whose largest output is the class.

    Attributes:
        kernels: Each layer's weights, inputs x units.
    """

    kernels: list[np.ndarray]

    def features(self, x: np.ndarray) -> np.ndarray:
        """What the output layer reads: rows x the last hidden layer's units."""
        for kernel in self.kernels[:-1]:
            with np.errstate(over="ignore"):  # Infinity gives the right limit, which is zero.
                x = 1 / (1 + np.exp(-(x @ kernel)))
        return x

    def sample(self, rows: int, seed: int | Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Draws standard normal inputs, and labels them.

        Args:
            rows: How many to draw. Asking for more keeps the earlier ones.
            seed: Decides the inputs.

        Returns:
            The inputs, rows x columns in float32, and each row's class.

        Examples:
            >>> x, y = Teacher([np.eye(2)]).sample(5, seed=0)
            >>> bool((y == x.argmax(1)).all())
            True
        """
        x = np.random.default_rng(seed).standard_normal((rows, len(self.kernels[0])), np.float32)
        y = np.empty(rows, np.int32)
        for start in range(0, rows, _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            y[block] = (self.features(x[block]) @ self.kernels[-1]).argmax(1)
        return x, y


def make_teacher(
    sizes: Sequence[int], *, seed: int, dead_inputs: int = 0, tolerance: float = 0.02
) -> Teacher:
    """A network of N(0, 1) weights whose classes are about equally common.

    The output weights of one class at a time are drawn again, and kept if the balance improves.

    Args:
        sizes: The widths, from the inputs to the classes.
        seed: Decides the weights.
        dead_inputs: How many of the last inputs have weights of exactly zero.
        tolerance: How far a class's share may be from even.

    Returns:
        A teacher, whose `sample(rows, seed)` gives inputs and their labels.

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
    rng = np.random.default_rng(seed)
    teacher = Teacher([rng.standard_normal(shape) for shape in itertools.pairwise(sizes)])
    live = np.arange(sizes[0]) < sizes[0] - dead_inputs
    features = teacher.features(rng.standard_normal((_PROBE_ROWS, sizes[0])) * live)
    if not _balance(teacher.kernels[-1], features, tolerance, rng):
        raise ValueError(
            f"No teacher of sizes {list(sizes)} had its classes within {tolerance} of even. Widen "
            "its last hidden layer, or try another seed."
        )
    teacher.kernels[0][~live] = 0
    return teacher


def _candidates(
    features: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Random weights for one class, each with the logits that they give."""
    while True:
        weights = rng.standard_normal((_DRAWS_AT_ONCE, features.shape[1]))
        yield from zip(weights, weights @ features.T, strict=True)


def _balance(
    kernel: np.ndarray, features: np.ndarray, tolerance: float, rng: np.random.Generator
) -> bool:
    """Redraws columns of `kernel` in place. Returns whether the classes became even."""
    classes = kernel.shape[1]
    logits = kernel.T @ features.T  # Classes x rows.
    # For each class: each row's best other class, and its logit. They hold until a draw is kept.
    rivals: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def imbalance(winners: np.ndarray) -> np.ndarray:
        return np.bincount(winners, minlength=classes) / len(winners) - 1 / classes

    best = imbalance(logits.argmax(0))
    candidates = _candidates(features, rng)
    for draw in range(_MOST_DRAWS):
        if np.abs(best).max() <= tolerance:
            return True
        redrawn = draw % classes
        if redrawn not in rivals:
            others = logits.copy()
            others[redrawn] = -np.inf
            rivals[redrawn] = others.argmax(0), others.max(0)
        rival, rival_logits = rivals[redrawn]
        weights, new_logits = next(candidates)
        new = imbalance(np.where(new_logits > rival_logits, redrawn, rival))
        if np.square(new).sum() < np.square(best).sum():
            kernel[:, redrawn], logits[redrawn], best = weights, new_logits, new
            rivals.clear()
    return False
