"""Reads the call that a Flax layer makes to its linear map as `(x, w, op)`."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import opt_einsum
from jax import Array, lax

from whiteout_jax.aliases import PyTree
from whiteout_jax.noise import meshes
from whiteout_jax.noise.ops import Bilinear, Op

if TYPE_CHECKING:  # Linen is slow to import, and most users never need it.
    from flax import linen, nnx

Embed: TypeAlias = "nnx.Embed | linen.Embed"
ConvTranspose: TypeAlias = "nnx.ConvTranspose | linen.ConvTranspose"
Call = tuple[Array, Array, Op]
Adapter = Callable[..., Call]
_PAD_MODES = {"CAUSAL": "constant", "CIRCULAR": "wrap", "REFLECT": "reflect"}


def _op(
    apply: Callable[..., Array],
    options: dict[str, object],
    example_axes: tuple[int, ...],
    input_axes: tuple[int, ...],
    kind: type[Op] = Op,
) -> Op:
    """The `Op` of `apply(x, w, **options)`. Its wide form does not round its result."""
    unrounded = {name: value for name, value in options.items() if name != "preferred_element_type"}
    wide = functools.partial(_for_any_batch, apply, **unrounded)
    return kind(functools.partial(apply, **options), example_axes, input_axes, wide)


def _for_any_batch(apply: Callable[..., Array], x: Array, w: Array, /, **options: PyTree) -> Array:
    """Additive variance is computed for one example, which `out_sharding` must not split."""
    if options.get("out_sharding") is not None:
        unsharded = functools.partial(apply, **options | {"out_sharding": None})
        shapes = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, w))
        shape = jax.eval_shape(unsharded, *shapes).shape
        options["out_sharding"] = meshes.broadcasting(options["out_sharding"], shape)
    return apply(x, w, **options)


@dataclasses.dataclass(frozen=True)
class _Contraction(Op):
    """A `dot_general` with no batch axes: its outputs end with the kernel's free axes."""

    def total(self, x: Array, phi: Array) -> Array:
        summed = self.input_axes or ()
        if meshes.is_explicit(phi):
            return phi.sum(summed)
        ones = jnp.ones([phi.shape[axis] for axis in summed], phi.dtype)
        # As a product: for a sum, XLA's CPU backend would write out each factor of phi.
        return jnp.tensordot(ones, phi, ([*range(len(summed))], summed), precision="highest")


def dot_general(
    plain: Callable[..., Array],
    x: Array,
    w: Array,
    dimension_numbers: lax.DotDimensionNumbers,
    **options: object,
) -> Call:
    (x_summed, w_summed), (x_batch, _) = dimension_numbers
    op = _op(
        lambda x, w, **options: plain(x, w, dimension_numbers, **options),
        options,
        example_axes=tuple(a for a in range(x.ndim) if a not in (*x_summed, *x_batch)),
        input_axes=tuple(w_summed),
        kind=Op if x_batch else _Contraction,
    )
    return x, w, op


def einsum(
    plain: Callable[..., Array], equation: str, x: Array, w: Array, **options: object
) -> Call:
    operands, out, _ = opt_einsum.parser.parse_einsum_input((equation, x, w))
    x_axes, w_axes = operands.split(",")
    op = _op(
        lambda x, w, **options: plain(equation, x, w, **options),
        options,
        example_axes=tuple(i for i, a in enumerate(x_axes) if a in out and a not in w_axes),
        input_axes=tuple(i for i, a in enumerate(w_axes) if a not in out),
    )
    return x, w, op


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Takes back the padding and the mask that Flax has applied, and makes them part of the op.

    Otherwise causal zeros would get noise, and so would masked weights.
    """

    pad_mode: str | None

    @classmethod
    def of(cls, layer: "nnx.Conv | linen.Conv") -> "Convolution":
        return cls(_PAD_MODES.get(layer.padding) if isinstance(layer.padding, str) else None)

    def __call__(
        self,
        plain: Callable[..., Array],
        x: Array,
        w: Array,
        *args: object,
        mask: Array | None = None,
        **options: PyTree,
    ) -> Call:
        pads = []
        for size, dilation in zip(w.shape[:-2], options["rhs_dilation"], strict=True):
            reach = (size - 1) * dilation
            before = (
                reach if self.pad_mode == "constant" else reach // 2
            )  # Causal zeros come first.
            pads.append((before, reach - before))
        if self.pad_mode:
            lengths = zip(pads, x.shape[1:-1], strict=True)
            x = x[:, *(slice(before, length - after) for (before, after), length in lengths)]

        def apply(x: Array, w: Array, **options: object) -> Array:
            if self.pad_mode:
                x = jnp.pad(x, [(0, 0), *pads, (0, 0)], mode=self.pad_mode)
            return plain(x, w if mask is None else jnp.where(mask != 0, w, 0), *args, **options)

        op = _op(apply, options, example_axes=(0,), input_axes=tuple(range(w.ndim - 1)))
        return x, w, op


def general_axes(inputs: int, units: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The input and unit axes of a general dense kernel, counted from the end."""
    return tuple(range(-inputs - units, -units)), tuple(range(-units, 0))


def einsum_axes(equation: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The input and unit axes of an einsum's kernel, counted from the end."""
    operands, out = equation.replace(" ", "").split("->")
    letters = operands.split(",")[1].split("...")[-1]
    axes = dict(enumerate(letters, -len(letters)))
    inputs = tuple(axis for axis, letter in axes.items() if letter not in out)
    return inputs, tuple(axis for axis in axes if axis not in inputs)


def transposed_axes(layer: object) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The input and unit axes of a transposed convolution's kernel."""
    return ((-1,), (-2,)) if vars(layer)["transpose_kernel"] else ((-2,), (-1,))


def _on_weights(method: Callable[..., Array], layer: object, **changes: object) -> Bilinear:
    """One of Flax's methods as a function of the input and the weights, in their own precision.

    The method runs on a stand-in for the layer, so none of its arithmetic is repeated here.
    """

    def unpromoted(*arrays: object, **_: object) -> object:
        return arrays[0] if isinstance(arrays[0], tuple) else arrays  # NNX passes a tuple.

    def apply(x: Array, w: Array) -> Array:
        weights = {"kernel": w, "embedding": w, "param": lambda *_: w}
        fields = {**vars(layer), **weights, "promote_dtype": unpromoted, **changes}
        return inspect.unwrap(method)(types.SimpleNamespace(**fields), x)

    return apply


def _table(layer: Embed) -> Array:
    table = layer.embedding[...]
    return table if layer.dtype is None else table.astype(layer.dtype)


def lookup(method: Callable[..., Array], layer: Embed, ids: Array, **options: object) -> Call:
    """An embedding's look-up. Each output has one connection, whose input is 1."""
    rows = _on_weights(functools.partial(inspect.unwrap(method), **options), layer)
    table = _table(layer)
    ones = jnp.ones((*jnp.shape(ids), 1), table.dtype)
    return ones, table, Op(lambda x, w: x * rows(jnp.asarray(ids), w), input_axes=())


def attend(method: Callable[..., Array], layer: Embed, query: Array, **options: object) -> Call:
    """An embedding's tied head, `query @ table.T`."""

    def apply(x: Array, w: Array, **options: object) -> Array:
        return _on_weights(functools.partial(inspect.unwrap(method), **options), layer)(x, w)

    query = jnp.asarray(query, layer.dtype)
    op = _op(apply, options, example_axes=tuple(range(query.ndim - 1)), input_axes=(1,))
    return query, _table(layer), op


def transposed_convolution(
    method: Callable[..., Array], layer: ConvTranspose, x: Array, w: Array
) -> Call:
    """A transposed convolution without its bias."""
    plain: dict[str, object] = {"use_bias": False, "bias": None, "mask": None}
    if layer.mask is not None:  # Scales the weights once, and then only silences connections.
        w, plain["mask"] = (w * layer.mask).astype(w.dtype), layer.mask != 0
    inputs = transposed_axes(layer)[0][0] % w.ndim
    op = Op(
        _on_weights(method, layer, **plain),
        example_axes=tuple(range(x.ndim - w.ndim + 1)),
        input_axes=(*range(w.ndim - 2), inputs),
        wide=_on_weights(method, layer, **plain, preferred_element_type=None),
    )
    return x, w, op
