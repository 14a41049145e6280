"""The paper's two convolutional networks (Appendix I). Images are height x width x channels."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from whiteout_jax.nn.convert import attach
from whiteout_jax.nn.hook import noise_key
from whiteout_jax.noise.base import Noise

_CLASSES = 10


class _ConvNet(nnx.Module):
    """What the two networks share: two dense layers after the convolutions, which get the noise."""

    def _add_head(self, features: int, units: int, noise: Noise | None, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(features, units, rngs=rngs)
        self.output = nnx.Linear(units, _CLASSES, rngs=rngs)
        if noise is not None:
            for layer in (self.hidden, self.output):
                attach(layer, noise, noise_key(rngs))

    def _head(self, maps: Array) -> Array:
        features = maps.reshape(*maps.shape[:-3], -1)
        return self.output(nnx.relu(self.hidden(features)))


class MnistNet(_ConvNet):
    """The paper's network for MNIST (Table VIII), with 431,080 parameters.

    Two unpadded 5 x 5 convolutions, each with max-pooling, lead to dense layers of 500 and 10
    units. It maps images of shape (..., 28, 28, 1) to logits of shape (..., 10).

    Args:
        noise: The noise on the two dense layers, if any. As in the paper, the convolutions
            get none.
        rngs: Seeds the weights and the noise.

    Examples:
        >>> nnx.eval_shape(lambda: MnistNet(rngs=nnx.Rngs(0))).hidden.kernel.shape
        (800, 500)
    """

    def __init__(self, noise: Noise | None = None, *, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 20, (5, 5), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(20, 50, (5, 5), padding="VALID", rngs=rngs)
        self._add_head(800, 500, noise, rngs)

    def __call__(self, images: Array) -> Array:
        maps = nnx.relu(_max_pool_2x2(self.conv1(images)))
        maps = nnx.relu(_max_pool_2x2(self.conv2(maps)))
        return self._head(maps)


class CifarNet(_ConvNet):
    """The paper's network for CIFAR-10 (Table IX), with 145,578 parameters.

    Three padded 5 x 5 convolutions, each with pooling, lead to dense layers of 64 and 10 units. It
    maps images of shape (..., 32, 32, 3) to logits of shape (..., 10).

    Args:
        noise: The noise on the two dense layers, if any. As in the paper, the convolutions
            get none.
        rngs: Seeds the weights and the noise.

    Examples:
        >>> nnx.eval_shape(lambda: CifarNet(rngs=nnx.Rngs(0))).hidden.kernel.shape
        (1024, 64)
    """

    def __init__(self, noise: Noise | None = None, *, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(3, 32, (5, 5), rngs=rngs)
        self.conv2 = nnx.Conv(32, 32, (5, 5), rngs=rngs)
        self.conv3 = nnx.Conv(32, 64, (5, 5), rngs=rngs)
        self._add_head(1024, 64, noise, rngs)

    def __call__(self, images: Array) -> Array:
        maps = _max_pool_3x3(nnx.relu(self.conv1(images)))
        maps = _average_pool_3x3(nnx.relu(self.conv2(maps)))
        maps = _average_pool_3x3(nnx.relu(self.conv3(maps)))
        return self._head(maps)


# The pooling is written with reshapes because, on a CPU, differentiating `nnx.max_pool` takes
# about ten times as long.


def _max_pool_2x2(maps: Array) -> Array:
    *batch, height, width, channels = maps.shape
    windows = maps.reshape(*batch, height // 2, 2, width // 2, 2, channels)
    return windows.max(axis=(-4, -2))


def _max_pool_3x3(maps: Array) -> Array:
    """The maps must not be negative, since the padding is zero."""

    def larger(a: Array, b: Array) -> Array:
        return jnp.where(a >= b, a, b)  # On a tie, the whole gradient goes to the first.

    return _pool_3x3(maps, larger)


def _average_pool_3x3(maps: Array) -> Array:
    return _pool_3x3(maps, jnp.add) / 9


def _pool_3x3(maps: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Reduces 3 x 3 windows with a stride of 2, with zeros below and to the right of the maps."""
    *batch, height, width, channels = maps.shape
    row_pairs = maps.reshape(*batch, height // 2, 2, width, channels)
    maps = _reduce_triples(row_pairs, combine, axis=-3)
    column_pairs = maps.reshape(*batch, height // 2, width // 2, 2, channels)
    return _reduce_triples(column_pairs, combine, axis=-2)


def _reduce_triples(pairs: Array, combine: Callable[[Array, Array], Array], axis: int) -> Array:
    """Combines the two entries of each pair, which lie along `axis`, and the next pair's first."""
    first, second = jnp.unstack(pairs, axis=axis)
    both = combine(first, second)
    # Drops an entry at the front and adds a zero at the back.
    padding = [(0, 0, 0)] * first.ndim
    padding[axis] = (-1, 1, 0)
    following = lax.pad(first, jnp.zeros((), first.dtype), padding)
    return combine(both, following)
