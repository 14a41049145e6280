"""An MLP's response to noise in closed form: the jitter section, extended to whiteout."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from whiteout_jax.nn.convert import unconvert
from whiteout_jax.nn.mlp import MLP, MLPLayer
from whiteout_jax.nn.taps import compiled
from whiteout_jax.noise.base import GaussianNoise, require_gaussian
from whiteout_jax.noise.baselines import Jitter
from whiteout_jax.theory.moments import Moments, activation_moments, gaussian_cdf

_STEEPNESS = {gaussian_cdf: 1.0, jax.nn.sigmoid: math.pi / 8, jnp.tanh: math.pi / 2}


class LastLayer(NamedTuple):
    """The outputs x rows of an MLP, with their noise split by its source.

    Attributes:
        mean: The expected outputs.
        own: The variance from the last layer's connections, independent between outputs.
        shared: The last layer's weight, and the variance of the units that it reads, if any.
    """

    mean: Array
    own: Array
    shared: tuple[Array, Array] | None

    @property
    def variance(self) -> Array:
        passed_on = 0 if self.shared is None else self.shared[0] ** 2 @ self.shared[1]
        return jnp.broadcast_to(self.own + passed_on, self.mean.shape)


def _require_mlp(model: Any) -> None:
    if not isinstance(model, MLP):
        raise TypeError(f"Closed-form moments need an MLP, not {type(model).__name__}.")


def _through(layer: MLPLayer, mean: Array, variance: Array | None) -> LastLayer:
    weight = layer.weight[...]
    own = layer.noise_variance(mean * mean if variance is None else mean * mean + variance)
    shared = None if variance is None else (weight, variance)
    return LastLayer(layer.plain(mean), own, shared)


def propagate(model: MLP, x: Any, *, mean_only: bool = False) -> LastLayer:
    """Carries means and variances through the layers, taking each pre-activation to be normal."""
    _require_mlp(model)
    for index, layer in enumerate(model.layers):
        noise = layer.hook and layer.hook.noise
        # Jitter correlates the units, which one hidden layer's mean response does not feel.
        harmless = mean_only and (
            index == len(model.layers) - 1 or (isinstance(noise, Jitter) and len(model.layers) == 2)
        )
        if noise is not None and not harmless:
            require_gaussian(noise, "Carrying moments through a network")
    mean, variance = model.as_columns(x), None
    for layer in model.layers[:-1]:
        u = _through(layer, mean, variance)
        if layer.hook is None and variance is None:
            mean = jax.vmap(model.activation, 1, 1)(u.mean)
        else:
            spread = u.own if u.shared is None else u.variance
            mean, variance = activation_moments(model.activation, u.mean, spread)
    last = model.layers[-1]
    return (
        LastLayer(last.plain(mean), 0 * mean[:1], None)
        if mean_only
        else _through(last, mean, variance)
    )


@compiled
def expected_response(model: MLP, x: Any) -> Array:
    """The mean output under the model's noise, with no sampling (Eqn 17.22).

    For one hidden layer it is as exact as `activation_moments`, under whiteout or `Jitter`.
    """
    return propagate(model, x, mean_only=True).mean.T.reshape(*jnp.shape(x)[:-1], -1)


@compiled
def output_moments(model: MLP, x: Any) -> Moments:
    """The mean and variance of each output under Gaussian per-connection noise.

    Exact for one hidden layer. Deeper networks have correlated units that are not normal, and
    both are ignored.
    """
    last, shape = propagate(model, x), (*jnp.shape(x)[:-1], -1)
    return last.mean.T.reshape(shape), last.variance.T.reshape(shape)


def shrunken(model: MLP) -> MLP:
    """The plain network that equals a noisy one's mean response (Eqns 17.23 and 17.24).

    Each hidden unit's weights and bias are divided by sqrt(1 + s²). That is exact for
    `gaussian_cdf`. For the sigmoid, with πs²/8, each unit errs by at most 0.018.

    Args:
        model: One hidden layer, whose noise is `Jitter` or an additive `GaussianNoise`.
    """
    _require_mlp(model)
    if len(model.layers) != 2 or model.activation not in _STEEPNESS:
        raise ValueError("Shrunken weights need one hidden layer of gaussian_cdf, sigmoid or tanh.")
    first = model.layers[0]
    noise = first.hook and first.hook.noise
    if noise is not None and (
        not isinstance(noise, GaussianNoise | Jitter) or noise.multiplicative
    ):
        raise TypeError(
            f"The scaling under this {type(noise).__name__} depends on the input, so no weights "
            "equal it. Use `expected_response`."
        )
    variance = first.noise_variance(jnp.ones((first.inputs, 1)))
    scale = 1 / jnp.sqrt(1 + _STEEPNESS[model.activation] * variance)
    plain = unconvert(nnx.clone(model))
    plain.layers[0].weight[...] *= scale
    plain.layers[0].bias[...] *= scale[:, 0]
    return plain
