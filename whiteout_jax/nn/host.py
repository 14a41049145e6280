"""Hands values from inside a compiled program to Python, on any backend.

`jax.debug.callback` and its kin first copy their arguments to a CPU device. Under
`JAX_PLATFORMS=cuda` there is no such device, and they fail. This uses the same compiled call, and
passes on the NumPy arrays that it receives.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Receiver = Callable[..., object]

_send = Primitive("send_to_host")
_send.def_abstract_eval(lambda zero, *values, receiver: zero)


def send_to_host(receiver: Receiver, *values: Array) -> Array:
    """Calls `receiver(*values)` with NumPy arrays, also from inside `jit`, `scan` and `vmap`.

    On several devices, each one makes the same call, perhaps at the same time. Programs with equal
    receivers can share a compilation.

    Returns:
        An integer zero. Add it to a result: the call is made only if the zero is needed, and has
        been made once that result is ready.
    """
    constants = map(lax.stop_gradient, values)
    return _send.bind(jnp.zeros((), jnp.int32), *constants, receiver=receiver)


def _send_each(
    operands: Sequence[Array], axes: Sequence[int | None], *, receiver: Receiver
) -> tuple[Array, int]:
    """The rule for `vmap`, which makes one call for each member of the batch."""
    batched = {}
    for position, (operand, axis) in enumerate(zip(operands, axes, strict=True)):
        if axis is not None:
            batched[position] = jnp.moveaxis(operand, axis, 0)

    def send(member: dict[int, Array]) -> Array:
        values = [member.get(position, operand) for position, operand in enumerate(operands)]
        return _send.bind(*values, receiver=receiver)

    return lax.map(send, batched), 0


batching.primitive_batchers[_send] = _send_each


@_send.def_impl
def _deliver(zero: Array, *values: Array, receiver: Receiver) -> Array:
    receiver(*(np.array(value) for value in values))  # Copies: the buffers belong to the program.
    return zero


def _lower(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, receiver: Receiver
) -> Sequence[mlir.ir.Value]:
    def callback(*arrays: Array) -> tuple[Array]:
        return (_deliver(*arrays, receiver=receiver),)

    results, _, _ = mlir.emit_python_callback(
        context,
        callback,
        None,
        list(operands),
        context.avals_in,  # type: ignore[arg-type]
        context.avals_out,
        has_side_effect=False,
    )
    return results  # type: ignore[return-value]


mlir.register_lowering(_send, _lower, cacheable=False)
