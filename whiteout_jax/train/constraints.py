"""A limit on each unit's weights, so that a network cannot outgrow its noise."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from whiteout_jax.nn.convert import list_layers
from whiteout_jax.noise.base import widen


def max_norm(limit: Any, model: nnx.Module | None = None) -> optax.GradientTransformation:
    """Keeps the norm of each unit's incoming weights within `limit`. Chain it after the optimizer.

    Args:
        limit: The largest norm.
        model: Says which axes of each kernel reach one unit. Without it, all but the last do,
            which is right for dense layers and convolutions, but not for attention or stacks.
    """
    if isinstance(limit, int | float) and limit <= 0:
        raise ValueError(f"limit must be positive, not {limit}.")
    known = {layer.path: layer.incoming_axes for layer in list_layers(model)} if model else {}

    def project(path: Any, update: Array, w: Array) -> Array:
        names = [str(getattr(part, "key", "")) for part in path if hasattr(part, "key")]
        if w.ndim < 2 or not names or names[-1] not in ("kernel", "weight"):
            return update
        usual = known.get("/".join(names[:-1]), tuple(range(w.ndim - 1)))
        moved = widen(w + update)
        norm = jnp.sqrt((moved * moved).sum(-1 if names[-1] == "weight" else usual, keepdims=True))
        return jnp.where(norm > limit, (moved * (limit / norm) - w).astype(update.dtype), update)

    def update(updates: Any, params: Any) -> Any:
        if params is None:
            raise ValueError("max_norm needs the parameters: optimizer.update(..., params).")
        return jax.tree.map_with_path(project, updates, params)

    return optax.stateless(update)
