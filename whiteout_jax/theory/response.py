"""A dense stack's response to noise in closed form: the jitter section, extended to whiteout."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.nn.compiled import call_compiled
from whiteout_jax.nn.convert import Model, unconvert
from whiteout_jax.nn.selection import Layer
from whiteout_jax.nn.stack import (
    DenseStack,
    apply_all,
    as_columns,
    dense_stack,
    require_elementwise,
)
from whiteout_jax.noise.base import GaussianNoise, require_gaussian, widen
from whiteout_jax.noise.baselines import Jitter
from whiteout_jax.noise.ops import UNIT_MAJOR
from whiteout_jax.theory.moments import Moments, activation_moments, gaussian_cdf, has_closed_form

# Each of these activations is Φ(sqrt(k) u) for its k, exactly or nearly, up to a shift and a scale.
_STEEPNESS = {gaussian_cdf: 1.0, jax.nn.sigmoid: math.pi / 8, jnp.tanh: math.pi / 2}


class LastLayer(NamedTuple):
    """The outputs x rows of a dense stack, with their noise split by its source.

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
        total = self.own
        if self.shared is not None:
            weight, unit_variance = self.shared
            total = total + weight**2 @ unit_variance
        return jnp.broadcast_to(total, self.mean.shape)


def _own_variance(layer: Layer, squares: Array) -> Array:
    """The variance of a layer's own noise, units x rows, from its inputs' expected squares."""
    noise, kernel = layer.noise, widen(layer.kernel)
    if noise is None:
        return jnp.zeros((kernel.shape[1], 1), squares.dtype)
    phi = noise.phi(kernel.T) if noise.elementwise else noise.phi(kernel).T
    if layer.pruned:
        phi = layer.masked(phi.T).T
    if noise.multiplicative:
        return UNIT_MAJOR(squares, phi)
    return UNIT_MAJOR.total(squares, phi)


def _mean_output(layer: Layer, mean: Array) -> Array:
    product, bias = UNIT_MAJOR(mean, layer.kernel.T), layer.bias
    return product if bias is None else product + bias[...][:, None]


def _through(layer: Layer, mean: Array, variance: Array | None) -> LastLayer:
    """A layer's pre-activations from its inputs' moments. With no variance, those are exact."""
    if variance is None:
        own, shared = _own_variance(layer, mean * mean), None
    else:
        own, shared = _own_variance(layer, mean * mean + variance), (layer.kernel.T, variance)
    return LastLayer(_mean_output(layer, mean), own, shared)


def _carrying_stack(model: nnx.Module) -> DenseStack:
    """The model's dense stack, if means and variances can be carried through its activations."""
    stack = dense_stack(model)
    if stack.activations[-1] is not None:
        raise TypeError("Closed-form moments need a model that ends with a dense layer.")
    noisy = False
    for layer, activation in zip(stack.layers, stack.activations, strict=True):
        noisy = noisy or layer.noise is not None
        if noisy and activation is not None and not has_closed_form(activation):
            require_elementwise(activation, layer)
    return stack


def has_exact_moments(model: nnx.Module) -> bool:
    """Whether the model is a dense stack with at most one hidden layer."""
    try:
        return len(_carrying_stack(model).layers) <= 2
    except TypeError:
        return False


def propagate(model: nnx.Module, x: Array, *, mean_only: bool = False) -> LastLayer:
    """Carries means and variances through the layers, taking each pre-activation to be normal."""
    stack = _carrying_stack(model)
    *hidden, last = stack.layers
    for layer in hidden if mean_only else stack.layers:
        # Jitter correlates the units, which one hidden layer's mean response does not feel.
        is_harmless = mean_only and isinstance(layer.noise, Jitter) and len(hidden) == 1
        if layer.noise is not None and not is_harmless:
            require_gaussian(layer.noise, "Carrying moments through a network")
    rows = apply_all(stack.entry, x)
    mean, variance = as_columns(rows, stack.layers[0].kernel.shape[0]), None
    for layer, activation in zip(hidden, stack.activations, strict=False):
        u = _through(layer, mean, variance)
        if layer.noise is None and variance is None:
            mean = u.mean if activation is None else activation(u.mean.T).T
        elif activation is None:
            mean, variance = u.mean, u.variance
        else:
            # Additive variance is the same for every row, and is cheaper left unbroadcast.
            u_variance = u.own if u.shared is None else u.variance
            mean, variance = activation_moments(activation, u.mean, u_variance)
    if mean_only:
        return LastLayer(_mean_output(last, mean), 0 * mean[:1], None)
    return _through(last, mean, variance)


def _as_outputs(columns: Array, model: nnx.Module, x: Array) -> Array:
    """Outputs x rows, in the shape that `model(x)` has."""
    outputs = jax.eval_shape(lambda: nnx.clone(model)(x))
    return columns.T.reshape(outputs.shape)


def expected_response(model: nnx.Module, x: ArrayLike) -> Array:
    """The mean output under the model's noise, with no sampling (Eqns 17.18 and 17.22).

        E f(x) = Σ_k o_k E g(u_k + s_k z) + bias

    Here o_k are the output weights, g is the activation, u_k is a hidden unit's pre-activation, and
    s_k² is the variance of its noise. For one hidden layer, under whiteout or `Jitter`, this is as
    exact as `activation_moments`. A deeper network is approximated as in `output_moments`.

    Args:
        model: An `MLP`, or a converted `nnx.Sequential` of dense layers and activations.
        x: Its input, rows x inputs.

    Returns:
        The mean, shaped like `model(x)`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 2), noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
        >>> expected_response(model, jnp.zeros((1, 4))).tolist()
        [[0.0, 0.0]]
    """
    return call_compiled(_expected_response, model, jnp.asarray(x))


def _expected_response(model: nnx.Module, x: Array) -> Array:
    return _as_outputs(propagate(model, x, mean_only=True).mean, model, x)


def output_moments(model: nnx.Module, x: ArrayLike) -> Moments:
    """The mean and variance of each output under Gaussian noise on each connection.

        Var f(x) = Σ_k [o_k² Var h_k + E(c_k) phi(o_k)]

    Here o_k are the output weights and h_k the hidden units. The factor c_k is 1 for additive
    noise, and h_k² for multiplicative noise. The mean is that of Eqn 17.22, which this extends.
    Both are exact for one hidden layer. The units of a deeper network are correlated and are not
    normal, and both facts are ignored.

    Args:
        model: An `MLP`, or a converted `nnx.Sequential` of dense layers and activations.
        x: Its input, rows x inputs.

    Returns:
        The mean and the variance, each shaped like `model(x)`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 2), noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
        >>> mean, variance = output_moments(model, jnp.zeros((1, 4)))
        >>> bool((variance > 0).all())
        True
    """
    return call_compiled(_output_moments, model, jnp.asarray(x))


def _output_moments(model: nnx.Module, x: Array) -> Moments:
    last = propagate(model, x)
    mean = _as_outputs(last.mean, model, x)
    return mean, last.variance.T.reshape(mean.shape)


def shrunken(model: Model) -> Model:
    """The plain network that equals a noisy one's mean response (Eqns 17.23 and 17.24).

        w_k -> w_k / sqrt(1 + s_k²)

    Here w_k stands for a hidden unit's weights and bias, and s_k² is the variance of its noise.
    That is exact for `gaussian_cdf`. The sigmoid has πs²/8 in place of s², and each unit then errs
    by at most 0.018. The tanh has πs²/2.

    Args:
        model: A network with one hidden layer, whose noise is `Jitter` or an additive
            `GaussianNoise`.

    Returns:
        A copy of the model with no noise, and with the first layer scaled down.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((1, 1, 1), activation=gaussian_cdf, noise={0: wj.Jitter(0.75)},
        ...                rngs=nnx.Rngs(0))
        >>> model.layers[0].weight[...] = jnp.ones((1, 1))
        >>> round(shrunken(model).layers[0].weight[...].item(), 3)
        0.8
    """
    stack = dense_stack(model)
    has_one_hidden_layer = len(stack.layers) == 2 and stack.activations[1] is None
    if not has_one_hidden_layer or stack.activations[0] not in _STEEPNESS:
        raise ValueError("Shrunken weights need one hidden layer of gaussian_cdf, sigmoid or tanh.")
    noise = stack.layers[0].noise
    is_additive = isinstance(noise, GaussianNoise | Jitter) and not noise.multiplicative
    if noise is not None and not is_additive:
        raise TypeError(
            f"The scaling under this {type(noise).__name__} depends on the input, so no weights "
            "equal it. Use `expected_response`."
        )
    steepness = _STEEPNESS[stack.activations[0]]
    weights, bias = call_compiled(_shrunken_first_layer, model, steepness)
    plain = unconvert(model)
    first = dense_stack(plain).layers[0]
    first.parameter[...] = weights
    if first.bias is not None:
        first.bias[...] = bias
    return plain


def _shrunken_first_layer(model: nnx.Module, steepness: Array) -> tuple[Array, Array | None]:
    layer = dense_stack(model).layers[0]
    variance = _own_variance(layer, jnp.ones((len(layer.kernel), 1)))[:, 0]
    scale = 1 / jnp.sqrt(1 + steepness * variance)
    bias = None if layer.bias is None else layer.bias[...] * scale
    return layer.transpose_if_needed(layer.kernel * scale), bias
