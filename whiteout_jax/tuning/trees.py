"""Pytrees as arrays by name, which is how a sweep's folder keeps them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from whiteout_jax.aliases import PyTree
from whiteout_jax.data.storage import Arrays
from whiteout_jax.programs.traces import without_key_type


def take(tree: PyTree, index: np.ndarray | slice | int) -> PyTree:
    """The same rows of every array."""
    return jax.tree.map(lambda array: array[index], tree)


def leaf_name(path: KeyPath) -> str:
    """Such as "layers.0.kernel". An array that is the whole tree is named "value"."""
    return jax.tree_util.keystr(path, simple=True, separator=".") or "value"


def named_arrays(tree: PyTree) -> Arrays:
    """Host arrays by path, in dtypes that NumPy and safetensors know."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.asarray(without_key_type(leaf))
        arrays[leaf_name(path)] = array.astype(np.float32) if array.dtype == jnp.bfloat16 else array
    return arrays


def fill(template: PyTree, arrays: Arrays) -> PyTree:
    """Undoes `named_arrays`."""

    def restore(path: KeyPath, like: jax.ShapeDtypeStruct) -> np.ndarray | jax.Array:
        array = arrays[leaf_name(path)]
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype)
        return np.asarray(array, like.dtype)

    return jax.tree.map_with_path(restore, template)


def names(tree: PyTree) -> list[str]:
    return [leaf_name(path) for path, _ in jax.tree.leaves_with_path(tree)]
