"""What the runner needs to know of the work that it maps over fits."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from whiteout_jax.aliases import PyTree
from whiteout_jax.data.storage import Arrays
from whiteout_jax.train.loop import Member
from whiteout_jax.tuning.fits import Fold, Parts
from whiteout_jax.tuning.structures import Structure

Lengths = tuple[int, int]  # Of a fold's training and validation rows, with any padding.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sketch:
    """What tracing one fit shows, before anything is compiled.

    Attributes:
        paddable: Whether rows of zero weight change nothing.
        tree: With `leaves`, the shapes of the weights, or of a function's outputs.
    """

    paddable: bool
    tree: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: PyTree, *, paddable: bool = False) -> "Sketch":
        leaves, structure = jax.tree.flatten(tree)
        types = map(jax.typeof, leaves)
        return cls(
            paddable, structure, tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types)
        )

    @functools.cached_property
    def template(self) -> PyTree:
        return self.tree.unflatten(self.leaves)


class Run(Protocol):
    """Compiles `function(member, state, *args)`, and calls it for every fit of a chunk.

    The member's data are its training rows, or with `scoring` both of its parts.
    """

    @property
    def lengths(self) -> Lengths: ...

    @property
    def convolves_on_cpu(self) -> bool: ...

    def __call__(
        self,
        function: Callable[..., Any],
        state: PyTree,
        *args: PyTree,
        donate: bool = False,
        scoring: bool = False,
    ) -> Any: ...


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
        """Arrays that all fits read, which `sketch` and `summary` are given."""

    @property
    def required(self) -> set[str]:
        """Optional outputs, without which a stored fit does not count as done."""

    def __hash__(self) -> int: ...

    def key(self, root: Array, seed: Array) -> Array:
        """A fit's key."""

    def sample(self, parts: Parts) -> Parts:
        """The rows to trace `sketch` with."""

    def sketch(self, member: Member, shared: PyTree) -> tuple[Sketch, PyTree]:
        """A cheap pass whose arrays show the size of a fit."""

    def summary(self, member: Member, shared: PyTree) -> PyTree:
        """A pass through all the code that decides a fit's result. It is only traced."""

    def lengths(self, folds: Sequence[Fold], paddable: bool) -> list[Lengths]: ...
    def start(self, run: Run, weights: PyTree) -> PyTree: ...
    def advance(self, run: Run, state: PyTree, first: int, last: int) -> PyTree: ...
    def measure(self, run: Run, state: PyTree) -> Arrays: ...


def with_member(
    trial: Trial, function: Callable[..., Any], structure: Structure
) -> Callable[..., Any]:
    """`function(member, *args)`, as a function of arrays alone."""

    def call(numbers: list[ArrayLike], root: Array, seed: Array, data: PyTree, *args: Any) -> Any:
        return function(Member(structure.assemble(numbers), trial.key(root, seed), data), *args)

    return call
