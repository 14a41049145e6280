"""Tunes, refits and scores an experiment's methods, by handing them to the nested selection."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from whiteout_jax.nn.convnets import CifarNet, MnistNet
from whiteout_jax.nn.mlp import MLP, fan_in_normal
from whiteout_jax.noise import sampling
from whiteout_jax.noise.base import Noise
from whiteout_jax.study import nested, networks
from whiteout_jax.study.ensemble import HeldOut
from whiteout_jax.study.experiment.methods import SearchSpace, describe
from whiteout_jax.study.experiment.partitions import Design
from whiteout_jax.study.experiment.result import Outcome
from whiteout_jax.study.experiment.schema import Network, Protocol, Training
from whiteout_jax.study.methods import with_weight_decay
from whiteout_jax.study.model import Member
from whiteout_jax.study.nested import Best, Candidate, Data, Fitted, Job, Selection
from whiteout_jax.study.own_methods import SklearnEstimator
from whiteout_jax.study.preprocessing import Encoding
from whiteout_jax.study.rivals import Estimator, Linear
from whiteout_jax.train import losses
from whiteout_jax.train.batches import Rows
from whiteout_jax.train.objectives import Supervised
from whiteout_jax.tuning import training as trainings
from whiteout_jax.tuning.fits import Fit, Fold
from whiteout_jax.tuning.runner import Options, Runner


class _FitSetting(TypedDict):
    """What differs between the fits of one protocol.

    Attributes:
        noise: The noise on the noisy layers, if any.
        decay: The weight decay, if any.
        steps: The length of a cosine schedule, which is shorter on an inner fold than in a refit.
    """

    noise: Noise | None
    decay: float | None
    steps: NotRequired[int]


def fit_networks(
    protocol: Protocol, design: Design, spaces: Sequence[SearchSpace], options: Options
) -> list[Outcome]:
    """The outcome of each method that regularises the protocol's network."""
    trainer = _NetworkTrainer(protocol, design, options)
    rules = [Best(space, protocol.search.select) for space in spaces]
    by_method = nested.select(trainer, rules, design.partitions)
    return [_outcome(selections, _input_weights(selections)) for selections in by_method]


def fit_linear(protocol: Protocol, design: Design, spaces: Sequence[SearchSpace]) -> list[Outcome]:
    """The outcome of each logistic regression. It is chosen by the loss that the networks use."""
    loss = HeldOut.error if protocol.training.loss == "brier" else HeldOut.cross_entropy
    trainer = Linear(_flat_data(design), _encoding_kind(protocol), loss)
    rules = [Best(space, protocol.search.select) for space in spaces]
    by_method = nested.select(trainer, rules, design.partitions)
    return [_outcome(selections, strength_name="penalty") for selections in by_method]


def fit_estimator(protocol: Protocol, design: Design, estimator: SklearnEstimator) -> Outcome:
    """The outcome of a scikit-learn classifier, which does any tuning itself."""
    trainer = Estimator(_flat_data(design), estimator, _encoding_kind(protocol))
    only_candidate = Best([[Candidate()]])
    (selections,) = nested.select(trainer, [only_candidate], design.partitions)
    return _outcome(selections)


def _outcome(
    selections: Sequence[Selection], weights: np.ndarray | None = None, strength_name: str = "decay"
) -> Outcome:
    accuracy, chosen = [], []
    for selection in selections:
        (winner,) = selection.picks
        (refit,) = selection.refits[winner]
        accuracy.append(refit.scores["accuracy"])
        chosen.append(describe(winner, strength_name))
    return Outcome(accuracy, chosen, weights)


def _input_weights(selections: Sequence[Selection]) -> np.ndarray | None:
    """The first layer's weights in the first refit, if they were kept."""
    (winner,) = selections[0].picks
    (refit,) = selections[0].refits[winner]
    if refit.member is None:
        return None
    weights, _bias = refit.member.layers[0]
    return weights


def _flat_data(design: Design) -> Data:
    """The rows as a table, in which an image has a column for each pixel and channel."""
    x, y = design.source.x, design.source.y
    return Data(x.reshape(len(y), -1), y, np.ones(len(y)), classes=int(y.max()) + 1)


def _encoding_kind(protocol: Protocol) -> str:
    return "unclipped" if protocol.data.standardize else "raw"  # The paper clips nothing.


@dataclasses.dataclass(frozen=True)
class _NetworkTrainer:
    """Trains the protocol's network with each candidate's noise or weight decay."""

    protocol: Protocol
    design: Design
    options: Options

    def __call__(self, jobs: Sequence[Job]) -> list[dict[Candidate, Fitted]]:
        keeps_weights = jobs[0].is_refit and self.protocol.network.kind == "mlp"
        outcomes = self._runner.run(
            self._fits(jobs),
            [self.protocol.training.epochs],
            keep="weights" if keeps_weights else None,
        )
        remaining = iter(outcomes)
        results = []
        for job in jobs:
            by_candidate = {}
            for candidate in job.candidates:
                outcome = next(remaining)
                scores = {name: float(value) for name, value in outcome.outputs().items()}
                member = None
                if keeps_weights and job is jobs[0]:  # The report plots only the first refit.
                    member = Member(self._encoding(job), networks.layers_of(outcome.weights))
                by_candidate[candidate] = Fitted(scores, member=member)
            results.append(by_candidate)
        return results

    @functools.cached_property
    def _data(self) -> Data:
        return _flat_data(self.design)

    @functools.cached_property
    def _runner(self) -> Runner:
        config = self.protocol.training
        uses_brier = config.loss == "brier"
        training = trainings.Training(
            functools.partial(_build, self.protocol.network, self._data),
            functools.partial(_optimizer, config),
            Supervised(_brier if uses_brier else losses.cross_entropy),
            batch_size=config.batch_size,
            # Cross-entropy brings the accuracy with it.
            metrics=(("accuracy", losses.accuracy),) if uses_brier else (),
        )
        return Runner(training, self.protocol.seed, self.options)

    def _fits(self, jobs: Sequence[Job]) -> list[Fit]:
        """A fit for each candidate of each job. Those of one job share their random draws."""
        x, y = self.design.source.x, self.design.source.y
        table = Rows(x, y, np.ones(len(y), np.float32), len(y))
        # The runner examines each distinct object once, so equal settings should be one object.
        setting_of = functools.cache(functools.partial(_fit_setting, self.protocol.training))
        fits = []
        for job in jobs:
            fold = Fold(table, job.train, job.validation, functools.partial(self._encoder, job))
            for candidate in job.candidates:
                fits.append(Fit(setting_of(candidate, len(job.train)), (0, 0, job.number), fold))
        return fits

    def _encoding(self, job: Job) -> Encoding:
        return self._data.encoding(_encoding_kind(self.protocol), job.train)

    def _encoder(self, job: Job, train: Rows) -> Callable[[Rows], Rows]:
        """Standardises rows with the statistics of the job's training rows, if the config asks."""
        encoding = self._encoding(job)

        def encode(rows: Rows) -> Rows:
            flat = encoding(rows.x.reshape(len(rows.x), -1))
            return rows._replace(x=flat.astype(np.float32).reshape(rows.x.shape))

        return encode


def _fit_setting(training: Training, candidate: Candidate, rows: int) -> _FitSetting:
    setting = _FitSetting(noise=candidate.noise, decay=candidate.decay)
    if training.schedule == "cosine":
        batch_size = training.batch_size or rows
        setting["steps"] = training.epochs * math.ceil(rows / batch_size)
    return setting


def _build(network: Network, data: Data, setting: _FitSetting, rngs: nnx.Rngs) -> nnx.Module:
    if network.kind == "mnist":
        return MnistNet(setting["noise"], rngs=rngs)
    if network.kind == "cifar10":
        return CifarNet(setting["noise"], rngs=rngs)

    def initialize(key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        if network.init_sd is None:
            return fan_in_normal(key, shape, dtype)
        return network.init_sd * sampling.normal(key, shape, dtype)

    return MLP(
        (data.x.shape[1], *network.hidden, data.classes),
        activation=getattr(jax.nn, network.activation),
        noise=dict.fromkeys(network.noisy_layers, setting["noise"]),
        kernel_init=initialize,
        rngs=rngs,
    )


def _optimizer(training: Training, setting: _FitSetting) -> optax.GradientTransformation:
    rate: optax.ScalarOrSchedule = training.learning_rate
    if training.schedule == "cosine":
        rate = optax.cosine_decay_schedule(training.learning_rate, setting["steps"])
    if training.optimizer == "sgd":
        optimizer = optax.sgd(rate, training.momentum)
    else:
        optimizer = optax.adam(rate)
    if setting["decay"] is None:
        return optimizer
    return with_weight_decay(optimizer, setting["decay"])


def _brier(outputs: Array, y: Array) -> Array:
    """The paper's loss |f - y|², where f is the softmax of the outputs and y is one-hot."""
    probabilities = jax.nn.softmax(losses.classes_first(outputs, y), axis=0)
    return jnp.square(probabilities - losses.class_shares(outputs, y)).sum(axis=0)
