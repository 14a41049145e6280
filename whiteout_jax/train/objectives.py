"""What the training step minimises: `objective(model, batch, key)`, a scalar."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from whiteout_jax.aliases import Data
from whiteout_jax.noise import meshes
from whiteout_jax.train import losses
from whiteout_jax.train.batches import Batch
from whiteout_jax.train.contrastive import ContrastiveDivergence

Module = TypeVar("Module", bound=nnx.Module)
# objective(model, batch, key). Each objective says which kind of model it takes.
Objective = Callable[..., Array]
_EVALUATION_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Supervised:
    """The mean loss of the model's outputs, with its noise sampled."""

    loss: losses.Loss

    def __call__(self, model: nnx.Module, batch: Batch, key: Array) -> Array:
        return self.mean_loss(model(batch.x), batch)

    def mean_loss(self, outputs: Data, batch: Batch) -> Array:
        return losses.weighted_mean(self.loss(outputs, batch.y), batch.weight, outputs, batch.y)


# What `objective=` takes. A subclass of `Supervised` is given the loss.
ObjectiveChoice = Objective | type[Supervised] | None


def choose_objective(
    objective: ObjectiveChoice, loss: str | losses.Loss | None, y: Data
) -> Objective:
    """The objective that the arguments `objective=` and `loss=` ask for."""
    if objective is None:
        return Supervised(losses.choose_loss(loss, y))
    if isinstance(objective, type):
        if not issubclass(objective, Supervised):
            raise TypeError(f"objective is a class. Pass an instance: {objective.__name__}().")
        return objective(losses.choose_loss(loss, y))
    if loss is not None:
        raise ValueError("Pass either `loss` or `objective`: an objective computes its own loss.")
    return objective


def ignores_padding(model: nnx.Module, objective: Objective) -> bool:
    """Whether rows of zero weight surely change nothing. Batch statistics would see them."""
    return (
        getattr(model, "rows_are_independent", False)
        and isinstance(objective, Supervised)
        and objective.loss in losses.LOSSES.values()
    )


def check_inputs(objective: Objective, x: Data) -> None:
    """Refuses inputs that the objective would train on wrongly."""
    if isinstance(objective, ContrastiveDivergence) and not 0 <= np.min(x) <= np.max(x) <= 1:
        raise ValueError("An RBM's inputs must lie between 0 and 1. Scale or binarise them.")


def evaluation_copy(model: Module) -> Module:
    copy = nnx.clone(model)
    copy.eval()
    return copy


def predict(model: nnx.Module, x: Data) -> Data:
    """The outputs in evaluation mode, a slice of rows at a time so that memory stays bounded."""
    rows = len(jax.tree.leaves(x)[0])
    slices = math.ceil(rows / _EVALUATION_ROWS)
    # Slicing would move sharded rows between devices, and those come in batches that fit.
    if slices == 1 or any(map(meshes.may_be_sharded, jax.tree.leaves(x))):
        return evaluation_copy(model)(x)

    def predict_slice(index: Array) -> Data:
        return evaluation_copy(model)(jax.tree.map(lambda array: array[index], x))

    # The slices are of one length, so the last is filled up with the first rows.
    indices = jnp.arange(slices * math.ceil(rows / slices)).reshape(slices, -1) % rows
    outputs = jax.lax.map(predict_slice, indices)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:rows], outputs)


def with_usual_metrics(
    objective: Objective, metrics: Mapping[str, losses.Loss]
) -> dict[str, losses.Loss]:
    """All that is scored from the outputs: any "loss", a classifier's "accuracy", and `metrics`."""
    if not isinstance(objective, Supervised):
        return dict(metrics)
    usual = {"accuracy": losses.accuracy} if objective.loss is losses.cross_entropy else {}
    return {"loss": objective.loss, **usual, **metrics}


def evaluate(
    model: nnx.Module,
    objective: Objective,
    metrics: Mapping[str, losses.Loss],
    batch: Batch,
    key: Array,
) -> dict[str, Array]:
    """The loss and the metrics of the model without noise."""
    scores = {}
    if not isinstance(objective, Supervised):
        scores["loss"] = objective(evaluation_copy(model), batch, key)
    metrics = with_usual_metrics(objective, metrics)
    if metrics:
        outputs = predict(model, batch.x)
        for name, metric in metrics.items():
            values = metric(outputs, batch.y)
            scores[name] = losses.weighted_mean(values, batch.weight, outputs, batch.y)
    return scores
