"""Contrastive divergence for an RBM with noise."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec

from whiteout_jax.nn.rbm import RBM, Energy
from whiteout_jax.noise import meshes, sampling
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

    Examples:
        >>> import whiteout_jax as wj
        >>> from flax import nnx
        >>> rbm, bits = wj.RBM(4, 2, rngs=nnx.Rngs(0)), jnp.eye(4)
        >>> options = {"optimizer": optax.sgd(0.1), "epochs": 3, "key": 0}
        >>> wj.fit(rbm, bits, objective=wj.ContrastiveDivergence(), **options).history["loss"].shape
        (3,)
    """

    k: int = 1
    refresh: float = 0.01

    def __post_init__(self) -> None:
        if self.k < 1:
            raise ValueError(f"k must be at least 1, not {self.k}.")

    def __call__(self, rbm: RBM, batch: Batch, key: Array) -> Array:
        """The objective on a batch whose `x` is rows x visible units."""
        x, weight = jnp.asarray(batch.x, rbm.weights.dtype), batch.weight
        if meshes.is_explicit(x):  # Rows and persistent chains could not be sharded alike.
            x, weight = jax.reshard((x, weight), PartitionSpec())
        if rbm.hook.deterministic:
            return weight @ _pseudo_likelihood_loss(rbm.energy, x)

        def free_energy(noise_key: Array, row: Array) -> Array:
            return rbm.perturbed(noise_key).free_energy(row)

        def run_chain(noise_key: Array, gibbs_key: Array, row: Array) -> Array:
            energy = lax.stop_gradient(rbm.perturbed(noise_key))

            def gibbs_step(index: Array, visible: Array) -> Array:
                return energy.gibbs(derive(gibbs_key, index), visible)[0]

            return lax.fori_loop(0, self.k, gibbs_step, row)

        # Each row has a draw of noise. Unless the chains persist, each row starts one, too.
        data_keys = _keys(derive(key, 0), jnp.arange(len(x)))
        chain_keys, starts, chain_weight = data_keys, x, weight
        persistent_chains = len(rbm.chains[...])
        if persistent_chains:
            chain_keys, starts = self._refreshed_keys(rbm, key), rbm.chains[...]
            chain_weight = jnp.full(persistent_chains, weight.sum() / persistent_chains)
        gibbs_keys = _keys(derive(key, 1), jnp.arange(len(starts)))
        ends = jax.vmap(run_chain)(chain_keys, gibbs_keys, starts)
        if persistent_chains:
            rbm.chains[...] = ends

        energies = jax.vmap(free_energy)
        gap = weight @ energies(data_keys, x) - chain_weight @ energies(chain_keys, ends)
        _, logits = rbm.energy.gibbs(derive(key, 4), x)
        reconstruction = weight @ optax.sigmoid_binary_cross_entropy(logits, x).mean(1)
        # The value is the reconstruction's, and the gradient is the gap's.
        return lax.stop_gradient(reconstruction) + (gap - lax.stop_gradient(gap))

    def _refreshed_keys(self, rbm: RBM, key: Array) -> Array:
        """The key of each persistent chain's noise, after a few chains have been given new ones."""
        seeds = rbm.chain_seeds[...]
        renewed = sampling.uniform(derive(key, 2), seeds.shape) < self.refresh
        fresh = jax.random.bits(derive(key, 3), seeds.shape, jnp.uint32)
        rbm.chain_seeds[...] = jnp.where(renewed, fresh, seeds)
        return _keys(jax.random.key(0), rbm.chain_seeds[...])


def _keys(key: Array, indices: Array) -> Array:
    return jax.vmap(derive, (None, 0))(key, indices)


def _pseudo_likelihood_loss(energy: Energy, x: Array) -> Array:
    """For each row, the mean loss of predicting one visible unit from all the others."""
    hidden = energy.hidden(x)

    def unit_loss(unit: tuple[Array, Array, Array]) -> Array:
        values, weights, bias = unit
        off = hidden - values[:, None] * weights
        logit = bias + (jax.nn.softplus(off + weights) - jax.nn.softplus(off)).sum(1)
        return optax.sigmoid_binary_cross_entropy(logit, values)

    return lax.map(unit_loss, (x.T, energy.kernel, energy.visible_bias)).mean(0)
