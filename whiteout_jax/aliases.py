"""Names for the kinds of value that every folder passes around. It imports nothing heavy."""

from typing import Any, TypeAlias

# Arrays in nested containers. Any class can register itself as a container with JAX, so no
# narrower type holds them all.
PyTree: TypeAlias = Any
# An array, or a pytree of arrays, with one row for each example.
Data: TypeAlias = PyTree
# A model's parameters, as a pytree of arrays.
Params: TypeAlias = PyTree
# One point of a sweep's grid: a noise, a number, or a pytree of those.
Setting: TypeAlias = PyTree
