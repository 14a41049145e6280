"""A multilayer perceptron, laid out for sweeps."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from whiteout_jax.nn.hook import Hook, noise_key, require_rngs
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.ops import DENSE, UNIT_MAJOR
from whiteout_jax.noise.power import horner

# A minimax rational fit of tanh(u / 2) on [-15, 15].
_TANH_ODD = (9.24778855e-08, 9.33399743e-05, 0.0161978071, 0.499999816)
_TANH_EVEN = (1.01344118e-09, 3.8102825e-06, 0.00149749497, 0.115728595, 1.0)


def fan_in_normal(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
    """Normal weights of variance 1 / inputs."""
    return (sampling.normal(key, shape) / math.sqrt(math.prod(shape[:-1]))).astype(dtype)


@jax.custom_jvp
def _quick_sigmoid(u: Array) -> Array:
    """Within 1e-6 of the sigmoid, in about half of its time on a CPU."""
    if u.dtype != jnp.float32:
        return jax.nn.sigmoid(u)
    u = jnp.clip(u, -15, 15)
    odd, even = u * horner(_TANH_ODD, u * u), horner(_TANH_EVEN, u * u)
    return (even + odd) / (even + even)


_quick_sigmoid.defjvps(lambda tangent, out, _: tangent * (out * (1 - out)))


@jax.custom_jvp
def _single_cotangent(u: Array, stored: Array) -> Array:
    """`u`, with its gradient computed once, not for the weights, the bias and the noise in turn."""
    return u


# XLA does not copy a division into its consumers. This one is by ones that it cannot see through.
_single_cotangent.defjvps(lambda du, _, u, stored: du / (1 + 0 * stored), None)


class MLPLayer(nnx.Module):
    """A dense layer on inputs x examples. Under `vmap`, first layers merge into one product.

    Attributes:
        weight: The parameter, units x inputs.
        bias: One for each unit.
        hook: Its noise, or None.
    """

    def __init__(self, kernel: Array) -> None:
        self.inputs, self.units = kernel.shape
        self.weight = nnx.Param(kernel.T)
        self.bias = nnx.Param(jnp.zeros(self.units, kernel.dtype))
        self.hook: Hook | None = nnx.data(None)

    @property
    def kernel(self) -> Array:
        """The weights as Flax lays them out: inputs x units."""
        return self.weight[...].mT

    @property
    def _turns(self) -> bool:
        return self.hook is not None and not self.hook.noise.elementwise

    def facing_noise(self, like_weight: Array) -> Array:
        """To or from the layout that the noise is given: Flax's, unless it makes no difference."""
        return like_weight.T if self._turns else like_weight

    def plain(self, h: Array) -> Array:
        return UNIT_MAJOR(h, self.weight[...]) + self.bias[...][:, None]

    def noise_variance(self, squares: Array) -> Array:
        """The variance of the layer's own noise, given its inputs' expected squares."""
        if self.hook is None:
            return jnp.zeros((self.units, 1), squares.dtype)
        variance = self.hook.noise.variance_from_squares
        if self._turns:
            return variance(squares.T, self.kernel, DENSE).T.reshape(self.units, -1)
        return variance(squares, self.weight[...], UNIT_MAJOR)

    def __call__(self, h: Array) -> Array:
        if self.hook is None or self.hook.plain_now:
            return self.plain(h)
        if self._turns:
            return (self.hook.apply(h.T, self.kernel) + self.bias[...]).T
        return self.hook.apply(h, self.weight[...], UNIT_MAJOR) + self.bias[...][:, None]


class MLP(nnx.Module):
    """A multilayer perceptron that returns logits or predictions.

    Args:
        sizes: The widths, from the inputs to the outputs.
        activation: Applied after each layer but the last.
        noise: One noise for every layer, or a mapping from a layer's index to its noise. Layer 0
            reads the inputs. The noise does not affect the initial weights.
        kernel_init: The initialiser of the weights. Biases start at zero.
        rngs: Seeds the weights and the noise.

    Attributes:
        layers: Each has a `kernel` (inputs x units) and a `bias`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        activation: Callable[[Array], Array] = jax.nn.relu,
        noise: Noise | Mapping[int, Noise | None] | None = None,
        kernel_init: Callable[..., Array] = fan_in_normal,
        rngs: nnx.Rngs,
    ) -> None:
        if len(sizes) < 2 or min(sizes) < 1:
            raise ValueError(f"sizes needs positive input and output widths, not {sizes}.")
        require_rngs(rngs)
        self.activation = activation
        self.layers = nnx.List(
            MLPLayer(kernel_init(rngs.params(), shape, jnp.float32))
            for shape in itertools.pairwise(sizes)
        )
        depth, key = len(self.layers), noise_key(rngs)
        by_index = noise if isinstance(noise, Mapping) else dict.fromkeys(range(depth), noise)
        for index, chosen in by_index.items():
            if index not in range(-depth, depth):
                raise ValueError(f"noise names layer {index!r}; the layers are 0 to {depth - 1}.")
            if chosen is not None:
                self.layers[index].hook = Hook(chosen, sampling.derive(key, index % depth))

    def as_columns(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        if x.shape[-1:] != (inputs := self.layers[0].inputs,):
            raise ValueError(f"The MLP takes {inputs} inputs, but x has shape {x.shape}.")
        if not x.size:
            raise ValueError("x has no rows.")
        return x.reshape(-1, inputs).T

    def __call__(self, x: ArrayLike) -> Array:
        quick = _quick_sigmoid if self.activation is jax.nn.sigmoid else self.activation
        activation, h = jax.vmap(quick, 1, 1), self.as_columns(x)
        for layer in self.layers[:-1]:
            u = layer(h)
            h = activation(_single_cotangent(u, activation(jax.lax.stop_gradient(u))))
        u = self.layers[-1](h)
        return _single_cotangent(u, jax.lax.stop_gradient(u)).T.reshape(*jnp.shape(x)[:-1], -1)
