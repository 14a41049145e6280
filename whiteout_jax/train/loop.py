"""Drives the step through epochs: inside one compiled loop, or from Python where that is faster."""

import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from tqdm.auto import tqdm

from whiteout_jax.aliases import Data, PyTree, Setting
from whiteout_jax.noise.sampling import derive
from whiteout_jax.train.batches import Batch
from whiteout_jax.train.step import Learner, TrainState
from whiteout_jax.train.streams import Stream

LONGEST_SEGMENT = 2048
# Steps in one pass of a compiled loop. A GPU's host checks the loop's condition after each pass.
UNROLL = 1
_SEGMENT_SECONDS = 0.3


class Member(NamedTuple):
    """What sets one fit apart from the others of a sweep."""

    setting: Setting
    key: Array
    data: Data


class PerFit(NamedTuple):
    """Marks an argument of `run` that, like the state, has a value for each fit."""

    value: PyTree


# run(function, state, *shared) compiles and calls function(member, state, *shared), for one
# member or for many. A function that returns a new state may be given `donate=True`.
Run = Callable[..., PyTree]
# A state, and the loss on the way to it.
Progress = tuple[TrainState, Array]
# A state, and the losses of the epochs so far, if they are kept.
_History = tuple[TrainState, Array | None]


class _Step(NamedTuple):
    """A step to run from Python: `function(member, state, *args)`, on a batch of `rows` rows."""

    function: Callable[..., Progress]
    args: tuple[PyTree, ...]
    rows: int


def progress_bar(progress: bool | None, **options: object) -> tqdm:
    """A bar on standard error. With `progress=None`, only on a terminal or in a notebook."""
    disable = None if progress is None else not progress
    pause = 0.1 if sys.stderr.isatty() else 5
    return tqdm(disable=disable, leave=False, mininterval=pause, **options)


class Segmenter:
    """Cuts epochs into segments short enough for progress and Ctrl-C, and long enough for speed."""

    def __init__(self, longest: int = LONGEST_SEGMENT) -> None:
        self._length, self._longest = 1, longest

    def segments(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The first and last epoch of each segment. The time until the next is asked for counts."""
        while first < last:
            end = min(first + self._length, last)
            began = time.perf_counter()
            yield first, end
            seconds_per_epoch = (time.perf_counter() - began + 1e-9) / (end - first)
            longest = min(8 * self._length, self._longest)
            self._length = max(1, min(int(_SEGMENT_SECONDS / seconds_per_epoch), longest))
            first = end


class Loop:
    """The epochs of a fit, or of many fits at once.

    Args:
        learner: Builds a member's learner. It is called while tracing.
        batch_size: None for the full batch.
        stream: The source of the batches, if they are not in the member's data.
        scanned: Whether the loop itself is compiled.
        history: Whether `advance` reports each epoch's loss.
        split_batch: Shards each batch over the devices, if several share one fit.
        by_columns: Whether the compiled loop holds a full batch of inputs as inputs x rows. For a
            tall table under a rearranged program, the first layer's products are then quicker.
    """

    def __init__(
        self,
        learner: Callable[[Member], Learner],
        *,
        batch_size: int | None,
        stream: Stream | None,
        scanned: bool,
        history: bool,
        split_batch: Callable[[Batch], Batch] = lambda batch: batch,
        by_columns: bool = False,
    ) -> None:
        if batch_size is not None and stream:
            raise ValueError("A stream brings its own batches, so batch_size must be None.")
        self.learner, self.stream = learner, stream
        self._batch_size, self._split_batch = batch_size, split_batch
        self._scanned = scanned and not stream
        self._history, self._by_columns = history, by_columns

    def start(self, member: Member, weights: nnx.State | None) -> TrainState:
        return self.learner(member).start(weights)

    def advance(
        self,
        run: Run,
        state: TrainState,
        rows: int,
        first: int,
        last: int,
        stream: Stream | None = None,
    ) -> tuple[TrainState, np.ndarray]:
        """Trains from epoch `first` up to `last`. Returns the state and each epoch's mean loss.

        A `stream` takes the place of the loop's own. Without `history` there may be no losses.
        """
        if self._scanned:
            state, losses = run(self.epochs, state, np.int32(first), np.int32(last), donate=True)
            return state, np.asarray(losses)[: last - first] if self._history else np.empty(0)
        means = []
        for epoch in range(first, last):
            steps = self._steps(run, rows, np.int32(epoch), stream or self.stream)
            state, mean = _run_steps(run, state, steps)
            means.append(mean)
        return state, np.asarray(means)

    def _steps(
        self, run: Run, rows: int, epoch: np.int32, stream: Stream | None
    ) -> Iterator[_Step]:
        if stream:
            for index, batch in enumerate(stream(int(epoch))):
                args = (batch.whole(), epoch, np.int32(index))
                yield _Step(self.step_on, args, len(batch.weight))
        elif self._batch_size is None or self._batch_size >= rows:
            yield _Step(self.step_on, (None, epoch, np.int32(0)), rows)
        else:
            order = PerFit(run(self._order, None, epoch))
            for index, first in enumerate(range(0, rows, self._batch_size)):
                size = min(self._batch_size, rows - first)
                function = self._full_step if size == self._batch_size else self._short_step
                yield _Step(function, (order, epoch, np.int32(index)), size)

    def _order(self, member: Member, _: None, epoch: Array) -> Array:
        """The order of the rows in an epoch."""
        return member.data.shuffle(derive(derive(member.key, 0), epoch))

    def _batch(self, member: Member, order: Array, index: Array | int, *, short: bool) -> Batch:
        """One batch of an epoch. The last is `short` if the batch size does not divide the rows."""
        assert self._batch_size
        size = len(order) % self._batch_size if short else self._batch_size
        return member.data.take(lax.dynamic_slice_in_dim(order, index * self._batch_size, size))

    def _step(
        self,
        learner: Learner,
        member: Member,
        state: TrainState,
        batch: Batch,
        epoch: Array,
        index: Array | int,
    ) -> Progress:
        key = derive(derive(derive(member.key, 1), epoch), index)
        return learner.step(state, self._split_batch(batch), key)

    def step_on(
        self, member: Member, state: TrainState, batch: Batch | None, epoch: Array, index: Array
    ) -> Progress:
        """One step on `batch`, or on all of the member's rows if that is None."""
        batch = member.data.whole() if batch is None else batch
        return self._step(self.learner(member), member, state, batch, epoch, index)

    def _full_step(
        self, member: Member, state: TrainState, order: PerFit, epoch: Array, index: Array
    ) -> Progress:
        batch = self._batch(member, order.value, index, short=False)
        return self.step_on(member, state, batch, epoch, index)

    def _short_step(
        self, member: Member, state: TrainState, order: PerFit, epoch: Array, index: Array
    ) -> Progress:
        batch = self._batch(member, order.value, index, short=True)
        return self.step_on(member, state, batch, epoch, index)

    def epochs(
        self, member: Member, state: TrainState, first: Array, last: Array
    ) -> tuple[TrainState, Array | None]:
        """The compiled loop. With `history`, the losses fill the start of a fixed-length array."""
        learner, whole = self.learner(member), member.data.whole()
        is_one_batch = self._batch_size is None or self._batch_size >= len(whole.weight)
        columns = whole.x.T if is_one_batch and self._by_columns else None

        def add_epoch(epoch: Array, carry: _History) -> _History:
            state, losses = carry
            if is_one_batch:
                batch = whole if columns is None else whole._replace(x=columns.T)
                state, loss = self._step(learner, member, state, batch, epoch, 0)
            else:
                state, loss = self._shuffled_epoch(learner, member, state, epoch)
            if losses is not None:
                losses = losses.at[epoch - first].set(loss)
            return state, losses

        def add_epochs(index: Array, carry: _History) -> _History:
            for offset in range(UNROLL):
                carry = add_epoch(first + index * UNROLL + offset, carry)
            return carry

        carry = (state, jnp.zeros(LONGEST_SEGMENT) if self._history else None)
        done = first
        if is_one_batch and UNROLL > 1:  # JAX unrolls only a loop whose length it knows.
            passes = (last - first) // UNROLL
            carry = lax.fori_loop(0, passes, add_epochs, carry)
            done = first + passes * UNROLL
        return lax.fori_loop(done, last, add_epoch, carry)

    def _shuffled_epoch(
        self, learner: Learner, member: Member, state: TrainState, epoch: Array
    ) -> Progress:
        batch_size, real_rows = self._batch_size, member.data.count
        assert batch_size
        order = self._order(member, None, epoch)
        full_batches, leftover = divmod(len(order), batch_size)

        def add_batch(index: Array | int, carry: Progress, short: bool = False) -> Progress:
            state, mean_loss = carry
            batch = self._batch(member, order, index, short=short)
            state, loss = self._step(learner, member, state, batch, epoch, index)
            unpadded = jnp.minimum(len(batch.weight), real_rows - index * batch_size)
            return state, mean_loss + (loss * unpadded / real_rows).astype(jnp.float32)

        carry = lax.fori_loop(0, full_batches, add_batch, (state, jnp.float32(0)), unroll=UNROLL)
        return add_batch(full_batches, carry, short=True) if leftover else carry


def _run_steps(
    run: Run, state: TrainState, steps: Iterator[_Step]
) -> tuple[TrainState, np.ndarray]:
    """The state after an epoch's steps, and the mean of their losses over the rows."""
    total, rows = np.asarray(0.0), 0
    previous_loss, previous_rows = 0.0, 0
    for step in steps:
        state, loss = run(step.function, state, *step.args, donate=True)
        # Waiting for the step before keeps the device busy and its queue of batches short.
        total = total + np.asarray(previous_loss) * previous_rows
        previous_loss, previous_rows = loss, step.rows
        rows += step.rows
    return state, (total + np.asarray(previous_loss) * previous_rows) / rows
