"""How a function of one fit is mapped over a chunk of fits, and how fits are cut into chunks.

A chunk is rows x width. The fits of a row share their data and their key, so under
`vmap` they share their random draws and their first matrix product. Rows spread over devices.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from whiteout_jax.aliases import PyTree
from whiteout_jax.nn.hook import SWEEP_AXIS
from whiteout_jax.train.loop import PerFit

ArrayFunction = Callable[..., PyTree]  # Takes and returns pytrees of arrays.


class Shape(NamedTuple):
    """The shape of a chunk on each device."""

    rows: int
    width: int

    @property
    def fits(self) -> int:
        return self.rows * self.width


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (SWEEP_AXIS,), axis_types=(AxisType.Auto,))


def _map(function: ArrayFunction, mapped: tuple[bool, ...], size: int) -> ArrayFunction:
    """`vmap`, except that a single member runs as it is, with no axis to slow it."""
    if size > 1:
        axes = tuple(0 if is_mapped else None for is_mapped in mapped)
        return jax.vmap(function, axes, axis_size=size)

    def single(*args: PyTree) -> PyTree:
        picked = []
        for arg, is_mapped in zip(args, mapped, strict=True):
            picked.append(jax.tree.map(lambda array: array[0], arg) if is_mapped else arg)
        return jax.tree.map(lambda array: array[None], function(*picked))

    return single


def lift(
    function: ArrayFunction, varies: Sequence[bool], shape: Shape, devices: Sequence[jax.Device]
) -> ArrayFunction:
    """Turns `function(numbers, root, seed, data, state, *args)` into a function of a chunk.

    The result is called as `(state, varying, (seeds, data), (constant, root), *args)`, where the
    setting's numbers are divided as `varies` says. The state, the varying numbers and any `PerFit`
    argument lead with rows x width, and the seeds and data with rows.
    """

    def one_fit(state: PyTree, own: PyTree, varying: PyTree, row: PyTree, shared: PyTree) -> PyTree:
        seed, data = row
        (constant, root), shared_args = shared
        varying, constant = iter(varying), iter(constant)
        numbers = [next(varying if differs else constant) for differs in varies]
        args = [arg if mine is None else mine for mine, arg in zip(own, shared_args, strict=True)]
        return jax.tree.map(jax.numpy.asarray, function(numbers, root, seed, data, state, *args))

    row = _map(one_fit, (True, True, True, False, False), shape.width)
    chunk = _map(row, (True, True, True, True, False), shape.rows)
    if len(devices) > 1:
        mesh, split = mesh_of(devices), PartitionSpec(SWEEP_AXIS)
        specs = (split, split, split, split, PartitionSpec())
        chunk = jax.shard_map(chunk, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)

    def call(state: PyTree, varying: PyTree, rows: PyTree, common: PyTree, *args: PyTree) -> PyTree:
        own = [arg if isinstance(arg, PerFit) else None for arg in args]
        shared_args = [None if isinstance(arg, PerFit) else arg for arg in args]
        return chunk(state, own, varying, rows, (common, shared_args))

    return call


def pack(
    groups: Sequence[Sequence[object]], shape: Shape, devices: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cuts fits into chunks of one shape. Only fits of one group may share a row.

    Yields:
        For each chunk its fits (rows x width), and which of them are wanted. The others repeat a
        wanted one, so that the last chunk needs no new program.
    """
    fits, wanted = [], []
    for group in groups:
        slots = np.arange(math.ceil(len(group) / shape.width) * shape.width)
        filled = np.array(group)[np.minimum(slots, len(group) - 1)]
        fits.append(filled.reshape(-1, shape.width))
        wanted.append((slots < len(group)).reshape(-1, shape.width))
    all_fits, all_wanted = np.concatenate(fits), np.concatenate(wanted)

    height = shape.rows * devices
    for first in range(0, len(all_fits), height):
        slots = np.arange(first, first + height)
        rows = np.minimum(slots, len(all_fits) - 1)
        is_real_row = slots == rows
        yield all_fits[rows], all_wanted[rows] & is_real_row[:, None]
