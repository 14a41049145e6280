"""Runs the noises on a mesh with explicit axes, the kind that `jax.make_mesh` gives.

On such a mesh JAX asks every reshape, broadcast and product to say how its result is sharded. A
noise should not have to. So its formula runs with automatic axes, where the compiler shards each
variance and each draw like the values that they meet. The user's linear map goes back to explicit
axes, and so means just what it means in the plain model. Off such a mesh, no program changes.
"""

import contextlib
import functools
from collections.abc import Callable

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from whiteout_jax.aliases import PyTree


def mesh_of(*arrays: Array) -> AbstractMesh:
    """The current mesh, or else the one that these arrays lie on. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    meshes = [current, *(jax.typeof(array).sharding.mesh for array in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), current)


def is_explicit(*arrays: Array) -> bool:
    """Whether operations on these arrays must say how their results are sharded."""
    return bool(mesh_of(*arrays).explicit_axes)


def may_be_sharded(array: Array) -> bool:
    """Whether an array may be split over devices, so that flattening it would move its parts."""
    mesh = mesh_of(array)
    return bool(mesh.explicit_axes or mesh.auto_axes)


def broadcasting(sharding: NamedSharding | PartitionSpec, shape: tuple[int, ...]) -> PyTree:
    """`sharding`, for an array of this shape: an axis of length one cannot be split."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=broadcasting(sharding.spec, shape))
    names = zip(sharding, shape, strict=False)  # A spec may leave out the last axes.
    return PartitionSpec(*(None if length == 1 else name for name, length in names))


def automatically(
    function: Callable[..., Array], *args: PyTree, like: Array | jax.ShapeDtypeStruct
) -> Array:
    """`function(*args)`, with automatic axes. Its result is shaped and sharded as `like` is."""
    sharding = jax.typeof(like).sharding
    mesh = mesh_of(like)  # type: ignore[arg-type]
    if not mesh.explicit_axes:
        return function(*args)
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes)
    with _as_current(mesh, args):
        return automatic(*args, out_sharding=sharding.spec)


def _as_current(mesh: AbstractMesh, args: PyTree) -> contextlib.AbstractContextManager[object]:
    """Arrays can lie on a mesh that was never made the current one with `jax.set_mesh`."""
    if not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    # Only an array that is not being traced knows its devices, and only then are they needed.
    for leaf in jax.tree.leaves(args):
        placed = getattr(getattr(leaf, "sharding", None), "mesh", None)
        if isinstance(placed, jax.sharding.Mesh):
            with contextlib.suppress(ValueError):  # It refuses to be set inside `jax.jit`.
                return jax.set_mesh(placed)
    return jax.sharding.use_abstract_mesh(mesh)


def explicitly(x: Array, w: Array) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Makes a map of `x` and `w` fit for `automatically`: it sees them sharded as they are now."""
    specs = (jax.typeof(x).sharding.spec, jax.typeof(w).sharding.spec)
    axes = mesh_of(x, w).explicit_axes
    return functools.partial(jax.sharding.explicit_axes, axes=axes, in_sharding=specs)
