"""Decides which devices train a single model, and puts its arrays there."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax
import jax.extend.core as jax_core
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from whiteout_jax.aliases import Data, PyTree
from whiteout_jax.programs.traces import Jaxpr, on_cpu

Tree = TypeVar("Tree")

# Round figures for one accelerator and its link to the others. Only their ratios matter.
_MULTIPLICATIONS_PER_SECOND, _BYTES_PER_SECOND, _LATENCY_SECONDS = 2.5e13, 2.5e10, 2e-4


def _mesh_of(leaf: object) -> Mesh | None:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return sharding.mesh
    return None


def _axis_names(entries: Sequence[str | tuple[str, ...] | None]) -> tuple[str, ...]:
    """The mesh axes that some entries of a `PartitionSpec` name."""
    return tuple(jax.tree.leaves(list(entries)))


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a fit's arrays lie. With no mesh, every method leaves things to JAX.

    Attributes:
        mesh: The devices, if there are several.
        row_axes: The axes of the mesh over which each batch's rows are split.
        layouts: How each sharded variable of the model is split, by its path and shape.
        borrowed: Whether the mesh is `fit`'s own, so that the result must be taken off it.
    """

    mesh: Mesh | None = None
    row_axes: tuple[str, ...] = ()
    layouts: Mapping[tuple[KeyPath, tuple[int, ...]], NamedSharding] = dataclasses.field(
        default_factory=dict
    )
    borrowed: bool = False

    @classmethod
    def as_given(cls, variables: PyTree, data: Data) -> "Placement":
        """Follows the mesh that the user has set, or has put the model or the data on."""
        meshes = {_mesh_of(leaf) for leaf in jax.tree.leaves((variables, data))} - {None}
        if not jax.sharding.get_mesh().empty:
            meshes.add(jax.sharding.get_mesh())
        if len(meshes) > 1:
            raise ValueError(f"The model and the data must lie on one mesh, not on {meshes}.")
        mesh = meshes.pop() if meshes else None
        if mesh is None:
            return cls()
        layouts = {}
        for path, leaf in jax.tree.leaves_with_path(variables):
            if _mesh_of(leaf) and _axis_names(leaf.sharding.spec):
                layouts[path, leaf.shape] = leaf.sharding
        for leaf in jax.tree.leaves(data):
            if _mesh_of(leaf) and _axis_names(leaf.sharding.spec[:1]):
                return cls(mesh, _axis_names(leaf.sharding.spec[:1]), layouts)
        # Splitting over an automatic axis is only a hint, so the spare ones can take the rows.
        used = _axis_names([tuple(sharding.spec) for sharding in layouts.values()])  # type: ignore[misc]
        spare = () if mesh.explicit_axes else tuple(a for a in mesh.auto_axes if a not in used)
        return cls(mesh, spare, layouts)

    @classmethod
    def data_parallel(cls, devices: Sequence[jax.Device]) -> "Placement":
        """Each device holds the whole model, and takes a part of each batch."""
        mesh = Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))
        return cls(mesh, ("rows",), borrowed=True)

    @property
    def row_shards(self) -> int:
        """Into how many parts a batch is split."""
        return math.prod(self.mesh.shape[axis] for axis in self.row_axes) if self.mesh else 1

    @property
    def is_explicit(self) -> bool:
        return self.mesh is not None and bool(self.mesh.explicit_axes)

    def entered(self) -> contextlib.AbstractContextManager[object]:
        """The context in which to trace and run. A model's `out_sharding=` needs its mesh set."""
        return jax.set_mesh(self.mesh) if self.is_explicit else contextlib.nullcontext()

    def put(self, tree: Tree, *, split_rows: bool = False) -> Tree:
        """Moves arrays that are not on the mesh yet: to each device a copy, or some of the rows."""
        mesh = self.mesh
        if mesh is None:
            return jax.device_put(tree)

        def put_leaf(leaf: Array) -> Array:
            if _mesh_of(leaf) == mesh:
                return leaf
            splits = split_rows and self.row_axes and self._divides(leaf)
            spec = PartitionSpec(self.row_axes) if splits else PartitionSpec()
            return jax.device_put(leaf, NamedSharding(mesh, spec))

        return jax.tree.map(put_leaf, tree)

    def _divides(self, leaf: Array) -> bool:
        return np.ndim(leaf) > 0 and len(leaf) % self.row_shards == 0

    def split_batch(self, batch: Tree) -> Tree:
        """While tracing: a batch, with its rows split over the devices."""
        mesh = self.mesh
        if mesh is None or not self.row_axes:
            return batch

        def split(leaf: Array) -> Array:
            if np.ndim(leaf) == 0:
                return leaf
            if set(self.row_axes) <= set(mesh.auto_axes):  # The compiler pads an uneven split.
                spec = PartitionSpec(
                    self.row_axes, *[PartitionSpec.UNCONSTRAINED] * (leaf.ndim - 1)
                )
                return lax.with_sharding_constraint(leaf, NamedSharding(mesh, spec))
            # Explicit axes allow no uneven split. Each device then computes the whole batch.
            axes = tuple(axis for axis in self.row_axes if axis in mesh.explicit_axes)
            others = jax.typeof(leaf).sharding.spec[1:]
            return jax.reshard(leaf, PartitionSpec(axes if self._divides(leaf) else None, *others))

        return jax.tree.map(split, batch)

    def keep_layout(self, state: Tree) -> Tree:
        """While tracing: the state, with each weight and its moments sharded as the user had it.

        On automatic axes the compiler would choose anew in each program, and would give every
        device all of the optimizer's state.
        """
        if self.mesh is None or self.is_explicit:
            return state
        replicated = NamedSharding(self.mesh, PartitionSpec())

        def constrain(path: KeyPath, leaf: Array) -> Array:
            # The path of a moment ends with the path of its weight.
            endings = [(path[start:], leaf.shape) for start in range(len(path))]
            known = [self.layouts[ending] for ending in endings if ending in self.layouts]
            return lax.with_sharding_constraint(leaf, known[0] if known else replicated)

        return jax.tree.map_with_path(constrain, state)

    def release(self, tree: Tree) -> Tree:
        """Takes arrays off a borrowed mesh. They are then as if one device had made them."""
        return jax.tree.map(_uncommitted, tree) if self.borrowed else tree


def _uncommitted(array: Array) -> Array:
    """A copy on the default device. Only an array that comes from the host is tied to none."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        words = _uncommitted(jax.random.key_data(array))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array))


def spare_accelerators(arrays: PyTree) -> Sequence[jax.Device]:
    """This process's accelerators, unless the user has chosen a device. CPU devices share cores."""
    is_pinned = any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(arrays))
    if on_cpu() or is_pinned or jax.default_device.value is not None:
        return []
    return jax.local_devices()


def gains_from_devices(devices: int, multiplications: float, weight_bytes: int) -> bool:
    """Whether splitting a step saves more time than averaging its gradients takes.

    Args:
        devices: How many would share the step.
        multiplications: Those of the step's forward pass. The backward pass has twice as many.
        weight_bytes: The size of the gradients, which each device must send and receive.
    """
    alone = 3 * multiplications / _MULTIPLICATIONS_PER_SECOND
    exchange = _LATENCY_SECONDS + 2 * weight_bytes / _BYTES_PER_SECOND
    return devices > 1 and alone / devices + exchange < alone


def count_multiplications(jaxpr: Jaxpr) -> int:
    """Those in the matrix products and convolutions of a trace."""
    total = 0
    for equation in jaxpr.eqns:
        inner = jax_core.jaxprs_in_params(equation.params)
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += repeats * sum(map(count_multiplications, inner))
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            total += math.prod(_shape(equation.outvars[0])) * _terms_per_output(equation)
    return total


def _terms_per_output(product: jax_core.JaxprEqn) -> int:
    kernel, dimensions = _shape(product.invars[1]), product.params["dimension_numbers"]
    if product.primitive.name == "dot_general":
        (_, summed), _ = dimensions
    else:
        summed = dimensions.rhs_spec[1:]  # All but the output channels.
    return math.prod(kernel[axis] for axis in summed)


def _shape(value: jax_core.Var | jax_core.Literal) -> tuple[int, ...]:
    return getattr(value.aval, "shape", ())
