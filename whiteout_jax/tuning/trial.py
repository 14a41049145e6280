"""What the runner needs to know of the work that it maps over fits."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import jax
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from whiteout_jax.aliases import PyTree
from whiteout_jax.programs.traces import Outline
from whiteout_jax.train.checks import TargetCheck
from whiteout_jax.train.loop import Member
from whiteout_jax.tuning.chunks import ArrayFunction
from whiteout_jax.tuning.fits import Fold, Parts
from whiteout_jax.tuning.structures import Structure

Lengths = tuple[int, int]  # Of a fold's training and validation rows, with any padding.
NO_ROWS: Lengths = (0, 0)
# What a member's data are: nothing, its training rows, or the `Parts` of its fold.
Reads = Literal["nothing", "train", "both"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Traits:
    """What tracing one fit shows, before anything is compiled.

    Attributes:
        tree: With `leaves`, the shapes of the weights, or of a function's outputs.
        paddable: Whether rows of zero weight change nothing.
        starts_from_rows: Whether the first state is made from the rows, as a Linen model's is.
        traced_lengths: The lengths of rows for which the trace went through all of the fit's code.
    """

    tree: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    paddable: bool = False
    starts_from_rows: bool = False
    traced_lengths: tuple[Lengths, ...] = ()

    @functools.cached_property
    def template(self) -> PyTree:
        return self.tree.unflatten(self.leaves)


def shapes_of(tree: PyTree) -> tuple[PyTreeDef, tuple[jax.ShapeDtypeStruct, ...]]:
    """A pytree's structure, and the shape and dtype of each leaf. The pair is hashable."""
    leaves, structure = jax.tree.flatten(tree)
    types = map(jax.typeof, leaves)
    return structure, tuple(jax.ShapeDtypeStruct(one.shape, one.dtype) for one in types)


class Inspection(NamedTuple):
    """What `Trial.inspect` returns while it is traced.

    Attributes:
        traits: What it found out.
        output: Of one forward pass, whose arrays show the size of a fit.
        remainder: Goes through the rest of the fit's code, so that the trace names all of it.
        targets: Checks data against the model's outputs.
    """

    traits: Traits
    output: PyTree
    remainder: Callable[[], PyTree] | None = None
    targets: TargetCheck | None = None


class Run(Protocol):
    """Compiles `function(member, state, *args)`, and calls it for every fit of a chunk.

    `new_shapes` says that the function shows the user's code other shapes than the fold's own,
    which `Trial.inspect` has therefore not traced.
    """

    @property
    def lengths(self) -> Lengths: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def outline(self) -> Outline: ...

    @property
    def is_dry(self) -> bool:
        """Whether it only compiles, and returns shapes in place of arrays."""

    def __call__(
        self,
        function: ArrayFunction,
        state: PyTree,
        *args: PyTree,
        donate: bool = False,
        reads: Reads = "train",
        new_shapes: bool = False,
    ) -> PyTree: ...


class Trial(Protocol):
    """The work of one fit: training a model, or calling a function."""

    @property
    def pure(self) -> bool:
        """Whether it is hashable and runs none of a user's code, so that its traces can be kept."""

    @property
    def parallel(self) -> bool:
        """Whether several threads may run it at once."""

    @property
    def shared(self) -> PyTree:
        """Arrays that all fits read, which `inspect` and `summary` are given."""

    @property
    def required(self) -> set[str]:
        """Optional outputs, without which a stored fit does not count as done."""

    def __hash__(self) -> int: ...

    def key(self, root: Array, seed: Array) -> Array:
        """A fit's key."""

    def sample(self, parts: Parts) -> Parts:
        """The rows to trace `inspect` and `summary` with."""

    def inspect(self, member: Member, shared: PyTree) -> Inspection:
        """Is traced once for each structure of setting, before anything is compiled."""

    def summary(self, member: Member, shared: PyTree) -> PyTree:
        """A pass through all the code that decides a fit's result, which names it in a folder.

        A folder is refused if this lowers to other text than when the folder was made.
        """

    def lengths(self, folds: Sequence[Fold], paddable: bool) -> Mapping[Hashable, Lengths]:
        """The lengths that each fold's rows are padded to."""

    def start(self, run: Run, weights: PyTree) -> PyTree:
        """The state before any training."""

    def advance(self, run: Run, state: PyTree, first: int, last: int) -> PyTree:
        """Trains from epoch `first` up to `last`. It may use up the buffers of `state`."""

    def measure(self, run: Run, state: PyTree) -> PyTree:
        """The outputs of the fits."""


def with_member(trial: Trial, function: ArrayFunction, structure: Structure) -> ArrayFunction:
    """`function(member, *args)`, as a function of arrays alone."""

    def call(
        numbers: list[ArrayLike], root: Array, seed: Array, data: PyTree, *args: PyTree
    ) -> PyTree:
        return function(Member(structure.assemble(numbers), trial.key(root, seed), data), *args)

    return call
