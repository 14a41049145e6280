"""Noise in an unmodified Flax Linen model."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array, lax

from whiteout_jax.nn import adapters
from whiteout_jax.nn.hook import Tap, shard_key
from whiteout_jax.nn.selection import Layer, Layers, NoiseChoice, Selector, choose, require_effect
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.compose import at_step, has_schedule
from whiteout_jax.noise.sampling import derive

STREAM = "whiteout"
_calls = itertools.count()


def _describe(module: nn.Module) -> Layer | None:
    path = "/".join(module.path)
    if any(
        getattr(module, f"{name}_cls", None) for name in ("dot_general", "conv_general_dilated")
    ):
        return Layer(path, module, obstacle="it builds its own linear map")
    if isinstance(module, nn.Dense):
        return Layer(path, module)
    if isinstance(module, nn.Conv):
        return Layer(path, module, rank=2 + np.size(module.kernel_size))
    if isinstance(module, nn.DenseGeneral):
        sizes = (1 if isinstance(a, int) else len(a) for a in (module.axis, module.features))
        return Layer(path, module, *adapters.general_axes(*sizes))
    if isinstance(module, nn.Einsum):
        return Layer(path, module, *adapters.einsum_axes(module.einsum_str or "i,io->o"))
    if isinstance(module, nn.ConvTranspose | nn.ConvLocal | nn.Embed):
        return Layer(path, module, obstacle="Flax has no hook for its linear map")
    return None


@contextlib.contextmanager
def _swapped(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    object.__setattr__(module, name, value)
    try:
        yield
    finally:
        object.__setattr__(module, name, original)


def _call_with(noisy: Callable[..., Array], module: Any, call: Any, args: Any, kwargs: Any) -> Any:
    """Calls a layer with `noisy(x, w, op)` in place of its linear map."""
    if isinstance(module, nn.Einsum):  # It has no hook, so add what the noise would change.
        out, given = call(), {**dict(zip(("inputs", "einsum_str"), args, strict=False)), **kwargs}
        kernel = nn.unbox(module.get_variable("params", "kernel"))
        operands: Any = module.promote_dtype(given["inputs"], kernel, dtype=module.dtype)
        x, w, op = adapters.einsum(
            jnp.einsum,
            str(given.get("einsum_str") or module.einsum_str).replace(" ", ""),
            *operands,
            precision=module.precision,
        )
        return out + (noisy(x, w, op) - op(x, w)).astype(out.dtype)
    adapter: adapters.Adapter = adapters.dot_general
    name = "dot_general"
    if isinstance(module, nn.Conv):
        name = "conv_general_dilated"
        adapter = functools.partial(adapters.Convolution.of(module), mask=module.mask)
    plain = getattr(module, name) or getattr(lax, name)
    with _swapped(module, name, lambda *args, **options: noisy(*adapter(plain, *args, **options))):
        return call()


@dataclasses.dataclass(frozen=True)
class NoisyLinen:
    """See `convert_linen`."""

    model: nn.Module
    noise: NoiseChoice
    layers: Selector | None = None

    def apply(
        self, variables: Any, *args: Any, noise_key: Array | None, step: Any = None, **kwargs: Any
    ) -> Any:
        """The model's own `apply`, with noise drawn from `noise_key`, or plain if that is None.

        `step` is needed by a `scheduled` noise.
        """
        if noise_key is None:
            return self.model.apply(variables, *args, **kwargs)
        return self.run(variables, args, kwargs, noise_key, step)[0]

    def list_layers(self, variables: Any, *args: Any, **kwargs: Any) -> Layers:
        """The layers that `apply` meets on these arguments, converted or skipped."""
        found = Layers()
        jax.eval_shape(
            lambda: found.extend(self.run(variables, args, kwargs, jax.random.key(0), 0)[1])
        )
        return found

    def run(
        self,
        variables: Any,
        args: Any,
        kwargs: Mapping[str, Any],
        key: Array,
        step: Any,
        tap: Callable[[str], Tap] | None = None,
    ) -> tuple[Any, Layers]:
        found: dict[str, Layer] = {}
        entered: set[int] = set()
        stored = traverse_util.flatten_dict(nn.unbox(variables).get("params", {}))

        def noisy(layer: Layer, noise: Noise, x: Array, w: Array, op: Any) -> Array:
            if has_schedule(noise) and step is None:
                raise ValueError("A scheduled noise needs `step=` in apply.")
            noise, key = at_step(noise, step), shard_key(_layer_key(layer, w, stored), x, w)
            return noise(key, x, w, op) if tap is None else tap(layer.path)(noise, key, x, w, op)

        def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            module, call = context.module, functools.partial(method, *args, **kwargs)
            if context.method_name != "__call__" or id(module) in entered:  # As by super().
                return call()
            if isinstance(module, nn.RNN):
                with _swapped(module, "split_rngs", {STREAM: True, **module.split_rngs}):
                    return call()
            if (layer := _describe(module)) is None:
                return call()
            noise = choose(self.noise, self.layers, layer)
            found[layer.path] = dataclasses.replace(layer, noise=noise)
            if noise is None:
                return call()
            entered.add(id(module))
            try:
                return _call_with(
                    functools.partial(noisy, layer, noise), module, call, args, kwargs
                )
            finally:
                entered.remove(id(module))

        given = kwargs.get("rngs")
        given = {} if given is None else given if isinstance(given, Mapping) else {"params": given}
        # nn.scan drops streams that it was not told of, but a stack of layers splits "params".
        # The stream with a new name keeps nn.jit from reusing a trace with other noise in it.
        rngs = {"params": derive(key, 0), **given, STREAM: key, f"{STREAM}{next(_calls)}": key}
        with nn.intercept_methods(intercept):
            out = self.model.apply(variables, *args, **{**kwargs, "rngs": rngs})
        require_effect(self.noise, self.layers, found.values())
        return out, Layers(found.values())


def _layer_key(layer: Layer, w: Array, stored: Mapping[tuple[str, ...], Any]) -> Array:
    module = layer.module
    if module.has_rng(STREAM):
        return module.make_rng(STREAM)
    if module.has_rng("params") and jnp.ndim(stored.get((*module.path, "kernel"), w)) > w.ndim:
        return module.make_rng("params")
    raise ValueError(
        f"{layer.path} is inside an nn.scan or nn.vmap that would repeat its noise. Add "
        f"{STREAM!r}: True to that split_rngs, or leave the layer out with `layers=`."
    )


def convert_linen(model: Any, noise: NoiseChoice, *, layers: Selector | None = None) -> NoisyLinen:
    """Wraps a Linen model so that `apply(variables, x, noise_key=key)` is noisy.

    The model and its variables are used as they are. Converting costs nothing, so it may be done
    inside a jitted function, with the noise as an argument. `noise` and `layers` are as for
    `convert`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a Linen module, not {type(model).__name__}. For NNX, use convert."
        )
    return NoisyLinen(model, noise, layers)
