"""Whiteout and its rivals, as the regularisers of the recipe's network."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax
from jax.tree_util import KeyPath

from whiteout_jax.noise.base import Noise, Number
from whiteout_jax.noise.baselines import Dropout, Jitter, Shakeout
from whiteout_jax.noise.compose import chain
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.study.nested import Candidate
from whiteout_jax.study.own_methods import NoiseOfVariance

_SHAKEOUT_C = 0.05  # About the size of an initial weight.
_HIDDEN_DECAY = 0.01  # For each unit of the hidden noise's variance.


class Levels(NamedTuple):
    """How strong a round's noise is to be.

    Attributes:
        added: The variance of a noise that is added to each input, whose mean square is one.
        relative: The relative variance of one that multiplies them. That falls on the few inputs
            that are large, so it is matched to what added noise does to a relevant column.
        hidden: The relative variance of the noise on the hidden units.
    """

    added: float
    relative: float
    hidden: float


class Regulariser(NamedTuple):
    """Each layer's noise and weight decay, by its index, and the variance that layer 0 meets."""

    noise: dict[int, Noise]
    decay: dict[int, float]
    variance: float


# A method gives its own form of one of the recipe's candidates, at a round's levels.
Method = Callable[[Candidate, Levels], Regulariser]


def whiteout(candidate: Candidate, levels: Levels) -> Regulariser:
    """Additive λ noise is drawn once for each input and row, and shared by the units."""
    setting = candidate.noise
    assert isinstance(setting, Whiteout)
    hidden = Whiteout.ridge(levels.hidden, mode="multiplicative")
    inputs: Noise
    if setting.multiplicative:
        inputs = setting.replace(lam=levels.relative)
        return Regulariser({0: inputs, 1: hidden}, {}, levels.relative)
    inputs = Jitter(levels.added**0.5)
    if setting.sigma2:
        inputs = chain(inputs, setting.replace(lam=0.0))
    return Regulariser({0: inputs, 1: hidden}, {}, levels.added)


def from_noise(make: NoiseOfVariance) -> Method:
    """The method of a function from a relative variance to a noise, which goes on both layers."""

    def method(candidate: Candidate, levels: Levels) -> Regulariser:
        hidden = make(levels.hidden)
        variance = levels.relative if hidden.multiplicative else levels.added
        return Regulariser({0: make(variance), 1: hidden}, {}, variance)

    return method


def own_noise(candidate: Candidate, levels: Levels) -> Regulariser:
    """A user's noise on both layers, the same in every round."""
    assert candidate.own_noise is not None
    return Regulariser({0: candidate.own_noise, 1: candidate.own_noise}, {}, 0.0)


def _dropout(variance: float) -> Dropout:
    return Dropout(variance / (1 + variance))


def _shakeout(variance: float) -> Shakeout:
    gain = 2.9  # E(|w| + c)² over E w², roughly, at that c.
    return Shakeout(variance / (gain + variance), _SHAKEOUT_C)


def weight_decay(candidate: Candidate, levels: Levels) -> Regulariser:
    """On the inputs, the penalty that the noise amounts to in a linear model."""
    return Regulariser({}, {0: levels.added, 1: _HIDDEN_DECAY * levels.hidden}, levels.added)


def no_regularisation(candidate: Candidate, levels: Levels) -> Regulariser:
    return Regulariser({}, {}, 0.0)


METHODS: dict[str, Method] = {
    "whiteout": whiteout,
    "dropout": from_noise(_dropout),
    "shakeout": from_noise(_shakeout),
    "weight decay": weight_decay,
    "no regularisation": no_regularisation,
}


def weights_of(layer: int | None) -> Callable[[optax.Params], optax.Params]:
    """An optax mask: the weights of one layer of an `MLP`, or with None those of any model."""

    def is_chosen(path: KeyPath, leaf: jax.Array) -> bool:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return leaf.ndim > 1 and (layer is None or name.startswith(f"layers.{layer}."))

    return functools.partial(jax.tree.map_with_path, is_chosen)


def with_weight_decay(
    optimizer: optax.GradientTransformation, decay: Number, layer: int | None = None
) -> optax.GradientTransformation:
    """Adds `decay` times each weight to its gradient. Biases do not decay."""
    return optax.chain(optax.add_decayed_weights(decay, weights_of(layer)), optimizer)
