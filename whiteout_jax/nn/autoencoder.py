"""An auto-encoder with whiteout (Appendix K-B)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from whiteout_jax.nn.hook import NoisyMap, noise_key
from whiteout_jax.nn.mlp import fan_in_normal
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.sampling import derive


class AutoEncoder(nnx.Module):
    """A network of one hidden layer that reconstructs its input, which is rows x `inputs`.

    Train it with `fit(model, x, x, loss="squared_error")`.

    Args:
        inputs: The width of the data.
        hidden: The width of the code.
        tied: Whether the decoder's weights are the encoder's, transposed.
        input_noise: The noise on the encoder's connections.
        hidden_noise: The noise on the decoder's connections.
        activation: The activation of the hidden units.
        output_activation: The activation of the reconstruction.
        rngs: Seeds the weights and the noise.

    Examples:
        >>> AutoEncoder(4, 2, rngs=nnx.Rngs(0)).encode(jnp.ones((5, 4))).shape
        (5, 2)
    """

    def __init__(
        self,
        inputs: int,
        hidden: int,
        *,
        tied: bool = True,
        input_noise: Noise | None = None,
        hidden_noise: Noise | None = None,
        activation: Callable[[Array], Array] = jax.nn.sigmoid,
        output_activation: Callable[[Array], Array] = jax.nn.sigmoid,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation, self.output_activation = activation, output_activation
        self.encoder = nnx.Param(fan_in_normal(rngs.params(), (inputs, hidden)))
        decoder = None if tied else nnx.Param(fan_in_normal(rngs.params(), (hidden, inputs)))
        self.decoder = nnx.data(decoder)
        self.hidden_bias = nnx.Param(jnp.zeros(hidden))
        self.output_bias = nnx.Param(jnp.zeros(inputs))
        key = noise_key(rngs)
        self.input_hook = NoisyMap(input_noise, derive(key, 0), weights="encoder")
        self.hidden_hook = NoisyMap(
            hidden_noise, derive(key, 1), weights="encoder" if tied else "decoder", transposed=tied
        )

    @property
    def decoder_kernel(self) -> Array:
        """The decoder's weights, hidden x inputs."""
        return self.encoder[...].T if self.decoder is None else self.decoder[...]

    def encode(self, x: Array) -> Array:
        """The hidden units' activations, with the encoder's noise unless in evaluation.

        Args:
            x: Rows x inputs.

        Returns:
            Rows x hidden units.
        """
        u = self.input_hook.apply(x, self.encoder[...])
        return self.activation(u + self.hidden_bias[...])

    def __call__(self, x: Array) -> Array:
        u = self.hidden_hook.apply(self.encode(x), self.decoder_kernel)
        return self.output_activation(u + self.output_bias[...])
