"""What the runner has worked out about its fits, and which of them can go side by side."""

import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from whiteout_jax.data.storage import Arrays
from whiteout_jax.tuning import structures
from whiteout_jax.tuning.fits import Entry, Fit, Fold, Outcome, Parts
from whiteout_jax.tuning.plans import Plan, Planner
from whiteout_jax.tuning.store import Store
from whiteout_jax.tuning.trial import NO_ROWS, Lengths, Trial

# What to keep of each fit: nothing, its weights, or all that it needs to carry on.
Keep = Literal[None, "weights", "state"]
# report(position, epoch, outputs) is called for each measurement. The position is in the list.
Report = Callable[[int, int, Arrays], None]


@dataclasses.dataclass(eq=False, slots=True)
class Task:
    """A fit that the runner has planned.

    Attributes:
        position: In the list of fits.
        outcome: Holds the fit, and gathers its results.
        plan: Of its setting's structure.
        numbers: Of its setting.
        identity: Its name in a folder.
        resumes: The latest state that it can start from.
        finished: Whether nothing is left to train.
    """

    position: int
    outcome: Outcome
    plan: Plan
    numbers: list[ArrayLike]
    identity: bytes = b""
    resumes: Entry | None = None
    finished: bool = False

    @property
    def epoch(self) -> int:
        """Where its training starts."""
        return self.resumes.record.epoch if self.resumes else 0


@dataclasses.dataclass(frozen=True)
class Stage:
    """What the chunks of one `Runner.run` share."""

    planner: Planner
    key: Array
    stops: Sequence[int]
    keep: Keep
    load: Callable[[Fit], Parts]
    store: Store | None
    report: Report | None
    bar: tqdm
    stopping: threading.Event = dataclasses.field(default_factory=threading.Event)
    reporting: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    @property
    def trial(self) -> Trial:
        return self.planner.trial


class Kind(NamedTuple):
    """What decides the programs of a chunk, apart from its shape.

    Attributes:
        plan: Of its settings.
        lengths: Of its folds.
        columns: The shape of a row of each array of their data.
        has_weights: Whether its fits start from given weights.
        seed_length: How many integers their seeds have.
    """

    plan: Plan
    lengths: Lengths
    columns: tuple[tuple[int, ...], ...]
    has_weights: bool
    seed_length: int


class Group(NamedTuple):
    """Fits of one kind that start at the same epoch, and so can share a chunk.

    Attributes:
        kind: That kind.
        rows: The fits, in lists that have one seed and fold, and so can share a row.
    """

    kind: Kind
    rows: list[list[Task]]


def sort_into_groups(tasks: Sequence[Task], trial: Trial) -> list[Group]:
    """Also notes in each plan which numbers of its settings differ."""
    by_plan: dict[Plan, list[Task]] = {}
    for task in tasks:
        by_plan.setdefault(task.plan, []).append(task)
    groups = []
    for plan, own in by_plan.items():
        plan.varies = structures.which_vary([task.numbers for task in own], plan.varies)
        groups += _groups_of(plan, own, trial)
    return groups


def _groups_of(plan: Plan, tasks: Sequence[Task], trial: Trial) -> list[Group]:
    rows: dict[Hashable, list[Task]] = {}
    for task in tasks:
        fit = task.outcome.fit
        rows.setdefault((fit.seed, fit.fold, task.epoch, fit.weights is None), []).append(task)

    folds = dict.fromkeys(row[0].outcome.fit.fold for row in rows.values())
    lengths = trial.lengths([fold for fold in folds if fold], plan.traits.paddable)
    groups: dict[tuple[Kind, int], Group] = {}
    for row in rows.values():
        fit = row[0].outcome.fit
        own_lengths = lengths[fit.fold] if fit.fold else NO_ROWS
        kind = Kind(plan, own_lengths, _columns(fit.fold), fit.weights is not None, len(fit.seed))
        groups.setdefault((kind, row[0].epoch), Group(kind, [])).rows.append(row)
    return list(groups.values())


def _columns(fold: Fold | None) -> tuple[tuple[int, ...], ...]:
    arrays = jax.tree.leaves((fold.table.x, fold.table.y)) if fold else []
    return tuple(array.shape[1:] for array in arrays)
