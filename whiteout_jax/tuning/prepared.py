"""A sweep that keeps what it traced and compiled, for many calls."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data, Setting
from whiteout_jax.train.captured import captured
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.objectives import Objective, Supervised
from whiteout_jax.tuning.folds import Folds
from whiteout_jax.tuning.grid_run import Callback
from whiteout_jax.tuning.grids import Grid
from whiteout_jax.tuning.plans import CodeChanged, Plan, Plans
from whiteout_jax.tuning.result import SweepResult
from whiteout_jax.tuning.search import Search
from whiteout_jax.tuning.sweep_run import Code, Request, SweepRun
from whiteout_jax.tuning.training import Build, Optimizer


class PreparedSweep:
    """What `prepare_sweep` returns. Calling it runs a sweep."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._plans: dict[Hashable, Plans] = {}  # By the kind of data that they were made for.
        self._variables: list[object] = []  # What the code could read when it was last traced.
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Callable[[Code], "PreparedSweep"], tuple[Code]]:
        return PreparedSweep, (self._code,)  # Traces belong to their process.

    def __call__(
        self,
        grid: Grid | Setting,
        x: Data,
        y: Data = None,
        *,
        epochs: int,
        key: Array | int,
        folds: Folds | None = None,
        groups: ArrayLike | None = None,
        validation: Data = None,
        seeds: int = 1,
        sample_weight: Data = None,
        standardize: bool = False,
        stacked: bool = False,
        curve_points: int = 1,
        callback: Callback | None = None,
        keep_models: bool = False,
        progress: bool | None = None,
        directory: str | Path | None = None,
        share: tuple[int, int] | None = None,
    ) -> SweepResult:
        """Takes the arguments of `sweep` that `prepare_sweep` did not, and returns its result."""
        if isinstance(folds, Iterator):  # The call may have to start over.
            folds = list(folds)
        request = Request.picked_from(locals())
        with self._lock:
            if self._read_variables() != self._variables:
                self._plans.clear()
            try:
                return self._run(request)
            except CodeChanged:  # In a way that no variable shows, as through the environment.
                self._plans.clear()
            return self._run(request)

    def _run(self, request: Request) -> SweepResult:
        run = SweepRun(self._code, request, self._plans)
        self._variables = self._read_variables()
        result = run.run()
        self._allow_for_side_effects()
        return result

    def _all_plans(self) -> list[Plan]:
        return [plan for plans in self._plans.values() for plan in plans.by_structure.values()]

    def _read_variables(self) -> list[object]:
        # A setting's structure may hold code too, such as a function or a class of noise.
        return captured(self._code, *(plan.structure for plan in self._all_plans()))

    def _allow_for_side_effects(self) -> None:
        """Tracing or a callback may write to a variable that changes nothing, such as a counter."""
        if self._read_variables() == self._variables:
            return
        if any(plan.has_changed() for plan in self._all_plans()):
            self._plans.clear()
        self._variables = self._read_variables()


def prepare_sweep(
    build: Build,
    *,
    optimizer: Optimizer,
    batch_size: int | None = None,
    loss: str | Loss | None = None,
    objective: Objective | type[Supervised] | None = None,
    trainable: nnx.filterlib.Filter = nnx.Param,
    patience: int | None = None,
    metrics: Mapping[str, Loss] | None = None,
    select: str | None = None,
    maximize: bool | None = None,
    search: Search | None = None,
    keep_predictions: bool = False,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
) -> PreparedSweep:
    """A `sweep` that traces on its first call, and on later calls only trains.

    A later call may bring other values in the grid, another key, other data of the same shapes and
    another number of epochs. Any other change is noticed and traced again: another kind of
    setting, other shapes, JAX's settings, or a new value of a variable that your functions read.
    What they read from a file, the environment, the clock or a random generator is not watched.
    The manual has the whole list.

    Args:
        build: Makes a model, as `build(setting, rngs)`.
        optimizer: An optax optimizer, or a function from the setting to one.
        batch_size: As for `sweep`.
        loss: As for `sweep`.
        objective: As for `sweep`.
        trainable: As for `sweep`.
        patience: As for `sweep`.
        metrics: As for `sweep`.
        select: As for `sweep`.
        maximize: As for `sweep`.
        search: As for `sweep`.
        keep_predictions: As for `sweep`.
        chunk_size: As for `sweep`.
        memory_limit: As for `sweep`.

    Returns:
        A function that takes the other arguments of `sweep`, and returns what `sweep` would:
        `run(grid, x, y, epochs=, key=, ...)`.

    Examples:
        >>> import numpy as np, optax, whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(32, 4))
        >>> y = (x[:, 0] > 0).astype(int)
        >>> def build(noise, rngs):
        ...     return wj.MLP((4, 2), noise=noise, rngs=rngs)
        >>> run = wj.prepare_sweep(build, optimizer=optax.sgd(0.5))
        >>> for values in ([0.1, 100.0], [300.0, 0.2]):
        ...     print(run(wj.grid(wj.Whiteout, sigma2=values), x, y, epochs=50, key=0).best.sigma2)
        0.1
        0.2
    """
    return PreparedSweep(Code.picked_from(locals()))
