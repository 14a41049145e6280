"""The one training step: an objective, then an optax update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from whiteout_jax.aliases import PyTree
from whiteout_jax.nn.hook import Clock, Mask, Setting, keys_like
from whiteout_jax.nn.passes import one_pass
from whiteout_jax.nn.pruning import restore_zeros
from whiteout_jax.noise import meshes, sampling
from whiteout_jax.train import optimizers, proximal
from whiteout_jax.train.batches import Batch
from whiteout_jax.train.modes import end_training, start_training
from whiteout_jax.train.objectives import Objective

Filter = nnx.filterlib.Filter
# Variables that the step sets afresh or leaves alone, and so does not carry.
_NOT_CARRIED = (nnx.RngKey, nnx.RngCount, Clock, Setting, nnx.Intermediate)


class TrainState(NamedTuple):
    """All that changes in training.

    Attributes:
        params: The variables that the optimizer changes.
        carried: The model's other state, such as frozen weights and BatchNorm's statistics.
        optimizer: The optimizer's state.
        step: How many batches there have been.
    """

    params: nnx.State
    carried: nnx.State
    optimizer: optax.OptState
    step: Array

    @property
    def weights(self) -> nnx.State:
        """The model's part, as `nnx.update` takes it."""
        return nnx.merge_state(self.params, self.carried)


class Frame(NamedTuple):
    """All of a model that a `TrainState` does not hold."""

    graph: nnx.GraphDef
    keys: nnx.State
    counts: nnx.State
    clocks: nnx.State
    settings: nnx.State
    intermediates: nnx.State

    def model_at(self, state: TrainState) -> nnx.Module:
        """The model with the state's weights, and with its schedules at the state's step."""
        step = optimizers.steps_taken(state.optimizer, state.step)
        clocks = jax.tree.map(lambda clock: jnp.full_like(clock, step), self.clocks)
        return nnx.merge(*self._replace(clocks=clocks), state.params, state.carried, copy=True)


def _weights_filter(trainable: Filter) -> Filter:
    """A filter on paths would otherwise hand a layer's statistics to the optimizer."""
    if trainable is nnx.Param:
        return trainable
    return nnx.All(trainable, nnx.Not(nnx.Any(nnx.BatchStat, Mask)))


def _params_and_carried(model: nnx.Module, trainable: Filter) -> tuple[nnx.State, nnx.State]:
    _, params, carried = nnx.state(model, _NOT_CARRIED, _weights_filter(trainable), ...)
    return params, carried


class Learner:
    """A model, an optimizer and an objective, as pure functions of a `TrainState`.

    The model's random streams are reseeded from each step's key, not carried. So the fits of a
    sweep that share a key share their draws, and a fit can resume from its state alone.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: optimizers.Optimizer,
        objective: Objective,
        trainable: Filter = nnx.Param,
    ) -> None:
        self.optimizer = optimizers.as_transformation(optimizer)
        self.objective, self._trainable = objective, trainable
        self.model = nnx.clone(model)
        start_training(self.model, _weights_filter(trainable))
        self._frame, self._params, self._carried = self._split(self.model)
        if not self._params:
            raise ValueError(
                f"trainable={trainable!r} selects none of the model's parameters. It is an NNX "
                'filter, such as nnx.Param, nnx.LoRAParam or nnx.PathContains("head").'
            )

    def _split(self, model: nnx.Module) -> tuple[Frame, nnx.State, nnx.State]:
        filters = (*_NOT_CARRIED, _weights_filter(self._trainable), ...)
        parts: tuple[PyTree, ...] = nnx.split(model, *filters)
        return Frame(*parts[:-2]), parts[-2], parts[-1]

    def start(self, weights: nnx.State | None = None) -> TrainState:
        """The state before the first step, with any `weights` in place of the model's own."""
        params, carried = self._params, self._carried
        if weights is not None:
            model = nnx.clone(self.model)
            nnx.update(model, weights)
            params, carried = _params_and_carried(model, self._trainable)
        state = TrainState(params, carried, optimizers.start(self.optimizer, params), jnp.int32(0))
        # A loop needs steady types, so plain numbers become arrays.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def model_at(self, state: TrainState, key: Array | None = None) -> nnx.Module:
        """The model with the state's weights, and with its streams seeded from `key`."""
        keys, structure = jax.tree.flatten(self._frame.keys)
        if key is not None:
            keys = [keys_like(old, sampling.derive(key, index)) for index, old in enumerate(keys)]
        counts = jax.tree.map(jnp.zeros_like, self._frame.counts)
        frame = self._frame._replace(keys=jax.tree.unflatten(structure, keys), counts=counts)
        return frame.model_at(state)

    def frame(self, state: TrainState, key: Array) -> Frame:
        """What makes a trained model of any later state: in evaluation, and seeded from `key`."""
        model = self.model_at(state, key)
        end_training(model)
        return self._split(model)[0]

    def step(self, state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Array]:
        """The state after one batch, and the objective's value before it."""

        def objective(params: nnx.State, offsets: dict[str, Array]) -> tuple[Array, nnx.State]:
            model = self.model_at(state._replace(params=params), sampling.derive(key, 0))
            proximal.hold_kinks(model, offsets)
            with one_pass(model):
                loss = self.objective(model, batch, sampling.derive(key, 1))
            return loss, _params_and_carried(model, self._trainable)[1]

        # Offsets and kappas serve the proximal optimizer alone, and are otherwise empty.
        is_proximal = proximal.needs_shrink(state.optimizer)
        offsets = proximal.zero_offsets(self.model, self.objective) if is_proximal else {}
        differentiate = jax.value_and_grad(objective, argnums=(0, 1), has_aux=True)
        point = optimizers.gradient_point(state.optimizer, state.params)
        (loss, carried), (gradients, kappas) = differentiate(point, offsets)
        extra = {"shrink": proximal.shrinker(self.model_at(state), kappas)} if is_proximal else {}
        params, moments = optimizers.update(
            self.optimizer,
            state.optimizer,
            state.params,
            loss=loss,
            gradients=gradients,
            loss_at=lambda params: objective(params, offsets)[0],
            **extra,
        )
        new = TrainState(params, carried, moments, state.step + 1)
        if nnx.filter_state(carried, Mask):  # Some optimizers move weights that have no gradient.
            model = self.model_at(new)
            restore_zeros(model)
            new = new._replace(params=_params_and_carried(model, self._trainable)[0])
        return jax.tree.map(_typed_like, new, state), loss


def _typed_like(new: Array, old: Array) -> Array:
    """A loop needs steady types. A float32 learning rate would widen bfloat16 moments."""
    new = jnp.asarray(new, old.dtype)
    if meshes.is_explicit(old) and jax.typeof(new).sharding != jax.typeof(old).sharding:
        return jax.reshard(new, jax.typeof(old).sharding.spec)
    return new


def state_like(
    start: TrainState, model: nnx.Module, optimizer: optax.OptState, step: int, trainable: Filter
) -> TrainState:
    """The state from which a trained model came. It must be of the same kind as `start`."""
    state = TrainState(*_params_and_carried(model, trainable), optimizer, jnp.int32(step))
    if _shapes(state) != _shapes(start):
        raise ValueError("To resume, pass the model and the kind of optimizer of that run.")
    return state


def _shapes(state: TrainState) -> object:
    leaves, structure = jax.tree.flatten(state)
    return structure, [leaf.shape for leaf in leaves]


def all_finite(tree: PyTree) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
