"""Runs a function of a model or a noise as one compiled program, and never as a stale one.

Operation by operation, a first call takes many times longer. `jax.jit` alone would remember what
a user's activation or `phi` did when it was first traced, although a variable that it reads may
have changed since. So a trace is reused only where all of the code comes from the libraries.
Anything else is traced on every call, and compiled again only if the trace differs.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import jax
from flax import nnx

from whiteout_jax.aliases import PyTree
from whiteout_jax.noise.base import Noise
from whiteout_jax.programs.program import Program

Result = TypeVar("Result")
_LIBRARIES = ("jax", "flax", "numpy", "whiteout_jax")


def call_compiled(
    function: Callable[..., Result],
    subject: nnx.Module | Noise,
    *arrays: PyTree,
    **static: Hashable,
) -> Result:
    """`function(subject, *arrays, **static)`, on a copy of `subject`. It may be called under `jit`.

    `function` must itself be defined at the top level of a module.
    """
    graph, state = nnx.split(subject) if isinstance(subject, nnx.Module) else (None, subject)
    options = tuple(static.items())
    if not holds_user_code(subject):
        return _jitted_call(function, graph, options, state, arrays)
    call = functools.partial(_call, function, graph, options)
    inputs = jax.jit(call).trace(state, arrays).jaxpr.in_avals  # `Program` reuses this trace.
    if len(inputs) > len(jax.tree.leaves((state, arrays))):
        return call(state, arrays)  # A closure holds a traced value, so no program can be kept.
    return Program(call, nested=True)(state, arrays)


def _call(
    function: Callable[..., Result],
    graph: nnx.GraphDef | None,
    options: tuple[tuple[str, Hashable], ...],
    state: nnx.State | Noise,
    arrays: tuple[PyTree, ...],
) -> Result:
    subject = state if graph is None else nnx.merge(graph, state, copy=True)
    return function(subject, *arrays, **dict(options))


_jitted_call = jax.jit(_call, static_argnums=(0, 1, 2))


def holds_user_code(subject: object) -> bool:
    """Whether a model or a noise has a class or a function in it that no library defines."""
    pending = [subject]
    seen: dict[int, object] = {}  # It keeps the values alive, so that no id is used twice.
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, nnx.Variable):
            continue
        seen[id(value)] = value
        if isinstance(value, jax.tree_util.PyTreeDef):  # As a layer stores its noise.
            pending.append(value.unflatten([0] * value.num_leaves))
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, nnx.Module | Noise):
            pending += [type(value), *vars(value).values()]
        if callable(value):
            module = str(getattr(value, "__module__", None))
            # A partial function or a Linen module may hold anything.
            is_wrapper = isinstance(value, functools.partial) or module.startswith("flax.linen")
            if is_wrapper or module.partition(".")[0] not in _LIBRARIES:
                return True
    return False
