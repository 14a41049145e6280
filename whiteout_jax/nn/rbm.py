"""A restricted Boltzmann machine with whiteout (Appendix K-A)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from whiteout_jax.nn.convert import Model
from whiteout_jax.nn.hook import NoisyMap, noise_key
from whiteout_jax.nn.stack import dense_stack
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import GaussianNoise, require_gaussian, safe_sqrt
from whiteout_jax.noise.whiteout import Whiteout


class Energy(NamedTuple):
    """The parameters of an RBM, perhaps with one draw of noise in them."""

    kernel: Array
    hidden_bias: Array
    visible_bias: Array

    def hidden(self, x: Array) -> Array:
        """The logits of the hidden units."""
        return x @ self.kernel + self.hidden_bias

    def free_energy(self, x: Array) -> Array:
        """F(x) = -b·x - Σ_k softplus(x·w_k + a_k), for each row."""
        return -x @ self.visible_bias - jax.nn.softplus(self.hidden(x)).sum(-1)

    def gibbs(self, key: Array, x: Array) -> tuple[Array, Array]:
        """One step of Gibbs sampling. Returns the new visible units and their logits."""

        def draw(index: int, logits: Array) -> Array:
            uniform = sampling.uniform(sampling.derive(key, index), logits.shape)
            return (uniform < jax.nn.sigmoid(logits)).astype(x.dtype)

        hidden = draw(0, self.hidden(x))
        logits = hidden @ self.kernel.T + self.visible_bias
        return draw(1, logits), logits


class Chains(nnx.Variable):
    """The state of persistent Markov chains."""


class RBM(nnx.Module):
    """A binary RBM. Train it with `fit(rbm, x, objective=ContrastiveDivergence())`.

    Calling it on rows x visible units gives the hidden units' probabilities, without noise.

    Args:
        visible: The number of visible units.
        hidden: The number of hidden units.
        noise: A `GaussianNoise`. Additive noise is a random hidden bias. Multiplicative noise
            needs a whole noisy kernel for each example, and is much slower.
        chains: The number of persistent chains (PCD). With none, chains start at the data (CD).
        rngs: Seeds the weights and the chains.

    Examples:
        >>> RBM(4, 2, noise=Whiteout(0.02), rngs=nnx.Rngs(0))(jnp.ones((5, 4))).shape
        (5, 2)
    """

    def __init__(
        self,
        visible: int,
        hidden: int,
        *,
        noise: GaussianNoise | None = None,
        chains: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        noise = Whiteout() if noise is None else require_gaussian(noise, "An RBM")
        self.weights = nnx.Param(0.01 * sampling.normal(rngs.params(), (visible, hidden)))
        self.hidden_bias = nnx.Param(jnp.zeros(hidden, jnp.float32))
        self.visible_bias = nnx.Param(jnp.zeros(visible, jnp.float32))
        self.hook = NoisyMap(noise, noise_key(rngs), weights="weights")
        self.chains = Chains(jnp.round(sampling.uniform(rngs.params(), (chains, visible))))
        self.chain_seeds = Chains(jax.random.bits(rngs.params(), (chains,), jnp.uint32))

    @property
    def noise(self) -> GaussianNoise:
        return require_gaussian(self.hook.noise or Whiteout(), "An RBM")

    @property
    def energy(self) -> Energy:
        """The parameters as plain arrays, without noise."""
        return Energy(
            self.hook.masked(self.weights[...]), self.hidden_bias[...], self.visible_bias[...]
        )

    def perturbed(self, key: Array) -> Energy:
        """The machine under one draw of noise, which the partition function sees too."""
        energy, noise = self.energy, self.noise
        phi = self.hook.masked(noise.phi(energy.kernel))
        if noise.multiplicative:
            extra = safe_sqrt(phi) * sampling.normal(key, phi.shape)
            return energy._replace(kernel=energy.kernel + extra)
        extra = safe_sqrt(phi.sum(0)) * sampling.normal(key, phi.shape[1:])
        return energy._replace(hidden_bias=energy.hidden_bias + extra)

    def __call__(self, x: Array) -> Array:
        return jax.nn.sigmoid(self.energy.hidden(x))

    def initialize(self, mlp: Model) -> Model:
        """Starts a network's first layer from this machine's weights and hidden bias.

        Args:
            mlp: An `MLP` or another stack of dense layers, whose first layer is visible x hidden.

        Returns:
            A copy of `mlp` with that first layer.

        Examples:
            >>> import whiteout_jax as wj
            >>> rbm = RBM(4, 2, rngs=nnx.Rngs(0))
            >>> mlp = rbm.initialize(wj.MLP((4, 2), rngs=nnx.Rngs(1)))
            >>> bool((wj.list_layers(mlp)[0].kernel == rbm.weights[...]).all())
            True
        """
        copy = nnx.clone(mlp)
        first = dense_stack(copy).layers[0]
        if first.kernel.shape != self.weights.shape:
            raise ValueError(f"The RBM is {self.weights.shape}, the layer {first.kernel.shape}.")
        if first.bias is None:
            raise ValueError("The first layer needs a bias, to take the RBM's hidden bias.")
        first.parameter[...] = first.transpose_if_needed(self.weights[...])
        first.bias[...] = self.hidden_bias[...]
        return copy
