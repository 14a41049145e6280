"""Refuses data that a model would train on without complaint, and wrongly."""

import functools
import operator

import jax
import numpy as np
from flax import nnx
from jax import Array

from whiteout_jax.aliases import Data
from whiteout_jax.nn.hook import NoisyMap
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.ops import Op
from whiteout_jax.train import losses
from whiteout_jax.train.batches import Batch, Rows
from whiteout_jax.train.functional import Functional
from whiteout_jax.train.inputs import Source
from whiteout_jax.train.objectives import Objective, Supervised, check_inputs, evaluation_copy


def skip_noise(model: nnx.Module) -> None:
    """Makes each noisy layer count its calls and draw nothing, which is far quicker to trace."""

    def plain(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> Array:
        return op(x, w)

    for _, node in nnx.iter_modules(model):
        if isinstance(node, NoisyMap):
            node.tap = plain


class TargetCheck:
    """Refuses labels out of range, and weights that the loss would ignore.

    It learns the model's outputs from `trace`. After that, checking a batch needs only NumPy.

    Attributes:
        has_idle_noise: Whether that trace left a noisy layer uncalled. If so,
            `require_noise_is_used` can tell a spare layer from one that was used without noise.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._loss = objective.loss if isinstance(objective, Supervised) else None
        self.has_idle_noise = False

    def trace(self, model: nnx.Module, batch: Batch, key: Array) -> Array:
        """The objective's value. Call it while tracing, in place of the objective itself."""
        objective = self._objective
        if not isinstance(objective, Supervised):
            return objective(model, batch, key)
        if isinstance(model, Functional):  # Finds out before training whether it can be evaluated.
            jax.eval_shape(lambda x: evaluation_copy(model)(x), batch.x)
        if type(objective) is Supervised:
            outputs = self._call(model, batch.x)
            value = objective.mean_loss(outputs, batch)
        else:
            outputs = jax.eval_shape(lambda x: self._call(nnx.clone(model), x), batch.x)
            value = objective(model, batch, key)
        self._outputs, self._y = jax.eval_shape(lambda tree: tree, (outputs, batch.y))
        return value

    def _call(self, model: nnx.Module, x: Data) -> Data:
        """Calls the model, and notes whether a noisy layer's count of draws stood still."""
        hooks = [node for _, node in nnx.iter_modules(model) if isinstance(node, NoisyMap)]
        counts = [hook.rngs.count for hook in hooks if hook.rngs is not None]
        before = [count.get_value() for count in counts]
        outputs = model(x)
        after = (count.get_value() for count in counts)
        self.has_idle_noise = any(map(operator.is_, before, after))
        return outputs

    @functools.cached_property
    def _loss_rank(self) -> int:
        assert self._loss is not None
        return jax.eval_shape(self._loss, self._outputs, self._y).ndim

    def source(self, source: Source) -> None:
        """Checks rows in memory, or the first batch of a stream."""
        if source.stream is None:
            self.whole(source.rows, weighted=source.weighted)
        else:
            self.batch(source.rows)

    def whole(self, rows: Rows, *, weighted: bool = False) -> None:
        """Checks a whole data set, which unlike a single batch must have something to score."""
        self.batch(rows, weighted=weighted)
        has_tokens = self._loss is not None and losses.labels_tokens(self._outputs, rows.y)
        if has_tokens and (np.asarray(rows.y) == losses.IGNORED).all():
            raise ValueError(f"Every label is {losses.IGNORED}, so no token counts.")

    def batch(self, rows: Rows, *, weighted: bool = False) -> None:
        """Checks some rows. `weighted` says that the user gave weights, even if all are equal."""
        check_inputs(self._objective, rows.x)
        if self._loss is None:
            return
        if len(jax.tree.leaves(rows.y)) != len(jax.tree.leaves(self._y)):
            raise ValueError(
                "These targets are not laid out like those of the first training rows. Validation "
                "data are (x, y), or a list of such batches."
            )
        weight = np.asarray(rows.weight)
        if self._loss is losses.cross_entropy:
            losses.check_labels(self._outputs, rows.y, weight)
        weights_matter = weighted or weight.min() < weight.max()
        if weights_matter and self._loss_rank < weight.ndim:
            unit = "row" if weight.ndim == 1 else "token"
            raise ValueError(f"With sample weights, the loss must give one value for each {unit}.")
