"""Flax's own dense and convolution layers, with noise."""

from collections.abc import Sequence

from flax import nnx

from whiteout_jax.nn.convert import attach
from whiteout_jax.nn.hook import noise_key
from whiteout_jax.noise.base import Noise


class NoisyLinear(nnx.Linear):
    """`nnx.Linear`, with `noise` on its connections in training.

    It maps `(..., in_features)` to `(..., out_features)`.

    Args:
        in_features: The number of inputs.
        out_features: The number of units.
        noise: Any noise.
        rngs: Seeds the weights and the noise.
        **options: As for `nnx.Linear`.

    Examples:
        >>> import whiteout_jax as wj
        >>> wj.NoisyLinear(4, 2, noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0)).kernel.shape
        (4, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        noise: Noise,
        rngs: nnx.Rngs,
        **options: object,
    ) -> None:
        super().__init__(in_features, out_features, rngs=rngs, **options)  # type: ignore[arg-type]
        attach(self, noise, noise_key(rngs))


class NoisyConv(nnx.Conv):
    """`nnx.Conv`, with `noise` in training. Each use of a weight counts as its own connection.

    It maps `(batch, *positions, in_features)` to `(batch, *new_positions, out_features)`.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel_size: The shape of the window.
        strides: The steps between windows.
        noise: Any noise.
        rngs: Seeds the weights and the noise.
        **options: As for `nnx.Conv`.

    Examples:
        >>> import whiteout_jax as wj
        >>> wj.NoisyConv(4, 2, 1, noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0)).kernel.shape
        (1, 4, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        noise: Noise,
        rngs: nnx.Rngs,
        **options: object,
    ) -> None:
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **options)  # type: ignore[arg-type]
        attach(self, noise, noise_key(rngs))
