"""The one nested selection: choose on inner folds, refit, and score on the test rows.

`tune`, `compare`, the estimators and `run` each give it a trainer, which fits candidates, and a
rule, which says what to try and what to keep.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from whiteout_jax.data.folds import Split
from whiteout_jax.noise.base import Noise
from whiteout_jax.study.model import Member, to_answers
from whiteout_jax.study.preprocessing import Encoding
from whiteout_jax.tuning.ranking import best_first


class Data(NamedTuple):
    """The rows that partitions and jobs refer to by number.

    Attributes:
        classes: Their number, or 0 for a quantity.
        units: Equal for rows that are not independent, such as a subject's. By default all are.
        balanced: Whether each class is to weigh the same within any set of rows.
    """

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    classes: int
    units: np.ndarray | None = None
    balanced: bool = False

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """The weights of some rows, with a mean of one."""
        y, weight = self.y[rows], self.weight[rows]
        if self.balanced and self.classes:
            weight = weight / np.bincount(y, weight)[y]
        return weight / weight.mean() if len(rows) else weight

    def encoding(self, kind: str, rows: np.ndarray) -> Encoding:
        return Encoding.fit(kind, self.x, rows, self.weights(rows), for_quantity=not self.classes)


class Partition(NamedTuple):
    """One final fit. `inner` splits its training rows alone, and `test` may be empty."""

    train: np.ndarray
    test: np.ndarray
    inner: list[Split]


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to train, among which a method chooses. A trainer reads the fields that it has.

    Attributes:
        noise: A noise, exactly as it is applied. The recipe scales its λ from round to round.
        decay: A weight decay, or a linear model's penalty.
        hidden_lam: The relative variance of the noise on the hidden units.
        encoding: "standard" or "ramps".
        pilot: Whether the first round's relevance comes from nearest neighbours, or is equal.
        rounds: How many adaptive rounds it takes.
        linear: Whether it has no hidden layer.
        kept: If given, it sees only that many features: the first of its job's ranking.
        own_noise: A user's noise, which the recipe applies as it is, in place of its own.
    """

    noise: Noise | None = None
    decay: float | None = None
    hidden_lam: float = 0.0
    encoding: str = "standard"
    pilot: bool = False
    rounds: int = 1
    linear: bool = False
    kept: int | None = None
    own_noise: Noise | None = None

    def __hash__(self) -> int:
        # A noise hashes by its structure alone, which a whole grid of them would share.
        noises = (repr(self.noise), repr(self.own_noise))
        return hash((noises, self.decay, self.encoding, self.pilot, self.rounds, self.linear))


class Job(NamedTuple):
    """Candidates to fit on the same rows.

    Attributes:
        number: Seeds the fits.
        is_refit: Whether their models are wanted.
        ranking: For candidates with `kept`: each encoded column's rank, and its relevance.
    """

    number: int
    train: np.ndarray
    validation: np.ndarray
    candidates: list[Candidate]
    is_refit: bool
    ranking: tuple[np.ndarray, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True)
class Fitted:
    """What fitting a candidate gave. A trainer leaves out what it does not have.

    Attributes:
        scores: The "loss" and, for classes, the "accuracy" on the validation rows.
        outputs: For those rows: logits, or a quantity in its own units.
        member: The model.
        relevance: Each encoded column's share of the model's squared response.
        history: The outputs after each of some numbers of epochs.
    """

    scores: Mapping[str, float]
    outputs: np.ndarray | None = None
    member: Member | None = None
    relevance: np.ndarray | None = None
    history: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)


Trainer = Callable[[Sequence[Job]], list[dict[Candidate, Fitted]]]
Tried = Mapping[Candidate, Sequence[Fitted]]  # Each candidate's fit on each inner fold.


class Pick(NamedTuple):
    """A candidate's part in the final model, and its calibration.

    Attributes:
        temperature: Divides its logits, or a quantity's distance from `centre`.
    """

    share: float = 1.0
    temperature: float = 1.0
    centre: float = 0.0

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        return to_answers(self.centre + (outputs - self.centre) / self.temperature)

    def calibrate(self, member: Member) -> Member:
        weight, bias = member.layers[-1]
        last = (weight / self.temperature, self.centre + (bias - self.centre) / self.temperature)
        return member._replace(layers=[*member.layers[:-1], last])


class Rule(Protocol):
    """Says which candidates to try, and which of them make the final model."""

    def to_try(self, tried: Tried) -> Sequence[Candidate]:
        """The candidates that it needs on the inner folds. It is asked until it has them all."""

    def choose(self, partition: Partition, tried: Tried) -> dict[Candidate, Pick]: ...


@dataclasses.dataclass(frozen=True)
class Selection:
    """A rule's outcome on one partition.

    Attributes:
        tried: The fits on the inner folds.
        picks: What was chosen.
        refits: The chosen candidates, fitted on all training rows and scored on the test rows.
    """

    partition: Partition
    tried: Tried
    picks: dict[Candidate, Pick]
    refits: dict[Candidate, list[Fitted]]

    def weighted_refits(self) -> list[tuple[Pick, Fitted]]:
        """Each refit, with its own part of its candidate's share."""
        weighted = []
        for candidate, pick in self.picks.items():
            refits = self.refits[candidate]
            part = pick._replace(share=pick.share / len(refits))
            weighted += [(part, refit) for refit in refits]
        return weighted


def select(
    trainer: Trainer, rules: Sequence[Rule], partitions: Sequence[Partition], refits: int = 1
) -> list[list[Selection]]:
    """Each rule's selection on each partition. A candidate that rules share is fitted once."""
    tried: list[dict[Candidate, list[Fitted]]] = [{} for _ in partitions]
    while True:
        wanted = [_untried(rules, known) for known in tried]
        if not any(wanted):
            break
        fitted = _fit(trainer, partitions, wanted, refits, is_refit=False)
        for known, new in zip(tried, fitted, strict=True):
            known.update(new)

    picks = []  # By partition, and then by rule.
    for partition, known in zip(partitions, tried, strict=True):
        picks.append([rule.choose(partition, known) for rule in rules])
    chosen = [list(dict.fromkeys(itertools.chain(*by_rule))) for by_rule in picks]
    refitted = _fit(trainer, partitions, chosen, refits, is_refit=True)

    selections: list[list[Selection]] = [[] for _ in rules]
    for index, partition in enumerate(partitions):
        for own, picked in zip(selections, picks[index], strict=True):
            own.append(Selection(partition, tried[index], picked, refitted[index]))
    return selections


def _untried(rules: Sequence[Rule], tried: Tried) -> list[Candidate]:
    asked = itertools.chain(*(rule.to_try(tried) for rule in rules))
    return [candidate for candidate in dict.fromkeys(asked) if candidate not in tried]


def _fit(
    trainer: Trainer,
    partitions: Sequence[Partition],
    wanted: Sequence[list[Candidate]],
    refits: int,
    *,
    is_refit: bool,
) -> list[dict[Candidate, list[Fitted]]]:
    """Fits each partition's wanted candidates: on its inner folds, or on all its training rows."""
    jobs, owners = [], []
    first = 0  # A job's number seeds its fits. Each inner fold has one, and then each refit.
    for index, partition in enumerate(partitions):
        inner = len(partition.inner)
        if is_refit:
            splits = enumerate([(partition.train, partition.test)] * refits, first + inner)
        else:
            splits = enumerate(partition.inner, first)
        first += inner + refits
        if not wanted[index]:
            continue
        for number, (train, validation) in splits:
            jobs.append(Job(number, train, validation, wanted[index], is_refit))
            owners.append(index)

    results: list[dict[Candidate, list[Fitted]]] = [{} for _ in partitions]
    for index, job, fitted in zip(owners, jobs, trainer(jobs), strict=True):
        for candidate in job.candidates:
            results[index].setdefault(candidate, []).append(fitted[candidate])
    return results


@dataclasses.dataclass(frozen=True)
class Best:
    """Keeps the one candidate with the best mean score. The loss breaks ties.

    Attributes:
        rows: It first picks a row by its first candidate, and then a candidate of that row.
        metric: "accuracy" or "loss".
    """

    rows: Sequence[Sequence[Candidate]]
    metric: str = "loss"

    def to_try(self, tried: Tried) -> Sequence[Candidate]:
        firsts = [row[0] for row in self.rows]
        if len(firsts) > 1 and not all(candidate in tried for candidate in firsts):
            return firsts
        row = self._row(tried)
        return row if len(row) > 1 else []

    def choose(self, partition: Partition, tried: Tried) -> dict[Candidate, Pick]:
        row = self._row(tried)
        return {row[self._best(row, tried)]: Pick()}

    def _row(self, tried: Tried) -> Sequence[Candidate]:
        return self.rows[self._best([row[0] for row in self.rows], tried)]

    def _best(self, among: Sequence[Candidate], tried: Tried) -> int:
        if len(among) == 1:
            return 0
        loss = np.array([_mean_score(tried[candidate], "loss") for candidate in among])
        score = np.array([_mean_score(tried[candidate], self.metric) for candidate in among])
        shortfall = score if self.metric == "loss" else -score
        return int(best_first(shortfall, loss)[0])


def _mean_score(fits: Sequence[Fitted], metric: str) -> float:
    return float(np.mean([fit.scores[metric] for fit in fits]))
