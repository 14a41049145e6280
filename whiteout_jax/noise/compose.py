"""Noises made of other noises."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise, Number, Perturbed, static
from whiteout_jax.noise.ops import Op


class Chain(Noise):
    """Noises that are applied in turn. Make one with `chain`."""

    parts: tuple[Noise, ...]

    @property
    def elementwise(self) -> bool:
        return all(part.elementwise for part in self.parts)

    @property
    def takes_columns(self) -> bool:
        return all(part.takes_columns for part in self.parts)

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        total = None
        for index, part in enumerate(self.parts):
            x, w, extra = part.perturb(sampling.derive(key, index), x, w, op)
            if extra is not None:
                total = extra if total is None else total + extra
        return x, w, total


def chain(*parts: Noise) -> Chain:
    """Applies noises in turn. Each sees the inputs and weights that the earlier ones left.

    Args:
        *parts: One or more noises.

    Returns:
        One noise. It has no `phi`, because the parts' variances do not simply add.

    Examples:
        >>> import whiteout_jax as wj
        >>> both = wj.chain(wj.Jitter(0.1), wj.Whiteout(0.2))
        >>> [type(part).__name__ for part in both.parts]
        ['Jitter', 'Whiteout']
    """
    if not parts or not all(isinstance(part, Noise) for part in parts):
        raise TypeError(f"chain takes one or more noises, not {parts!r}.")
    return Chain(parts)


class Scheduled(Noise):
    """A noise whose settings follow schedules. Make one with `scheduled`."""

    noise: Noise
    schedules: tuple[tuple[str, Callable[..., ArrayLike]], ...] = static()
    step: Number = 0.0

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        return at_step(self, self.step).perturb(key, x, w, op)


def scheduled(noise: Noise, **schedules: Callable[..., ArrayLike]) -> Scheduled:
    """Makes settings of `noise` follow optax schedules, with no recompilation.

    Under `fit` and `sweep` the step is the training step. In your own loop it is the number of
    times that the converted model has been called in training. Outside a model, set it with
    `.replace(step=...)`.

    Args:
        noise: Any noise.
        **schedules: For each setting that is to change, a function of the step.

    Returns:
        A noise, for `convert` and for any other place that takes one.

    Examples:
        >>> import optax
        >>> import whiteout_jax as wj
        >>> rising = wj.scheduled(wj.Whiteout(), sigma2=optax.linear_schedule(0, 0.5, 100))
        >>> float(at_step(rising, 50).sigma2)
        0.25
    """
    fields = dataclasses.fields(noise)  # type: ignore[arg-type]
    names = [field.name for field in fields if not field.metadata.get("static")]
    unknown = sorted(set(schedules) - set(names))
    if unknown:
        raise ValueError(f"{type(noise).__name__} has no setting {unknown}; it has {names}.")
    result = Scheduled(noise, tuple(schedules.items()))
    at_step(result, 0)  # Validates the first values.
    return result


def _is_scheduled(node: object) -> bool:
    return isinstance(node, Scheduled)


def contains(noise: Noise, kind: type) -> bool:
    """Whether `noise`, or any noise that it is made of, is of this kind."""
    parts = jax.tree.leaves(noise, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


def has_schedule(noise: Noise) -> bool:
    return contains(noise, Scheduled)


def at_step(noise: Noise, step: Number) -> Noise:
    """`noise` with each schedule in it replaced by its value at `step`."""

    def resolve(node: object) -> object:
        if not isinstance(node, Scheduled):
            return node
        values = {name: jnp.asarray(schedule(step), float) for name, schedule in node.schedules}
        return at_step(node.noise, step).replace(**values)

    return jax.tree.map(resolve, noise, is_leaf=_is_scheduled)
