"""Runs a converted model with its noise observed, replaced or reseeded."""

from collections.abc import Callable

import jax
from flax import nnx
from jax import Array

from whiteout_jax.aliases import PyTree
from whiteout_jax.nn.hook import Tap
from whiteout_jax.nn.listing import noisy_layers
from whiteout_jax.noise.sampling import derive


def traced_leaves(tree: PyTree) -> tuple[list[Array], Callable[[list[Array]], PyTree]]:
    """The arrays of a tree, and a function that rebuilds the tree with others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    positions = [position for position, leaf in enumerate(leaves) if hasattr(leaf, "dtype")]

    def rebuild(arrays: list[Array]) -> PyTree:
        new_leaves = list(leaves)
        for position, array in zip(positions, arrays, strict=True):
            new_leaves[position] = array
        return jax.tree.unflatten(structure, new_leaves)

    return [leaves[position] for position in positions], rebuild


def noisy_copy(
    model: nnx.Module, key: Array, tap: Callable[[str], Tap] | None = None
) -> nnx.Module:
    """A copy in evaluation mode but for its noise, which is drawn from `key` or given to `tap`."""
    copy = nnx.clone(model)
    copy.eval()
    for index, layer in enumerate(noisy_layers(copy)):
        hook = layer.hook
        assert hook is not None
        hook.start(derive(key, index), layer.stack)
        hook.tap = tap(layer.path) if tap else None
    return copy
