"""The programs that train one kind of model on data of one shape.

Everything that can change without a new trace is an argument of these programs: the model's
variables (its weights and its noise's numbers), the key, the data and the epochs.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from whiteout_jax.aliases import Data, PyTree
from whiteout_jax.nn.silence import require_noise_is_used
from whiteout_jax.noise.sampling import derive
from whiteout_jax.programs.program import Program, compiling_quickly
from whiteout_jax.programs.traces import Outline, on_cpu
from whiteout_jax.train import placement, scoring, streams
from whiteout_jax.train.batches import Rows, first_rows
from whiteout_jax.train.checks import TargetCheck, skip_noise
from whiteout_jax.train.inputs import Source
from whiteout_jax.train.loop import Loop, Member, Run
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.objectives import Objective
from whiteout_jax.train.optimizers import Optimizer
from whiteout_jax.train.placement import Placement
from whiteout_jax.train.step import Frame, Learner, TrainState, all_finite
from whiteout_jax.train.trainer import Advance, Validate

_LARGEST_REARRANGED = 2**16  # A model with larger kernels gains nothing from another layout.
_LARGEST_TRANSPOSED = 2**20  # A second copy of a larger table is not worth its memory.
# Round figures, which serve only to tell a fit of a second from a longer one.
_CPU_MULTIPLICATIONS_PER_SECOND, _CPU_BYTES_PER_SECOND, _CPU_SECONDS_PER_STEP = 5e10, 2e10, 1e-5
_OPTIMISING_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The arguments of `fit` that are compiled into its programs."""

    optimizer: Optimizer
    objective: Objective
    batch_size: int | None
    metrics: Mapping[str, Loss]
    trainable: nnx.filterlib.Filter
    devices: Sequence[jax.Device] | None


class CompiledFit:
    """Traces a model once, to learn its outputs and its size. Each program is traced when needed.

    Args:
        graph: The model's structure.
        variables: Its variables. Only their shapes and shardings count, as for the other arrays.
        key: The fit's key.
        training: The training data.
        held_out: Any validation data.
        options: How to train.

    Attributes:
        check: Refuses targets that this model cannot be trained on.
        placement: The devices that train it.
    """

    def __init__(
        self,
        graph: nnx.GraphDef,
        variables: nnx.State,
        key: Array,
        training: Source,
        held_out: Source | None,
        options: FitOptions,
    ) -> None:
        self._graph, self._options = graph, options
        self._traced_rows = len(training.rows.weight)
        self._step_rows = min(options.batch_size or self._traced_rows, self._traced_rows)
        data = (training.rows, held_out.rows if held_out else None)
        self.check = TargetCheck(options.objective)
        self.placement = Placement.as_given(variables, data)
        forward = self._trace_forward(Member(variables, key, training.rows))
        self._outline = Outline.of(forward)
        self._multiplications = placement.count_multiplications(forward)  # For all the rows.
        trained = jax.tree.leaves(nnx.filter_state(variables, options.trainable))
        self._weight_bytes = sum(np.size(w) * jnp.result_type(w).itemsize for w in trained)
        if self.placement.mesh is None:
            devices = options.devices or self._useful_devices((variables, data))
            self.placement = Placement.data_parallel(devices) if devices else self.placement
        elif options.devices:
            raise ValueError("The model or the data lie on a mesh already. Leave out `devices`.")

        largest_weight = max(np.size(leaf) for leaf in jax.tree.leaves(variables))
        self._is_small = self.placement.mesh is None and largest_weight <= _LARGEST_REARRANGED
        self._is_scanned = training.stream is None and not self._outline.convolves_on_cpu
        self._loop = Loop(
            self._learner,
            batch_size=options.batch_size,
            stream=None,
            scanned=self._is_scanned,
            history=True,
            split_batch=self.placement.split_batch,
            by_columns=self._is_small and on_cpu() and _is_small_tall_table(training.rows.x),
        )
        self._scorer = scoring.Scorer(
            self._model_at, options.objective, options.metrics, self.placement.split_batch
        )
        self._programs: dict[Callable[..., PyTree], Program] = {}

    def _learner(self, member: Member) -> Learner:
        model, options = nnx.merge(self._graph, member.setting, copy=True), self._options
        return Learner(model, options.optimizer, options.objective, options.trainable)

    def _model_at(self, member: Member, state: TrainState) -> nnx.Module:
        return self._learner(member).model_at(state)

    def _trace_forward(self, member: Member) -> jax.extend.core.ClosedJaxpr:
        def forward(member: Member) -> Array:
            model = self._learner(member).model
            skip_noise(model)
            batch = self.placement.split_batch(member.data.whole())
            return self.check.trace(model, batch, member.key)

        with self.placement.entered():
            trace = jax.make_jaxpr(forward)(member)
            if self.check.has_idle_noise:
                few_rows = first_rows(member.data.x, 2 * self.placement.row_shards)
                require_noise_is_used(self._learner(member).model, few_rows)
        return trace

    def _useful_devices(self, arrays: PyTree) -> Sequence[jax.Device]:
        """All the accelerators if a step is large enough to gain from them, and otherwise none."""
        devices = placement.spare_accelerators(arrays)[: self._step_rows]
        per_step = self._multiplications * self._step_rows / self._traced_rows
        if placement.gains_from_devices(len(devices), per_step, self._weight_bytes):
            return devices
        return []

    def is_brief(self, epochs: int) -> bool:
        """Whether training on a CPU would take less time than optimising its programs does."""
        steps = self._traced_rows / self._step_rows
        # An optimizer goes over the weights several times in each step.
        moved = self._outline.total_bytes + steps * 10 * self._weight_bytes
        computing = 3 * self._multiplications / _CPU_MULTIPLICATIONS_PER_SECOND
        seconds = computing + moved / _CPU_BYTES_PER_SECOND + steps * _CPU_SECONDS_PER_STEP
        return self._is_scanned and epochs * seconds < _OPTIMISING_SECONDS

    def member(self, variables: nnx.State, key: Array, training: Source) -> Member:
        """One call's arrays, on their devices."""
        rows = None
        if training.stream is None:
            is_one_batch = self._step_rows == self._traced_rows
            rows = self.placement.put(training.rows, split_rows=is_one_batch)
        if self.placement.mesh is not None:
            variables, key = self.placement.put((variables, key))
        return Member(variables, key, rows)

    def _run(self, member: Member) -> Run:
        def run(
            function: Callable[..., PyTree], state: PyTree, *args: PyTree, donate: bool = False
        ) -> PyTree:
            if function not in self._programs:
                self._programs[function] = self._program(function, donate)
            with self.placement.entered():
                return self._programs[function](state, member, *args)

        return run

    def _program(self, function: Callable[..., PyTree], donate: bool) -> Program:
        def keep_layout(result: PyTree) -> PyTree:
            return self.placement.keep_layout(result) if _is_state(result) else result

        def state_first(state: TrainState, member: Member, *args: PyTree) -> PyTree:
            results = function(member, state, *args)
            if self.placement.mesh is None:
                return results
            return jax.tree.map(keep_layout, results, is_leaf=_is_state)

        rearrange = self._is_small and function == self._epochs
        return Program(state_first, donate_first=donate, rearrange=rearrange)

    def start(self, member: Member, epochs: int) -> tuple[TrainState, Frame]:
        """The state before the first step, and the rest of the model that the fit will return."""
        with compiling_quickly(level=0):  # It runs once, and does little but fill arrays.
            return self._run(member)(self._start, None, np.int32(epochs))

    def _start(self, member: Member, _: None, epochs: Array) -> tuple[TrainState, Frame]:
        learner = self._learner(member)
        state = learner.start()
        # The loop, a sweep's `rngs` and `as_module` derive their keys from 0 to 3.
        return state, learner.frame(state, derive(derive(member.key, 4), epochs))

    def advancer(self, member: Member, training: Source) -> Advance:
        """The function that trains this call's model for some epochs."""
        run = self._run(member)
        stream = self._checked(training.stream) if training.stream else None

        def in_one_program(state: TrainState, first: int, last: int) -> PyTree:
            state, losses, is_finite = run(self._epochs, state, np.int32(first), np.int32(last))
            return state, np.asarray(losses)[: last - first], bool(is_finite)

        def step_by_step(state: TrainState, first: int, last: int) -> PyTree:
            with compiling_quickly():
                state = run(_copy, state)  # Each step reuses the buffers of the one before.
            state, losses = self._loop.advance(run, state, self._traced_rows, first, last, stream)
            with compiling_quickly():
                return state, losses, bool(run(_weights_are_finite, state))

        return in_one_program if self._is_scanned else step_by_step

    def _epochs(
        self, member: Member, state: TrainState, first: Array, last: Array
    ) -> tuple[TrainState, Array | None, Array]:
        state, losses = self._loop.epochs(member, state, first, last)
        return state, losses, all_finite(state.params)

    def _checked(self, stream: streams.Stream) -> streams.Stream:
        stream = streams.checked(stream, self.check.batch)
        if self.placement.mesh is None:
            return stream
        return lambda epoch: map(self._put_batch, stream(epoch))

    def _put_batch(self, rows: Rows) -> Rows:
        x, y = self.placement.put((rows.x, rows.y), split_rows=True)
        return rows._replace(x=x, y=y)

    def validator(self, member: Member, held_out: Source) -> Validate:
        """The function that scores this call's model on the validation data."""
        run, put = self._run(member), functools.partial(self.placement.put, split_rows=True)
        if held_out.stream:
            stream = self._checked(held_out.stream)
            return lambda state: self._scorer.in_batches(run, state, stream(0), scoring.Wanted())
        rows, shards = held_out.rows, self.placement.row_shards
        size = scoring.batch_rows(
            len(rows.weight), self._outline, self._traced_rows, self._step_rows
        )
        if size is None:
            rows = put(rows)
            return lambda state: run(self._scorer.whole, state, rows)
        batches = put(jax.device_get(rows).split(max(size - size % shards, shards)))
        return lambda state: self._scorer.in_batches(run, state, batches, scoring.Wanted())


def _is_small_tall_table(x: Data) -> bool:
    if getattr(x, "ndim", 0) != 2 or not jnp.issubdtype(x.dtype, jnp.floating):
        return False
    return x.shape[0] > x.shape[1] and x.size <= _LARGEST_TRANSPOSED


def _is_state(node: object) -> bool:
    return isinstance(node, TrainState)


def _copy(_: Member, state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)


def _weights_are_finite(_: Member, state: TrainState) -> Array:
    return all_finite(state.params)
