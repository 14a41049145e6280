"""Packs fits into chunks that the memory can hold, and trains those on every thread."""

import functools
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from whiteout_jax.train.loop import Segmenter
from whiteout_jax.tuning import chunks, sizing, workers
from whiteout_jax.tuning.chunks import Shape
from whiteout_jax.tuning.job import Job
from whiteout_jax.tuning.runs import Call, DryChunk
from whiteout_jax.tuning.tasks import Group, Kind, Stage, Task, sort_into_groups

T = TypeVar("T")


class _OutOfMemory(Exception):
    """Says which chunk an allocation failed in. Its cause is that failure."""

    def __init__(self, kind: Kind, shape: Shape) -> None:
        self.kind, self.shape = kind, shape


def _blaming(kind: Kind, shape: Shape, work: Callable[[], T]) -> T:
    try:
        return work()
    except Exception as error:
        if sizing.is_out_of_memory(error):
            raise _OutOfMemory(kind, shape) from error
        raise


class Scheduler:
    """Sizes and trains the chunks of a runner. What it learns about sizes serves later lists."""

    def __init__(self, sizer: sizing.Sizer) -> None:
        self.sizer = sizer
        self._segmenters: dict[tuple[Kind, Shape], Segmenter] = {}
        self._chosen: dict[Hashable, list[Shape]] = {}

    def train(self, tasks: Sequence[Task], stage: Stage, widest: int | None) -> None:
        """Trains the fits. Every program is compiled, and seen to fit, before the first step."""
        while tasks:
            groups = sort_into_groups(tasks, stage.trial)
            try:
                self._run(groups, self._fitting_shapes(groups, stage, widest), stage)
                return
            except _OutOfMemory as failure:
                assert failure.__cause__
                self.sizer.shrink(failure.kind, failure.shape, failure.__cause__)
            gc.collect()  # The error's traceback held the arrays of the failed chunk.
            tasks = [task for task in tasks if not task.finished]

    def _fitting_shapes(
        self, groups: Sequence[Group], stage: Stage, widest: int | None
    ) -> list[Shape]:
        while True:
            shapes = [self._shape(group, stage, widest) for group in groups]
            self._compile(groups, shapes, stage)
            hardware, settled = self.sizer.hardware, True
            for group, shape in zip(groups, shapes, strict=True):
                if self.sizer.adjust(group.kind, shape, self._compiled(group.kind)[shape]):
                    settled = False
                if self.sizer.hardware != hardware:  # The other figures are for the old one.
                    break
            if settled:
                return shapes

    def _name(self, kind: Kind) -> Hashable:
        """All that decides a chunk's programs, apart from its plan and its shape."""
        hardware = self.sizer.hardware
        return kind[1:], kind.plan.varies, hardware.devices, hardware.one_core

    def _compiled(self, kind: Kind) -> dict[Shape, int]:
        """The bytes needed by each shape that this plan has had for this kind of chunk."""
        return kind.plan.compiled.setdefault(self._name(kind), {})

    def _remembered(self, kind: Kind, stage: Stage) -> dict[Hashable, int]:
        """The same for all equal plans. A stream's batches may differ from call to call."""
        is_vouched_for = kind.lengths in kind.plan.traits.traced_lengths and stage.trial.parallel
        return kind.plan.shared_cache.sizes if is_vouched_for else {}

    def _shape(self, group: Group, stage: Stage, widest: int | None) -> Shape:
        kind, hardware = group.kind, self.sizer.hardware
        capacity = self.sizer.capacity(kind, kind.plan.outline)
        if widest and hardware.is_cpu:  # A narrow chunk would leave an accelerator idle.
            capacity = min(capacity, widest)
        row_sizes = np.array([len(row) for row in group.rows])
        parallel = hardware.threads * len(hardware.devices)
        # Groups that start at other epochs, or differ only in their validation rows, as a refit
        # does, can share the program that trains.
        chosen = self._chosen.setdefault((kind.plan, kind.lengths[0], kind.columns), [])
        known = [*chosen, *self._compiled(kind)]
        if not hardware.is_cpu:  # Not the narrow chunk that was compiled only to be measured.
            wanted = min(capacity, row_sizes.sum() / parallel)
            known = [shape for shape in known if 2 * shape.fits > wanted]
        if stage.trial.pure and hardware.is_cpu:
            shape = sizing.standard_shape(row_sizes, capacity, parallel, known)
        else:
            shape = sizing.quickest_shape(row_sizes, capacity, parallel, known)
        if kind.plan.outline.uses_rbg:  # Under vmap, every row would use the first row's key.
            shape = shape._replace(rows=1)
        if shape not in chosen:
            chosen.append(shape)
        return shape

    def _compile(self, groups: Sequence[Group], shapes: Sequence[Shape], stage: Stage) -> None:
        """This thread traces each program in turn, while the others compile those before it."""
        hardware = self.sizer.hardware
        sizes: dict[tuple[Kind, Shape], list[Future]] = {}

        def compile_later(kind: Kind, shape: Shape, call: Call) -> None:
            def size() -> int:
                return sizing.bytes_needed(call.lowered.compile())

            sizes[kind, shape].append(submit(functools.partial(_blaming, kind, shape, size)))

        with workers.pool(hardware.threads, stage.stopping) as submit:
            for (kind, rows), shape in zip(groups, shapes, strict=True):
                known = self._remembered(kind, stage).get((self._name(kind), shape))
                if known is not None:
                    self._compiled(kind)[shape] = known
                if shape in self._compiled(kind) or (kind, shape) in sizes:
                    continue
                sizes[kind, shape] = []
                on_call = functools.partial(compile_later, kind, shape)
                DryChunk(rows[0][0], shape, kind, hardware, stage, on_call).go_through()
            for (kind, shape), futures in sizes.items():
                workers.wait(futures)
                needed = max(future.result() for future in futures)
                self._compiled(kind)[shape] = needed
                self._remembered(kind, stage)[self._name(kind), shape] = needed

    def _run(self, groups: Sequence[Group], shapes: Sequence[Shape], stage: Stage) -> None:
        hardware = self.sizer.hardware

        def jobs() -> Iterator[Callable[[], None]]:
            for (kind, rows), shape in zip(groups, shapes, strict=True):
                segmenter = self._segmenters.setdefault((kind, shape), Segmenter())
                for tasks, wanted in chunks.pack(rows, shape, len(hardware.devices)):
                    job = Job(tasks, wanted, kind, hardware, stage, segmenter)
                    yield functools.partial(_blaming, kind, shape, job.run)

        workers.run_all(jobs(), hardware.threads, stage.stopping)
