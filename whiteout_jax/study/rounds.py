"""The recipe's trainer: adaptive rounds of its network, for every candidate of every job."""

import contextlib
import dataclasses
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Self, TypeVar

import numpy as np

from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.programs.program import compiling_quickly
from whiteout_jax.study import networks
from whiteout_jax.study.inputs import MOST_PIECES, Inputs, axes_for
from whiteout_jax.study.job_rows import JobRows, Padding
from whiteout_jax.study.methods import METHODS, Levels, Method
from whiteout_jax.study.model import Member, relevance
from whiteout_jax.study.nested import Candidate, Data, Fitted, Job, Partition
from whiteout_jax.study.preprocessing import RAMPS
from whiteout_jax.study.recipe import MOST_INNER_ROWS, Recipe
from whiteout_jax.study.threads import on_all_cores
from whiteout_jax.train.loop import progress_bar
from whiteout_jax.tuning.fits import Fit, Outcome
from whiteout_jax.tuning.runner import Options, Runner

_CELLS_AT_ONCE = 2**24  # Of the inputs that one list of fits holds.
_JOBS_AT_ONCE = 8
_MOST_PADDED_ROWS = 256
_CURVE_POINTS = 4

Item = TypeVar("Item")


@dataclasses.dataclass
class _Chain:
    """The rounds of one setting on one job. Candidates that differ only in `rounds` share them.

    Attributes:
        candidates: Those that the job wants, by their number of rounds.
        relevance: Of each column, for the next round.
        results: The job's fits, which all of its chains add to.
    """

    rows: JobRows
    candidates: dict[int, Candidate]
    relevance: np.ndarray
    results: dict[Candidate, Fitted]

    @property
    def last(self) -> Candidate:
        return self.candidates[max(self.candidates)]


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Fits the recipe's candidates with one method's regulariser.

    Attributes:
        rows: How many a refit has. That sets the epochs and the batch size of every fit.
        padding: The least lengths of each fit's rows.
        is_brief: Whether all of its training takes less time than compiling it would.
    """

    data: Data
    recipe: Recipe
    method: Method
    rows: int
    options: Options = dataclasses.field(default_factory=Options)
    padding: Padding = dataclasses.field(default_factory=Padding)
    is_brief: bool = False

    @classmethod
    def for_partitions(
        cls,
        data: Data,
        recipe: Recipe,
        method: Method,
        partitions: Sequence[Partition],
        candidates: Sequence[Candidate],
        options: Options,
    ) -> Self:
        """A trainer that gives inner fits and refits one shape, where that saves time.

        Compiling for a second shape takes longer than training on the padding, if the rows or
        the fits are few.
        """
        rows = max(len(partition.train) for partition in partitions)
        is_full_batch = networks.schedule(rows, recipe.epochs)[1] is None
        is_brief = is_full_batch and len(candidates) == 1
        padding = Padding()
        if is_brief or rows <= _MOST_PADDED_ROWS:
            held_out = [len(partition.test) for partition in partitions]
            for partition in partitions:
                held_out += [len(validation) for _, validation in partition.inner]
            padding = Padding(rows, max(held_out))
        return cls(data, recipe, method, rows, options, padding, is_brief)

    def __call__(
        self, jobs: Sequence[Job], *, curves: bool = False
    ) -> list[dict[Candidate, Fitted]]:
        """With `curves`, inner fits also keep their outputs part of the way through training."""
        total = 0
        for job in jobs:
            total += sum(max(by_rounds) for by_rounds in _by_rounds(job.candidates))
        prepare = functools.partial(JobRows, self.data, seed=self.recipe.seed, padding=self.padding)
        results: list[dict[Candidate, Fitted]] = []
        with progress_bar(self.options.progress, total=total, unit="fit") as bar:
            for batch in _batches(jobs, _JOBS_AT_ONCE):
                chains = []
                for rows in on_all_cores(prepare, batch):
                    results.append({})
                    chains += _chains(rows, results[-1])
                stops = self._stops(batch[0], curves)
                for round_ in range(1, max(chain.last.rounds for chain in chains) + 1):
                    active = [chain for chain in chains if chain.last.rounds >= round_]
                    for group in _batches(active, self._fits_at_once(batch[0])):
                        self._round(group, round_, stops)
                        bar.update(len(group))
        return results

    @functools.cached_property
    def _batch_size(self) -> int | None:
        return networks.schedule(self.rows, self.recipe.epochs)[1]

    @functools.cached_property
    def _runner(self) -> Runner:
        # A user's own noise may compute something else at each call, so it is traced anew.
        pure = self.method in METHODS.values()
        training = networks.training(bool(self.data.classes), self._batch_size, pure=pure)
        return Runner(training, self.recipe.seed, dataclasses.replace(self.options, progress=False))

    def _epochs(self, job: Job) -> int:
        rows = self.rows if job.is_refit else min(self.rows, MOST_INNER_ROWS)
        return networks.schedule(rows, self.recipe.epochs)[0]

    def _stops(self, job: Job, curves: bool) -> list[int]:
        """The epochs after which a job's fits are measured."""
        points = _CURVE_POINTS if curves and not job.is_refit else 1
        epochs = self._epochs(job)
        return sorted({math.ceil(epochs * point / points) for point in range(1, points + 1)})

    def _is_linear(self, candidate: Candidate) -> bool:
        return candidate.linear or not self.recipe.hidden

    def _axes(self, candidate: Candidate) -> int:
        columns, is_standard = self.data.x.shape[1], candidate.encoding == "standard"
        linear, batched = is_standard and self._is_linear(candidate), self._batch_size is not None
        # On a small table both encodings get the ramps' width, so that they share a program. On
        # a large one, training on the padding would take longer than a second compilation.
        pieces = columns if linear or (is_standard and batched) else RAMPS * columns
        return axes_for(self.rows, pieces, linear=linear, batched=batched)

    def _fits_at_once(self, job: Job) -> int:
        """As many as take little memory: each holds its inputs and its axes."""
        rows = len(job.train) + len(job.validation)
        pieces = min(RAMPS * self.data.x.shape[1], MOST_PIECES)
        width = max(self._axes(Candidate(encoding="ramps")), self._axes(Candidate(linear=True)))
        return max(_CELLS_AT_ONCE // ((rows + pieces) * width), 2)

    def _round(self, chains: Sequence[_Chain], round_: int, stops: Sequence[int]) -> None:
        """Trains one network for each chain, and takes its relevance into the next round."""
        prepared = on_all_cores(lambda chain: self._fit(chain, round_), chains)
        inputs, fits = zip(*prepared, strict=True)
        with compiling_quickly() if self.is_brief else contextlib.nullcontext():
            outcomes = self._runner.run(fits, stops, keep="weights")

        def finish(index: int) -> None:
            self._finish(chains[index], round_, inputs[index], outcomes[index], stops)

        on_all_cores(finish, range(len(chains)))

    def _fit(self, chain: _Chain, round_: int) -> tuple[Inputs, Fit]:
        rows, job, candidate = chain.rows, chain.rows.job, chain.last
        assert isinstance(candidate.noise, Whiteout)
        inputs = Inputs.fit(
            self.data.x,
            rows.shuffled,
            rows.encodings[candidate.encoding],
            chain.relevance,
            tie_break=rows.pilot,
            # The σ² term is about each column's own weights, so it cannot be put on axes.
            width=None if candidate.noise.sigma2 else self._axes(candidate),
        )
        fold = rows.fold(inputs(self.data.x, rows.padded))
        # From the setting, so that it starts alike under every method, whatever is fitted with it.
        name = f"{candidate.encoding} {candidate.pilot} {candidate.noise.lam:.4g}"
        seed = (job.number, zlib.crc32(name.encode()), round_)
        return inputs, Fit(self._setting(candidate, inputs, job), seed, fold)

    def _setting(self, candidate: Candidate, inputs: Inputs, job: Job) -> networks.Setting:
        assert isinstance(candidate.noise, Whiteout)
        lam = float(candidate.noise.lam)
        levels = Levels(lam * inputs.variance, lam * inputs.relative, candidate.hidden_lam)
        noise, decay, variance = self.method(candidate, levels)
        hidden = () if self._is_linear(candidate) else (self.recipe.hidden,)
        layers = range(len(hidden) + 1)

        # The first layer starts, and moves, as if its noisy inputs had a mean square of one.
        shrink = 1 / math.sqrt(1 + variance)
        first_size = shrink * 0.5 / math.sqrt(inputs.width) if hidden else 0.0
        first_rate = shrink
        if inputs.axes is None:
            first_rate *= min(1, 10 / math.sqrt(inputs.width))
        batches = math.ceil(len(job.train) / self._batch_size) if self._batch_size else 1
        return networks.Setting(
            sizes=(inputs.width, *hidden, self.data.classes or 1),
            noise={layer: one for layer, one in noise.items() if layer in layers},
            decay={layer: one for layer, one in decay.items() if layer in layers},
            first_size=first_size,
            first_rate=first_rate,
            rate=float(self.recipe.learning_rate),
            steps=float(self._epochs(job) * batches),
        )

    def _finish(
        self, chain: _Chain, round_: int, inputs: Inputs, outcome: Outcome, stops: Sequence[int]
    ) -> None:
        """Measures a network's relevance, and records its fit if the job wants this round."""
        job, target, outputs = chain.rows.job, chain.rows.target, outcome.outputs()
        layers = networks.layers_of(outcome.weights)
        first_weight, first_bias = layers[0]
        layers[0] = (inputs.on_pieces(first_weight), first_bias)
        if not self.data.classes:
            layers[-1] = target.restore_layer(*layers[-1])
        member = Member(inputs.encoding, layers)
        measured = relevance(member, outputs["unit_products"], self.data.x.shape[1])
        if measured.sum() > 0.5:  # Otherwise it diverged, or responds to nothing.
            chain.relevance = measured
        if round_ not in chain.candidates:
            return
        if job.is_refit and outputs["diverged"]:
            raise FloatingPointError("The refit diverged. Lower the learning rate.")
        history = {}
        if len(job.validation):
            for stop in stops:
                history[stop] = target.restore(outcome.predictions(stop)[: len(job.validation)])
        chain.results[chain.candidates[round_]] = Fitted(
            scores={},
            outputs=history.get(stops[-1]),
            member=member if job.is_refit else None,
            relevance=measured,
            history=history,
        )


def _batches(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _by_rounds(candidates: Sequence[Candidate]) -> list[dict[int, Candidate]]:
    """The sets of candidates that differ only in their rounds, each by its number of rounds."""
    sets: dict[Candidate, dict[int, Candidate]] = {}
    for candidate in candidates:
        setting = dataclasses.replace(candidate, rounds=0)
        sets.setdefault(setting, {})[candidate.rounds] = candidate
    return list(sets.values())


def _chains(rows: JobRows, results: dict[Candidate, Fitted]) -> list[_Chain]:
    chains = []
    for candidates in _by_rounds(rows.job.candidates):
        first = candidates[min(candidates)]
        chains.append(_Chain(rows, candidates, rows.first_relevance(first), results))
    return chains
