"""Builds a sweep's models again, as they were when they were scored."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.data import storage
from whiteout_jax.data.scaling import Scaler
from whiteout_jax.programs.traces import program_digest
from whiteout_jax.train import objectives
from whiteout_jax.train.batches import Batch, Rows
from whiteout_jax.train.loop import Member
from whiteout_jax.train.modes import end_training
from whiteout_jax.train.step import Learner, TrainState
from whiteout_jax.tuning import closures, trees
from whiteout_jax.tuning.fits import Fit, Outcome
from whiteout_jax.tuning.training import Training


class Standardized(nnx.Module):
    """A model that was trained on standardised inputs, taking raw ones."""

    def __init__(self, scaler: Scaler, model: nnx.Module) -> None:
        self.centre, self.gain = scaler
        self.model = cast(Callable[[ArrayLike], Array], model)

    def __call__(self, x: ArrayLike) -> Array:
        if isinstance(x, jax.Array) or isinstance(self.centre, jax.Array):
            return self.model(jnp.where(jnp.isnan(x), 0, (x - self.centre) * self.gain))
        # In float64, as in training: float32 would round away the spread of 1e9 + x.
        return self.model(Scaler(self.centre, self.gain)(np.asarray(x)).astype(np.float32))


class Models:
    """The builder of a sweep, and the outcomes whose weights were kept.

    `rows` show the shape of the inputs, which a Linen model or a pair is built from.
    """

    def __init__(
        self,
        training: Training,
        key: Array,
        outcomes: Mapping[tuple[int, int], Outcome],
        rows: Rows | None = None,
    ) -> None:
        self._training = Training(
            closures.snapshot(training.build),
            optax.identity(),
            training.objective,
            batch_size=training.batch_size,
            trainable=training.trainable,
            shared=training.shared,
        )
        self._rows = rows
        self._root, self._versions = key, storage.versions("jax", "flax")
        self._outcomes = {}
        for place, outcome in outcomes.items():
            if outcome.kept():
                fit = dataclasses.replace(outcome.fit, earlier=None)  # Lets earlier states go.
                self._outcomes[place] = dataclasses.replace(outcome, fit=fit)
        # A snapshot cannot follow every object, so one model of each structure is fingerprinted.
        examples = {id(outcome.template): outcome for outcome in self._outcomes.values()}
        self._as_scored = [(outcome, self._digest(outcome)) for outcome in examples.values()]

    def key(self, seed: tuple[int, ...]) -> Array:
        """The key of the fits that have this seed."""
        return self._training.key(self._root, np.array(seed, np.uint32))  # type: ignore[arg-type]

    def untrained(self, fit: Fit, key: Array) -> Learner:
        return self._training.learner(Member(fit.setting, key, self._rows))

    def outcome(self, setting: int, replica: int) -> Outcome:
        if (setting, replica) not in self._outcomes:
            raise ValueError(
                "That model was not kept. Pass keep_models=True, and on several hosts a shared "
                "directory; a search keeps only the settings that it finished."
            )
        return self._outcomes[setting, replica]

    def model(self, setting: int, replica: int) -> nnx.Module:
        """A kept model in evaluation mode, behind its fold's standardisation if there was one."""
        outcome = self.outcome(setting, replica)
        self._require_unchanged(outcome)
        fit, state = outcome.fit, trees.fill(outcome.template, outcome.state())
        model = self.untrained(fit, self.key(fit.seed)).model_at(jax.device_put(state))
        if fit.fold and fit.fold.preprocess:
            model = Standardized(Scaler.fit(fit.fold.table.x[fit.fold.train]), model)
        end_training(model)
        return model

    def _digest(self, outcome: Outcome) -> str:
        fit, objective = outcome.fit, self._training.objective
        assert fit.fold
        rows = fit.fold.load().validation
        assert rows

        def loss(state: TrainState, batch: Batch, key: Array) -> Array:
            model = self.untrained(fit, key).model_at(state)
            return objective(objectives.evaluation_copy(model), batch, key)

        return program_digest(loss, outcome.template, rows.whole(), self._root)

    def _require_unchanged(self, outcome: Outcome) -> None:
        if self._versions != storage.versions("jax", "flax"):  # Unpickled: no digest would match.
            return
        for example, digest in self._as_scored:
            if example.template is outcome.template and self._digest(example) != digest:
                raise ValueError(
                    "The model that `build` makes has changed since the sweep, so the weights no "
                    "longer give their scores. Undo the change, or read them with `state()`."
                )
