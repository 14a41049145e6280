"""Takes one chunk of fits through its epochs, storing what a kill would otherwise lose."""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from whiteout_jax.aliases import PyTree
from whiteout_jax.data.storage import Arrays
from whiteout_jax.train.loop import Pace
from whiteout_jax.tuning import chunks, trees
from whiteout_jax.tuning.fits import Entry, Fit, Outcome, Parts, Record
from whiteout_jax.tuning.plans import Plan
from whiteout_jax.tuning.store import Store
from whiteout_jax.tuning.trial import Lengths

CHECKPOINT_SECONDS = 30.0

# What to keep of each fit: nothing, its weights, or all that it needs to carry on.
Keep = Literal[None, "weights", "state"]
# report(position, epoch, outputs) hears of each measurement. The position is the fit's in the list.
Report = Callable[[int, int, Arrays], None]


@dataclasses.dataclass(eq=False, slots=True)
class Task:
    """A fit, with what the runner has worked out about it."""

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
    """What the chunks of one call of the runner share."""

    key: Array
    stops: Sequence[int]
    keep: Keep
    load: Callable[[Fit], Parts]
    store: Store | None
    report: Report | None
    bar: tqdm
    stopping: threading.Event = dataclasses.field(default_factory=threading.Event)
    reporting: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class Chunk:
    """Fits of one structure, side by side. Calling it maps a function over them; see `Run`."""

    def __init__(
        self, tasks: np.ndarray, lengths: Lengths, hardware: chunks.Hardware, stage: Stage
    ) -> None:
        self.tasks, self.lengths, self.hardware, self._stage = tasks, lengths, hardware, stage
        self.plan: Plan = tasks[0, 0].plan
        self.convolves_on_cpu = self.plan.outline.convolves_on_cpu
        self._shape = chunks.Shape(len(tasks) // len(hardware.devices), tasks.shape[1])
        varying, constant = [], []
        for index, varies in enumerate(self.plan.varies):
            if varies:
                varying.append(self.stack([task.numbers[index] for task in tasks.flat]))
            else:
                constant.append(np.asarray(tasks[0, 0].numbers[index]))
        self._varying, self._common = hardware.place(varying), (jax.device_put(constant), stage.key)
        fits = [task.outcome.fit for task in tasks[:, 0]]
        seeds = np.array([fit.seed for fit in fits], np.uint32)
        parts = [self._padded(stage.load(fit)) for fit in fits]
        stacked = jax.tree.map(_stack, *parts)
        self._seeds, self._parts = hardware.place((seeds, stacked))

    def _padded(self, parts: Parts) -> Parts:
        pairs = zip(parts, self.lengths, strict=True)
        return Parts(*(rows and rows.padded(length) for rows, length in pairs))

    def stack(self, values: Sequence[ArrayLike]) -> np.ndarray:
        """A value for each fit, as rows x width x its own shape."""
        stacked = np.asarray(values)
        return stacked.reshape(*self.tasks.shape, *stacked.shape[1:])

    def __call__(
        self,
        function: Callable[..., Any],
        state: PyTree,
        *args: PyTree,
        donate: bool = False,
        scoring: bool = False,
    ) -> Any:
        program = self.plan.program(function, self._shape, donate, self.hardware)
        rows = (self._seeds, self._parts if scoring else self._parts.train)
        return program(state, self._varying, rows, self._common, *args)


def _stack(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays) if len(arrays) > 1 else np.asarray(arrays[0])[None]  # No copy of one.


def train_chunk(
    tasks: np.ndarray,
    wanted: np.ndarray,
    lengths: Lengths,
    hardware: chunks.Hardware,
    stage: Stage,
    pace: Pace,
    scouts: bool,
) -> None:
    """Trains a chunk up to each stop in turn, and adds what it measures to the outcomes.

    A chunk that `scouts` first scores its untrained models. That compiles the scoring pass, and
    checks its memory, while another thread compiles the training.
    """
    chunk, store = Chunk(tasks, lengths, hardware, stage), stage.store
    trial, real = chunk.plan.trial, tasks[wanted].tolist()
    state, epoch = _first_state(chunk)
    if scouts:
        trial.measure(chunk, state)
    checkpoint: Path | None = None
    stored_at = time.monotonic()
    for stop in (stop for stop in stage.stops if stop >= epoch):
        for first, epoch in pace.segments(epoch, stop):  # noqa: B020
            state = jax.block_until_ready(trial.advance(chunk, state, first, epoch))
            stage.bar.update((epoch - first) * len(real))
            stopping = stage.stopping.is_set()
            if store and (stopping or time.monotonic() - stored_at > CHECKPOINT_SECONDS):
                ids, arrays = [task.identity for task in real], _named(state, wanted)
                checkpoint = store.checkpoint(ids, epoch, arrays, replaces=checkpoint)
                stored_at = time.monotonic()
            if stopping:
                return
        outputs = {name: array[wanted] for name, array in trial.measure(chunk, state).items()}
        record = Record(stop, outputs)
        if stop == stage.stops[-1] and stage.keep:
            arrays = _named(state, wanted)
            if stage.keep == "weights":
                arrays = {name: arrays[name] for name in trees.names(chunk.plan.sketch.template)}
            record = Record(stop, outputs, functools.partial(dict, arrays), stage.keep == "state")
        _publish(record, real, stage)
    if store and checkpoint:
        store.drop_checkpoint(checkpoint)
    stage.bar.update(0 if epoch else len(real))
    for task in real:
        task.finished = True


def _first_state(chunk: Chunk) -> tuple[PyTree, int]:
    tasks: list[Task] = list(chunk.tasks.flat)
    weights = [task.outcome.fit.weights for task in tasks]
    stacked = jax.tree.map(lambda *values: chunk.stack(values), *weights)
    state = chunk.plan.trial.start(chunk, chunk.hardware.place(stacked))
    if not tasks[0].resumes:
        return state, 0
    try:
        each = [task.resumes.state() for task in tasks if task.resumes]
    except FileNotFoundError:  # Another writer has moved on from that checkpoint.
        return state, 0
    arrays = {name: chunk.stack([one[name] for one in each]) for name in trees.names(state)}
    return chunk.hardware.place(trees.fill(state, arrays)), tasks[0].epoch


def _named(state: PyTree, wanted: np.ndarray) -> Arrays:
    return {name: array[wanted] for name, array in trees.named_arrays(state).items()}


def _publish(record: Record, tasks: Sequence[Task], stage: Stage) -> None:
    if stage.store:
        record = stage.store.add([task.identity for task in tasks], record)
    for row, task in enumerate(tasks):
        is_new = task.outcome.measured(record.epoch) is None
        task.outcome.entries.append(Entry(record, row))
        if stage.report and is_new:
            with stage.reporting:
                stage.report(task.position, record.epoch, task.outcome.outputs(record.epoch))
