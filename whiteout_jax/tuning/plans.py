"""Finds out, by tracing, what each structure of setting needs, and names its program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from whiteout_jax.train.programs import Program
from whiteout_jax.train.traces import Outline, program_digest
from whiteout_jax.tuning import chunks, structures
from whiteout_jax.tuning.fits import Fit, Parts
from whiteout_jax.tuning.structures import Split, Structure
from whiteout_jax.tuning.trial import Sketch, Trial, with_member


@dataclasses.dataclass(eq=False)
class Plan:
    """How the fits of one structure are run.

    Attributes:
        example: The first of them.
        varies: Which of their numbers have differed. The others are not mapped over.
        capacity: How many of them go into a chunk.
        shapes: The chunks that were compiled, by the shapes of their data.
    """

    trial: Trial
    structure: Structure
    example: tuple[Any, ...]
    sketch: Sketch
    outline: Outline
    varies: tuple[bool, ...]
    capacity: int = 0
    shapes: dict[Any, list[chunks.Shape]] = dataclasses.field(default_factory=dict)
    _programs: dict[Any, Program] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def digest(self) -> str:
        """Names the program, whatever the setting's numbers."""
        summary = with_member(self.trial, self.trial.summary, self.structure)
        return program_digest(summary, *self.example)

    def program(
        self,
        function: Callable[..., Any],
        shape: chunks.Shape,
        donate: bool,
        hardware: chunks.Hardware,
    ) -> Program:
        """`function(member, state, *args)` for a whole chunk."""
        key = (function.__qualname__, self.varies, shape, donate, hardware)
        if key in self._programs:
            return self._programs[key]
        lifted = chunks.lift(
            with_member(self.trial, function, self.structure), self.varies, shape, hardware.devices
        )
        if self.trial.pure:
            lifted = _first(self.trial, self.structure, *key[:3], hardware.devices)(lifted)
        program = Program(
            lifted,
            donate_first=donate,
            one_core=hardware.threads > 1,
            many_fits=True,
            inspect=hardware.admit,
        )
        return self._programs.setdefault(key, program)


@functools.lru_cache(256)
def _first(*equal: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Swaps a function of a pure trial for the first that was made from equal parts.

    JAX caches traces by a function's identity, so that one is not traced again.
    """
    seen: dict[None, Callable[..., Any]] = {}
    return lambda function: seen.setdefault(None, function)


class Planner:
    """Gives each setting its plan."""

    def __init__(self, trial: Trial, key: Array, load: Callable[[Fit], Parts]) -> None:
        self._trial, self._key, self._load = trial, key, load
        self.plans: dict[Structure, Plan] = {}
        self._fixed: dict[Structure, set[int]] = {}

    def plan(self, fit: Fit) -> tuple[Plan, Split]:
        split = structures.split(fit.setting)
        if split.structure not in self._fixed:
            self._fixed[split.structure] = self._untraceable(fit)
        if fixed := self._fixed[split.structure]:
            split = structures.split(fit.setting, fixed)
        return self._plan(fit, split), split

    def _plan(self, fit: Fit, split: Split) -> Plan:
        if split.structure in self.plans:
            return self.plans[split.structure]
        trial = self._trial
        sketch = with_member(trial, trial.sketch, split.structure)
        if trial.pure:
            sketch = _first(trial, split.structure, "sketch")(sketch)
        numbers = [np.asarray(number) for number in split.numbers]
        data = trial.sample(self._load(fit))
        example = (numbers, self._key, np.array(fit.seed, np.uint32), data, trial.shared)
        traced = jax.jit(sketch).trace(*example)
        # A pure trial maps every number, so that one program serves all of its calls.
        varies = (trial.pure,) * len(numbers)
        plan = Plan(
            trial, split.structure, example, traced.out_info[0], Outline.of(traced.jaxpr), varies
        )
        return self.plans.setdefault(split.structure, plan)

    def _untraceable(self, fit: Fit) -> set[int]:
        """The leaves that the user's code must see as Python numbers, as `nnx.Dropout` its rate.

        They become structure, so each of their values is compiled in an outer loop.
        """

        def traces(fixed: set[int]) -> bool:
            try:
                self._plan(fit, structures.split(fit.setting, fixed))
            except TypeError:  # JAX raises kinds of it for a tracer, and so do other libraries.
                return False
            return True

        if traces(set()):
            return set()
        leaves = enumerate(jax.tree.leaves(fit.setting))
        fixed = {i for i, leaf in leaves if structures.is_number(leaf) and np.ndim(leaf) == 0}
        self._plan(fit, structures.split(fit.setting, fixed))  # Raises if that is not the cause.
        for position in sorted(fixed):
            if traces(fixed - {position}):
                fixed.remove(position)
        return fixed
