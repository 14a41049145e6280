"""The one mechanism that makes a Flax layer noisy: a module that stands in for its linear map."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from whiteout_jax.nn.adapters import Adapter, dot_general
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.compose import at_step, has_schedule
from whiteout_jax.noise.ops import Bilinear, Op

# Replaces the noisy map in measurements: tap(noise, key, x, w, op) gives the layer's output.
Tap = Callable[[Noise, Array, Array, Array, Op], Array]
SWEEP_AXIS = "whiteout_fits"


class Setting(nnx.Variable):
    """A number of a noise. `vmap` maps it, and an optimizer on `nnx.Param` leaves it alone."""


class Clock(nnx.Variable):
    """The step that a scheduled noise has reached."""


class _StackedStream(nnx.Module):
    """A key for each of a stack of layers. `nnx.split_rngs` fails on a stacked `RngStream`."""

    def __init__(self, keys: Array) -> None:
        self.key = nnx.RngKey(keys, tag="noise")
        self.count = nnx.RngCount(jnp.zeros(keys.shape, jnp.uint32), tag="noise")


def _varying_axes(*arrays: Array) -> frozenset[str]:
    return frozenset().union(*(jax.typeof(a).manual_axis_type.varying for a in arrays))


def shard_key(key: Array, x: Array, w: Array) -> Array:
    """Under `shard_map`, a key that differs between the shards whose data differ."""
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        if axis == SWEEP_AXIS:  # A fit's noise must not depend on the device that runs it.
            continue
        index = lax.axis_index(axis)
        untracked = axis not in _varying_axes(index)
        if untracked or axis in _varying_axes(x, w):
            key = sampling.derive(key, index)
    return key


def keys_like(old: Array, key: Array) -> Array:
    """Fresh keys in the shape of `old`, from the generator that the model was given."""
    data = jax.random.key_data(old)
    if not old.shape and jax.random.key_impl(old) == jax.random.key_impl(key):
        return key
    bits = jax.random.bits(key, data.shape, data.dtype)
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(old))


def require_rngs(rngs: Any) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs is a {type(rngs).__name__}. Wrap a seed or a key in nnx.Rngs(...).")


def noise_key(rngs: nnx.Rngs) -> Array:
    require_rngs(rngs)
    for name in ("noise", "default", "params"):
        if name in rngs:
            return rngs[name]()
    raise ValueError("rngs needs a 'noise' stream or a default one, as in nnx.Rngs(0).")


class NoisyMap(nnx.Module):
    """A noise with its own random stream, which follows `train()` and `eval()`.

    In a layer of your own, call `apply(x, w, op)` where you would call `op(x, w)`.

    Args:
        noise: Any noise.
        key: Seeds the stream.
        stack: The leading shape of the kernel, if it is a stack of scanned layers.
    """

    def __init__(self, noise: Noise, key: Array, stack: tuple[int, ...] = ()) -> None:
        self.deterministic = False
        self.tap: Tap | None = None
        self.rngs: Any = (
            _StackedStream(jax.random.split(key, stack))
            if stack
            else nnx.RngStream(key, tag="noise")
        )
        self.set_noise(noise)

    def set_noise(self, noise: Noise, kernel_shape: tuple[int, ...] | None = None) -> None:
        """Changes the noise. New values of the same kind of noise compile nothing."""
        if not isinstance(noise, Noise):
            raise TypeError(f"Expected a noise, such as Whiteout(...), not {noise!r}.")
        stack = self.rngs.count.shape

        def spread(leaf: Any) -> Setting:
            leaf = jnp.asarray(leaf, jnp.result_type(jnp.result_type(leaf)))
            if stack and leaf.shape != kernel_shape:  # Pilot weights come stacked already.
                leaf = jnp.broadcast_to(leaf, stack + leaf.shape)
            return Setting(leaf)

        leaves, structure = jax.tree.flatten(noise)
        self.structure = nnx.static(structure)
        self.settings = nnx.List([spread(leaf) for leaf in leaves])
        self.clock = nnx.data(Clock(jnp.zeros(stack, jnp.int32)) if has_schedule(noise) else None)

    @property
    def noise(self) -> Noise:
        """The noise as it is now, with any schedule resolved."""
        noise = jax.tree.unflatten(self.structure, [setting[...] for setting in self.settings])
        return noise if self.clock is None else at_step(noise, self.clock[...])

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch the noise.

        Args:
            deterministic: If true, the layer is the plain one.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def plain_now(self) -> bool:
        return self.deterministic and self.tap is None

    def apply(self, x: Array, w: Array, op: Op | Bilinear | None = None) -> Array:
        """`op(x, w)`, with fresh noise unless in evaluation."""
        noise, key = self.noise, self.rngs.key[...]
        if self.plain_now:
            return noise(key, x, w, op, deterministic=True)
        if key.shape:
            raise ValueError(
                "A stack of noisy layers was called with its noise unsliced. Scan or vmap all of "
                "its state along axis 0, not the parameters alone."
            )
        key = shard_key(sampling.derive(key, self.rngs.count[...]), x, w)
        self.rngs.count[...] += 1
        if self.clock is not None:
            self.clock[...] += 1
        return noise(key, x, w, op) if self.tap is None else self.tap(noise, key, x, w, op)  # type: ignore[arg-type]


class Hook(NoisyMap):
    """A `NoisyMap` with the signature of the function that it replaces in a Flax layer."""

    def __init__(
        self,
        noise: Noise,
        key: Array,
        stack: tuple[int, ...] = (),
        *,
        adapter: Adapter = dot_general,
        original: Any = None,
        mask: Array | None = None,
    ) -> None:
        super().__init__(noise, key, stack)
        self.adapter = adapter
        self.original = original
        self.mask = mask

    def __call__(self, *args: Any, **options: Any) -> Array:
        plain = self.original or lax.dot_general
        if self.plain_now:
            return plain(*args, **options)
        if self.mask is not None:
            options["mask"] = self.mask
        return self.apply(*self.adapter(plain, *args, **options))


def noisy_maps(model: nnx.Module) -> list[tuple[str, NoisyMap]]:
    """Each noise in the model, with the path of the layer that it serves."""
    return [
        ("/".join(map(str, path[:-1] if isinstance(node, Hook) else path)), node)
        for path, node in nnx.iter_graph(model)
        if isinstance(node, NoisyMap)
    ]
