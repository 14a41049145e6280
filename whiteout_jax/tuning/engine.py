"""The one map of a trial over settings and replicas: chunks, threads, hosts and resuming."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from whiteout_jax.data import storage
from whiteout_jax.train.fit import progress_bar, require_count
from whiteout_jax.train.loop import Member, Pace, Run
from whiteout_jax.train.programs import Outline, Program
from whiteout_jax.tuning import chunks
from whiteout_jax.tuning.grids import Grid, Stack
from whiteout_jax.tuning.labelled import Outputs
from whiteout_jax.tuning.store import Arrays, Store

CHECKPOINT_SECONDS = 30.0


class Trial(Protocol):
    """A fit in stages. `run` applies a function of one member to a whole chunk."""

    stops: Sequence[int]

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


def program_text(function: Callable[..., Any], *args: Any) -> str:
    """What a function computes, in a form that does not depend on the devices at hand."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cpu",)).as_text()
    return re.sub(r"^module @\S+", "", text)


def named_arrays(tree: Any) -> Arrays:
    """Host arrays by path, in dtypes that NumPy and safetensors know."""

    def to_host(leaf: Any) -> np.ndarray:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array

    return {leaf_name(path): to_host(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "value"


def fill(template: Any, arrays: Arrays) -> Any:
    """Undoes `named_arrays`."""
    return jax.tree.map_with_path(lambda p, like: arrays[leaf_name(p)].astype(like.dtype), template)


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
            packages = ("whiteout_jax", "jax", "flax", "optax")
            manifest["versions"] = {name: importlib.metadata.version(name) for name in packages}
        with self.store.writing(manifest, jax.process_index()):
            for result in self.store.results():
                self.outputs.record(*result)
            yield

    def program(self, function: Any, number: int, shape: chunks.Shape, donate: bool) -> Program:
        with self.lock:
            key = (function, number, shape, donate)
            if key not in self._programs:
                impl, stack = jax.random.key_impl(self.replicas.keys), self.grid.stacks[number]
                lifted = chunks.lift(function, stack, impl, shape, self.hardware)
                self._programs[key] = Program(
                    lifted,
                    donate_first=donate,
                    one_core=self.hardware.threads > 1,
                    inspect=lambda built: self.hardware.admit(built),
                )
            return self._programs[key]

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

    def _state_epochs(self, limit: int) -> np.ndarray:
        epochs = np.zeros(self.outputs.done.shape[1:], np.int32)
        for setting, replica, epoch in self.store.state_epochs():
            if epochs[setting, replica] < epoch <= limit:
                epochs[setting, replica] = epoch
        return epochs

    def _run_stack(self, job: "Job", todo: np.ndarray, widest: int | None) -> None:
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
            known.append(shape := self.hardware.plan(same.sum(0), capacity, known))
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


class Job:
    """Takes chunks of one stack of settings up to one stage."""

    def __init__(self, engine: Engine, number: int, stage: int, keep: bool, bar: Any) -> None:
        self.engine, self.number, self.stage, self.bar = engine, number, stage, bar
        self.stack = engine.grid.stacks[number]
        self.keep = keep or stage < len(engine.trial.stops) - 1
        self.finished = np.zeros((len(self.stack.members), len(engine.key_data)), bool)

    def _runner(self, shape: chunks.Shape, settings: np.ndarray, replicas: np.ndarray) -> Run:
        engine = self.engine
        varying, constant = jax.device_put((self.stack.varying(settings), self.stack.constant()))

        @functools.cache
        def data(part: str) -> Any:
            loaded = {replica: engine.replicas.load(replica, part) for replica in set(replicas)}
            stacked = jax.tree.map(lambda *rows: np.stack(rows), *map(loaded.get, replicas))
            return engine.hardware.place((engine.key_data[replicas], stacked))

        def run(
            function: Any, state: Any, *args: Any, donate: bool = False, part: str = "train"
        ) -> Any:
            program = engine.program(function, self.number, shape, donate)
            return program(state, varying, data(part), constant, *args)

        return run

    def run_chunk(
        self, shape: chunks.Shape, epoch: int, settings: Any, replicas: Any, real: Any
    ) -> None:
        engine, trial, store = self.engine, self.engine.trial, self.engine.store
        run = self._runner(shape, settings, replicas)
        columns = np.broadcast_to(replicas[:, None], settings.shape)
        slots = np.stack([self.stack.members[settings], columns], -1)
        fits, stored_at, stored = slots[real], time.monotonic(), epoch > 0

        def save(state: Any) -> None:
            arrays = {name: array[real] for name, array in named_arrays(state).items()}
            each = ({name: array[i] for name, array in arrays.items()} for i in range(len(fits)))
            store.replace_states(epoch, zip(map(tuple, fits.tolist()), each, strict=True))

        state = trial.start(run)
        if epoch:
            state, epoch = self._restore(state, slots, epoch)
        pace = engine.paces.setdefault((self.number, shape), Pace())
        for stage, stop in enumerate(trial.stops[: self.stage + 1]):
            if stop < epoch:
                continue
            for first, epoch in pace.segments(epoch, stop):  # noqa: B020
                state = jax.block_until_ready(trial.advance(run, state, replicas[0], first, epoch))
                self.bar.update((epoch - first) * len(fits))
                due = time.monotonic() - stored_at > CHECKPOINT_SECONDS
                if store.directory and (due or engine.stopping.is_set()):
                    save(state)
                    stored_at, stored = time.monotonic(), True
                if engine.stopping.is_set():
                    return
            if stage == self.stage and self.keep:
                save(state)
            if not engine.outputs.done[stage, *fits.T].all():
                outputs = {name: a[real] for name, a in trial.measure(run, state).items()}
                with engine.lock:
                    engine.outputs.record(stage, fits, outputs)
                store.add_results(stage, fits, outputs)
        if stored and not self.keep:
            store.replace_states(epoch, ((tuple(fit), None) for fit in fits.tolist()))
        self.bar.update(0 if epoch else len(fits))
        self.finished[settings[real], columns[real]] = True

    def _restore(self, fresh: Any, slots: np.ndarray, epoch: int) -> tuple[Any, int]:
        each = [self.engine.store.state(tuple(fit), epoch) for fit in slots.reshape(-1, 2).tolist()]
        if any(state is None for state in each):  # Another host's file has moved on: start again.
            return fresh, 0
        arrays = jax.tree.map(lambda *a: np.stack(a).reshape(slots.shape[:2] + a[0].shape), *each)
        return self.engine.hardware.place(fill(fresh, arrays)), epoch
