"""What can be read off a traced function: its size, and whether another computes the same."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Hashable, Iterator

import jax
import jax.extend.core as jax_core
import numpy as np
from jax import Array

from whiteout_jax.aliases import PyTree
from whiteout_jax.data import storage

Jaxpr = jax_core.Jaxpr | jax_core.ClosedJaxpr
Atom = jax_core.Var | jax_core.Literal  # An operand of an equation.
# A program is traced with its derivatives already taken, so these rules are never called again.
_SPENT_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")


def body_of(jaxpr: Jaxpr) -> jax_core.Jaxpr:
    """A trace without its constants. Newer JAX has one class for both."""
    return jaxpr if isinstance(jaxpr, jax_core.Jaxpr) else jaxpr.jaxpr


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def dtype_of(atom: Atom) -> np.dtype | None:
    """None for what is no array, such as the token that orders two callbacks."""
    return getattr(atom.aval, "dtype", None)


def equations(jaxpr: Jaxpr) -> Iterator[jax_core.JaxprEqn]:
    """Every equation of a trace, with those inside its loops, branches and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax_core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def without_key_type(array: Array) -> Array:
    """A PRNG key's integers, which NumPy can hold. Any other array is returned as it is."""
    is_key = jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def on_cpu() -> bool:
    """Whether new arrays, and so the programs that read them, go to a CPU."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


@dataclasses.dataclass(frozen=True)
class Outline:
    """What decides how a function is best compiled and batched.

    Attributes:
        convolves: Whether it has a convolution.
        uses_rbg: Whether it has an `rbg` key, of which `vmap` uses only a batch's first.
        products: How many matrix products it has.
        longest_sum: The most terms in any of its sums.
        largest_bytes: The size of its largest array.
        total_bytes: The size of all its arrays.
    """

    convolves: bool
    uses_rbg: bool
    products: int
    longest_sum: int
    largest_bytes: int
    total_bytes: int

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Outline":
        every = list(equations(jaxpr))
        sizes, dtypes = [], set()
        for equation in every:
            for result in equation.outvars:
                if (dtype := dtype_of(result)) is not None:
                    sizes.append(math.prod(shape_of(result)) * dtype.itemsize)
                    dtypes.add(dtype)
        sums = [_terms(equation) for equation in every if _is(equation, "reduce_sum")]
        return cls(
            convolves=any(_is(equation, "conv_general_dilated") for equation in every),
            uses_rbg=any("rbg" in str(dtype) for dtype in dtypes),
            products=sum(_is(equation, "dot_general") for equation in every),
            longest_sum=max(sums, default=0),
            largest_bytes=max(sizes, default=0),
            total_bytes=sum(sizes),
        )

    @property
    def convolves_on_cpu(self) -> bool:
        """XLA's CPU convolutions are many times slower inside a loop or under `vmap`."""
        return self.convolves and on_cpu()


def _is(equation: jax_core.JaxprEqn, primitive: str) -> bool:
    return equation.primitive.name == primitive


def _terms(total: jax_core.JaxprEqn) -> int:
    return math.prod(shape_of(total.invars[0])[axis] for axis in total.params["axes"])


class Fingerprint:
    """Equal for two traces that compute the same, whichever Python functions they came from."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._constants: list[Array] = []
        self._seen: dict[int, Hashable] = {}
        self._operations = self._of_jaxpr(jaxpr)
        self.constants = self._digest_constants()
        self._hash = hash((self._operations, self.constants))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint):
            return NotImplemented
        if (self.constants, self._operations) != (other.constants, other._operations):
            return False
        # A trace holds NumPy arrays without copying them, and their owner may since have written.
        return all(one.constants == one._digest_constants() for one in (self, other))

    def _digest_constants(self) -> str:
        return storage.digest(*map(without_key_type, self._constants))

    def _of_jaxpr(self, jaxpr: Jaxpr) -> Hashable:
        if id(jaxpr) in self._seen:
            return self._seen[id(jaxpr)]
        self._constants += getattr(jaxpr, "consts", ())
        body = body_of(jaxpr)
        numbers: dict[jax_core.Var, int] = {}

        def define(variables: list[jax_core.Var]) -> Hashable:
            for variable in variables:
                numbers[variable] = len(numbers)
            return tuple(variable.aval for variable in variables)

        def read(operand: Atom) -> Hashable:
            if not isinstance(operand, jax_core.Literal):
                return numbers[operand]
            if not np.ndim(operand.val):
                return operand.aval, np.asarray(without_key_type(operand.val)).tobytes()
            self._constants.append(operand.val)
            return operand.aval

        parts = [define([*body.constvars, *body.invars])]
        for equation in body.eqns:
            inputs = tuple(map(read, equation.invars))
            options = tuple(
                (name, self._of_option(value))
                for name, value in equation.params.items()
                if name not in _SPENT_RULES
            )
            context = repr(equation.ctx)
            parts.append((equation.primitive, inputs, options, context, define(equation.outvars)))
        parts.append(tuple(map(read, body.outvars)))
        self._seen[id(jaxpr)] = len(self._seen)  # A later use is told by its number.
        return tuple(parts)

    def _of_option(self, value: object) -> Hashable:
        if isinstance(value, Jaxpr):
            return self._of_jaxpr(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._of_option, value))
        try:
            hash(value)
        except TypeError:
            return object()  # It cannot be compared, so it is taken to differ.
        return value


def program_digest(function: Callable[..., PyTree], *args: PyTree) -> str:
    """Names what a function computes, in a way that holds across processes and devices."""
    traced = jax.jit(lambda *args: function(*args)).trace(*args)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    text = re.sub(r"^module @\S+", "", text)
    if "jax.const" in text:  # Newer JAX leaves large constants out of the text.
        text += Fingerprint(traced.jaxpr).constants
    return hashlib.sha256(text.encode()).hexdigest()
