"""A limit on each unit's weights, so that a network cannot outgrow its noise."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from whiteout_jax.nn.listing import by_parameter
from whiteout_jax.nn.selection import Layer
from whiteout_jax.noise.base import Number, widen


def max_norm(limit: Number, model: nnx.Module | None = None) -> optax.GradientTransformation:
    """Keeps the norm of each unit's incoming weights within `limit`. Chain it after the optimizer.

    Args:
        limit: The largest norm.
        model: Says which axes of each kernel reach one unit. Without it, all but the last do,
            which is right for dense layers and convolutions, but not for attention or stacks.

    Returns:
        An optax transformation. It shortens each update that would take a unit past the limit.

    Examples:
        >>> params = {"kernel": jnp.array([[3.0], [4.0]])}
        >>> updates, _ = max_norm(2.5).update({"kernel": jnp.zeros((2, 1))}, (), params)
        >>> optax.apply_updates(params, updates)["kernel"].tolist()
        [[1.5], [2.0]]
    """
    if isinstance(limit, int | float) and limit <= 0:
        raise ValueError(f"limit must be positive, not {limit}.")
    known = {} if model is None else by_parameter(model)

    def project(path: jax.tree_util.KeyPath, update: Array, w: Array) -> Array:
        names = [str(part.key) for part in path if hasattr(part, "key")]
        own_name = names[-1] if names else ""
        axes = _incoming_axes(known.get("/".join(names)), own_name, w)
        if not axes:
            return update
        moved = widen(w + update)
        norm = jnp.sqrt((moved * moved).sum(axes, keepdims=True))
        shortened = moved * (limit / norm) - w
        return jnp.where(norm > limit, shortened.astype(update.dtype), update)

    def update(updates: optax.Updates, params: optax.Params | None) -> optax.Updates:
        if params is None:
            raise ValueError("max_norm needs the parameters: optimizer.update(..., params).")
        return jax.tree.map_with_path(project, updates, params)

    return optax.stateless(update)


def _incoming_axes(layer: Layer | None, name: str, w: Array) -> tuple[int, ...]:
    """The axes of a stored parameter along which one unit's weights lie, if it is a kernel."""
    if layer is not None:
        if isinstance(layer.module, nnx.Embed):  # It looks its outputs up, and sums no inputs.
            return ()
        return (-1,) if layer.transposed else layer.incoming_axes
    if w.ndim < 2:
        return ()
    # Flax's kernels end with their units, and a parameter named "weight" begins with them.
    if name == "kernel":
        return tuple(range(w.ndim - 1))
    return (-1,) if name == "weight" else ()
