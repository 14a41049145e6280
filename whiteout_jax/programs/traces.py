"""What can be read off a traced function: its size, and whether another computes the same."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.extend.core as jax_core
import numpy as np
from jax import Array

from whiteout_jax.data import storage

Jaxpr = jax_core.Jaxpr | jax_core.ClosedJaxpr
# A program is traced with its derivatives already taken, so these rules are never called again.
_SPENT_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")


def equations(jaxpr: Jaxpr) -> Iterator[jax_core.JaxprEqn]:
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
        longest_sum: The most terms in any of its sums.
        largest_bytes: The size of its largest array.
        total_bytes: The size of all its arrays.
    """

    convolves: bool
    uses_rbg: bool
    longest_sum: int
    largest_bytes: int
    total_bytes: int

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Outline":
        every = list(equations(jaxpr))
        values: list[Any] = [out.aval for equation in every for out in equation.outvars]
        arrays = [value for value in values if hasattr(value, "dtype")]
        sizes = [array.size * array.dtype.itemsize for array in arrays]
        sums = [_terms(equation) for equation in every if _is(equation, "reduce_sum")]
        return cls(
            convolves=any(_is(equation, "conv_general_dilated") for equation in every),
            uses_rbg=any("rbg" in str(dtype) for dtype in {array.dtype for array in arrays}),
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


def _terms(total: Any) -> int:
    return total.invars[0].aval.size // max(total.outvars[0].aval.size, 1)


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

    def _of_jaxpr(self, jaxpr: Any) -> Hashable:
        if id(jaxpr) in self._seen:
            return self._seen[id(jaxpr)]
        self._constants += getattr(jaxpr, "consts", ())
        body = getattr(jaxpr, "jaxpr", jaxpr)
        numbers: dict[jax_core.Var, int] = {}

        def define(variables: list[jax_core.Var]) -> Hashable:
            for variable in variables:
                numbers[variable] = len(numbers)
            return tuple(variable.aval for variable in variables)

        def read(operand: Any) -> Hashable:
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


def program_digest(function: Callable[..., Any], *args: Any) -> str:
    """Names what a function computes, in a way that holds across processes and devices."""
    traced = jax.jit(lambda *args: function(*args)).trace(*args)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    text = re.sub(r"^module @\S+", "", text)
    if "jax.const" in text:  # Newer JAX leaves large constants out of the text.
        text += Fingerprint(traced.jaxpr).constants
    return hashlib.sha256(text.encode()).hexdigest()
