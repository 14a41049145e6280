"""Compiles functions with the options that suit them, and never the same program twice."""

import collections
import dataclasses
import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core as jax_core

from whiteout_jax.data import storage

_KEPT_PROGRAMS = 64
_LONGEST_PLAIN_SUM = 2**16

_programs: collections.OrderedDict[str, Any] = collections.OrderedDict()
_programs_lock = threading.Lock()


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax_core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def full_text(traced: Any, lowered: Any) -> str:
    """What a program computes. Newer JAX leaves large constants out of its text, so add them."""
    text = lowered.as_text()
    if "jax.const" not in text:
        return text
    inner = (j for e in _equations(traced.jaxpr) for j in jax_core.jaxprs_in_params(e.params))
    jaxprs: list[Any] = [traced.jaxpr, *inner]
    constants = (constant for jaxpr in jaxprs for constant in jaxpr.consts)
    return text + storage.digest(*map(without_key_type, constants))


def without_key_type(array: Any) -> Any:
    is_key = jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def size_in_bytes(array: Any) -> int:
    return int(array.size * array.dtype.itemsize) if hasattr(array, "dtype") else 0


@dataclasses.dataclass(frozen=True)
class Outline:
    """What can be read off a traced function without compiling it."""

    convolves: bool
    longest_sum: int
    largest_bytes: int
    total_bytes: int

    @classmethod
    def of(cls, jaxpr: Any) -> "Outline":
        equations = list(_equations(jaxpr))
        sizes = [size_in_bytes(out.aval) for equation in equations for out in equation.outvars]
        sums = [
            equation.invars[0].aval.size // max(equation.outvars[0].aval.size, 1)
            for equation in equations
            if equation.primitive.name == "reduce_sum"
        ]
        convolves = any(e.primitive.name == "conv_general_dilated" for e in equations)
        return cls(convolves, max(sums, default=0), max(sizes, default=0), sum(sizes))

    @property
    def convolves_on_cpu(self) -> bool:
        """XLA's CPU convolutions are many times slower inside a loop or under `vmap`."""
        return self.convolves and jax.default_backend() == "cpu"


def _cpu_options(outline: Outline, one_core: bool) -> dict[str, Any]:
    skipped, options = [], {}
    if outline.longest_sum <= _LONGEST_PLAIN_SUM and not outline.convolves:
        # XLA otherwise copies out the operands of every small sum, to add them up as a tree.
        skipped.append("tree_reduction_rewriter")
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if one_core:
        skipped.append("cpu-parallel-task-assigner")
    return {**options, "xla_disable_hlo_passes": ",".join(skipped)} if skipped else {}


def _compile(traced: Any, signature: Any, one_core: bool) -> Any:
    on_cpu, lowered = jax.default_backend() == "cpu", traced.lower()
    options = _cpu_options(Outline.of(traced.jaxpr), one_core) if on_cpu else {}
    text = full_text(traced, lowered)
    if "callback" in text:  # The text does not say which Python function is called.
        return lowered.compile(options)
    # Keyed by the program, not the function: a fresh lambda hits, and a changed closure misses.
    digest = hashlib.sha256(f"{text}{signature}{options}".encode()).hexdigest()
    with _programs_lock:
        compiled = _programs.pop(digest, None)
    compiled = compiled or lowered.compile(options)
    with _programs_lock:
        _programs[digest] = compiled
        if len(_programs) > _KEPT_PROGRAMS:
            _programs.popitem(last=False)
    return compiled


class Program:
    """Like `jax.jit(function)`, sharing its executables with every equal program.

    Args:
        function: Takes and returns pytrees of arrays.
        donate_first: Whether the first argument's buffers may be reused for the result.
        one_core: Whether other threads keep the other cores busy, so loops should not be split.
        inspect: Sees each executable before its first run, and may refuse it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        donate_first: bool = False,
        one_core: bool = False,
        inspect: Callable[[Any], None] | None = None,
    ) -> None:
        self._function, self._donate_first, self._inspect = function, donate_first, inspect
        self._one_core = one_core
        self._ready: dict[Any, tuple[Any, Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        signature = tuple(
            (jax.typeof(leaf), leaf.sharding if getattr(leaf, "committed", False) else None)
            for leaf in leaves
        )
        with self._lock:
            if (structure, signature) not in self._ready:
                self._ready[structure, signature] = self._build(args, signature)
            compiled, out_structure = self._ready[structure, signature]
        return jax.tree.unflatten(out_structure, compiled(*leaves))

    def _build(self, args: tuple[Any, ...], signature: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        out_structures = []

        def flat(*leaves: Any) -> list[Any]:
            out, out_structure = jax.tree.flatten(
                self._function(*jax.tree.unflatten(structure, leaves))
            )
            out_structures.append(out_structure)
            return out

        donated = range(len(jax.tree.leaves(args[0])) if self._donate_first else 0)
        traced = jax.jit(flat, donate_argnums=tuple(donated)).trace(*leaves)
        compiled = _compile(traced, signature, self._one_core)
        if self._inspect:
            self._inspect(compiled)
        return compiled, out_structures[-1]
