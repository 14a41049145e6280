"""Linear maps, with the little that a noise needs to know about them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from whiteout_jax.aliases import PyTree
from whiteout_jax.noise import meshes

Bilinear = Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Op:
    """A map that is linear in `x` and in `w`, and sums products of their entries.

    Any such function can be passed as `op=`. Describing it with this class makes noise cheaper.

    Attributes:
        apply: The map itself.
        example_axes: Axes of `x` along which the same map is repeated. Additive variance is
            computed once, not along them.
        input_axes: Axes of `w` that the map sums over, if known.
        wide: The map for float32 operands, if `apply` would round their result.

    Examples:
        >>> product = Op(jnp.matmul, example_axes=(0,), input_axes=(0,))
        >>> product.total(jnp.ones((8, 4)), jnp.ones((4, 3))).shape
        (1, 3)
    """

    apply: Bilinear
    example_axes: tuple[int, ...] = ()
    input_axes: tuple[int, ...] | None = None
    wide: Bilinear | None = None

    def __call__(self, x: Array, w: Array) -> Array:
        return self.apply(x, w)

    def precise(self, x: Array, w: Array) -> Array:
        """The map in the precision of its operands."""
        return (self.wide or self.apply)(x, w)

    def total(self, x: Array, phi: Array) -> Array:
        """The sum of `phi` over each output's connections. It broadcasts against the output."""
        examples = {axis % x.ndim for axis in self.example_axes}
        shape = tuple(1 if axis in examples else size for axis, size in enumerate(x.shape))
        sharding = None
        if meshes.is_explicit(x):
            sharding = meshes.broadcasting(jax.typeof(x).sharding.spec, shape)
        return self.precise(jnp.ones(shape, phi.dtype, out_sharding=sharding), phi)

    def wrapped(self, wrap: Callable[[Bilinear], Bilinear]) -> "Op":
        """This map with `wrap` around each of its three forms: plain, precise and total."""
        plain, precise, total = wrap(self.apply), wrap(self.precise), wrap(self.total)
        return _Wrapped(plain, self.example_axes, self.input_axes, precise, summed=total)


@dataclasses.dataclass(frozen=True, eq=False)
class _Wrapped(Op):
    summed: Bilinear = dataclasses.field(kw_only=True)

    def total(self, x: Array, phi: Array) -> Array:
        return self.summed(x, phi)


def restricted(op: Op, kept: Array) -> Op:
    """`op` without the connections outside `kept`, which then carry neither signal nor noise."""

    def masked(function: Bilinear) -> Bilinear:
        return lambda x, w: function(x, jnp.where(kept, w, 0))

    return op.wrapped(masked)


def sharded_like_output(
    function: Callable[..., Array], x: Array, w: Array, op: Op, *args: PyTree
) -> Array:
    """`function(x, w, op, *args)`, which stands in for `op(x, w)`, on any mesh or on none.

    The function may use any operation, with no thought of sharding. On explicit axes, its result
    is broadcast to the plain output's shape, and sharded as that is.
    """
    if not meshes.is_explicit(x, w):
        return function(x, w, op, *args)
    plain, explicit_op = jax.eval_shape(op, x, w), op.wrapped(meshes.explicitly(x, w))

    def formula(x: Array, w: Array, *args: PyTree) -> Array:
        return jnp.broadcast_to(function(x, w, explicit_op, *args), plain.shape)

    return meshes.automatically(formula, x, w, *args, like=plain)


class Dense(Op):
    """`x @ w` for a matrix or a vector `w`."""

    def total(self, x: Array, phi: Array) -> Array:
        return phi.sum(0)


class UnitMajor(Op):
    """`w @ x`, for a `w` of units x inputs and an `x` with one example in each column."""

    def total(self, x: Array, phi: Array) -> Array:
        return phi.sum(1, keepdims=True)


DENSE = Dense(jnp.matmul, input_axes=(0,))
UNIT_MAJOR = UnitMajor(lambda x, w: w @ x, input_axes=(1,))


def as_op(op: Op | Bilinear | None, w: Array) -> Op:
    """The `Op` for what a caller passed as `op=`."""
    if op is None:
        return DENSE if w.ndim <= 2 else Op(jnp.matmul, input_axes=(w.ndim - 2,))
    return op if isinstance(op, Op) else Op(op)
