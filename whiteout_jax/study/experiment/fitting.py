"""Tunes networks on each partition's inner folds, then refits and tests them."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from whiteout_jax.data import storage
from whiteout_jax.nn.convnets import CifarNet, MnistNet
from whiteout_jax.nn.mlp import MLP, fan_in_normal
from whiteout_jax.noise import sampling
from whiteout_jax.study.experiment.config import Network, Protocol, Training
from whiteout_jax.study.experiment.methods import Candidate, Ladder
from whiteout_jax.study.experiment.partitions import Design
from whiteout_jax.study.experiment.result import Outcome
from whiteout_jax.train import losses
from whiteout_jax.tuning.engine import Engine
from whiteout_jax.tuning.grids import Grid
from whiteout_jax.tuning.search import Criterion
from whiteout_jax.tuning.sweep import sweep


def _build(network: Network, design: Design, candidate: Candidate, rngs: nnx.Rngs) -> nnx.Module:
    if network.kind != "mlp":
        return {"mnist": MnistNet, "cifar10": CifarNet}[network.kind](candidate.noise, rngs=rngs)

    def scaled_normal(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
        return (network.init_sd or 1) * sampling.normal(key, shape, dtype)

    return MLP(
        (design.source.x.shape[1], *network.hidden, int(design.source.y.max()) + 1),
        activation=getattr(jax.nn, network.activation),
        noise=dict.fromkeys(network.noisy_layers, candidate.noise),
        kernel_init=scaled_normal if network.init_sd else fan_in_normal,
        rngs=rngs,
    )


def _optimizer(training: Training, candidate: Candidate) -> optax.GradientTransformation:
    descend = optax.adam(training.learning_rate)
    if training.optimizer == "sgd":
        descend = optax.sgd(training.learning_rate, training.momentum)
    if candidate.decay is None:
        return descend
    weights_only = functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
    return optax.chain(optax.add_decayed_weights(candidate.decay, weights_only), descend)


def _brier(outputs: Array, y: Array) -> Array:
    """The paper's |f - y|², on the softmax's outputs."""
    shares = jax.nn.softmax(losses.classes_first(outputs, y), 0)
    return jnp.square(shares - losses.class_shares(outputs, y)).sum(0)


class _NestedSearch:
    """Searches each partition's folds, which are its inner ones and then its final fit."""

    def __init__(self, ladders: Sequence[np.ndarray], partitions: int) -> None:
        self.ladders, self._each = ladders, np.arange(partitions)

    def stops(self, epochs: int) -> list[int]:
        return []

    def _best(self, engine: Engine, criterion: Criterion, options: list[Any]) -> list[np.ndarray]:
        """For each method's partitions x candidates, the column that wins in each row."""
        shape = (len(engine.grid), len(self._each), -1)
        wanted = np.zeros_like(engine.outputs.done[-1]).reshape(shape)
        for among in options:
            wanted[among, self._each[:, None], :-1] |= among.shape[1] > 1
        if not wanted.any():
            return [np.zeros_like(self._each) for _ in options]
        engine.run(wanted.reshape(len(wanted), -1))
        both = np.stack([engine.outputs.arrays["loss"][-1], -criterion.merits(engine)])
        keys = both.reshape(2, *wanted.shape)[..., :-1].mean(-1).round(6)  # NaN sorts last.
        return [np.lexsort(keys[:, among, self._each[:, None]])[:, 0] for among in options]

    def run(self, engine: Engine, criterion: Criterion, keep: bool) -> None:
        firsts = [np.tile(ladder[:, 0], (len(self._each), 1)) for ladder in self.ladders]
        winners = self._best(engine, criterion, firsts)
        rows = [ladder[at] for ladder, at in zip(self.ladders, winners, strict=True)]
        columns = self._best(engine, criterion, rows)
        self.chosen = [row[self._each, at] for row, at in zip(rows, columns, strict=True)]
        wanted = np.zeros_like(engine.outputs.done[-1])
        self.finals = (self._each + 1) * (wanted.shape[1] // len(self._each)) - 1
        wanted[self.chosen, self.finals] = True
        engine.run(wanted, keep=keep)


def fit_networks(
    protocol: Protocol,
    design: Design,
    ladders: Sequence[Ladder],
    *,
    directory: Path | None,
    progress: bool | None,
) -> list[Outcome]:
    """One sweep, in which a candidate that several methods list is trained once."""
    numbers: dict[Candidate, int] = {}
    numbered = [[[numbers.setdefault(c, len(numbers)) for c in row] for row in m] for m in ladders]
    search = _NestedSearch(list(map(np.array, numbered)), len(design.partitions))
    candidates, training, is_mlp = list(numbers), protocol.training, protocol.network.kind == "mlp"
    # Named by its contents, so that a change to one kind of noise leaves the others' results valid.
    name = storage.digest(repr(list(map(str, candidates))), *jax.tree.leaves(candidates))
    result = sweep(
        functools.partial(_build, protocol.network, design),
        Grid(candidates, {"setting": list(range(len(candidates)))}),
        design.source.x,
        design.source.y,
        optimizer=functools.partial(_optimizer, training),
        epochs=training.epochs,
        batch_size=training.batch_size,
        key=protocol.seed,
        folds=[split for p in design.partitions for split in (*p.inner, (p.train, p.test))],
        standardize=protocol.data.standardize,
        loss=_brier if training.loss == "brier" else training.loss,
        metrics={"accuracy": losses.accuracy} if training.loss == "brier" else None,
        select=protocol.search.select,
        maximize=protocol.search.select == "accuracy",
        search=search,
        keep_models=is_mlp,
        directory=directory and directory / name[:12],
        progress=progress,
    )
    accuracy = result.metrics["accuracy"].values[:, 0]

    def outcome(chosen: np.ndarray) -> Outcome:
        state = result.state(chosen[0], fold=search.finals[0]) if is_mlp else {}
        labels = [str(candidates[index]) for index in chosen]
        return Outcome(
            accuracy[chosen, search.finals], labels, state.get("params.layers.0.weight.value")
        )

    return list(map(outcome, search.chosen))
