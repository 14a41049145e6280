"""Any pure function, mapped over settings and seeds."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

import jax
import xarray as xr
from jax import Array
from jax.tree_util import KeyPath

from whiteout_jax.aliases import PyTree, Setting
from whiteout_jax.data import storage
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.train.batches import require_count
from whiteout_jax.train.loop import Member
from whiteout_jax.tuning import trees
from whiteout_jax.tuning.fits import Fold, Parts
from whiteout_jax.tuning.grid_run import Callback, GridRun, Replica, Unfinished
from whiteout_jax.tuning.grids import Grid, as_grid
from whiteout_jax.tuning.runner import Options, Runner
from whiteout_jax.tuning.scores import Layout
from whiteout_jax.tuning.trial import NO_ROWS, Inspection, Lengths, Run, Traits, shapes_of


class _Function:
    """A `Trial` with no rows, no state and no epochs."""

    pure = False
    parallel = True

    def __init__(self, function: Callable[..., PyTree], data: PyTree) -> None:
        self._function = function
        self.shared = () if data is None else (jax.device_put(data),)
        self.required: set[str] = set()

    def key(self, root: Array, seed: Array) -> Array:
        return jax.random.fold_in(root, seed[0])

    def sample(self, parts: Parts) -> Parts:
        return parts

    def summary(self, member: Member, shared: tuple[PyTree, ...]) -> PyTree:
        return self._function(member.setting, member.key, *shared)

    def inspect(self, member: Member, shared: tuple[PyTree, ...]) -> Inspection:
        output = self.summary(member, shared)
        return Inspection(Traits(*shapes_of(output), traced_lengths=(NO_ROWS,)), output)

    def lengths(self, folds: Sequence[Fold], paddable: bool) -> Mapping[Hashable, Lengths]:
        return {}

    def start(self, run: Run, weights: None) -> None:
        return None

    def advance(self, run: Run, state: None, first: int, last: int) -> None:
        return None

    def measure(self, run: Run, state: None) -> PyTree:
        return run(self._call, None, self.shared)

    def _call(self, member: Member, _: None, shared: tuple[PyTree, ...]) -> PyTree:
        return self.summary(member, shared)


def map_trials(
    trial: Callable[..., PyTree],
    grid: Grid | Setting,
    *,
    key: Array | int,
    seeds: int = 1,
    data: PyTree = None,
    callback: Callback | None = None,
    directory: str | Path | None = None,
    share: tuple[int, int] | None = None,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
    progress: bool | None = None,
) -> PyTree:
    """Runs `trial(setting, key)` for every setting and seed, on every core and device.

    The settings of one seed share the key `jax.random.fold_in(key, seed)`. That pairs the
    comparison between them, and their random numbers are drawn once.

    Args:
        trial: A pure function that returns a pytree of arrays.
        grid: From `grid` or `random_grid`, a list of settings, or a dict of those by name.
        key: The source of the seeds' keys.
        seeds: How many times each setting is run.
        data: Arrays to pass as a third argument. Large ones compile faster than in a closure.
        callback: Called as `callback(labels, outputs)` as each trial ends, with its single numbers.
        directory: Stores finished trials. A later call runs only those that are not there.
        share: `(i, n)` makes this call the i-th of n independent jobs, counted from 0. It runs
            only its own part of the trials, and needs a `directory` that all the jobs use.
        chunk_size: The most trials side by side on a device. By default it follows from the
            memory that the compiled program needs.
        memory_limit: The bytes that a device may use. By default, 80% of what is free.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        The trial's pytree, with each leaf an `xarray.DataArray` of the shape grid x seeds x the
        leaf's own shape. With `share`, a trial that another job has not stored yet is NaN.

    Examples:
        >>> import whiteout_jax as wj
        >>> def trial(setting, key):
        ...     return {"draw": setting["scale"] * jax.random.normal(key)}
        >>> wj.map_trials(trial, wj.grid(dict, scale=[1.0, 2.0]), seeds=3, key=0)["draw"].dims
        ('scale', 'seed')
    """
    require_count("seeds", seeds)
    options = Options(directory, chunk_size, memory_limit, progress, share)
    return run_trials(trial, as_grid(grid), as_key(key), seeds, data, options, callback)


def run_trials(
    trial: Callable[..., PyTree],
    grid: Grid,
    key: Array,
    seeds: int,
    data: PyTree,
    options: Options,
    callback: Callback | None = None,
) -> PyTree:
    """`map_trials`, with any of the runner's options."""
    runner = Runner(_Function(trial, data), key, options)
    replicas = [Replica((seed,), None) for seed in range(seeds)]
    layout = Layout(grid.dims, grid.coords, {"seed": list(range(seeds))}, stops=[0])
    trials = GridRun(runner, grid, replicas, layout, callback)

    trials.plan()
    first, *others = (plan.traits for plan in runner.planner.first_fits)
    for traits in others:
        if traits.tree != first.tree:
            raise ValueError(f"The trial returns both {first.tree} and {traits.tree}.")

    def inputs() -> dict[str, str]:
        return {
            "data": storage.digest(*jax.tree.leaves(data)),
            "keys": storage.digest(jax.random.key_data(key), str(key.dtype)),
        }

    trials.claim(inputs, "trial code")
    with contextlib.suppress(Unfinished):
        trials.run(range(len(grid)))
    scores = trials.scores

    def labelled(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> xr.DataArray:
        name = trees.leaf_name(path)
        if name not in scores.arrays:  # No job has stored a trial yet.
            scores.add_output(name, leaf.shape)
        values = scores.label(scores.arrays[name], name)
        # Integers have no NaN, and would pass for results.
        return values if scores.done.all() else values.where(scores.label(scores.done, name))

    return jax.tree.map_with_path(labelled, first.template)
