"""Decides how many fits go into a chunk, from the memory that its compiled programs need.

A forward pass gives a first guess, at which a chunk's programs are compiled. If the compiler says
that they need too much, the chunk shrinks. If they leave most of an accelerator empty, it grows.
"""

import dataclasses
import math
import sys
from collections.abc import Collection, Hashable

import jax
import numpy as np
from jax.stages import Compiled

from whiteout_jax.programs.traces import Outline
from whiteout_jax.tuning.chunks import Shape
from whiteout_jax.tuning.hardware import Hardware

# By this width a step of even a tiny network takes longer than launching its kernels, so a wider
# chunk would only delay the first results. `chunk_size=` overrides it.
MOST_FITS_ON_AN_ACCELERATOR = 8192

# In bytes of a forward pass's arrays, summed, of which about a thirtieth are ever in memory.
# Tiny fits go side by side until they fill the cache. Larger ones gain only by sharing their first
# product, which a few fits achieve, and which matters only in a model with few other products.
_CPU_CACHED_BYTES, _CPU_MOST_BYTES = 40 * 2**20, 2**28
_CPU_SHARING_WIDTH, _FEW_PRODUCTS = 16, 8
_SMALLEST_FIT_BYTES = 2**15

_ROW_COST, _CHUNK_COST = 1, 1  # What a row's draws and a chunk's launches cost, in fits.
_COMPILED_DISCOUNT = 0.6  # A shape that is compiled already wins unless it is much slower.
_MOST_STANDARD_ROWS = 4  # Enough to spread the cost of launching a chunk.


class TooLarge(MemoryError):
    """A program needs more memory than it may use."""

    def __init__(self, needed: int, limit: int) -> None:
        super().__init__(
            f"A single fit needs {needed / 2**20:,.1f} MiB, and {limit / 2**20:,.1f} MiB is "
            "available to it. Use a smaller model, or minibatches (`batch_size=`)."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, in Python or in XLA, while compiling or running."""
    if isinstance(error, MemoryError):
        return True
    # Transfers raise XLA's errors as ValueError, and on a CPU it files some under INTERNAL.
    from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return from_xla and ("RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error))


def bytes_needed(compiled: Compiled) -> int:
    """The memory that a program uses on each device, or 0 if the backend does not say."""
    use = compiled.memory_analysis()
    if use is None:
        return 0
    total = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    return total - use.alias_size_in_bytes  # A donated argument's buffer holds an output too.


def quickest_shape(
    row_sizes: np.ndarray, capacity: int, workers: int, compiled: Collection[Shape] = ()
) -> Shape:
    """The shape of at most `capacity` fits that finishes soonest.

    Args:
        row_sizes: The size of each group of fits that may share a row.
        capacity: The most fits on one device.
        workers: How many threads or devices work at once.
        compiled: Shapes whose programs exist.
    """

    def rows_at(width: int) -> int:
        return int(np.ceil(row_sizes / width).sum())

    def cost(shape: Shape) -> float:
        turns = math.ceil(rows_at(shape.width) / (shape.rows * workers))
        work = turns * (shape.rows * (shape.width + _ROW_COST) + _CHUNK_COST)
        return work * _COMPILED_DISCOUNT if shape in compiled else work

    candidates = [shape for shape in compiled if shape.fits <= capacity]
    fewest_pieces = math.ceil(row_sizes.max() / capacity)
    for pieces in range(fewest_pieces, fewest_pieces + 2 * workers):
        width = math.ceil(row_sizes.max() / pieces)
        rows_each = math.ceil(rows_at(width) / workers)
        turns = math.ceil(rows_each / (capacity // width))
        candidates.append(Shape(math.ceil(rows_each / turns), width))
    return min(candidates, key=cost)


def standard_shape(
    row_sizes: np.ndarray, capacity: int, workers: int, compiled: Collection[Shape] = ()
) -> Shape:
    """One of a few shapes, so that the same programs serve any number of folds and any table."""
    for shape in compiled:
        if shape.fits <= capacity:
            return shape
    width = min(capacity, int(row_sizes.max()))
    most_rows = min(len(row_sizes) // workers, capacity // width, _MOST_STANDARD_ROWS)
    power_of_two = 2 ** max(most_rows.bit_length() - 1, 0)
    return Shape(power_of_two, width)


class Sizer:
    """Holds the capacity of each kind of chunk: the most fits that it may have on one device.

    Attributes:
        hardware: It falls to one thread if that is what lets a single fit run.
    """

    def __init__(self, hardware: Hardware, chunk_size: int | None) -> None:
        self.hardware, self._chunk_size = hardware, chunk_size
        self._capacities: dict[Hashable, int] = {}
        self._shrunk: set[Hashable] = set()

    def capacity(self, kind: Hashable, outline: Outline) -> int:
        if kind not in self._capacities:
            self._capacities[kind] = self._chunk_size or self._first_guess(outline)
        return self._capacities[kind]

    def _first_guess(self, outline: Outline) -> int:
        if outline.convolves_on_cpu:
            return 1
        each = max(outline.total_bytes, _SMALLEST_FIT_BYTES)
        if self.hardware.is_cpu:
            sharing_width = _CPU_SHARING_WIDTH if outline.products <= _FEW_PRODUCTS else 1
            sharing = min(_CPU_MOST_BYTES // each, sharing_width)
            return max(_CPU_CACHED_BYTES // each, sharing, 1)
        # Few of those arrays are alive at once, so this is low. Growing from below is the safe
        # way round, since a GPU's compiler allocates a program's operands to tune its kernels.
        return max(min(self.hardware.chunk_memory // each, MOST_FITS_ON_AN_ACCELERATOR), 1)

    def adjust(self, kind: Hashable, shape: Shape, needed: int) -> bool:
        """Takes in the bytes that a compiled chunk needs. Says whether to choose a shape again."""
        if not needed:
            return False
        limit = self.hardware.chunk_memory
        fitting = shape.fits * limit // needed
        if needed > limit:
            self.shrink(kind, shape, TooLarge(needed, limit), at_most=fitting)
            return True
        if self.hardware.is_cpu or self._chunk_size or kind in self._shrunk:
            return False
        fitting = min(fitting, MOST_FITS_ON_AN_ACCELERATOR)
        # Less than twice the fits would not repay another compilation.
        if fitting <= self._capacities[kind] or fitting < 2 * shape.fits:
            return False
        self._capacities[kind] = fitting
        return True

    def shrink(
        self, kind: Hashable, shape: Shape, cause: BaseException, at_most: int = sys.maxsize
    ) -> None:
        """Halves a chunk that did not fit, or raises `MemoryError` if nothing is left to halve."""
        self._shrunk.add(kind)
        if shape.fits > 1:
            smaller = min(shape.fits // 2, at_most, self._capacities[kind])
            self._capacities[kind] = max(smaller, 1)
        elif self.hardware.threads > 1:
            self.hardware = dataclasses.replace(self.hardware, threads=1)
        elif isinstance(cause, TooLarge):
            raise cause
        else:
            raise MemoryError(
                "A single fit ran out of memory. Use a smaller model, or minibatches "
                "(`batch_size=`)."
            ) from cause
