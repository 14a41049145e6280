"""An array whose axes may lie in memory in another order than the program names them."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import Array, lax

# The axes as they lie in memory, outermost first. (1, 0) holds a matrix as its transpose.
Order = tuple[int, ...]


def usual_order(rank: int) -> Order:
    return tuple(range(rank))


class Value:
    """One of a program's arrays. If any order would do, its first reader chooses.

    Attributes:
        shape: The shape that the program gives it.
        order: The order in which it is held, or None while that is open.
        depth: The length of the longest chain of values that wait to be computed for it.
    """

    def __init__(
        self,
        shape: Sequence[int],
        compute: Callable[[Order], Array],
        order: Order | None = None,
        depth: int = 0,
    ) -> None:
        self.shape, self.order, self.depth = tuple(shape), order, depth
        self._compute = compute
        if order is not None:
            self._array, self.depth = compute(order), 0

    @classmethod
    def of(cls, array: Array, order: Order | None = None) -> "Value":
        """The value that `array` holds, in `order` or else in the usual one."""
        order = usual_order(np.ndim(array)) if order is None else order
        shape = [np.shape(array)[order.index(axis)] for axis in range(len(order))]
        return cls(shape, lambda _: array, order)

    def array(self, order: Sequence[int] | None = None) -> Array:
        """The array with its axes in `order`, or else in the usual one."""
        order = usual_order(len(self.shape)) if order is None else tuple(order)
        if self.order is None:
            self._array, self.order, self.depth = self._compute(order), order, 0
        if order == self.order:
            return self._array
        return lax.transpose(self._array, [self.order.index(axis) for axis in order])

    def ends_with(self, axes: Sequence[int]) -> bool:
        """Whether one of `axes` is known to be innermost."""
        return self.order is not None and any(axis in axes for axis in self.order[-1:])
