"""The one runner: from a list of fits to their outcomes. Chunks, devices and storage end here."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from whiteout_jax.aliases import Setting
from whiteout_jax.data import storage
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.train.batches import require_count
from whiteout_jax.train.loop import progress_bar
from whiteout_jax.train.signals import termination_raises
from whiteout_jax.tuning import hosts, trees
from whiteout_jax.tuning.chunks import Shape
from whiteout_jax.tuning.fits import Entry, Fit, Fold, Outcome, Parts
from whiteout_jax.tuning.hardware import Hardware
from whiteout_jax.tuning.plans import Plan, Planner, Plans
from whiteout_jax.tuning.runs import Call, DryChunk
from whiteout_jax.tuning.scheduler import Scheduler
from whiteout_jax.tuning.sizing import Sizer
from whiteout_jax.tuning.store import ID_BYTES, Store
from whiteout_jax.tuning.tasks import Keep, Report, Stage, Task, sort_into_groups
from whiteout_jax.tuning.trial import Trial


@dataclasses.dataclass(frozen=True)
class Options:
    """Where and how fits are run. None of it changes their results.

    Attributes:
        alone: Whether this process runs every fit itself, even if JAX has others.

    The others are the arguments of `map_trials`.
    """

    directory: str | Path | None = None
    chunk_size: int | None = None
    memory_limit: int | None = None
    progress: bool | None = None
    share: hosts.Share | None = None
    alone: bool = False

    def check(self) -> None:
        if self.directory is not None:
            storage.require_local(self.directory)
        if self.chunk_size is not None:
            require_count("chunk_size", self.chunk_size)
        if self.share is not None:
            hosts.require_share(self.share, self.directory)


@dataclasses.dataclass(eq=False, slots=True)
class Planned:
    """A setting with its plan and its numbers. `digest` names it in a folder, if there is one."""

    setting: Setting
    plan: Plan
    numbers: list[ArrayLike]
    digest: str


class Runner:
    """Runs lists of fits. A grid, a halving round and a refit are all such lists.

    With a directory, a fit is known by its program, setting, key, rows and starting weights, and
    one that is there already is read and not trained.

    Args:
        trial: The work of one fit, usually a `Training`.
        key: With a fit's seed, it decides that fit's randomness.
        options: Where and how they run.
        plans: Those of earlier runners of the same code, which spare all tracing. It adds its own.
    """

    def __init__(
        self,
        trial: Trial,
        key: Array | int,
        options: Options | None = None,
        plans: Plans | None = None,
    ) -> None:
        self.trial, self.options = trial, options or Options()
        self.options.check()
        self.store = None if self.options.directory is None else Store(self.options.directory)
        hardware = Hardware.find(self.options.memory_limit, parallel=trial.parallel)
        self._scheduler = Scheduler(Sizer(hardware, self.options.chunk_size))
        self._processes = 1 if self.options.alone else jax.process_count()

        with jax.set_mesh(None):
            key = as_key(key)
            words, impl = np.asarray(jax.random.key_data(key)), jax.random.key_impl(key)
            # A key that was committed to a device would drag the chunks there.
            self._key = jax.random.wrap_key_data(jax.device_put(words), impl=impl)
        self._key_digest = storage.digest(words, str(key.dtype))

        self._load_fold = functools.lru_cache(2 * hardware.threads + 2)(Fold.load)
        self._load = functools.partial(_parts_of, self._load_fold)
        self.planner = Planner(trial, self._key, self._load, plans or Plans())
        self._planned: dict[int, Planned] = {}  # By the setting's `id`, until the end of `run`.

    def plan(self, settings: Sequence[Setting], example: Fit) -> list[Planned]:
        """Traces each new structure among the settings, with the seed and the fold of `example`."""
        with jax.set_mesh(None):
            return [self._plan(setting, example) for setting in settings]

    def _plan(self, setting: Setting, example: Fit) -> Planned:
        planned = self._planned.get(id(setting))
        if planned is None:
            plan, numbers = self.planner.plan(setting, example)
            digest = storage.digest(self.planner.digest(plan), *numbers) if self.store else ""
            planned = self._planned[id(setting)] = Planned(setting, plan, numbers, digest)
        return planned

    def run(
        self,
        fits: Sequence[Fit],
        stops: Sequence[int],
        *,
        keep: Keep = None,
        report: Report | None = None,
        announce: Callable[[dict[int, bytes]], None] | None = None,
        widest: int | None = None,
    ) -> list[Outcome]:
        """Trains the fits, and returns an outcome for each.

        With a `share`, the outcome of another job's fit is empty until that job has stored it.

        Args:
            fits: What to train.
            stops: The epochs after which they are measured. They are trained up to the last.
            keep: "weights" for `Outcome.weights`; "state" also lets a later fit carry on.
            report: Is called for each new measurement, one call at a time.
            announce: With a directory, it is given the identities of this process's fits, by their
                positions, before any training.
            widest: The most fits side by side on a CPU, so that later calls can share programs.
        """
        with jax.set_mesh(None):
            tasks = self._tasks(fits, stops[-1])
            own = self._own(tasks)
            if self.store and announce:
                announce({task.position: task.identity for task in own})
            for task in tasks:
                self._look_up(task, stops, keep)
            self._train([task for task in own if not task.finished], stops, keep, report, widest)

            outcomes = [task.outcome for task in tasks]
            if self._processes > 1:
                hosts.exchange(outcomes, stops)
        if self.store:
            if len(own) < len(tasks):
                self._read_others(tasks)
            finished = {task.identity for task in tasks if task.outcome.measured(stops[-1])}
            self.store.drop_passed_checkpoints(finished, stops[-1])
        return outcomes

    def calls(self, fits: Sequence[Fit], shape: Shape) -> list[Call]:
        """The programs that a chunk of this shape would run, for the first kind among the fits."""
        calls: list[Call] = []
        with jax.set_mesh(None):
            kind, rows = sort_into_groups(self._tasks(fits, 1), self.trial)[0]
            stage = self._stage([1], None, None, progress_bar(False))
            hardware = self._scheduler.sizer.hardware
            DryChunk(rows[0][0], shape, kind, hardware, stage, calls.append).go_through()
        return calls

    def _tasks(self, fits: Sequence[Fit], epoch: int) -> list[Task]:
        share = self.options.share
        count = share[1] if share else self._processes
        # Independent jobs find each other's states in the folder, so any of them can carry on.
        owners = hosts.owners(fits, count, follow_earlier=self._processes > 1)
        tasks = []
        for position, (fit, owner) in enumerate(zip(fits, owners, strict=True)):
            planned = self._plan(fit.setting, fit)
            outcome = Outcome(fit, epoch, planned.plan.traits.template, [], owner)
            tasks.append(Task(position, outcome, planned.plan, planned.numbers))
        if self.store:
            self._identify(tasks)
        self._planned.clear()  # Before the next list, the caller may change a setting in place.
        return tasks

    def _own(self, tasks: list[Task]) -> list[Task]:
        if self.options.share:
            index = self.options.share[0]
        elif self._processes > 1:
            index = jax.process_index()
        else:
            return tasks
        return [task for task in tasks if task.outcome.process == index]

    def _identify(self, tasks: Sequence[Task]) -> None:
        folds: dict[Fold | None, str] = {}
        for task in tasks:
            fit = task.outcome.fit
            if fit.fold not in folds:
                folds[fit.fold] = storage.digest(*jax.tree.leaves(self._load(fit)))
            setting = self._planned[id(fit.setting)].digest
            parts = [setting, folds[fit.fold], self._key_digest, str(fit.seed)]
            if fit.weights is not None:
                parts.append(storage.digest(*trees.named_arrays(fit.weights).values()))
            task.identity = hashlib.sha256("".join(parts).encode()).digest()[:ID_BYTES]

    def _look_up(self, task: Task, stops: Sequence[int], keep: Keep) -> None:
        """Gathers what is known of a fit, and finds the latest state that it can start from."""
        outcome, earlier = task.outcome, task.outcome.fit.earlier
        known = list(self.store.entries.get(task.identity, ())) if self.store else []
        if earlier:
            known += earlier.entries
        if not known:
            return
        outcome.entries = self._measurements(known)
        missing = [stop for stop in stops if not outcome.measured(stop)]
        kept = outcome.kept()
        has_enough = kept is not None and (kept.record.resumable or keep == "weights")
        if keep and not has_enough:
            missing.append(stops[-1])
        task.finished = not missing
        if missing:
            states = [entry for entry in known if entry.record.resumable]
            early_enough = [entry for entry in states if entry.record.epoch <= min(missing)]
            task.resumes = max(early_enough, key=lambda entry: entry.record.epoch, default=None)

    def _measurements(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those entries that have every output that the trial needs. A checkpoint has none."""
        required = self.trial.required
        measured = [entry for entry in entries if entry.record.outputs]
        return [entry for entry in measured if required <= entry.record.outputs.keys()]

    def _read_others(self, tasks: Sequence[Task]) -> None:
        """Finds what other processes or jobs have stored meanwhile, with the models they kept."""
        assert self.store
        self.store.refresh()
        for task in tasks:
            stored = self.store.entries.get(task.identity, ())
            # At the front, since the last measurement counts, and all processes must use the same.
            task.outcome.entries[:0] = self._measurements(stored)

    def _stage(self, stops: Sequence[int], keep: Keep, report: Report | None, bar: tqdm) -> Stage:
        return Stage(self.planner, self._key, stops, keep, self._load, self.store, report, bar)

    def _train(
        self,
        tasks: Sequence[Task],
        stops: Sequence[int],
        keep: Keep,
        report: Report | None,
        widest: int | None,
    ) -> None:
        total = sum(max(stops[-1] - task.epoch, 1) for task in tasks)
        unit = " fit-epochs" if stops[-1] else " trials"
        bar = progress_bar(self.options.progress, total=total, unit=unit, unit_scale=True)
        with termination_raises(), bar:
            stage = self._stage(stops, keep, report, bar)
            self._scheduler.train(tasks, stage, widest)
        self._load_fold.cache_clear()


def _parts_of(load_fold: Callable[[Fold], Parts], fit: Fit) -> Parts:
    return load_fold(fit.fold) if fit.fold else Parts(None, None)
