"""Compiles functions with the options that suit them, and never the same program twice.

`jax.jit` knows a function by its identity. So a fresh lambda compiles again, and a closure whose
variables have changed does not. Here a function is traced anew, and equal traces share one jitted
function. All else that a program depends on (devices, shardings, settings) is left to `jax.jit`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

import jax
import jax.extend.core as jax_core
from jax.stages import Compiled, Lowered, Wrapped
from jax.tree_util import PyTreeDef

from whiteout_jax.aliases import PyTree
from whiteout_jax.programs.layouts import rearranged
from whiteout_jax.programs.traces import Fingerprint, Outline, on_cpu

Result = TypeVar("Result")
Option = tuple[str, str | int]

_LONGEST_PLAIN_SUM = 2**16
_FUSE_SINGLE_PRODUCTS = (
    "xla_cpu_experimental_ynn_fusion_type",
    "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
)
_OLDER_CODE_GENERATOR = ("xla_cpu_use_fusion_emitters", False)
_LESS_OPTIMISATION = {
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_llvm_disable_expensive_passes": True,
}
_level: contextvars.ContextVar[int | None] = contextvars.ContextVar("level", default=None)


@contextlib.contextmanager
def compiling_quickly(level: int = 1) -> Iterator[None]:
    """On a CPU, programs traced within this compile in half the time, and run a fifth slower.

    At level 0 they compile in a tenth of the time, which suits a program that runs just once.
    """
    token = _level.set(level)
    try:
        yield
    finally:
        _level.reset(token)


@functools.cache
def _accepts(option: Option) -> bool:
    """Whether this XLA has an experimental option, which any release may remove."""
    try:
        jax.jit(lambda: None, compiler_options=dict([option]))()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class _CpuOptions:
    """What decides the compiler's options on a CPU, beside the program itself."""

    one_core: bool
    level: int | None

    def for_program(self, outline: Outline) -> dict[str, str | int]:
        skipped: list[str] = []
        options: dict[str, str | int] = {"xla_cpu_prefer_vector_width": 512}  # If it has such.
        if outline.longest_sum <= _LONGEST_PLAIN_SUM and not outline.convolves:
            # XLA otherwise copies out the operands of every small sum, to add them up as a tree.
            skipped.append("tree_reduction_rewriter")
            if _accepts(_FUSE_SINGLE_PRODUCTS):
                options.update([_FUSE_SINGLE_PRODUCTS])
        if self.one_core:
            skipped.append("cpu-parallel-task-assigner")
        if skipped:
            options["xla_disable_hlo_passes"] = ",".join(skipped)
        if self.level is not None:
            options.update(_LESS_OPTIMISATION, xla_backend_optimization_level=self.level)
            if _accepts(_OLDER_CODE_GENERATOR):
                options.update([_OLDER_CODE_GENERATOR])
        users_flags = os.environ.get("XLA_FLAGS", "")
        return {name: value for name, value in options.items() if name not in users_flags}


@dataclasses.dataclass(frozen=True)
class _Trace:
    """A trace, which compares by what it computes."""

    fingerprint: Fingerprint
    jaxpr: jax_core.ClosedJaxpr = dataclasses.field(compare=False)


@functools.lru_cache(64)
def _jitted(
    trace: _Trace, donated: int, cpu_options: _CpuOptions | None, rearrange: bool
) -> Wrapped:
    if rearrange:
        replay = rearranged(trace.jaxpr, on_cpu=cpu_options is not None)
    else:
        replay = jax_core.jaxpr_as_fun(trace.jaxpr)

    def program(*leaves: jax.Array) -> list[jax.Array]:
        return replay(*leaves)

    options = cpu_options.for_program(Outline.of(trace.jaxpr)) if cpu_options else {}
    return jax.jit(program, donate_argnums=range(donated), compiler_options=options)


# A function that lives on gets its trace from JAX's cache, and need not be read again either.
_fingerprints: weakref.WeakKeyDictionary[jax_core.ClosedJaxpr, Fingerprint]
_fingerprints = weakref.WeakKeyDictionary()


class Program(Generic[Result]):
    """Like `jax.jit(function)`, sharing its executables with every equal program.

    Args:
        function: Takes and returns pytrees of arrays. As under `jax.jit`, one function object must
            always compute the same, so wrap a user's function in a new closure for each call.
        donate_first: Whether the first argument's buffers may be reused for the result.
        one_core: Whether other threads keep the other cores busy, so loops should not be split.
        rearrange: Whether it trains small models, whose arrays are best laid out by `rearranged`.
        nested: Whether it may be called under another transform. JAX then refuses any options.
        inspect: Sees each executable before its first run, and may refuse it.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        *,
        donate_first: bool = False,
        one_core: bool = False,
        rearrange: bool = False,
        nested: bool = False,
        inspect: Callable[[Compiled], None] | None = None,
    ) -> None:
        self._function, self._donate_first, self._inspect = function, donate_first, inspect
        self._one_core, self._rearrange, self._nested = one_core, rearrange, nested
        self._ready: dict[Hashable, tuple[Wrapped, PyTreeDef]] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: PyTree) -> Result:
        leaves, structure = jax.tree.flatten(args)
        signature = (structure, tuple(map(jax.typeof, leaves)))
        with self._lock:
            if signature not in self._ready:
                jitted, out_structure = self._prepare(args)
                if self._inspect:
                    self._inspect(jitted.lower(*leaves).compile())
                self._ready[signature] = jitted, out_structure
            jitted, out_structure = self._ready[signature]
        return jax.tree.unflatten(out_structure, jitted(*leaves))

    def lower(self, *args: PyTree) -> tuple[Lowered, PyTreeDef]:
        """The program for these arguments or their shapes, and the structure of its result."""
        jitted, out_structure = self._prepare(args)
        return jitted.lower(*jax.tree.leaves(args)), out_structure

    def _prepare(self, args: tuple[PyTree, ...]) -> tuple[Wrapped, PyTreeDef]:
        traced = jax.jit(self._function).trace(*args)
        if traced.jaxpr not in _fingerprints:
            _fingerprints[traced.jaxpr] = Fingerprint(traced.jaxpr)
        trace = _Trace(_fingerprints[traced.jaxpr], traced.jaxpr)
        donated = len(jax.tree.leaves(args[0])) if self._donate_first else 0
        cpu_options = None
        if on_cpu() and not self._nested:
            cpu_options = _CpuOptions(self._one_core, _level.get())
        return _jitted(trace, donated, cpu_options, self._rearrange), traced.out_tree


def clear_programs() -> None:
    """Forgets every compiled program, as a benchmark of a first call must."""
    _jitted.cache_clear()
    jax.clear_caches()
