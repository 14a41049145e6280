"""Takes one chunk of fits through its epochs, saving what an interruption would otherwise lose."""

import contextlib
import functools
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from whiteout_jax.aliases import PyTree
from whiteout_jax.data.storage import Arrays
from whiteout_jax.train.loop import Segmenter
from whiteout_jax.tuning import trees
from whiteout_jax.tuning.fits import Entry, Record
from whiteout_jax.tuning.hardware import Hardware
from whiteout_jax.tuning.runs import Chunk
from whiteout_jax.tuning.sizing import is_out_of_memory
from whiteout_jax.tuning.store import was_deleted
from whiteout_jax.tuning.tasks import Kind, Stage, Task

CHECKPOINT_SECONDS = 30.0
_MOST_TIME_SAVING = 0.1  # Of the time. Very large states are saved less often.


class Job:
    """Trains a chunk up to each stop in turn, and adds what it measures to the outcomes.

    A training step uses up the buffers of its state, even if it fails. So the state is copied off
    the device at intervals: to the folder if there is one, and otherwise to the host's memory.
    After a failed allocation, smaller chunks carry on from that checkpoint.

    Args:
        tasks: The fits, as rows x width.
        wanted: Which of them are real, and do not merely fill the chunk.
        kind: What they have in common.
        hardware: Where they run.
        stage: What all chunks share.
        segmenter: Decides how many epochs are run between looks at the clock.
    """

    def __init__(
        self,
        tasks: np.ndarray,
        wanted: np.ndarray,
        kind: Kind,
        hardware: Hardware,
        stage: Stage,
        segmenter: Segmenter,
    ) -> None:
        self._tasks, self._wanted, self._kind = tasks, wanted, kind
        self._hardware, self._stage, self._segmenter = hardware, stage, segmenter
        self._real: list[Task] = tasks[wanted].tolist()
        self._state: PyTree = None
        self._epoch = self._saved_epoch = 0
        self._checkpoint: Path | None = None
        self._save_at = 0.0

    def run(self) -> None:
        try:
            self._train()
        except Exception as error:
            if is_out_of_memory(error):
                self._save_if_possible()
            raise
        finally:
            self._state = None  # An error's traceback would keep the device's memory in use.

    def _train(self) -> None:
        stage = self._stage
        chunk = Chunk(self._tasks, self._kind, self._hardware, stage)
        self._state, self._epoch = self._first_state(chunk)
        self._saved_epoch, self._save_at = self._epoch, time.monotonic() + CHECKPOINT_SECONDS
        for stop in stage.stops:
            if stop < self._epoch:
                continue
            for first, last in self._segmenter.segments(self._epoch, stop):
                advanced = stage.trial.advance(chunk, self._state, first, last)
                self._state, self._epoch = jax.block_until_ready(advanced), last
                stage.bar.update((last - first) * len(self._real))
                if stage.stopping.is_set():
                    self._save()
                    return
                if time.monotonic() >= self._save_at:
                    self._save()
            self._publish(self._measure(chunk))

        if stage.store and self._checkpoint:
            stage.store.drop_checkpoint(self._checkpoint)
        if self._epoch == 0:  # A function has no epochs, so the bar counts its trials.
            stage.bar.update(len(self._real))
        for task in self._real:
            task.finished, task.resumes = True, None

    def _first_state(self, chunk: Chunk) -> tuple[PyTree, int]:
        tasks: list[Task] = list(chunk.tasks.flat)
        state = self._stage.trial.start(chunk, chunk.starting_weights())
        if not tasks[0].resumes:
            return state, 0
        try:
            saved = [task.resumes.state() for task in tasks if task.resumes]
        except OSError as error:
            if not was_deleted(error):
                raise
            return state, 0  # Another writer has moved on from that checkpoint, and deleted it.
        arrays = {name: chunk.stack([one[name] for one in saved]) for name in trees.names(state)}
        return self._hardware.place(trees.fill(state, arrays)), tasks[0].epoch

    def _on_host(self, tree: PyTree) -> Arrays:
        """Copies of the arrays, with one row for each real fit."""
        arrays = trees.named_arrays(jax.block_until_ready(tree))
        return {name: array[self._wanted] for name, array in arrays.items()}

    def _save(self) -> None:
        began, store = time.monotonic(), self._stage.store
        arrays = self._on_host(self._state)
        if store:
            ids = [task.identity for task in self._real]
            self._checkpoint, record = store.checkpoint(ids, self._epoch, arrays, self._checkpoint)
        else:
            record = Record(self._epoch, {}, functools.partial(dict, arrays), resumable=True)
        for row, task in enumerate(self._real):
            task.resumes = Entry(record, row)
        self._saved_epoch = self._epoch
        now = time.monotonic()
        self._save_at = now + max(CHECKPOINT_SECONDS, (now - began) / _MOST_TIME_SAVING)

    def _save_if_possible(self) -> None:
        """A failure in scoring leaves the state whole, and so may one in a training step."""
        used_up = any(leaf.is_deleted() for leaf in jax.tree.leaves(self._state))
        if self._epoch > self._saved_epoch and not used_up:
            with contextlib.suppress(MemoryError, jax.errors.JaxRuntimeError):
                self._save()
        self._stage.bar.update((self._saved_epoch - self._epoch) * len(self._real))

    def _measure(self, chunk: Chunk) -> Record:
        stage = self._stage
        outputs = self._on_host(stage.trial.measure(chunk, self._state))
        if not stage.keep or self._epoch < stage.stops[-1]:
            return Record(self._epoch, outputs)
        arrays = self._on_host(self._state)
        if stage.keep == "weights":
            arrays = {name: arrays[name] for name in trees.names(chunk.traits.template)}
        return Record(self._epoch, outputs, functools.partial(dict, arrays), stage.keep == "state")

    def _publish(self, record: Record) -> None:
        stage = self._stage
        if stage.store:
            record = stage.store.add([task.identity for task in self._real], record)
        unreported = _not_yet_measured(self._real, record.epoch) if stage.report else []
        for row, task in enumerate(self._real):
            task.outcome.entries += (Entry(record, row),)
        for task in unreported:
            assert stage.report
            with stage.reporting:
                stage.report(task.position, record.epoch, task.outcome.outputs(record.epoch))


def _not_yet_measured(tasks: Sequence[Task], epoch: int) -> list[Task]:
    return [task for task in tasks if task.outcome.measured(epoch) is None]
