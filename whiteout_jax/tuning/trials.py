"""Any pure function, mapped over settings and seeds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from whiteout_jax.data import storage
from whiteout_jax.nn.taps import traced_leaves
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.train.batches import require_count
from whiteout_jax.train.loop import Member, Run
from whiteout_jax.train.programs import Outline
from whiteout_jax.tuning import engine as engines
from whiteout_jax.tuning import trees
from whiteout_jax.tuning.grids import as_grid
from whiteout_jax.tuning.store import Arrays


class _Function:
    """A trial with a single stage and no state."""

    stops, token = (0,), None

    def __init__(self, function: Callable[..., Any], data: Any) -> None:
        self._function = function
        self._data = () if data is None else (jax.device_put(data),)
        self.out_structure: Any = None

    def _call(self, member: Member, _: None, *data: Any) -> Any:
        out = self._function(member.setting, member.key, *data)
        structure = jax.tree.structure(out)
        if self.out_structure is not None and self.out_structure != structure:
            raise ValueError(f"The trial returns both {self.out_structure} and {structure}.")
        self.out_structure = structure
        return out

    def _traceable(self, member: Member) -> tuple[Any, ...]:
        numbers, rebuild = traced_leaves(member)
        return (
            (lambda leaves, *data: self._call(rebuild(leaves), None, *data)),
            numbers,
            *self._data,
        )

    def outline(self, member: Member) -> Outline:
        function, *args = self._traceable(member)
        return Outline.of(jax.make_jaxpr(function)(*args))

    def describe(self, member: Member) -> str:
        return trees.program_text(*self._traceable(member))

    def start(self, run: Run) -> None:
        return None

    def advance(self, run: Run, state: None, replica: int, first: int, last: int) -> None:
        return None

    def measure(self, run: Run, state: None) -> Arrays:
        return trees.named_arrays(run(self._call, None, *self._data))


def map_trials(
    trial: Callable[..., Any],
    grid: Any,
    *,
    key: Array | int,
    seeds: int = 1,
    data: Any = None,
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
        grid: From `grid` or `random_grid`, or a list of settings.
        key: The source of the seeds' keys.
        seeds: How many times each setting is run.
        data: Arrays to pass as a third argument. Large ones compile faster than in a closure.
        directory: Stores finished chunks. The same call carries on from them.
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
    function = _Function(trial, data)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(as_key(key), np.arange(seeds))
    dims = {"seed": list(range(seeds))}
    replicas = engines.Replicas(dims, keys, np.zeros(seeds, int), lambda replica, part: None)
    options = engines.Options(directory, chunk_size, memory_limit, progress)
    engine = engines.Engine(function, as_grid(grid), replicas, options)
    with engine.open(lambda: {"data": storage.digest(*jax.tree.leaves(data))}, "trial code"):
        engine.run()
    if function.out_structure is None:  # This process ran nothing.
        function.outline(engine.member(engine.grid.stacks[0]))

    def labelled(path: Any, _: int) -> Any:
        name = trees.leaf_name(path)
        return engine.outputs.label(engine.outputs.arrays[name][0], name)

    structure = function.out_structure
    return jax.tree.map_with_path(labelled, structure.unflatten(range(structure.num_leaves)))
