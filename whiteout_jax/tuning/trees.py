"""Pytrees and programs in the forms that a sweep's folder keeps."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from whiteout_jax.train.programs import full_text, without_key_type
from whiteout_jax.tuning.store import Arrays


def program_text(function: Callable[..., Any], *args: Any) -> str:
    """What a function computes, in a form that does not depend on the devices at hand."""
    traced = jax.jit(function).trace(*args)
    text = full_text(traced, traced.lower(lowering_platforms=("cpu",)))
    return re.sub(r"^module @\S+", "", text)


def named_arrays(tree: Any) -> Arrays:
    """Host arrays by path, in dtypes that NumPy and safetensors know."""

    def to_host(leaf: Any) -> np.ndarray:
        array = np.asarray(without_key_type(leaf))
        return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array

    return {leaf_name(path): to_host(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "value"


def fill(template: Any, arrays: Arrays) -> Any:
    """Undoes `named_arrays`."""

    def restore(path: Any, like: Any) -> Any:
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(jnp.asarray(arrays[leaf_name(path)]), dtype=like.dtype)
        return arrays[leaf_name(path)].astype(like.dtype)

    return jax.tree.map_with_path(restore, template)
