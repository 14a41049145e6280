"""Noises made of other noises."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise, Number, Perturbed, static
from whiteout_jax.noise.ops import Op


class Chain(Noise):
    """See `chain`."""

    parts: tuple[Noise, ...]

    @property
    def elementwise(self) -> bool:
        return all(part.elementwise for part in self.parts)

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        total = None
        for index, part in enumerate(self.parts):
            x, w, extra = part.perturb(sampling.derive(key, index), x, w, op)
            if extra is not None:
                total = extra if total is None else total + extra
        return x, w, total


def chain(*parts: Noise) -> Chain:
    """Applies noises in turn. Each sees the inputs and weights that the earlier ones left."""
    if not parts or not all(isinstance(part, Noise) for part in parts):
        raise TypeError(f"chain takes one or more noises, not {parts!r}.")
    return Chain(parts)


class Scheduled(Noise):
    """See `scheduled`."""

    noise: Noise
    schedules: tuple[tuple[str, Callable[[Any], Any]], ...] = static()
    step: Number = 0.0

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        return at_step(self, self.step).perturb(key, x, w, op)


def scheduled(noise: Noise, **schedules: Callable[[Any], Any]) -> Scheduled:
    """Makes settings of `noise` follow optax schedules, with no recompilation.

    In a layer, the step is the training step under `fit` and `sweep`, and in your own loop the
    number of noisy calls so far. Outside a layer, set it with `.replace(step=...)`.
    """
    fields = dataclasses.fields(noise)  # type: ignore[arg-type]
    names = [field.name for field in fields if not field.metadata.get("static")]
    if unknown := sorted(set(schedules) - set(names)):
        raise ValueError(f"{type(noise).__name__} has no setting {unknown}; it has {names}.")
    result = Scheduled(noise, tuple(schedules.items()))
    at_step(result, 0)  # Validates the first values.
    return result


def _is_scheduled(node: object) -> bool:
    return isinstance(node, Scheduled)


def has_schedule(noise: Noise) -> bool:
    return any(map(_is_scheduled, jax.tree.leaves(noise, is_leaf=_is_scheduled)))


def at_step(noise: Noise, step: Number) -> Noise:
    """`noise` with each schedule in it replaced by its value at `step`."""

    def resolve(node: Any) -> Any:
        if not _is_scheduled(node):
            return node
        values = {name: jnp.asarray(at(step), float) for name, at in node.schedules}
        return at_step(node.noise, step).replace(**values)

    return jax.tree.map(resolve, noise, is_leaf=_is_scheduled)
