"""Multiplicative noise drawn once for each weight, instead of once for each example."""

import itertools
from typing import ClassVar

import jax
from jax import Array

from whiteout_jax.noise import meshes, sampling
from whiteout_jax.noise.base import (
    GaussianNoise,
    Noise,
    Perturbed,
    require_gaussian,
    scale_each,
    widen,
)
from whiteout_jax.noise.compose import at_step, contains, has_schedule
from whiteout_jax.noise.ops import Op


class PerWeight(Noise):
    """Replaces each weight by w + sqrt(phi(w)) ε, with one standard normal ε for the whole batch.

    Each example sees the law of `noise`, so the expected loss is the same. It needs no second
    matrix product, but its gradient varies more. In a converted model one draw lasts for a whole
    call of the model, and so for all the time steps of a recurrent layer.

    Attributes:
        noise: A `GaussianNoise` with `mode="multiplicative"`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import whiteout_jax as wj
        >>> noise = wj.PerWeight(wj.Whiteout(0.1, mode="multiplicative"))
        >>> rows = noise(jax.random.key(0), jnp.ones((2, 3)), jnp.ones((3, 1)))
        >>> bool(rows[0, 0] == rows[1, 0] != 3)
        True
    """

    drawn_per: ClassVar[str | None] = "connection"
    noise: GaussianNoise

    def validate(self) -> None:
        law = at_step(self.noise, 0) if has_schedule(self.noise) else self.noise
        if not require_gaussian(law, "One draw for each weight").multiplicative:
            raise ValueError(
                "A noisy weight multiplies its input, so one draw for each weight needs a noise "
                'with mode="multiplicative".'
            )

    @property
    def elementwise(self) -> bool:
        return self.noise.elementwise

    def phi(self, w: Array) -> Array:
        return self.noise.phi(w)

    def draw(self, key: Array, w: Array) -> Array:
        """The noisy weights."""
        return meshes.automatically(PerWeight._draw, self, key, w, like=w)

    def _draw(self, key: Array, w: Array) -> Array:
        wide = widen(w)
        draws = sampling.normal(key, w.shape, wide.dtype)
        return (wide + scale_each(self.noise.phi(wide), draws)).astype(w.dtype)

    def perturb(self, key: Array, x: Array, w: Array, op: Op) -> Perturbed:
        return x, self.draw(key, w), None


class _Held(PerWeight):
    """`PerWeight` with a key of its own, which outlasts the key of one call."""

    key: Array

    def draw(self, key: Array, w: Array) -> Array:
        return super().draw(self.key, w)


def draws_weights(noise: Noise) -> bool:
    return contains(noise, PerWeight)


def hold_draws(noise: Noise, key: Array) -> Noise:
    """`noise`, with each `PerWeight` in it drawing from `key`. Other parts stay as they are."""
    positions = itertools.count()

    def hold(part: object) -> object:
        if not isinstance(part, PerWeight):
            return part
        return _Held(part.noise, sampling.derive(key, next(positions)))

    return jax.tree.map(hold, noise, is_leaf=lambda part: isinstance(part, PerWeight))
