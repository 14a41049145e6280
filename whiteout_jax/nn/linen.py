"""Noise in an unmodified Flax Linen model."""

import dataclasses
import functools
import inspect
import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.linen.module import InterceptorContext
from flax.typing import VariableDict
from jax import Array

from whiteout_jax.aliases import PyTree
from whiteout_jax.nn import linen_layers
from whiteout_jax.nn.hook import Tap, shard_key
from whiteout_jax.nn.selection import (
    BYPASSED,
    OUTSIDE_LAYERS,
    Layer,
    Layers,
    NoiseChoice,
    Selector,
    choose,
    is_kernel,
    require_effect,
)
from whiteout_jax.noise.base import Noise, Number
from whiteout_jax.noise.compose import at_step, has_schedule
from whiteout_jax.noise.ops import Op
from whiteout_jax.noise.per_weight import PerWeight, draws_weights, hold_draws
from whiteout_jax.noise.sampling import derive

STREAM = "whiteout"
_apply_numbers = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class NoisyLinen:
    """A Linen model with its noise. Make one with `convert_linen`."""

    model: nn.Module
    noise: NoiseChoice
    layers: Selector | None = None

    def _identity(self) -> tuple[object, ...]:
        noise = tuple(self.noise.items()) if isinstance(self.noise, Mapping) else self.noise
        return self.model, noise, self.layers

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NoisyLinen) and self._identity() == other._identity()

    def apply(
        self,
        variables: VariableDict,
        *args: PyTree,
        noise_key: Array | None,
        step: Number | None = None,
        **kwargs: PyTree,
    ) -> PyTree:
        """The model's own `apply`, with noise.

        Args:
            variables: The model's variables, just as its own `init` gave them.
            *args: The model's inputs.
            noise_key: Seeds the noise, so use a new one in each step. None gives the plain model.
            step: The training step, which a `scheduled` noise needs.
            **kwargs: More arguments for the model's `apply`, such as `rngs` and `mutable`.

        Returns:
            Whatever the model's own `apply` returns.

        Examples:
            >>> import whiteout_jax as wj
            >>> noisy = convert_linen(nn.Dense(1, use_bias=False), wj.Whiteout(0.1))
            >>> variables = {"params": {"kernel": jnp.ones((3, 1))}}
            >>> noisy.apply(variables, jnp.ones(3), noise_key=None).tolist()
            [3.0]
        """
        if noise_key is None:
            return self.model.apply(variables, *args, **kwargs)
        outputs, _ = self.run(variables, args, kwargs, noise_key, step)
        return outputs

    def list_layers(self, variables: VariableDict, *args: object, **kwargs: object) -> Layers:
        """The layers that `apply` meets on these arguments, converted or skipped."""
        found = Layers()

        def trace() -> None:
            _, layers = self.run(variables, args, kwargs, jax.random.key(0), step=0)
            found.extend(layers)

        jax.eval_shape(trace)
        return found

    def run(
        self,
        variables: VariableDict,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        key: Array,
        step: Number | None,
        tap: Callable[[str], Tap] | None = None,
    ) -> tuple[object, Layers]:
        """The noisy outputs, and the layers that were met. `tap` can stand in for each noise."""
        # nn.scan drops streams that it was not told of, but a stack of layers splits "params".
        rngs = {"params": derive(key, 0)}
        given = kwargs.get("rngs")
        if isinstance(given, Mapping):
            rngs.update(given)
        elif given is not None:
            rngs["params"] = given
        rngs[STREAM] = key
        # A stream with a new name keeps nn.jit from reusing a trace with other noise in it.
        rngs[f"{STREAM}{next(_apply_numbers)}"] = key
        interceptor = _Interceptor(self, variables, key, step, tap)
        with nn.intercept_methods(interceptor):
            out = self.model.apply(variables, *args, **{**kwargs, "rngs": rngs})
        found = interceptor.layers()
        require_effect(self.noise, self.layers, found)
        return out, found


class _Interceptor:
    """Sees every method call of one `apply`, and makes those of the chosen layers noisy."""

    def __init__(
        self,
        wrapper: NoisyLinen,
        variables: VariableDict,
        key: Array,
        step: Number | None,
        tap: Callable[[str], Tap] | None,
    ) -> None:
        self._wrapper, self._key, self._step, self._tap = wrapper, key, step, tap
        self._stored = traverse_util.flatten_dict(nn.unbox(variables).get("params", {}), sep="/")
        self._found: dict[str, Layer] = {}
        self._made_noisy: set[str] = set()
        self._copies: list[nn.Module] = []  # They are noisy already, and are not intercepted again.

    def __call__(
        self,
        method: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        context: InterceptorContext,
    ) -> object:
        module = context.module
        if any(module is copy for copy in self._copies):
            return method(*args, **kwargs)
        function = inspect.unwrap(getattr(context.orig_method, "func", method))
        is_call = context.method_name == "__call__"
        if is_call and isinstance(module, nn.RNN):
            streams = {STREAM: True, **module.split_rngs}
            return self._call_copy(
                linen_layers.bound_copy(module, split_rngs=streams), args, kwargs
            )
        if function is inspect.unwrap(nn.OptimizedLSTMCell.__call__):
            return linen_layers.with_dense_layers(module)(*args, **kwargs)  # type: ignore[arg-type]

        replacement = linen_layers.REPLACEMENTS.get(function)
        layer = self._record(module) if is_call or replacement else None
        if layer is None or layer.noise is None:
            return method(*args, **kwargs)
        noisy = functools.partial(self._noisy_product, layer, layer.noise)
        if replacement:
            return replacement(noisy, module, *args, **kwargs)
        if linen_layers.has_hook(module):
            return self._call_copy(linen_layers.with_hook(noisy, module), args, kwargs)
        return method(*args, **kwargs)

    def _call_copy(
        self, copy: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        self._copies.append(copy)
        try:
            return copy(*args, **kwargs)
        finally:
            self._copies.pop()

    def _record(self, module: nn.Module) -> Layer | None:
        """Notes the layer that a module is, if it is one, with the noise that is chosen for it."""
        layer = linen_layers.describe(module)
        if layer is None:
            return None
        noise = choose(self._wrapper.noise, self._wrapper.layers, layer)
        self._found[layer.path] = dataclasses.replace(layer, noise=noise)
        return self._found[layer.path]

    def _noisy_product(self, layer: Layer, noise: Noise, x: Array, w: Array, op: Op) -> Array:
        if has_schedule(noise):
            if self._step is None:
                raise ValueError("A scheduled noise needs `step=` in apply.")
            noise = at_step(noise, self._step)
        self._made_noisy.add(layer.path)
        # Within a stack of scanned layers, `w` is one slice of the weights that are stored.
        stacked = any(jnp.ndim(self._stored.get(path, w)) > w.ndim for path in _weight_paths(layer))
        if draws_weights(noise) and not stacked:
            # A key from the layer's path is the same at each time step.
            path_number = jnp.uint32(zlib.crc32(layer.path.encode()))
            noise = hold_draws(noise, shard_key(derive(self._key, path_number), w, w))
        if isinstance(noise, PerWeight) and not stacked:
            key = self._key  # It is not used, so a scan that has no stream for it does no harm.
        else:
            key = shard_key(_fresh_key(layer, stacked), x, w)
        if self._tap is None:
            return noise(key, x, w, op)
        return self._tap(layer.path)(noise, key, x, w, op)

    def layers(self) -> Layers:
        """The layers that ran, and then the weight matrices that belong to none of them."""
        layers = Layers()
        for layer in self._found.values():
            if layer.noise is not None and layer.path not in self._made_noisy:
                layer = dataclasses.replace(layer, noise=None, obstacle=BYPASSED)
            layers.append(layer)
        in_layers = {path for layer in layers for path in _weight_paths(layer)}
        for path, array in self._stored.items():
            if path not in in_layers and is_kernel(path, jnp.ndim(array)):
                layers.append(Layer(path, array, obstacle=OUTSIDE_LAYERS))
        return layers


def _weight_paths(layer: Layer) -> list[str]:
    return [f"{layer.path}/{name}".lstrip("/") for name in ("kernel", "embedding")]


def _fresh_key(layer: Layer, stacked: bool) -> Array:
    module = layer.module
    assert isinstance(module, nn.Module)
    if module.has_rng(STREAM):
        return module.make_rng(STREAM)
    if module.has_rng("params") and stacked:
        return module.make_rng("params")
    raise ValueError(
        f"{layer.path} is inside an nn.scan or nn.vmap that would repeat its noise. Add "
        f"{STREAM!r}: True to that split_rngs, or leave the layer out with `layers=`."
    )


def _hashable(selector: Selector) -> Selector:
    if isinstance(selector, list | tuple):
        return tuple(map(_hashable, selector))
    return selector


def convert_linen(
    model: nn.Module, noise: NoiseChoice, *, layers: Selector | None = None
) -> NoisyLinen:
    """Wraps a Linen model so that `apply(variables, x, noise_key=key)` is noisy.

    The model and its variables are used as they are. Converting costs nothing, so it may be done
    inside a jitted function, with the noise as an argument. The wrapper is hashable, so it may
    also be a static argument.

    Args:
        model: Any Linen module.
        noise: One noise, a mapping from selectors to noises, or a function, as for `convert`.
        layers: Limits the noise to a type, a path or glob, a predicate, or a list of these.

    Returns:
        A wrapper, whose `apply` is the model's own with the extra arguments `noise_key` and `step`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model, x, key = nn.Dense(2), jnp.ones((4, 3)), jax.random.key(0)
        >>> noisy = wj.convert_linen(model, wj.Whiteout(0.1))
        >>> noisy.apply(model.init(key, x), x, noise_key=key).shape
        (4, 2)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a Linen module, not {type(model).__name__}. For NNX, use convert, and for "
            "any other model, noisy_weights."
        )
    if isinstance(noise, Mapping):
        noise = dict(noise.items())  # Later changes to the caller's mapping must not reach it.
    return NoisyLinen(model, noise, None if layers is None else _hashable(layers))
