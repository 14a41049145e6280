"""The programs that a chunk runs: a trial's functions, each mapped over the chunk's fits."""

import functools
from typing import NamedTuple

from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef

from whiteout_jax.aliases import PyTree
from whiteout_jax.programs.program import Program
from whiteout_jax.tuning import chunks, reuse, sizing
from whiteout_jax.tuning.chunks import ArrayFunction, Shape
from whiteout_jax.tuning.hardware import Hardware
from whiteout_jax.tuning.plans import Plan, Planner
from whiteout_jax.tuning.trial import with_member


class ChunkProgram(NamedTuple):
    """One function of a chunk.

    Attributes:
        function: It is called as `chunks.lift` says.
        program: Of a proxy, so `function` is traced only if no equal one has been.
    """

    function: ArrayFunction
    program: Program[PyTree]

    def __call__(self, *args: PyTree) -> PyTree:
        with reuse.standing_for(self.function):
            return self.program(*args)

    def lower(self, *args: PyTree) -> tuple[Lowered, PyTreeDef]:
        """The program for arguments of these shapes, and the structure of its result."""
        with reuse.standing_for(self.function):
            return self.program.lower(*args)


def chunk_program(
    function: ArrayFunction,
    planner: Planner,
    plan: Plan,
    shape: Shape,
    hardware: Hardware,
    *,
    donate: bool,
    shared: bool,
) -> ChunkProgram:
    """`function(member, state, *args)` for a whole chunk.

    Args:
        function: Of the planner's trial.
        planner: Of the present call.
        plan: Of the chunk's fits.
        shape: Of the chunk.
        hardware: Where it runs.
        donate: Whether the state's buffers may be reused for the result.
        shared: Whether the plan's trace vouches for it, so that equal plans may share its traces.
    """
    cache = plan.shared_cache if shared else plan.own_cache
    of_one_fit = with_member(planner.trial, function, plan.structure)
    lifted = chunks.lift(of_one_fit, plan.varies, shape, hardware.devices)

    def checked(*args: PyTree) -> PyTree:
        planner.require_unchanged(plan)
        cache.note_source(plan.computation)
        return lifted(*args)

    name = (function.__qualname__, plan.varies, shape, hardware.devices)
    key = (name, hardware.one_core, donate, shared)
    if key not in plan.programs:
        program: Program[PyTree] = Program(
            cache.proxy(name),
            donate_first=donate,
            one_core=hardware.one_core,
            rearrange=True,
            inspect=functools.partial(_admit, hardware.chunk_memory),
        )
        plan.programs.setdefault(key, program)  # Another thread may have come first.
    return ChunkProgram(checked, plan.programs[key])


def _admit(limit: int, compiled: Compiled) -> None:
    # A stream may bring a larger batch than the one that the chunk was sized for.
    needed = sizing.bytes_needed(compiled)
    if needed > limit:
        raise sizing.TooLarge(needed, limit)
