"""A multilayer perceptron, laid out for sweeps."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from whiteout_jax.nn.hook import NoisyMap, noise_key, require_rngs
from whiteout_jax.nn.stack import as_columns
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.ops import UNIT_MAJOR


def fan_in_normal(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
    """Normal weights of variance 1 / inputs."""
    return (sampling.normal(key, shape) / math.sqrt(math.prod(shape[:-1]))).astype(dtype)


class _LayerMap(NoisyMap):
    named_after_owner = True


class MLPLayer(nnx.Module):
    """A dense layer on inputs x examples. Under `vmap`, first layers merge into one product.

    Attributes:
        weight: The parameter, units x inputs.
        bias: One for each unit.
        hook: Holds its noise, if it has one.
    """

    is_dense = True

    def __init__(self, kernel: Array, noise: Noise | None, key: Array | None) -> None:
        self.inputs, self.units = kernel.shape
        self.weight = nnx.Param(kernel.T)
        self.bias = nnx.Param(jnp.zeros(self.units, kernel.dtype))
        self.hook = _LayerMap(noise, key, weights="weight", transposed=True)

    @property
    def kernel(self) -> Array:
        """The weights as Flax lays them out: inputs x units."""
        return self.hook.masked(self.weight[...].mT)

    def __call__(self, h: Array) -> Array:
        noise = None if self.hook.plain_now else self.hook.noise
        if self.hook.kept is None and (noise is None or noise.takes_columns):
            return self.hook.apply(h, self.weight[...], UNIT_MAJOR) + self.bias[...][:, None]
        return (self.hook.apply(h.T, self.kernel) + self.bias[...]).T


def _noise_by_layer(
    noise: Noise | Mapping[int, Noise | None] | None, depth: int
) -> list[Noise | None]:
    if not isinstance(noise, Mapping):
        return [noise] * depth
    noises: list[Noise | None] = [None] * depth
    for index, chosen in noise.items():
        if index not in range(-depth, depth):
            raise ValueError(f"noise names layer {index!r}; the layers are 0 to {depth - 1}.")
        noises[index] = chosen
    return noises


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

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 8, 2), noise={0: wj.Whiteout(0.1)}, rngs=nnx.Rngs(0))
        >>> model(jnp.ones((5, 4))).shape
        (5, 2)
    """

    # No row's output depends on another row, so a batch may be padded.
    rows_are_independent: ClassVar[bool] = True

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
        kernels = [
            kernel_init(rngs.params(), shape, jnp.float32) for shape in itertools.pairwise(sizes)
        ]
        key = noise_key(rngs)
        self.layers: nnx.List[MLPLayer] = nnx.List()
        for index, chosen in enumerate(_noise_by_layer(noise, len(kernels))):
            own_key = None if chosen is None else sampling.derive(key, index)
            self.layers.append(MLPLayer(kernels[index], chosen, own_key))

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__(**options)
        # A subclass may add batch statistics, so it must make the promise itself.
        cls.rows_are_independent = vars(cls).get("rows_are_independent", False)

    def as_sequence(self) -> list[Callable[[Array], Array]]:
        """The layers, with the activation between them."""
        steps = [step for layer in self.layers for step in (layer, self.activation)]
        return steps[:-1]

    def __call__(self, x: ArrayLike) -> Array:
        # Mapped over the examples, so that an activation such as softmax sees one at a time.
        activation = jax.vmap(self.activation, in_axes=1, out_axes=1)
        h = as_columns(x, self.layers[0].inputs)
        for layer in self.layers[:-1]:
            h = activation(layer(h))
        return self.layers[-1](h).T.reshape(*jnp.shape(x)[:-1], -1)
