"""Linen models and `(init, apply)` pairs as NNX modules, so that one step trains them all."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import ClassVar, Generic, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import VariableDict
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath

from whiteout_jax.aliases import Data, Params
from whiteout_jax.nn.hook import Clock, Mask, Setting
from whiteout_jax.nn.linen import NoisyLinen
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.sampling import derive
from whiteout_jax.programs.program import Program
from whiteout_jax.train.linen_modes import evaluating, in_mode

Held = TypeVar("Held")
Linen = nn.Module | NoisyLinen
Wrapped = TypeVar("Wrapped", bound=Linen)
Pair = tuple[Callable[[Array, Data], Params], Callable[..., Data]]
Model = nnx.Module | Linen | tuple[Linen, VariableDict] | Pair


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _as_variables(tree: Params, *, trained: bool, setting: object = None) -> Params:
    """Makes a variable of each array. Those that are not trained count as statistics."""
    of_setting = {id(leaf) for leaf in jax.tree.leaves(setting)}

    def box(path: KeyPath, leaf: object) -> object:
        # An object, such as Equinox's dropout, keeps its rate among its leaves as a plain number.
        is_attribute = bool(path) and isinstance(path[-1], GetAttrKey)
        if is_attribute and id(leaf) in of_setting and jnp.ndim(leaf) == 0:  # type: ignore[arg-type]
            return Setting(leaf) if isinstance(leaf, Array) else leaf
        if isinstance(leaf, float) and not is_attribute:
            leaf = jnp.asarray(leaf)
        if not hasattr(leaf, "dtype"):
            return leaf
        is_weight = trained and jnp.issubdtype(leaf.dtype, jnp.inexact)
        return nnx.Param(leaf) if is_weight else nnx.BatchStat(leaf)

    return nnx.data(jax.tree.map_with_path(box, tree))


def _values(tree: Params) -> Params:
    """Undoes `_as_variables`."""

    def unbox(leaf: object) -> object:
        return leaf[...] if isinstance(leaf, nnx.Variable) else leaf

    return jax.tree.map(unbox, tree, is_leaf=_is_variable)


class Functional(nnx.Module):
    """A model whose weights are an argument of its `apply`. It follows `train()` and `eval()`."""

    # What the tools for NNX layers say, where they would otherwise find no noise.
    hides_layers: ClassVar[str] = (
        "This holds a Linen model or an (init, apply) pair, and has no NNX layers. Use its "
        "`variables` with your own model or wrapper."
    )
    params: Params
    # Set by `prune`: a mask for each pruned parameter, by its path within `params`.
    kept: dict[str, Mask] | None = None

    def __init__(self, key: Array) -> None:
        self.deterministic = False
        self.rngs = nnx.RngStream(key, tag="noise")
        self.clock = Clock(jnp.zeros((), jnp.int32))  # The training step sets it.

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch the mode.

        Args:
            deterministic: If true, the model is evaluated.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _parameters(self) -> Params:
        """The parameters, with zeros in the places of pruned weights."""
        if not self.kept:
            return _values(self.params)
        masks = self.kept

        def masked(path: KeyPath, leaf: Array) -> Array:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            return jnp.where(masks[name][...], leaf, 0) if name in masks else leaf

        return jax.tree.map_with_path(masked, _values(self.params))

    def _draw(self) -> tuple[Array | None, Array]:
        """The key and the step of one call. In evaluation there is no key."""
        step, count = self.clock[...], self.rngs.count[...]
        if self.deterministic:
            return None, step
        self.rngs.count[...] += 1
        return derive(self.rngs.key[...], count), step


class PairModel(Functional):
    """`apply(params, key, x)` with its parameters.

    Attributes:
        variables: The parameters, as `init` gave them.
    """

    def __init__(
        self, apply: Callable[..., Data], params: Params, key: Array, setting: object
    ) -> None:
        super().__init__(key)
        self.params = _as_variables(params, trained=True, setting=setting)
        self._apply = _Opaque(apply)

    @property
    def variables(self) -> Params:
        return self._parameters()

    def __call__(self, *args: Data, **kwargs: Data) -> Data:
        key, step = self._draw()
        apply = self._apply.value
        if "step" in inspect.signature(apply).parameters:
            kwargs["step"] = step
        return apply(self.variables, key, *args, **kwargs)


@dataclasses.dataclass(frozen=True, eq=False)
class _Opaque(Generic[Held]):
    """Hides an object from NNX, which would look inside it for arrays, or hash it."""

    value: Held

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Opaque):
            return False
        try:
            return self.value is other.value or bool(self.value == other.value)
        except ValueError:  # It holds arrays.
            return False

    def __hash__(self) -> int:
        return hash(type(self.value))


class LinenModel(Functional):
    """A Linen model, or its `convert_linen` wrapper, with its variables.

    Attributes:
        variables: Every collection, as the model's own `apply` takes them.
    """

    def __init__(self, model: Linen, variables: VariableDict, key: Array) -> None:
        super().__init__(key)
        if "params" not in variables:
            raise ValueError('A Linen model\'s variables need a "params" key: {"params": params}.')
        self._collections = tuple(variables)
        for name, collection in variables.items():
            setattr(self, name, _as_variables(collection, trained=name == "params"))
        # As state, a noise's numbers can change without a new trace.
        noises = _noises(model)
        self._model = _Opaque(_with_noises(model, jax.tree.map(lambda _: 0.0, noises)))
        self.settings = nnx.data(jax.tree.map(lambda leaf: Setting(jnp.asarray(leaf)), noises))

    @property
    def variables(self) -> VariableDict:
        collections = {name: _values(getattr(self, name)) for name in self._collections}
        return collections | {"params": self._parameters()}

    def __call__(self, *args: Data, **kwargs: Data) -> Data:
        key, step = self._draw()
        module, flags = in_mode(_module(self._model.value), training=key is not None)
        if key is None:
            with evaluating(module):
                return module.apply(self.variables, *args, **flags | kwargs)
        # Linen draws any stream that it was not given from "params".
        rngs = {"params": derive(key, 0), "dropout": derive(key, 1)}
        options = {**flags, **kwargs, "rngs": rngs, "mutable": nn.DenyList("params")}
        if isinstance(self._model.value, NoisyLinen):
            options |= {"noise_key": derive(key, 2), "step": step}
        outputs, collections = self._wrapping(module).apply(self.variables, *args, **options)
        self._update(collections)
        return outputs

    def with_noise_only(self, key: Array, x: Data) -> Data:
        """The outputs with the noise drawn from `key`, and with all else in evaluation mode."""
        if not isinstance(self._model.value, NoisyLinen):
            raise ValueError("The model has no noisy layer. Fit the result of `convert_linen`.")
        module, flags = in_mode(self._model.value.model, training=False)
        options: dict[str, Data] = {**flags, "noise_key": key, "step": self.clock[...]}
        with evaluating(module):
            return self._wrapping(module).apply(self.variables, x, **options)

    def _wrapping(self, module: nn.Module) -> Linen:
        """`module`, with this model's noise if it has any."""
        model = self._model.value
        if not isinstance(model, NoisyLinen):
            return module
        return _with_noises(dataclasses.replace(model, model=module), _values(self.settings))

    def _update(self, collections: VariableDict) -> None:
        for name in set(self._collections) & set(collections):
            old = jax.tree.leaves(getattr(self, name), is_leaf=_is_variable)
            new = jax.tree.leaves(collections[name])
            if len(old) == len(new):  # What `sow` has added to is a log, not state.
                for variable, value in zip(old, new, strict=True):
                    variable.set_value(value)


def _module(model: Linen) -> nn.Module:
    return model.model if isinstance(model, NoisyLinen) else model


def _noises(model: Linen) -> list[Noise | None]:
    noise = model.noise if isinstance(model, NoisyLinen) else None
    if isinstance(noise, Mapping):
        return list(noise.values())
    return [noise] if isinstance(noise, Noise) else []


def _with_noises(model: Wrapped, noises: list[Noise]) -> Wrapped:
    if not isinstance(model, NoisyLinen):
        return model
    if isinstance(model.noise, Mapping):
        return dataclasses.replace(model, noise=dict(zip(model.noise, noises, strict=True)))
    return dataclasses.replace(model, noise=noises[0]) if noises else model


def as_module(
    model: Model, key: Array, x: Data, *, tracing: bool = False, setting: object = None
) -> nnx.Module:
    """Any model that `fit` takes, as an NNX module. One with no weights is initialised on `x`.

    Args:
        model: See `fit`.
        key: The fit's key.
        x: A batch of inputs.
        tracing: Whether this runs inside a program already.
        setting: What a sweep built the model from. Its numbers are traced, but are no weights.
    """
    if isinstance(model, nnx.Module):
        return model
    key = derive(key, 3)  # The loop takes 0 and 1, and a sweep's `rngs` 2.
    if isinstance(model, Linen):
        return _linen_model(model, key, x, tracing)
    if isinstance(model, tuple) and len(model) == 2:
        first, second = model
        if isinstance(first, Linen) and isinstance(second, Mapping):
            return LinenModel(first, second, key)
        if callable(first) and callable(second):
            return PairModel(second, first(key, x), key, setting)
    raise TypeError(
        "The model must be an nnx.Module, a Linen module (alone, converted, or in a pair with its "
        f"variables), or a pair (init, apply), not {type(model).__name__}."
    )


def _linen_model(model: Linen, key: Array, x: Data, tracing: bool) -> LinenModel:
    if _module(model).scope is not None:  # It was bound, so it brings its variables.
        module, variables = _module(model).unbind()
        if isinstance(model, NoisyLinen):
            return LinenModel(dataclasses.replace(model, model=module), variables, key)
        return LinenModel(module, variables, key)
    module, flags = in_mode(_module(model), training=True)

    def init(key: Array, x: Data) -> VariableDict:
        return module.init(key, x, **flags)

    variables = init(key, x) if tracing else Program(init)(key, x)
    return LinenModel(model, variables, key)
