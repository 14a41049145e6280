"""Calls a trial's functions on a chunk of fits: for real, or only to compile them."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Lowered
from jax.typing import ArrayLike, DTypeLike

from whiteout_jax.aliases import PyTree
from whiteout_jax.tuning.chunks import ArrayFunction, Shape
from whiteout_jax.tuning.fits import Parts
from whiteout_jax.tuning.hardware import Hardware
from whiteout_jax.tuning.programs import ChunkProgram, chunk_program
from whiteout_jax.tuning.tasks import Kind, Stage, Task
from whiteout_jax.tuning.trial import Reads, shapes_of


class Chunk:
    """Fits of one kind, side by side, with their data on the devices. It is a `Run`.

    Attributes:
        tasks: The fits, as rows x width.
    """

    is_dry = False

    def __init__(self, tasks: np.ndarray, kind: Kind, hardware: Hardware, stage: Stage) -> None:
        self.tasks, self._hardware, self._stage = tasks, hardware, stage
        self._plan, self.lengths = kind.plan, kind.lengths
        self.traits, self.outline = kind.plan.traits, kind.plan.outline
        self._programs: dict[str, ChunkProgram] = {}
        self._have_run: set[str] = set()

        varying, constant = [], []
        for index, varies in enumerate(kind.plan.varies):
            if varies:
                varying.append(self.stack([task.numbers[index] for task in tasks.flat]))
            else:
                constant.append(np.asarray(tasks[0, 0].numbers[index]))
        self._varying = self._place_fits(varying)
        self._common = (jax.device_put(constant), stage.key)

        one_of_each_row = [task.outcome.fit for task in tasks[:, 0]]
        seeds = np.array([fit.seed for fit in one_of_each_row], np.uint32)
        parts = [stage.load(fit).padded(kind.lengths) for fit in one_of_each_row]
        self._seeds, self._parts = self._place_rows((seeds, jax.tree.map(_stack, *parts)))

    @property
    def shape(self) -> Shape:
        return Shape(len(self.tasks) // len(self._hardware.devices), self.tasks.shape[1])

    def stack(self, values: Sequence[ArrayLike]) -> np.ndarray:
        """A value for each fit, as rows x width x its own shape."""
        stacked = np.asarray(values)
        return stacked.reshape(*self.tasks.shape, *stacked.shape[1:])

    def starting_weights(self) -> PyTree:
        """The weights that the fits were given, or None."""
        weights = [task.outcome.fit.weights for task in self.tasks.flat]
        if weights[0] is None:
            return None
        return self._place_fits(jax.tree.map(lambda *values: self.stack(values), *weights))

    def __call__(
        self,
        function: ArrayFunction,
        state: PyTree,
        *args: PyTree,
        donate: bool = False,
        reads: Reads = "train",
        new_shapes: bool = False,
    ) -> PyTree:
        was_traced = self.lengths in self.traits.traced_lengths and not new_shapes
        name = function.__name__
        if name not in self._programs:
            self._programs[name] = chunk_program(
                function,
                self._stage.planner,
                self._plan,
                self.shape,
                self._hardware,
                donate=donate,
                shared=was_traced or self._stage.trial.pure,
            )
        parts: Parts = self._parts
        data = {"nothing": None, "train": parts.train, "both": parts}[reads]
        arguments = (state, self._varying, (self._seeds, data), self._common, *args)
        return self._call(name, arguments)

    def _call(self, name: str, arguments: tuple[PyTree, ...]) -> PyTree:
        result = self._programs[name](*arguments)
        if name not in self._have_run:
            # Waiting raises a failed allocation. NumPy's reading that buffer would end the process.
            jax.block_until_ready(result)
            self._have_run.add(name)
        return result

    def _place_rows(self, tree: PyTree) -> PyTree:
        return self._hardware.place(tree)

    def _place_fits(self, tree: PyTree) -> PyTree:
        return self._hardware.place(tree)


def _stack(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays) if len(arrays) > 1 else np.asarray(arrays[0])[None]  # No copy of one.


class Call(NamedTuple):
    """One of the programs that a chunk runs.

    Attributes:
        name: Of the trial's function, such as "epochs" for the compiled training loop.
        function: That function, mapped over the chunk.
        arguments: Its arguments, of which the large ones are `jax.ShapeDtypeStruct`s.
        lowered: The program, ready to compile for this process's devices. Those that train
            donate their first argument, the state.
    """

    name: str
    function: ArrayFunction
    arguments: tuple[PyTree, ...]
    lowered: Lowered


class _Placeholder(jax.ShapeDtypeStruct):
    """A result that was not computed. NumPy reads it as ones, so that a trial's loops go on."""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.broadcast_to(np.ones((), dtype or self.dtype), self.shape)


class DryChunk(Chunk):
    """A chunk that allocates nothing and runs nothing. It shows which programs a real one needs.

    Args:
        task: A fit that stands for all of the chunk's.
        shape: Of the chunk.
        kind: What its fits have in common.
        hardware: Where it would run.
        stage: What all chunks share.
        on_call: Is given each distinct program as soon as that is lowered.
    """

    is_dry = True

    def __init__(
        self,
        task: Task,
        shape: Shape,
        kind: Kind,
        hardware: Hardware,
        stage: Stage,
        on_call: Callable[[Call], object],
    ) -> None:
        self._shape, self._on_call = shape, on_call
        self._results: dict[Hashable, PyTree] = {}
        super().__init__(np.full((1, 1), task), kind, hardware, stage)

    @property
    def shape(self) -> Shape:
        return self._shape

    def go_through(self) -> None:
        """Calls all that a `Job` would: the start, an epoch of training and the scoring."""
        trial = self._stage.trial
        state = trial.start(self, self.starting_weights())
        if self._stage.stops[-1] > 0:
            state = trial.advance(self, state, 0, 1)
        trial.measure(self, state)

    def _call(self, name: str, arguments: tuple[PyTree, ...]) -> PyTree:
        signature, program = (name, shapes_of(arguments)), self._programs[name]
        if signature not in self._results:
            lowered, structure = program.lower(*arguments)
            self._on_call(Call(name, program.function, arguments, lowered))
            outputs = [self._placeholder(one.shape, one) for one in lowered.out_info]
            self._results[signature] = jax.tree.unflatten(structure, outputs)
        return self._results[signature]

    def _placeholder(self, shape: tuple[int, ...], like: PyTree) -> _Placeholder:
        kind = jax.typeof(like)
        sharding = self._hardware.sharding
        return _Placeholder(shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)

    def _enlarged(self, tree: PyTree, leading: tuple[int, ...]) -> PyTree:
        def enlarge(array: np.ndarray) -> _Placeholder:
            return self._placeholder((*leading, *array.shape[len(leading) :]), array)

        return jax.tree.map(enlarge, tree)

    def _place_rows(self, tree: PyTree) -> PyTree:
        return self._enlarged(tree, (self.shape.rows * len(self._hardware.devices),))

    def _place_fits(self, tree: PyTree) -> PyTree:
        rows = self.shape.rows * len(self._hardware.devices)
        return self._enlarged(tree, (rows, self.shape.width))
