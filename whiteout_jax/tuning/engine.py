"""The one map of a trial over settings and replicas: chunks, threads, hosts and resuming."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from whiteout_jax.data import storage
from whiteout_jax.train.batches import require_count
from whiteout_jax.train.loop import Member, Pace, Run, progress_bar
from whiteout_jax.train.programs import Outline, Program
from whiteout_jax.tuning import chunks
from whiteout_jax.tuning.grids import Grid, Stack
from whiteout_jax.tuning.job import Job
from whiteout_jax.tuning.labelled import Outputs
from whiteout_jax.tuning.store import Arrays, Store


class Trial(Protocol):
    """A fit in stages. `run` applies a function of one member to a whole chunk."""

    @property
    def stops(self) -> Sequence[int]:
        """The epochs at which the fits are measured."""

    @property
    def token(self) -> Any:
        """None, or a value that is equal only for trials that compute the same."""

    def outline(self, member: Member) -> Outline: ...
    def describe(self, member: Member) -> str: ...
    def start(self, run: Run) -> Any: ...
    def advance(self, run: Run, state: Any, replica: int, first: int, last: int) -> Any: ...
    def measure(self, run: Run, state: Any) -> Arrays: ...


class Replicas(NamedTuple):
    """The seeds, folds and data sets that each setting is tried on.

    Attributes:
        dims: The labels along each axis.
        keys: A key for each replica.
        kinds: Equal for replicas whose data have equal shapes.
        load: `load(replica, part)` gives the "train" or the "validation" data.
    """

    dims: dict[str, list[Any]]
    keys: jax.Array
    kinds: np.ndarray
    load: Callable[[int, str], Any]


@dataclasses.dataclass(frozen=True)
class Options:
    directory: str | Path | None = None
    chunk_size: int | None = None
    memory_limit: int | None = None
    progress: bool | None = None


@functools.lru_cache(16)
def _reusable_programs(token: Any, machine: Any) -> dict[Any, Program]:
    return {}


class Engine:
    """Runs the fits that are asked for, once each, and holds what they measured."""

    def __init__(self, trial: Trial, grid: Grid, replicas: Replicas, options: Options) -> None:
        if options.chunk_size is not None:
            require_count("chunk_size", options.chunk_size)
        self.trial, self.grid, self.replicas, self.options = trial, grid, replicas, options
        layout = {"settings": grid.dims, "coords": grid.coords, "replicas": replicas.dims}
        self.outputs = Outputs({**layout, "stops": list(trial.stops)})
        self.store = Store(options.directory)
        self.hardware = chunks.Hardware.find(options.memory_limit)
        self.key_data = np.asarray(jax.random.key_data(replicas.keys))
        self.lock, self.stopping = threading.Lock(), threading.Event()
        self.paces: dict[Any, Pace] = {}
        self._programs: dict[Any, Program] = {}
        self._capacities: dict[int, int] = {}
        self._shapes: dict[Any, list[chunks.Shape]] = {}

    def member(self, stack: Stack, replica: int = 0) -> Member:
        """One fit's arguments, for tracing."""
        setting = stack.assemble(stack.varying(np.array(0)), stack.constant())
        return Member(setting, self.replicas.keys[replica], self.replicas.load(replica, "train"))

    @contextlib.contextmanager
    def open(self, identity: Callable[[], dict[str, str]], code: str) -> Iterator[None]:
        """Takes the folder, if it holds this sweep or none, and reads what is finished.

        Args:
            identity: Gives a digest of each input, by the name that a refusal calls it.
            code: What a refusal calls the trial's program.
        """
        manifest: dict[str, Any] = {"layout": self.outputs.layout, "identity": {}}
        if self.options.directory is not None:
            stacks = self.grid.stacks
            numbers = [a for s in stacks for a in (s.members, *s.varying(slice(None)))]  # type: ignore[arg-type]
            numbers += [a for stack in stacks for a in stack.constant()]
            programs = "".join(self.trial.describe(self.member(stack)) for stack in stacks)
            manifest["identity"] = {
                **identity(),
                "settings": storage.digest(repr(self.grid.dims), *numbers),
                "seeds or key": storage.digest(self.key_data),
                code: hashlib.sha256(programs.encode()).hexdigest(),
            }
            manifest["versions"] = storage.versions("jax", "flax", "optax")
        with self.store.writing(manifest, jax.process_index()):
            for result in self.store.results():
                self.outputs.record(*result)
            yield

    def program(self, function: Any, number: int, shape: chunks.Shape, donate: bool) -> Program:
        stack, hardware = self.grid.stacks[number], self.hardware
        impl, token = jax.random.key_impl(self.replicas.keys), self.trial.token
        layout = (stack.structure, tuple(stack.varies)) if token else number
        machine = (hardware.devices, hardware.threads, impl, jax.enable_x64.value)
        programs = _reusable_programs(token, machine) if token else self._programs
        key = (function.__name__, layout, shape, donate, machine)
        with self.lock:
            if key not in programs:
                programs[key] = Program(
                    chunks.lift(function, stack, impl, shape, hardware),
                    donate_first=donate,
                    one_core=hardware.threads > 1,
                    inspect=hardware.admit,
                )
            return programs[key]

    def run(
        self, wanted: Any = True, stage: int = -1, *, keep: bool = False, widest: int | None = None
    ) -> None:
        """Brings fits up to a stage.

        Args:
            wanted: A mask over settings x replicas.
            stage: An index into the trial's stops.
            keep: Whether to store the states at that stage even if it is the last.
            widest: A limit on the settings side by side, so that later calls can use the program.
        """
        stage %= len(self.trial.stops)
        wanted = np.broadcast_to(wanted, self.outputs.done.shape[1:])
        mine, stop = self._owners() == jax.process_index(), self.trial.stops[stage]
        epochs = self._state_epochs(stop)
        todo = wanted & mine & (~self.outputs.done[stage] | (keep & (epochs < stop)))
        total = int(np.maximum(stop - epochs[todo], 1).sum())
        unit = " fit-epochs" if stop else " trials"
        with progress_bar(self.options.progress, total=total, unit=unit, unit_scale=True) as bar:
            for number, stack in enumerate(self.grid.stacks):
                job = Job(self, number, stage, keep, bar)
                while (left := todo[stack.members] & ~job.finished).any():
                    self._run_stack(job, left, widest)
        self._share(stage, wanted)
        self.store.find_parts()

    def _state_epochs(self, limit: int) -> np.ndarray:
        epochs = np.zeros(self.outputs.done.shape[1:], np.int32)
        for setting, replica, epoch in self.store.state_epochs():
            if epochs[setting, replica] < epoch <= limit:
                epochs[setting, replica] = epoch
        return epochs

    def _run_stack(self, job: Job, todo: np.ndarray, widest: int | None) -> None:
        number, stack = job.number, self.grid.stacks[job.number]
        if number not in self._capacities:
            usual = self.hardware.capacity(self.trial.outline(self.member(stack)))
            self._capacities[number] = self.options.chunk_size or usual
        capacity = min(self._capacities[number], widest or self._capacities[number])
        epochs = self._state_epochs(self.trial.stops[job.stage])[stack.members]
        tasks = []
        for kind in np.unique(self.replicas.kinds[todo.any(0)]):
            same = todo & (self.replicas.kinds == kind)
            known = self._shapes.setdefault((number, kind), [])
            shape = self.hardware.plan(same.sum(0), capacity, known)
            if self.trial.token and self.hardware.threads > 1:  # One program for any grid.
                shape = chunks.Shape(1, capacity)
            known.append(shape)
            for epoch in np.unique(epochs[same]).tolist():
                packed = chunks.pack(same & (epochs == epoch), shape, len(self.hardware.devices))
                tasks += [functools.partial(job.run_chunk, shape, epoch, *part) for part in packed]
        try:
            self._execute(tasks)
        except chunks.TooLarge as error:
            if capacity > 1:
                self._capacities[number] = max(int(capacity / max(error.excess, 2)), 1)
            elif self.hardware.threads > 1:
                self.hardware = dataclasses.replace(self.hardware, threads=1)
            else:
                raise

    def _execute(self, tasks: Sequence[Callable[[], None]]) -> None:
        self.stopping.clear()
        # JAX's context managers hold for one thread, so the workers take over the caller's.
        x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value

        def work(task: Callable[[], None]) -> None:
            with jax.enable_x64(x64), jax.default_matmul_precision(precision):
                task()

        with concurrent.futures.ThreadPoolExecutor(self.hardware.threads) as pool:
            try:
                for future in concurrent.futures.as_completed(pool.submit(work, t) for t in tasks):
                    future.result()
            finally:  # After Ctrl-C or an error, running chunks store their states and return.
                self.stopping.set()
                pool.shutdown(cancel_futures=True)

    def _owners(self) -> np.ndarray:
        """Which process runs each fit. It needs no agreement, so none can be missed."""
        processes, shape = jax.process_count(), self.outputs.done.shape[1:]
        settings, replicas = np.indices(shape, np.int32, sparse=True)
        spread = replicas if shape[1] % processes == 0 else settings + replicas
        return np.broadcast_to(spread % processes, shape)

    def _share(self, stage: int, wanted: np.ndarray) -> None:
        """Gives every process the results of all."""
        if jax.process_count() == 1 or not wanted.any():
            return
        owned = wanted & (self._owners() == jax.process_index()) & self.outputs.done[: stage + 1]
        index = np.nonzero(owned)
        arrays = {f"/{name}": array[index] for name, array in self.outputs.arrays.items()}
        message = np.frombuffer(storage.pack({"index": np.stack(index, 1), **arrays}), np.uint8)
        sizes = multihost_utils.process_allgather(np.int32(len(message)))
        padded = np.pad(message, (0, sizes.max() - len(message)))
        for size, row in zip(sizes, multihost_utils.process_allgather(padded), strict=True):
            theirs = storage.unpack(row[:size].tobytes(), "A message from another process")
            places = theirs.pop("index")
            for measured in np.unique(places[:, 0]):
                at = places[:, 0] == measured
                outputs = {name[1:]: array[at] for name, array in theirs.items()}
                self.outputs.record(measured, places[at, 1:], outputs)
