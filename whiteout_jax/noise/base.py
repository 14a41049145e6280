"""The noise protocol, and the one variance formula behind it."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from typing import ClassVar, Literal, Self, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import PyTree
from whiteout_jax.noise import sampling
from whiteout_jax.noise.ops import Bilinear, Op, as_op, sharded_like_output

Mode = Literal["additive", "multiplicative"]
Number = float | Array
Perturbed = tuple[Array, Array, Array | None]
Value = TypeVar("Value")
StaticValues = tuple[object, ...]


def static(default: Value = dataclasses.MISSING, *, kw_only: bool = False) -> Value:  # type: ignore[assignment]
    """Marks a field of a noise as structure, not a number: each value compiles separately.

    Args:
        default: The field's default value, if it has one.
        kw_only: Whether it must be given by name.

    Returns:
        A dataclass field, to assign in the body of the class.

    Examples:
        >>> class Rounded(Noise):
        ...     scale: float
        ...     digits: int = static(2)
        >>> jax.tree.leaves(Rounded(0.5))
        [0.5]
    """
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


def widen(values: ArrayLike) -> Array:
    """At least float32: squares and their sums overflow or vanish in half precision."""
    values = jnp.asarray(values)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


@jax.jit(inline=True)
def safe_sqrt(variance: Array) -> Array:
    """The square root, with gradient zero at zero. A NaN stays a NaN."""
    is_zero = variance <= 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))


@jax.custom_jvp
def scale_each(variance: Array, draws: Array) -> Array:
    """`safe_sqrt(variance) * draws`, keeping one array for the backward pass and not three."""
    return safe_sqrt(variance) * draws


@scale_each.defjvp
def _scale_each_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    variance, draws = primals
    is_zero = variance <= 0
    slope = jnp.where(is_zero, 0, draws) / (2 * jnp.sqrt(jnp.where(is_zero, 1, variance)))
    return 2 * variance * slope, slope * tangents[0]  # The draws have no gradient.


def _register(cls: type["Noise"]) -> None:
    """Makes a class of noise a pytree, whose leaves are the fields that are not static."""
    fields = dataclasses.fields(cast(type, cls))
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]
    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(noise: Noise) -> tuple[list[PyTree], StaticValues]:
        children = [getattr(noise, name) for name in traced]
        return children, tuple([getattr(noise, name) for name in fixed])

    def flatten_with_keys(noise: Noise) -> tuple[list[tuple[object, PyTree]], StaticValues]:
        children, static_values = flatten(noise)
        return list(zip(keys, children, strict=True)), static_values

    def unflatten(static_values: StaticValues, children: Iterable[PyTree]) -> Noise:
        # Skips validation: gradients are negative, and JAX also unflattens placeholders.
        noise = object.__new__(cls)
        vars(noise).update(zip(fixed + traced, (*static_values, *children), strict=True))
        return noise

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    cls._traced_fields = tuple(traced)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Noise:
    """A pytree that turns a linear map into a noisy one.

    A subclass becomes a frozen dataclass whose fields are traced numbers, unless they are marked
    `static`. It implements `perturb`, and may implement `validate` and `phi`.

    Attributes:
        drawn_per: "connection" if the outputs' noises are uncorrelated, or "input" if one draw
            per input reaches all units. Theory that needs the covariance refuses any other.

    Examples:
        >>> class Blur(Noise):
        ...     scale: float
        ...
        ...     def perturb(self, key, x, w, op):
        ...         return x + self.scale * jax.random.normal(key, x.shape), w, None
        >>> Blur(0.1)(jax.random.key(0), jnp.ones((5, 3)), jnp.ones((3, 2))).shape
        (5, 2)
    """

    drawn_per: ClassVar[str | None] = None
    _traced_fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        _register(cls)

    def __post_init__(self) -> None:
        for name in self._traced_fields:
            value = getattr(self, name)
            # A grid may make many thousands of noises, and the second test is slow.
            if type(value) is not float and isinstance(value, (int, numbers.Real)):
                object.__setattr__(self, name, float(value))
        self.validate()

    def validate(self) -> None:
        """Checks the settings at construction, usually through `require`."""

    def require(self, name: str, low: float = 0.0, high: float = math.inf) -> None:
        """Refuses a concrete value of the field `name` outside [low, high)."""
        value = getattr(self, name)
        if type(value) is float and low <= value < high:
            return
        if not isinstance(value, float | np.ndarray | jax.Array):
            raise TypeError(
                f"{name} of {type(self).__name__} must be a number, not {value!r}. "
                "Use `grid` for several values, and `scheduled` for a schedule."
            )
        try:
            known = value if isinstance(value, float) else np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            return
        if not np.all((low <= known) & (known < high)):
            raise ValueError(
                f"{name} of {type(self).__name__} must lie in [{low:g}, {high:g}), not {value}."
            )

    def replace(self, **changes: object) -> Self:
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __eq__(self, other: object) -> bool:
        if jax.tree.structure(self) != jax.tree.structure(other):  # type: ignore[operator]
            return False
        return all(map(np.array_equal, jax.tree.leaves(self), jax.tree.leaves(other)))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    def __call__(
        self,
        key: Array,
        x: ArrayLike,
        w: ArrayLike,
        op: Op | Bilinear | None = None,
        *,
        deterministic: bool | Array = False,
    ) -> Array:
        """The linear map with this noise in it.

        Args:
            key: Decides the draws.
            x: The inputs: for the default map, examples x inputs.
            w: The weights: for the default map, inputs x units.
            op: The map `op(x, w)`, by default `x @ w`.
            deterministic: Whether to leave the noise out, as in evaluation. It may be traced.

        Returns:
            An array of the shape of `op(x, w)`.
        """
        x, w = jnp.asarray(x), jnp.asarray(w)
        op = as_op(op, w)
        try:
            plain = bool(deterministic)
        except jax.errors.TracerBoolConversionError:
            return jnp.where(deterministic, op(x, w), self._noisy(key, x, w, op))
        return op(x, w) if plain else self._noisy(key, x, w, op)

    def _noisy(self, key: Array, x: Array, w: Array, op: Op) -> Array:
        dtype = jnp.result_type(x, w, 1.0)
        x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(dtype)
        w = w if jnp.issubdtype(w.dtype, jnp.floating) else w.astype(dtype)
        return sharded_like_output(_perturbed_output, x, w, op, self, key)

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        """Returns `(x, w, extra)`: the noisy output is `op(x, w) + extra`. `extra` may be None."""
        raise NotImplementedError(f"{type(self).__name__} must implement `perturb`.")

    @property
    def elementwise(self) -> bool:
        """Whether `phi` treats all weights alike. If so, `MLP` saves transposing them."""
        return False

    @property
    def takes_columns(self) -> bool:
        """Whether `perturb` may be given examples as columns, and weights as units x inputs.

        A `perturb` of your own never is: it may rely on the layout that Flax uses.
        """
        return self.elementwise and type(self).perturb.__module__.startswith(f"{__package__}.")

    @classmethod
    def is_one_value(cls, name: str, value: object) -> bool:
        """Whether a sequence given for a field is one value of it, and so no axis of a grid."""
        return False

    @property
    def multiplicative(self) -> bool:
        """Whether a connection's variance is `phi` times its squared input."""
        return True

    def phi(self, w: Array) -> Array:
        """The variance that each weight adds to its output, for an input of one."""
        raise NotImplementedError(f"{type(self).__name__} has no closed-form variance (`phi`).")

    def variance(self, x: ArrayLike, w: ArrayLike, op: Op | Bilinear | None = None) -> Array:
        """The variance s² of each output, in a shape that broadcasts against the output."""
        x, w = widen(x), widen(w)
        return sharded_like_output(_output_variance, x, w, as_op(op, w), self)

    def variance_from_squares(self, squares: Array, w: Array, op: Op) -> Array:
        """The same from the inputs' squares, or from their expected squares."""
        phi = self.phi(w)
        return op.precise(squares, phi) if self.multiplicative else op.total(squares, phi)


def _perturbed_output(x: Array, w: Array, op: Op, noise: Noise, key: Array) -> Array:
    x, w, extra = noise.perturb(key, x, w, op)
    out = op(x, w)
    return out if extra is None else out + extra.astype(out.dtype)


def _output_variance(x: Array, w: Array, op: Op, noise: Noise) -> Array:
    return noise.variance_from_squares(x * x, w, op)


class GaussianNoise(Noise):
    """Independent Gaussian noise on each connection. A subclass defines only `phi`.

    The connections of one output sum to one normal, so one is drawn per output. That has the
    distribution of the paper's algorithm, and less gradient variance.

    Attributes:
        mode: "additive" adds the noise to a connection's input, and "multiplicative" scales the
            input by it.

    Examples:
        >>> class Quartic(GaussianNoise):
        ...     def phi(self, w):
        ...         return w**4
        >>> Quartic().phi(2.0)
        16.0
    """

    drawn_per: ClassVar[str | None] = "connection"
    mode: Mode = static(default="additive", kw_only=True)

    def __post_init__(self) -> None:
        if self.mode not in ("additive", "multiplicative"):
            raise ValueError(f"mode must be 'additive' or 'multiplicative', not {self.mode!r}.")
        super().__post_init__()

    @property
    def multiplicative(self) -> bool:
        return self.mode == "multiplicative"

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        variance = self.variance(x, w, op)
        draws = sampling.normal(key, jax.eval_shape(op, x, w).shape, variance.dtype)
        if variance.size == draws.size:
            return x, w, scale_each(variance, draws)
        return x, w, safe_sqrt(variance) * draws

    def unguarded(self) -> Self:
        """This noise with its kink at zero unsmoothed, as a proximal fit needs."""
        return self

    def smooth(self, w: Array) -> Array:
        """The part of `phi` that a proximal fit differentiates. `shrink` deals with the rest."""
        return self.phi(w)

    def shrink(self, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
        """A gradient step of size `step`, then the proximal map of Σ kappa (phi - smooth)."""
        return w - step * gradient


def require_gaussian(noise: object, purpose: str) -> GaussianNoise:
    if not isinstance(noise, GaussianNoise):
        raise TypeError(
            f"{purpose} needs independent Gaussian noise on each connection, and "
            f"{type(noise).__name__} is not that. `Whiteout.fast_dropout` stands in for dropout."
        )
    return noise
