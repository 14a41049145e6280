"""What a sweep found."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from flax import nnx
from jax import Array

from whiteout_jax.aliases import Data, Setting
from whiteout_jax.data.storage import Arrays
from whiteout_jax.train import objectives
from whiteout_jax.tuning import statistics, trees
from whiteout_jax.tuning.fits import Fit, Fold
from whiteout_jax.tuning.grid_run import Replica
from whiteout_jax.tuning.grids import Grid, as_grid
from whiteout_jax.tuning.models import Models
from whiteout_jax.tuning.runner import Options
from whiteout_jax.tuning.scores import Scores
from whiteout_jax.tuning.search import Criterion
from whiteout_jax.tuning.training import initial_rngs
from whiteout_jax.tuning.trials import run_trials

_STRENGTH_ROWS = 256


class Replicate(NamedTuple):
    """What repeats a member alone: `fit(build(setting, rngs), x[train], y[train], key=key)`."""

    train: np.ndarray
    validation: np.ndarray
    rngs: nnx.Rngs
    key: Array


class SweepResult:
    """Scores on the validation rows, labelled by setting, seed and fold.

    They chose the winner, so the winner's score is optimistic. A fit that diverged or that a
    search left out scores NaN, and its setting cannot win.

    Attributes:
        grid: The settings.
        metric: The name of the metric in `scores`.
        maximize: Whether more of it is better.
        complete: False if the sweep had a `share`, and other jobs have not stored all of their fits
            yet. Those score NaN, and asking for a best setting is an error.

    Examples:
        >>> import optax, whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(32, 4))
        >>> y = (x[:, 0] > 0).astype(int)
        >>> result = wj.sweep(
        ...     lambda noise, rngs: wj.MLP((4, 2), noise=noise, rngs=rngs),
        ...     {"weak": wj.Whiteout(0.1), "strong": wj.Whiteout(100.0)}, x, y,
        ...     optimizer=optax.sgd(0.5), epochs=50, key=0, keep_models=True,
        ... )
        >>> result.scores.shape, result.best.sigma2, result.best_of("strong").sigma2
        ((2, 1, 4), 0.1, 100.0)
        >>> result.table()["arm"].tolist(), result.arms().index.tolist()
        (['weak', 'strong'], ['weak', 'strong'])
        >>> result.differences("weak").columns.tolist()
        ['difference', 'low', 'high', 'p']
        >>> rows = result.replicate(fold=1).validation
        >>> result.model(fold=1)(x[rows]).shape
        (8, 2)
        >>> result.state(0, fold=1)["params.layers.0.weight.value"].shape
        (2, 4)
    """

    def __init__(
        self,
        grid: Grid,
        scores: Scores,
        criterion: Criterion,
        replicas: Sequence[Replica],
        models: Models,
        complete: bool = True,
    ) -> None:
        self.complete = complete
        self._scores, self._criterion = scores, criterion
        self._replicas, self._models = replicas, models
        self.grid, self.metric, self.maximize = grid, criterion.metric, criterion.maximize

    def __repr__(self) -> str:
        if not self.complete:
            return f"SweepResult of {self.grid}, which is waiting for other jobs' fits"
        if self.grid.arms:
            return f"SweepResult of {self.grid}, each arm's best:\n{self.arms()}"
        return f"SweepResult of {self.grid}, best first:\n{self.table().head()}"

    # The builder and the settings often hold lambdas, which plain pickle refuses.
    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    @functools.cached_property
    def metrics(self) -> xr.Dataset:
        """Every metric, "train_loss" (without noise), and the flags "diverged" and "finished"."""
        return self._scores.dataset().drop_vars("predictions", errors="ignore")

    @functools.cached_property
    def curves(self) -> xr.Dataset:
        """The same along an "epoch" axis, at each point where the fits were measured."""
        return self._scores.dataset(by_epoch=True).drop_vars("predictions", errors="ignore")

    @property
    def scores(self) -> xr.DataArray:
        """The metric that picks the best, with the shape grid x seeds x folds."""
        return self.metrics[self.metric]

    @property
    def diverged(self) -> xr.DataArray:
        """Which fits ended with a weight or a loss that is not finite, shaped like `scores`."""
        return self.metrics["diverged"]

    @functools.cached_property
    def ranking(self) -> np.ndarray:
        """The grid positions of the settings that can win, best first."""
        return self._criterion.ranking(self._scores, np.arange(len(self.grid)))

    def _require_complete(self) -> None:
        if not self.complete:
            raise ValueError(
                "Other jobs have not stored all of their fits, so the best is not known yet. When "
                "they have ended, make the same call without `share`."
            )

    @property
    def best_index(self) -> int:
        """The best setting's position in the grid."""
        self._require_complete()
        if not len(self.ranking):
            raise FloatingPointError(
                "Every setting had a fit that diverged. Lower the learning rate or the noise, or "
                "standardise the inputs."
            )
        return int(self.ranking[0])

    @property
    def best(self) -> Setting:
        """The setting with the best mean score."""
        return self.grid[self.best_index]

    @property
    def best_score(self) -> float:
        """The best setting's mean score."""
        return float(self.table()["mean"].loc[self.best_index])

    def table(self) -> pd.DataFrame:
        """A row for each setting, best first, indexed by its position in the grid.

        "se" is the standard error over folds (and data sets), after averaging the seeds. With a
        single fold it is over the seeds, and with a single fit it is NaN. Where there are several
        of both, "se_seeds" is the error over seeds, after averaging the folds.

        Returns:
            The settings' labels, with the columns "mean", "se" and perhaps "se_seeds".
        """
        scores = self.scores.astype(float)
        mean, error = statistics.mean_and_error(statistics.repeats(scores))
        summary = {"mean": mean, "se": error}
        folds = [dim for dim in ("dataset", "fold") if scores.sizes.get(dim, 1) > 1]
        if folds and scores.sizes["seed"] > 1:
            by_seed = statistics.repeats(scores.mean(folds, skipna=False))
            summary["se_seeds"] = statistics.mean_and_error(by_seed)[1]
        frame = xr.Dataset(summary).to_dataframe(list(self.grid.dims)).reset_index()
        return frame.loc[[*self.ranking, *np.setdiff1d(frame.index, self.ranking)]]

    def arms(self) -> pd.DataFrame:
        """Each named arm's best row of `table()`, best first.

        Returns:
            Those rows, indexed by the arm's name. The column "setting" has their grid positions.
        """
        self._require_complete()
        if not self.grid.arms:
            raise ValueError('Name the arms in the sweep, as in {"dropout": grid, "own": grid}.')
        best = self.table().drop_duplicates("arm")
        return best.assign(setting=best.index).set_index("arm")

    def best_of(self, arm: str) -> Setting:
        """The best setting of a named arm.

        Args:
            arm: Its name in the dict of grids.

        Returns:
            The setting, as it is in that arm's grid.
        """
        return self.grid[self.arms()["setting"][arm]]

    def differences(self, arm: str | None = None, *, level: float = 0.05) -> pd.DataFrame:
        """The paired gain of one arm's best setting over that of each other arm.

        The pairs are those that "se" in `table()` is taken over. Folds share training rows, so
        their intervals are widened by Nadeau and Bengio's factor. The same scores chose each arm's
        best, which flatters an arm with many settings.

        Args:
            arm: By default, the best one.
            level: The chance that any interval misses, held across the arms by Holm's method.

        Returns:
            For each other arm: the "difference" (above zero favours `arm`), the "low" and "high"
            ends of its interval, and the adjusted "p".
        """
        best = self.arms()["setting"]
        arm = best.index[0] if arm is None else arm
        if arm not in best:
            raise ValueError(f"The sweep has no arm {arm!r}. It has {list(best.index)}.")
        repeats = statistics.repeats(self.scores.astype(float)).transpose("repeat", *self.grid.dims)
        of_best = repeats.values.reshape(len(repeats), -1)[:, best]
        merit = pd.DataFrame(of_best if self.maximize else -of_best, columns=best.index)
        overlap = 0.0
        if self.scores.sizes["fold"] > 1:
            folds = [self._fold(replica) for replica in range(len(self._replicas))]
            overlap = float(np.mean([len(fold.validation) / len(fold.train) for fold in folds]))
            overlap /= self.scores.sizes.get("dataset", 1)  # Data sets share no rows.
        gains = merit.drop(columns=arm).rsub(merit[arm], axis=0)
        return statistics.paired(gains, overlap, level)

    @functools.cached_property
    def best_within_one_se(self) -> Setting:
        """The strongest noise whose mean score is within one standard error of the best.

        Strength is the mean squared change that the noise makes to the untrained model's outputs.
        """
        table = self.table().loc[self.ranking]
        best = table.loc[self.best_index]
        margin = np.nan_to_num(best["se"]) + 1e-9
        close = table.index[(table["mean"] - best["mean"]).abs() <= margin]
        seed = self._replicas[0].seed
        key, rows = self._models.key(seed), self._fold(0).load().validation
        assert rows is not None

        def strength(setting: Setting, _: Array, x: Data) -> Array:
            noisy = self._models.untrained(Fit(setting, seed), key).model
            plain = objectives.evaluation_copy(noisy)
            noisy = nnx.clone(plain)
            noisy.set_attributes(deterministic=False, raise_if_not_found=False)
            changes = jax.tree.map(lambda a, b: jnp.mean((a - b) ** 2), noisy(x), plain(x))
            return jnp.stack(jax.tree.leaves(changes)).sum()

        x = trees.take(rows.x, slice(_STRENGTH_ROWS))
        candidates = [self.grid[index] for index in close]
        alone = Options(progress=False, alone=True)  # Other processes may not ask for this.
        strengths = run_trials(strength, as_grid(candidates), key, 1, x, alone)
        return candidates[int(np.argmax(strengths.values))]

    def _replica(self, seed: int, fold: int, dataset: int) -> int:
        return self._scores.layout.replica(dataset=dataset, seed=seed, fold=fold)

    def _fold(self, replica: int) -> Fold:
        fold = self._replicas[replica].fold
        assert fold is not None
        return fold

    def replicate(self, *, seed: int = 0, fold: int = 0, dataset: int = 0) -> Replicate:
        """The rows and keys that the settings of one seed and fold shared.

        Args:
            seed: Which seed.
            fold: Which fold.
            dataset: Which data set, if the sweep was `stacked`.

        Returns:
            The row numbers `train` and `validation`, `rngs` for `build` and `key` for `fit`.
        """
        replica = self._replica(seed, fold, dataset)
        rows, key = self._fold(replica), self._models.key(self._replicas[replica].seed)
        return Replicate(rows.train, rows.validation, initial_rngs(key), key)

    def predictions(self, *, seed: int = 0, fold: int = 0, dataset: int = 0) -> np.ndarray:
        """The outputs on one fold's validation rows. Needs `keep_predictions=True`.

        Args:
            seed: Which seed.
            fold: Which fold.
            dataset: Which data set, if the sweep was `stacked`.

        Returns:
            Settings x validation rows x outputs, with the rows in the order of `replicate`.
        """
        if "predictions" not in self._scores.arrays:
            raise ValueError("Run the sweep with keep_predictions=True.")
        replica = self._replica(seed, fold, dataset)
        rows = len(self._fold(replica).validation)
        return self._scores.arrays["predictions"][-1, :, replica, :rows]

    def state(self, index: int, *, seed: int = 0, fold: int = 0, dataset: int = 0) -> Arrays:
        """A fit's weights and optimizer state. Needs `keep_models=True`.

        Args:
            index: The setting's position in the grid.
            seed: Which seed.
            fold: Which fold.
            dataset: Which data set, if the sweep was `stacked`.

        Returns:
            NumPy arrays, by their paths in the training state.
        """
        return self._models.outcome(int(index), self._replica(seed, fold, dataset)).state()

    def model(
        self, index: int | None = None, *, seed: int = 0, fold: int = 0, dataset: int = 0
    ) -> nnx.Module:
        """A trained model in evaluation mode, which takes raw inputs. Needs `keep_models=True`.

        Args:
            index: The setting's position in the grid. By default, the best.
            seed: Which seed.
            fold: Which fold.
            dataset: Which data set, if the sweep was `stacked`.

        Returns:
            The model that `build` makes, with that fit's weights.
        """
        index = self.best_index if index is None else range(len(self.grid))[index]
        return self._models.model(index, self._replica(seed, fold, dataset))
