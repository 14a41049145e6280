"""Scores a model a batch at a time, where the rows are a stream or too many for memory."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec

from whiteout_jax.aliases import Data
from whiteout_jax.noise import meshes
from whiteout_jax.programs.traces import Outline
from whiteout_jax.train import losses, objectives
from whiteout_jax.train.batches import Rows
from whiteout_jax.train.loop import Member, PerFit, Run
from whiteout_jax.train.step import TrainState

# In bytes of the largest array of a forward pass.
_MOST_AT_ONCE, _BATCH_BYTES = 2**26, 2**24


def batch_rows(rows: int, outline: Outline, traced_rows: int, step_rows: int) -> int | None:
    """How many of `rows` to score at a time, or None for all.

    Args:
        rows: The number to score.
        outline: Of a forward pass on `traced_rows` rows.
        traced_rows: See `outline`.
        step_rows: The rows of a training step, which are known to fit.
    """
    row_bytes = outline.largest_bytes / traced_rows
    if rows <= step_rows or rows * row_bytes <= _MOST_AT_ONCE:
        return None
    return max(step_rows, int(_BATCH_BYTES / row_bytes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """Some rows of one part of a fit's own data, which stay on its device."""

    first: Array | np.int32
    size: int = dataclasses.field(metadata={"static": True})
    part: str = dataclasses.field(metadata={"static": True})

    def cut(self, data: object) -> Rows:
        def cut_array(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, self.first, self.size)

        rows = getattr(data, self.part)
        x, y, weight = jax.tree.map(cut_array, (rows.x, rows.y, rows.weight))
        return Rows(x, y, weight, self.size)


def windows(part: str, rows: int, size: int) -> Iterator[Window]:
    for first in range(0, rows, size):
        yield Window(np.int32(first), min(size, rows - first), part)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Wanted:
    """What to compute beside the loss."""

    metrics: bool = True
    predictions: bool = False


class _Tally(NamedTuple):
    """One batch's part of each mean, and its outputs and targets if they are needed again."""

    sums: dict[str, losses.WeightedSum]
    kept: tuple[Data, Data] | None


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Gives what `objectives.evaluate` would give on all the batches together."""

    model_at: Callable[[Member, TrainState], nnx.Module]
    objective: objectives.Objective
    metrics: Mapping[str, losses.Loss]
    split_batch: Callable[[Rows], Rows] | None = None  # If several devices share one fit.

    def whole(self, member: Member, state: TrainState, rows: Rows) -> dict[str, Array]:
        """The scores of rows that are few enough to take at once."""
        model, batch = self.model_at(member, state), self._sharded(rows).whole()
        return objectives.evaluate(model, self.objective, self.metrics, batch, member.key)

    def _sharded(self, rows: Rows) -> Rows:
        return rows if self.split_batch is None else self.split_batch(rows)

    def in_batches(
        self, run: Run, state: TrainState, batches: Iterable[Rows | Window], wanted: Wanted
    ) -> dict[str, np.ndarray]:
        """The scores of all the batches' rows, with one batch in memory at a time."""
        sums: dict[str, np.ndarray] = {}
        kept = []
        for batch in batches:
            tally = run(self._tally, state, batch, wanted)
            for name, part in tally.sums.items():
                sums[name] = sums.get(name, 0) + np.asarray(part, float)
            if tally.kept:
                kept.append(tally.kept)
        _, loss_weight = sums["loss"]
        if not loss_weight.all():
            raise ValueError("Nothing is left to score: every weight is zero or label ignored.")
        scores = {name: (total / mass).astype(np.float32) for name, (total, mass) in sums.items()}
        if kept:
            scores |= jax.device_get(run(self._on_all_outputs, None, PerFit(kept), wanted))
        return scores

    def _tally(
        self, member: Member, state: TrainState, batch: Rows | Window, wanted: Wanted
    ) -> _Tally:
        rows = self._sharded(batch.cut(member.data) if isinstance(batch, Window) else batch)
        model = objectives.evaluation_copy(self.model_at(member, state))
        own_metrics = self.metrics if wanted.metrics else {}
        scored = objectives.with_usual_metrics(self.objective, own_metrics)
        sums, keep = {}, wanted.predictions
        if not isinstance(self.objective, objectives.Supervised):
            # An objective expects weights of mean one, and a batch's may have any scale.
            mean = rows.weight.mean()
            rescaled = rows._replace(weight=rows.weight / jnp.where(mean > 0, mean, 1))
            loss = self.objective(model, rescaled.whole(), member.key)
            sums["loss"] = losses.weighted_sum(loss, rows.weight)
        outputs = model(rows.x) if scored or keep else None
        for name, metric in scored.items():
            values = metric(outputs, rows.y)
            if jnp.ndim(values) == 0 and name != "loss":
                keep = True  # It may be no mean over rows, as the area under a curve is not.
            else:
                weight = losses.weights_for(values, outputs, rows.y, rows.weight)
                sums[name] = losses.weighted_sum(values, weight)
        return _Tally(sums, jax.tree.map(_replicated, (outputs, rows.y)) if keep else None)

    def _on_all_outputs(self, _: Member, __: None, kept: PerFit, wanted: Wanted) -> dict[str, Data]:
        """The predictions, and the metrics that give a single number for all of them."""
        try:
            outputs, y = jax.tree.map(lambda *parts: jnp.concatenate(parts), *kept.value)
        except TypeError:
            raise ValueError(
                "A metric that gives a single number is called once on all the outputs, but these "
                "batches differ in shape. Make it give a value for each row or token."
            ) from None
        scores = {"predictions": outputs} if wanted.predictions else {}
        if not wanted.metrics:
            return scores
        for name, metric in self.metrics.items():
            value = metric(outputs, y)
            if jnp.ndim(value) == 0:
                scores[name] = value
        return scores


def _replicated(array: Array) -> Array:
    """On explicit axes, batches can be joined only if they are all sharded alike."""
    return jax.reshard(array, PartitionSpec()) if meshes.is_explicit(array) else array
