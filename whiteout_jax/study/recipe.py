"""The default way to train on a table: the network, and the candidates that it chooses among."""

import dataclasses
import math
from typing import Literal

import numpy as np

from whiteout_jax.noise.base import Mode
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.study.nested import Candidate, Data, Partition
from whiteout_jax.study.problem import Problem
from whiteout_jax.train.batches import require_count

STRENGTHS = (0.005, 0.025)  # See `variance`.
HIDDEN_LAM = 0.5
# The encoding, whether there is a pilot, and the γ of any σ² term.
VARIANTS = (
    ("ramps", True, None),
    ("standard", False, None),
    ("ramps", False, None),
    ("standard", True, None),
    ("standard", False, 1.0),
    ("standard", True, 1.0),
    ("standard", False, 1.5),
)
# More rows than this would hardly change the choice, and would take much time and memory.
MOST_INNER_ROWS = 20_000
_MOST_HELD_OUT_ROWS, _MOST_HELD_OUT_OUTPUTS = 20_000, 500_000


def variance(strength: float, rows: int, columns: int) -> float:
    """λ for a table. More columns need more noise, and rows beyond 400 less."""
    return strength * math.sqrt(columns * min(1, 400 / rows))


def _thin(rows: np.ndarray, most: int) -> np.ndarray:
    """At most so many, evenly spaced. A problem's rows are sorted by target, so that stratifies."""
    if len(rows) <= most:
        return rows
    return rows[np.arange(most) * len(rows) // most]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The network, its training and the size of the search. Every method gets the same.

    Attributes:
        hidden: Units in the one hidden layer, or 0 for none.
        epochs: Of Adam with a cosine decay, each on all rows at once. A table of over 640 rows
            is trained in batches of 256 instead, for 2 x epochs x √(256 / rows) epochs.
        learning_rate: Adam's first rate.
        folds: The cross-validation folds on which the settings are scored.
        variants: Networks at each strength, up to 7. The first four are the two encodings, with
            and without a pilot. The others add whiteout's σ² term, and are slow on wide tables.
            A linear model is always tried too.
        leaders: How many of the best settings, at most, are refitted on all rows and averaged.
        refits: Initialisations for each setting of the ensemble.
        mode: Whiteout's mode on the inputs. On the hidden units it is always multiplicative.
        class_weight: "balanced" weighs each class equally in training and selection.
        seed: Decides the folds, the initial weights and the noise.
        rounds: Adaptive rounds for each setting. The network of every round is a candidate.

    Examples:
        >>> len(Recipe().candidates(rows=200, columns=50))
        30
    """

    hidden: int = 64
    epochs: int = 100
    learning_rate: float = 0.03
    folds: int = 4
    variants: int = 4
    leaders: int = 8
    refits: int = 1
    mode: Mode = "additive"
    class_weight: Literal["balanced"] | None = None
    seed: int = 0
    rounds: int = 3

    def __post_init__(self) -> None:
        for name in ("epochs", "folds", "variants", "leaders", "refits", "rounds"):
            require_count(name, getattr(self, name))
        require_count("hidden", self.hidden or 1)
        if self.variants > len(VARIANTS) or self.folds < 2 or not self.learning_rate > 0:
            raise ValueError(f"Need variants <= {len(VARIANTS)}, folds >= 2 and learning_rate > 0.")
        if self.class_weight not in (None, "balanced"):
            raise ValueError(f"class_weight must be None or 'balanced', not {self.class_weight!r}.")

    def candidates(self, rows: int, columns: int) -> list[Candidate]:
        """The settings that `tune` tries, from the weaker noise to the stronger.

        Args:
            rows: The table's rows.
            columns: Its columns, after one-hot encoding.

        Returns:
            A candidate for each strength, kind of model and round.
        """
        candidates = []
        for strength in STRENGTHS:
            for first in self._first_rounds(variance(strength, rows, columns), columns):
                for rounds in range(1, self.rounds + 1):
                    candidates.append(dataclasses.replace(first, rounds=rounds))
        return candidates

    def _first_rounds(self, lam: float, columns: int) -> list[Candidate]:
        ridge = Whiteout(lam=lam, mode=self.mode)
        candidates = []
        for encoding, pilot, gamma in VARIANTS[: self.variants]:
            noise = ridge
            if gamma is not None:  # Half of the variance comes from σ², at the initial weights.
                typical_weight = 0.5 / math.sqrt(columns)
                sigma2 = lam / 2 * typical_weight**gamma
                noise = Whiteout(sigma2, lam / 2, gamma, mode=self.mode)
            candidates.append(
                Candidate(noise, hidden_lam=HIDDEN_LAM, encoding=encoding, pilot=pilot)
            )
        if self.hidden:
            candidates.append(Candidate(ridge, linear=True))
        return candidates

    def data(self, problem: Problem) -> Data:
        """A problem's arrays, as the trainers read them."""
        classes = len(problem.classes or ())
        balanced = self.class_weight == "balanced"
        return Data(problem.x, problem.y, problem.weight, classes, problem.units, balanced)

    def partition(
        self, problem: Problem, train: np.ndarray, test: np.ndarray, number: int = 0
    ) -> Partition:
        """The inner folds of some training rows."""
        folds = problem.split(train, self.folds, self.seed + number)
        outputs = len(problem.classes) if problem.classes else 1
        most_held_out = min(_MOST_HELD_OUT_ROWS, _MOST_HELD_OUT_OUTPUTS // outputs) // len(folds)
        inner = []
        for fitted, held_out in folds:
            inner.append((_thin(fitted, MOST_INNER_ROWS), _thin(held_out, most_held_out)))
        return Partition(train, test, inner)

    def whole(self, problem: Problem) -> Partition:
        """The partition that trains on all rows."""
        return self.partition(problem, np.arange(len(problem.y)), np.arange(0))
