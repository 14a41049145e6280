"""Finds out, by tracing, what each structure of setting needs, and names its program."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Traced
from jax.typing import ArrayLike

from whiteout_jax.aliases import PyTree, Setting
from whiteout_jax.programs.program import Program
from whiteout_jax.programs.traces import Fingerprint, Jaxpr, Outline, program_digest
from whiteout_jax.train.checks import TargetCheck
from whiteout_jax.train.loop import Member
from whiteout_jax.tuning import reuse, structures
from whiteout_jax.tuning.chunks import Shape
from whiteout_jax.tuning.fits import Fit, Parts
from whiteout_jax.tuning.structures import Split, Structure
from whiteout_jax.tuning.trial import Traits, Trial, shapes_of, with_member


class Example(NamedTuple):
    """The arguments with which one fit is traced."""

    numbers: list[np.ndarray]
    root: Array
    seed: np.ndarray
    data: Parts
    shared: PyTree


@dataclasses.dataclass(eq=False)
class Plan:
    """How the fits of one structure are run.

    Attributes:
        structure: What their settings have in common.
        traits: What tracing one of them showed.
        targets: Checks data against its outputs.
        outline: Of its forward pass.
        computation: Is equal for two plans that compute the same.
        has_changed: Traces it again, and says whether it now computes something else.
        shared_cache: For the programs that its trace vouches for. Equal plans have the same one.
        varies: Which of their numbers have differed. The others are not mapped over.
        own_cache: For its other programs.
        programs: Those that its chunks have asked for.
        compiled: For each kind of chunk, the bytes that each compiled shape needs.
    """

    structure: Structure
    traits: Traits
    targets: TargetCheck | None
    outline: Outline
    computation: Hashable
    has_changed: Callable[[], bool]
    shared_cache: reuse.Cache
    varies: tuple[bool, ...]
    own_cache: reuse.Cache = dataclasses.field(default_factory=reuse.Cache)
    programs: dict[Hashable, Program[PyTree]] = dataclasses.field(default_factory=dict)
    compiled: dict[Hashable, dict[Shape, int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Plans:
    """The plans of a call. A prepared sweep hands them on to its later calls.

    Attributes:
        by_structure: The plans.
        untraceable: The positions of the leaves that a structure's code needs as Python numbers.
    """

    by_structure: dict[Structure, Plan] = dataclasses.field(default_factory=dict)
    untraceable: dict[Structure, set[int]] = dataclasses.field(default_factory=dict)


class Planner:
    """Gives each setting its plan.

    Args:
        trial: The work of one fit.
        key: The runner's key.
        load: Gives a fit's rows.
        plans: Any that were made earlier, of the same code and for data with the same columns.

    Attributes:
        first_fits: For each plan that it has handed out, the first fit that got it.
    """

    def __init__(
        self, trial: Trial, key: Array, load: Callable[[Fit], Parts], plans: Plans
    ) -> None:
        self.trial, self._key, self._load = trial, key, load
        self._plans = plans
        self.first_fits: dict[Plan, Fit] = {}
        self._earlier = set(plans.by_structure.values())
        self._unchecked = set(self._earlier)
        self._wholly_traceable: dict[Structure, Plan] = {}
        self._digests: dict[Plan, str] = {}
        self._lock = threading.Lock()

    def plan(self, setting: Setting, example: Fit) -> tuple[Plan, list[ArrayLike]]:
        """The setting's plan and its numbers. `example` has a seed and a fold to trace with."""
        split = structures.split(setting)
        if split.structure in self._wholly_traceable:  # Nearly every setting of a large grid.
            return self._wholly_traceable[split.structure], split.numbers
        fit = dataclasses.replace(example, setting=setting)
        fixed = self._plans.untraceable.get(split.structure)
        if fixed is None:
            fixed = self._plans.untraceable[split.structure] = self._untraceable(fit)
        if fixed:
            split = structures.split(fit.setting, fixed)
        plan = self._plan(fit, split)
        if not fixed:
            self._wholly_traceable[split.structure] = plan
        self.first_fits.setdefault(plan, fit)
        return plan, split.numbers

    def is_from_earlier(self, plan: Plan) -> bool:
        """Whether an earlier call made it."""
        return plan in self._earlier

    def require_unchanged(self, plan: Plan) -> None:
        """Call it before tracing more of a plan's code, so that old and new are never mixed."""
        with self._lock:
            if plan in self._unchecked and plan.has_changed():
                raise ValueError(
                    "The model, optimizer, loss or metrics have changed through something outside "
                    "Python, such as a file or the environment. Call `prepare_sweep` again."
                )
            self._unchecked.discard(plan)

    def digest(self, plan: Plan) -> str:
        """Names the program in a folder, whatever the setting's numbers."""
        if plan in self._digests:
            return self._digests[plan]
        fit = self.first_fits[plan]
        fixed = self._plans.untraceable[structures.split(fit.setting).structure]
        example = self._example(fit, structures.split(fit.setting, fixed))
        is_vouched_for = self.trial.pure or plan.traits.traced_lengths
        known = (plan.shared_cache if is_vouched_for else plan.own_cache).digests
        name = (shapes_of(example), repr(jax.config.values))
        if name not in known:
            self.require_unchanged(plan)
            summary = with_member(self.trial, self.trial.summary, plan.structure)
            known[name] = program_digest(summary, *example)
        return self._digests.setdefault(plan, known[name])

    def _example(self, fit: Fit, split: Split) -> Example:
        numbers = [np.asarray(number) for number in split.numbers]
        data = self.trial.sample(self._load(fit))
        return Example(numbers, self._key, np.array(fit.seed, np.uint32), data, self.trial.shared)

    def _plan(self, fit: Fit, split: Split) -> Plan:
        plan = self._plans.by_structure.get(split.structure)
        if plan is None:
            plan = _make_plan(self.trial, split.structure, self._example(fit, split))
            self._plans.by_structure[split.structure] = plan
        return plan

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
        fixed = set()
        for position, leaf in enumerate(jax.tree.leaves(fit.setting)):
            if structures.is_number(leaf) and np.ndim(leaf) == 0:
                fixed.add(position)
        self._plan(fit, structures.split(fit.setting, fixed))  # Raises if that is not the cause.
        for position in sorted(fixed):
            if traces(fixed - {position}):
                fixed.remove(position)
        return fixed


def _make_plan(trial: Trial, structure: Structure, example: Example) -> Plan:
    traced, targets = _trace(trial, structure, example)
    computation = _computation(trial, structure, traced)

    def has_changed() -> bool:
        again, _ = _trace(trial, structure, example)
        return computation != _computation(trial, structure, again)

    return Plan(
        structure,
        traced.out_info[0],
        targets,
        _forward_outline(traced),
        computation,
        has_changed,
        reuse.cache_of(computation),
        # A pure trial maps every number, so that one program serves all of its calls.
        varies=(trial.pure,) * len(example.numbers),
    )


def _trace(
    trial: Trial, structure: Structure, example: Example
) -> tuple[Traced, TargetCheck | None]:
    """The trace of `trial.inspect`, whose outputs are the traits, the output and the remainder."""
    targets = None

    def inspect(member: Member, shared: PyTree) -> PyTree:
        nonlocal targets
        traits, output, remainder, targets = trial.inspect(member, shared)
        # Under `jit`, the whole remainder is a single equation at the end of the trace.
        return traits, output, jax.jit(remainder)() if remainder else None

    function = with_member(trial, inspect, structure)
    proxy = reuse.cache_of((trial, structure)).proxy("inspect") if trial.pure else reuse.Proxy()
    with reuse.standing_for(function):
        traced = jax.jit(proxy).trace(*example)
    return traced, targets


def _computation(trial: Trial, structure: Structure, traced: Traced) -> Hashable:
    """Equal for two plans that compute the same."""
    if trial.pure:
        return trial, structure
    # The fingerprint knows the arrays only by position, and the trees give their names.
    return Fingerprint(traced.jaxpr), traced.in_tree, traced.out_tree


# A pure trial gets the same trace for each runner, and need not read it again.
_outlines: weakref.WeakKeyDictionary[Jaxpr, Outline] = weakref.WeakKeyDictionary()


def _forward_outline(traced: Traced) -> Outline:
    if traced.jaxpr not in _outlines:
        forward = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
        if traced.out_info[2] is not None:
            forward = forward.replace(eqns=forward.eqns[:-1])
        _outlines[traced.jaxpr] = Outline.of(forward)
    return _outlines[traced.jaxpr]
