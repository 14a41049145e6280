"""What a sweep found."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from flax import nnx
from jax import Array

from whiteout_jax.data.scaling import Scaler
from whiteout_jax.train import objectives
from whiteout_jax.train.loop import Member
from whiteout_jax.tuning import engine as engines
from whiteout_jax.tuning import trees
from whiteout_jax.tuning.replicas import standardized
from whiteout_jax.tuning.search import Criterion
from whiteout_jax.tuning.store import Arrays
from whiteout_jax.tuning.training import Training, initial_rngs
from whiteout_jax.tuning.trials import map_trials

_STRENGTH_ROWS = 256


class Replicate(NamedTuple):
    """What repeats a member alone: `fit(build(setting, rngs), x[train], y[train], key=key)`."""

    train: np.ndarray
    validation: np.ndarray
    rngs: nnx.Rngs
    key: Array


class Standardized(nnx.Module):
    """A model that was trained on standardised inputs, taking raw ones."""

    def __init__(self, scaler: Scaler, model: nnx.Module) -> None:
        self.centre, self.gain = map(jnp.asarray, scaler)
        self.model: Any = model

    def __call__(self, x: Array) -> Array:
        return self.model(jnp.where(jnp.isnan(x), 0, (x - self.centre) * self.gain))


class SweepResult:
    """Scores on the validation rows, labelled by setting, seed and fold.

    They chose the winner, so the winner's score is optimistic. A fit that diverged or that a
    search left out scores NaN, and its setting cannot win.

    Attributes:
        grid: The settings.
        metric: The name of the metric in `scores`.
        maximize: Whether more of it is better.
    """

    def __init__(self, engine: engines.Engine, training: Training, criterion: Criterion) -> None:
        self._engine, self._training, self._criterion = engine, training, criterion
        self.grid, self.metric, self.maximize = engine.grid, criterion.metric, criterion.maximize

    def __repr__(self) -> str:
        return f"SweepResult of {self.grid}, best first:\n{self.table().head()}"

    @functools.cached_property
    def metrics(self) -> xr.Dataset:
        """Every metric, and the flags "diverged" and "finished"."""
        return self._engine.outputs.dataset().drop_vars("predictions", errors="ignore")

    @functools.cached_property
    def curves(self) -> xr.Dataset:
        """The same along an "epoch" axis, at each point where the fits were measured."""
        return self._engine.outputs.dataset(staged=True).drop_vars("predictions", errors="ignore")

    @property
    def scores(self) -> xr.DataArray:
        return self.metrics[self.metric]

    @property
    def diverged(self) -> xr.DataArray:
        return self.metrics["diverged"]

    @functools.cached_property
    def ranking(self) -> np.ndarray:
        """The grid positions of the settings that can win, best first."""
        return self._criterion.ranking(self._engine)

    @property
    def best_index(self) -> int:
        if not len(self.ranking):
            raise FloatingPointError(
                "Every setting had a fit that diverged. Lower the learning rate or the noise, or "
                "standardise the inputs."
            )
        return int(self.ranking[0])

    @property
    def best(self) -> Any:
        """The setting with the best mean score."""
        return self.grid[self.best_index]

    @property
    def best_score(self) -> float:
        return float(self.table()["mean"].loc[self.best_index])

    def table(self) -> pd.DataFrame:
        """A row for each setting, best first, indexed by its position in the grid.

        "se" is the standard error over folds (and data sets), after averaging the seeds.
        """
        over = [dim for dim in self._engine.replicas.dims if dim != "seed"]
        by_fold = self.scores.astype(float).mean("seed", skipna=False)
        count = by_fold.size // len(self.grid)
        spread = by_fold.std(over, ddof=int(count > 1), skipna=False)
        summary = {"mean": by_fold.mean(over, skipna=False), "se": spread / np.sqrt(count)}
        frame = xr.Dataset(summary).to_dataframe(list(self.grid.dims)).reset_index()
        return frame.loc[[*self.ranking, *np.setdiff1d(frame.index, self.ranking)]]

    @functools.cached_property
    def best_within_one_se(self) -> Any:
        """The strongest noise whose mean score is within one standard error of the best.

        Strength is the mean squared change that the noise makes to the untrained model's outputs.
        """
        table = self.table().loc[self.ranking]
        best = table.loc[self.best_index]
        close = table.index[(table["mean"] - best["mean"]).abs() <= best["se"] + 1e-9]
        key = self._engine.replicas.keys[0]
        rows = self._training.load(0, "validation")
        assert rows is not None

        def strength(setting: Any, _: Array, x: Any) -> Any:
            plain = objectives.evaluation_copy(self._training.build(setting, initial_rngs(key)))
            noisy = nnx.clone(plain)
            noisy.set_attributes(deterministic=False, raise_if_not_found=False)
            changes = jax.tree.map(lambda a, b: jnp.mean((a - b) ** 2), noisy(x), plain(x))
            return sum(jax.tree.leaves(changes))

        x = jax.tree.map(lambda a: a[:_STRENGTH_ROWS], rows.x)
        candidates = [self.grid[index] for index in close]
        strengths = map_trials(strength, candidates, key=key, data=x, progress=False)
        return candidates[int(np.argmax(strengths.values))]

    def _replica(self, seed: int, fold: int, dataset: int) -> int:
        dims, place = self._engine.replicas.dims, {"dataset": dataset, "seed": seed, "fold": fold}
        for name, index in place.items():
            if index not in dims.get(name, [0]):
                raise IndexError(f"The sweep has no {name} {index}.")
        return int(np.ravel_multi_index([place[n] for n in dims], list(map(len, dims.values()))))

    def replicate(self, *, seed: int = 0, fold: int = 0, dataset: int = 0) -> Replicate:
        """The rows and keys that the settings of one seed and fold shared."""
        replica = self._replica(seed, fold, dataset)
        rows, key = self._training.folds[replica], self._engine.replicas.keys[replica]
        return Replicate(rows.train, rows.validation, initial_rngs(key), key)

    def predictions(self, *, seed: int = 0, fold: int = 0, dataset: int = 0) -> np.ndarray:
        """Settings x validation rows x outputs. Needs `keep_predictions=True`."""
        if "predictions" not in self._engine.outputs.arrays:
            raise ValueError("Run the sweep with keep_predictions=True.")
        replica = self._replica(seed, fold, dataset)
        rows = len(self._training.folds[replica].validation)
        return self._engine.outputs.arrays["predictions"][-1, :, replica, :rows]

    def state(self, index: int, *, seed: int = 0, fold: int = 0, dataset: int = 0) -> Arrays:
        """A kept fit's weights and optimizer state, as NumPy arrays by their paths."""
        fit = (int(index), self._replica(seed, fold, dataset))
        if (arrays := self._engine.store.state(fit, self._training.stops[-1])) is None:
            raise ValueError(
                "That model was not kept. Pass keep_models=True, and on several hosts a shared "
                "directory; a search keeps only the settings that it finished."
            )
        return arrays

    def model(
        self, index: int | None = None, *, seed: int = 0, fold: int = 0, dataset: int = 0
    ) -> Any:
        """A trained model in evaluation mode, which takes raw inputs. Needs `keep_models=True`.

        Args:
            index: The setting's position in the grid. By default, the best.
            seed: Which seed.
            fold: Which fold.
            dataset: Which data set.
        """
        index = self.best_index if index is None else range(len(self.grid))[index]
        replica, training = self._replica(seed, fold, dataset), self._training
        arrays = self.state(index, seed=seed, fold=fold, dataset=dataset)
        learner = training.learner(
            Member(self.grid[index], self._engine.replicas.keys[replica], None)
        )
        state = trees.fill(jax.eval_shape(learner.start), arrays)
        model = learner.model_at(jax.device_put(state))
        if training.preprocess is standardized:
            model = Standardized(Scaler.fit(training.folds[replica].rows("train").x), model)
        model.eval()
        return model
