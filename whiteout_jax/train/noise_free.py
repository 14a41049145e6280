"""Training on the expected loss, with no sampling."""

from typing import ClassVar

from flax import nnx
from jax import Array

from whiteout_jax.theory.moments import expected_softplus
from whiteout_jax.theory.penalties import expected_log_partition
from whiteout_jax.theory.response import propagate
from whiteout_jax.train import losses
from whiteout_jax.train.batches import Batch
from whiteout_jax.train.objectives import Supervised


class NoiseFree(Supervised):
    """The loss of a dense stack with its noise integrated out: pass `objective=NoiseFree`.

    The model is an `MLP`, or a converted `nnx.Sequential` of dense layers and activations. Means
    and variances are carried through its layers. That is exact for squared error with one hidden
    layer, and for two classes with none. Otherwise it takes pre-activations to be normal. With the
    `proximal` optimizer it gives exact zeros.

    Attributes:
        loss: `fit` and `sweep` fill this in from their own `loss=`, or from the targets.

    Examples:
        >>> import numpy as np
        >>> import optax
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((2, 1), noise=wj.Whiteout(0.5), rngs=nnx.Rngs(0))
        >>> options = {"objective": wj.NoiseFree, "optimizer": optax.sgd(0.0), "key": 0}
        >>> run = wj.fit(model, np.eye(2), np.ones(2), epochs=3, **options)
        >>> len(set(run.history["loss"]))  # Nothing is drawn, so each epoch's loss is the same.
        1
    """

    integrates_noise: ClassVar[bool] = True

    def __call__(self, model: nnx.Module, batch: Batch, key: Array) -> Array:
        last = propagate(model, batch.x)
        if self.loss is losses.squared_error:
            errors = losses.squared_error(last.mean.T, batch.y) + last.variance.T
            return losses.weighted_mean(errors, batch.weight)
        if self.loss is not losses.cross_entropy:
            raise ValueError("NoiseFree integrates only 'cross_entropy' and 'squared_error'.")
        shares = losses.class_shares(last.mean.T, batch.y)
        if len(last.mean) == 1:
            expected = expected_softplus(last.mean, last.variance)[0] - shares[1] * last.mean[0]
            return losses.weighted_mean(expected, batch.weight)
        partition = expected_log_partition(last.mean, shares, last.own, last.shared)
        return losses.weighted_mean(partition - (shares * last.mean).sum(0), batch.weight)
