"""Contrastive divergence for an RBM with noise."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from whiteout_jax.nn.rbm import RBM, Energy
from whiteout_jax.noise import sampling
from whiteout_jax.noise.sampling import derive
from whiteout_jax.train.batches import Batch


@dataclasses.dataclass(frozen=True)
class ContrastiveDivergence:
    """The objective of an `RBM`: CD-k, or PCD if the RBM has chains.

    Each chain keeps one draw of noise through all its Gibbs steps. The gradient is that of the
    difference in free energy. The value, which `fit` records, is the reconstruction's cross-entropy
    per unit; in validation it is the negative log pseudo-likelihood per unit, with no noise.

    Attributes:
        k: Gibbs steps per update.
        refresh: The chance, per update, that a persistent chain draws new noise.
    """

    k: int = 1
    refresh: float = 0.01

    def __post_init__(self) -> None:
        if self.k < 1:
            raise ValueError(f"k must be at least 1, not {self.k}.")

    def __call__(self, rbm: RBM, batch: Batch, key: Array) -> Array:
        x = jnp.asarray(batch.x, rbm.weights.dtype)
        if rbm.hook.deterministic:
            return batch.weight @ _pseudo_likelihood_loss(rbm.energy, x)
        keys = jax.vmap(derive, (None, 0))

        def free_energy(noise_key: Array, row: Array) -> Array:
            return rbm.perturbed(noise_key).free_energy(row)

        def run_chain(noise_key: Array, gibbs_key: Array, row: Array) -> Array:
            energy = lax.stop_gradient(rbm.perturbed(noise_key))
            return lax.fori_loop(
                0, self.k, lambda i, v: energy.gibbs(derive(gibbs_key, i), v)[0], row
            )

        data_keys = keys(derive(key, 0), jnp.arange(len(x)))
        chain_keys, starts, weight = data_keys, x, batch.weight
        if chains := len(rbm.chains[...]):
            renewed = sampling.uniform(derive(key, 2), (chains,)) < self.refresh
            fresh = jax.random.bits(derive(key, 3), (chains,), jnp.uint32)
            rbm.chain_seeds[...] = jnp.where(renewed, fresh, rbm.chain_seeds[...])
            chain_keys, starts = keys(jax.random.key(0), rbm.chain_seeds[...]), rbm.chains[...]
            weight = jnp.full(chains, batch.weight.sum() / chains)
        ends = jax.vmap(run_chain)(
            chain_keys, keys(derive(key, 1), jnp.arange(len(starts))), starts
        )
        if chains:
            rbm.chains[...] = ends
        energies = jax.vmap(free_energy)
        gap = batch.weight @ energies(data_keys, x) - weight @ energies(chain_keys, ends)
        logits = rbm.energy.gibbs(derive(key, 4), x)[1]
        shown = batch.weight @ optax.sigmoid_binary_cross_entropy(logits, x).mean(1)
        return lax.stop_gradient(shown) + (gap - lax.stop_gradient(gap))


def _pseudo_likelihood_loss(energy: Energy, x: Array) -> Array:
    hidden = energy.hidden(x)

    def unit_loss(unit: tuple[Array, Array, Array]) -> Array:
        values, weights, bias = unit
        off = hidden - values[:, None] * weights
        logit = bias + (jax.nn.softplus(off + weights) - jax.nn.softplus(off)).sum(1)
        return optax.sigmoid_binary_cross_entropy(logit, values)

    return lax.map(unit_loss, (x.T, energy.kernel, energy.visible_bias)).mean(0)
