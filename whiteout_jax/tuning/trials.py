"""Any pure function, mapped over settings and seeds."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import Array
from jax.tree_util import KeyPath

from whiteout_jax.aliases import PyTree
from whiteout_jax.data import storage
from whiteout_jax.data.storage import Arrays
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.train.batches import require_count
from whiteout_jax.train.loop import Member
from whiteout_jax.tuning import trees
from whiteout_jax.tuning.fits import Fold, Parts
from whiteout_jax.tuning.grid_run import Callback, GridRun, Replica
from whiteout_jax.tuning.grids import as_grid
from whiteout_jax.tuning.runner import Options, Runner
from whiteout_jax.tuning.scores import Layout
from whiteout_jax.tuning.trial import Lengths, Run, Sketch


class _Function:
    """A trial with no rows, no state and no epochs."""

    pure, parallel, required = False, True, set[str]()

    def __init__(self, function: Callable[..., PyTree], data: PyTree) -> None:
        self._function = function
        self.shared = () if data is None else (jax.device_put(data),)
        self.template: PyTree = None

    def key(self, root: Array, seed: Array) -> Array:
        return jax.random.fold_in(root, seed[0])

    def sample(self, parts: Parts) -> Parts:
        return parts

    def summary(self, member: Member, shared: tuple[PyTree, ...]) -> PyTree:
        return self._function(member.setting, member.key, *shared)

    def sketch(self, member: Member, shared: tuple[PyTree, ...]) -> tuple[Sketch, PyTree]:
        out = self.summary(member, shared)
        sketch = Sketch.of(out)
        if (
            self.template is not None
            and (known := jax.tree.structure(self.template)) != sketch.tree
        ):
            raise ValueError(f"The trial returns both {known} and {sketch.tree}.")
        self.template = sketch.template
        return sketch, out

    def lengths(self, folds: Sequence[Fold], paddable: bool) -> list[Lengths]:
        return []

    def start(self, run: Run, weights: None) -> None:
        return None

    def advance(self, run: Run, state: None, first: int, last: int) -> None:
        return None

    def measure(self, run: Run, state: None) -> Arrays:
        return trees.named_arrays(run(self._call, None, self.shared))

    def _call(self, member: Member, _: None, shared: tuple[PyTree, ...]) -> PyTree:
        return self.summary(member, shared)


def map_trials(
    trial: Callable[..., Any],
    grid: Any,
    *,
    key: Array | int,
    seeds: int = 1,
    data: PyTree = None,
    callback: Callback | None = None,
    directory: str | Path | None = None,
    chunk_size: int | None = None,
    memory_limit: int | None = None,
    progress: bool | None = None,
) -> Any:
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
        chunk_size: Trials side by side on a device. By default it follows from their memory.
        memory_limit: The bytes that a device may use. By default, 80% of what is free.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        The trial's pytree, with each leaf an `xarray.DataArray` over the grid's axes and "seed".

    Examples:
        >>> import whiteout_jax as wj
        >>> def trial(setting, key):
        ...     return {"draw": setting["scale"] * jax.random.normal(key)}
        >>> wj.map_trials(trial, wj.grid(dict, scale=[1.0, 2.0]), seeds=3, key=0)["draw"].dims
        ('scale', 'seed')
    """
    require_count("seeds", seeds)
    function, grid, key = _Function(trial, data), as_grid(grid), as_key(key)
    runner = Runner(function, key, Options(directory, chunk_size, memory_limit, progress))
    replicas = [Replica((seed,), None) for seed in range(seeds)]
    layout = Layout(grid.dims, grid.coords, {"seed": list(range(seeds))}, stops=[0])
    trials = GridRun(runner, grid, replicas, layout, callback)

    def question() -> dict[str, str]:
        return {
            "data": storage.digest(*jax.tree.leaves(data)),
            "keys": storage.digest(jax.random.key_data(key), str(key.dtype)),
        }

    trials.claim(question, "trial code")
    trials.run(range(len(grid)))

    def labelled(path: KeyPath, _: jax.ShapeDtypeStruct) -> Any:
        name = trees.leaf_name(path)
        return trials.scores.label(trials.scores.arrays[name], name)

    return jax.tree.map_with_path(labelled, function.template)
