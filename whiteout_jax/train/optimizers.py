"""Gives each kind of optax optimizer what it needs. The kinds are told apart by their states."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

Optimizer: TypeAlias = optax.GradientTransformation | optax.MultiSteps
Part = TypeVar("Part")

_REFUSED = {
    optax.LookaheadState: "optax.lookahead is not supported: it needs two copies of the model.",
    contrib.DifferentiallyPrivateAggregateState: (
        "optax.contrib.dpsgd and differentially_private_aggregate are not supported: they need a "
        "gradient for each example, and would give no privacy with the batch's."
    ),
}


class Displaced(NamedTuple):
    """The state of an optimizer that takes its gradients away from the weights that it has learnt.

    Attributes:
        inner: The optimizer's own state.
        params: Where the next gradient is taken. The model has the weights to evaluate.
    """

    inner: optax.OptState
    params: optax.Params


def as_transformation(optimizer: Optimizer) -> optax.GradientTransformationExtraArgs:
    if isinstance(optimizer, optax.MultiSteps):  # Its own conversion drops the extra arguments.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be like optax.adam(1e-3), not {optimizer!r}.")
    return optax.with_extra_args_support(optimizer)


def parts(state: optax.OptState, kind: type[Part]) -> Iterator[Part]:
    """The states of one kind within an optimizer's, however it is chained or wrapped."""
    if isinstance(state, kind):
        yield state
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, tuple | list):
        for inner in state:
            yield from parts(inner, kind)


def _has(state: optax.OptState, kind: type) -> bool:
    return next(parts(state, kind), None) is not None


def start(optimizer: optax.GradientTransformation, params: optax.Params) -> optax.OptState:
    """The optimizer's first state. One that cannot work in this step is refused here."""
    state = optimizer.init(params)
    for kind, reason in _REFUSED.items():
        if _has(state, kind):
            raise ValueError(reason)
    if _has(state, contrib.ScheduleFreeState) or _has(state, contrib.SAMState):
        return Displaced(state, jax.tree.map(jnp.copy, params))
    return state


def gradient_point(state: optax.OptState, params: optax.Params) -> optax.Params:
    """The weights at which to take the next gradient."""
    return state.params if isinstance(state, Displaced) else params


def steps_taken(state: optax.OptState, batches: Array) -> Array:
    """How often the weights have changed, which under `MultiSteps` is not at every batch."""
    counts = [part.gradient_step for part in parts(state, optax.MultiStepsState)]
    return counts[0] if len(counts) == 1 else batches


def update(
    optimizer: optax.GradientTransformationExtraArgs,
    state: optax.OptState,
    params: optax.Params,
    *,
    loss: Array,
    gradients: optax.Updates,
    loss_at: Callable[[optax.Params], Array],
    **extra: object,
) -> tuple[optax.Params, optax.OptState]:
    """The weights and the state after one step.

    `loss_at` keeps the step's batch and its draws of noise, so a line search sees one function.
    """
    inner, point = state if isinstance(state, Displaced) else (state, params)
    if _has(inner, contrib.SAMState):  # It refuses every other argument.
        extra = {"grad_fn": lambda params, _: jax.grad(loss_at)(params)}
    else:
        extra |= {"value": loss, "grad": gradients, "value_fn": loss_at}
    if _has(inner, contrib.SophiaState):  # A line search refuses this one.
        extra["obj_fn"] = loss_at
    updates, inner = optimizer.update(gradients, inner, point, **extra)
    point = optax.apply_updates(point, updates)
    if not isinstance(state, Displaced):
        return point, inner
    return _learnt(inner, point), Displaced(inner, point)


def _learnt(state: optax.OptState, params: optax.Params) -> optax.Params:
    """The weights to evaluate: SAM's from before its ascent, and schedule-free's average."""

    def before_ascent(sam: contrib.SAMState, cached: Array, w: Array) -> Array:
        return jnp.where(sam.steps_since_sync == 0, w, cached)

    def average(part: contrib.ScheduleFreeState, z: Array, w: Array) -> optax.Params:
        return contrib.schedule_free_eval_params(part._replace(z=z), w)

    for sam in parts(state, contrib.SAMState):
        if sam.cache is not None:
            params = _map_own(functools.partial(before_ascent, sam), sam.cache, params)
    for part in parts(state, contrib.ScheduleFreeState):
        params = _map_own(functools.partial(average, part), part.z, params)
    return params


def _map_own(
    function: Callable[[Array, Array], optax.Params], own: optax.Params, params: optax.Params
) -> optax.Params:
    """Maps over the weights that one optimizer of an `optax.partition` has, and keeps the rest."""

    def masked(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    return jax.tree.map(
        lambda a, w: w if masked(a) else function(a, w), own, params, is_leaf=masked
    )
