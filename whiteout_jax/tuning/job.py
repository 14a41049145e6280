"""Takes one chunk of fits through its epochs, storing what a kill would otherwise lose."""

import functools
import time
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from whiteout_jax.train.loop import Pace, Run
from whiteout_jax.tuning import chunks
from whiteout_jax.tuning.trees import fill, named_arrays

if TYPE_CHECKING:
    from whiteout_jax.tuning.engine import Engine

CHECKPOINT_SECONDS = 30.0


class Job:
    """Takes chunks of one stack of settings up to one stage."""

    def __init__(self, engine: "Engine", number: int, stage: int, keep: bool, bar: Any) -> None:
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
