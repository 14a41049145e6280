"""Records what functions and objects would read if they were traced now.

`jax.jit` traces a function once, and silently keeps the values that its closure and its module's
variables had then. A prepared fit compares these records instead, and traces again on a change.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Collection, Iterator, Mapping

import jax
import numpy as np
from flax import nnx
from flax.core import FrozenDict
from flax.ids import FlaxId
from jax.tree_util import PyTreeDef

from whiteout_jax.data import storage

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, range)
# The variables of these packages' modules and classes are taken to be constants.
_LIBRARIES = {"whiteout_jax", "jax", "jaxlib", "flax", "optax", "chex", "equinox", "numpy"}
_MOST_OBJECTS = 50_000


class _Identity:
    """Equals another that holds the very same object, and keeps that object alive."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value


def captured(*roots: object, ignored: Collection[int] = ()) -> list[object]:
    """A record, to compare with `==`, of all that `roots` can reach, and of JAX's own settings.

    It follows closures, default arguments, the global variables that a function names, and the
    contents of containers, objects and classes. It cannot see what is read from outside Python,
    such as a file, a clock or the environment. If there is too much to follow, the record equals
    no other.

    Args:
        *roots: Functions, or any other objects.
        ignored: The ids of objects that are not to be followed.

    Examples:
        >>> config = {"rate": 0.1}
        >>> schedule = lambda step, config=config: config["rate"] / step
        >>> before = captured(schedule)
        >>> config["rate"] = 0.2
        >>> captured(schedule) == before
        False
    """
    meshes = (jax.sharding.get_abstract_mesh(), jax.sharding.get_mesh())
    record: list[object] = [jax.config.values, meshes]
    waiting = list(roots)
    seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no id is used twice.
    while waiting:
        node = waiting.pop()
        if isinstance(node, _PLAIN):
            record.append((type(node), node))
        elif id(node) in seen:
            record.append(seen[id(node)][0])
        elif id(node) not in ignored:
            seen[id(node)] = len(seen), node
            label, children = _parts(node)
            if len(record) + len(waiting) + len(children) > _MOST_OBJECTS:
                return [object()]
            record.append((label, len(children)))
            waiting += children
    return record


def captured_by_model(model: nnx.Module, variables: nnx.State, *others: object) -> list[object]:
    """The same for a model's code and static attributes, without the values of its `variables`."""
    roots, ignored = list(others), set(map(id, jax.tree.leaves(variables)))
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Pytree | nnx.Variable):
            roots.append(type(node))
            ignored.add(id(node))
        elif not str(path[-1]).startswith("_pytree__"):  # NNX's own book-keeping.
            roots.append(node)
    return captured(*roots, ignored=ignored)


def _parts(node: object) -> tuple[object, list[object]]:
    """What to compare of an object itself, and the objects that it refers to."""
    if isinstance(node, jax.Array | types.ModuleType):
        return _Identity(node), []
    if isinstance(node, FlaxId):  # A serial number, which each new Linen module gets.
        return type(node), []
    if isinstance(node, FrozenDict):  # Reading a value would wrap it in a new object.
        return type(node), [node.unfreeze()]
    if isinstance(node, dict | types.MappingProxyType):
        return type(node), [*node.keys(), *node.values(), *_of_subclass(node)]
    if isinstance(node, list | tuple | set | frozenset | collections.deque):
        return type(node), [*node, *_of_subclass(node)]
    if isinstance(node, types.FunctionType):
        return node.__code__, _read_by_function(node)
    if isinstance(node, types.MethodType):
        return type(node), [node.__func__, node.__self__]
    if isinstance(node, functools.partial):
        return type(node), [node.func, node.args, node.keywords]
    if isinstance(node, property):
        return type(node), [node.fget]
    if isinstance(node, staticmethod | classmethod):
        return type(node), [node.__func__]
    if isinstance(node, PyTreeDef):
        return node, [node.node_data(), *node.children()]
    if isinstance(node, type):
        own_classes = [cls for cls in node.__mro__ if not _is_library(cls.__module__)]
        return node, [_members(cls) for cls in own_classes]
    if hasattr(type(node), "__array__") and not isinstance(node, nnx.Variable):
        return _contents(node), []
    if dataclasses.is_dataclass(node):
        fields = [getattr(node, field.name, None) for field in dataclasses.fields(node)]
        return type(node), [type(node), *fields, getattr(node, "__dict__", None)]
    return _Identity(node), [type(node), *_attributes(node)]


def _of_subclass(container: object) -> list[object]:
    """A container's own class and attributes, which a subclass may have added."""
    if type(container).__module__ == "builtins":
        return []
    return [type(container), getattr(container, "__dict__", None)]


def _contents(array_like: object) -> object:
    """Names the values in a NumPy array, a data frame or a tensor, which can change in place."""
    try:
        array = np.asarray(array_like)
    except (TypeError, ValueError, RuntimeError):  # Such as a tensor on a GPU.
        return object()
    if array.dtype.kind in "biuf":
        return storage.digest(array)
    return array.dtype, repr(array.tolist())


def _is_library(module_name: str) -> bool:
    package = str(module_name).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _members(cls: type) -> dict[str, object]:
    """A class's methods and attributes, without the caches that Python adds as it is used."""
    members = {}
    for name, member in vars(cls).items():
        if not name.startswith("__") or callable(member):
            members[name] = member
    return members


def _attributes(node: object) -> list[object]:
    found: list[object] = [getattr(node, "__dict__", None)]
    for cls in type(node).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    found.append(slot.__get__(node))
    return found


def _read_by_function(function: types.FunctionType) -> list[object]:
    values: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    if _is_library(function.__globals__.get("__name__", "")):
        return values
    names = sorted(set(_names_in(function.__code__)))
    values += _named(function.__globals__, names)
    values += _named(sys.modules, names)  # The function may import a module in its own body.
    # The function may read `config.RATE` from a module of its user's, or `project.config.RATE`.
    followed: set[int] = set()
    for value in values:  # The list grows as modules are met.
        is_own_module = isinstance(value, types.ModuleType) and not _is_library(value.__name__)
        if is_own_module and id(value) not in followed:
            followed.add(id(value))
            values.extend(_named(vars(value), names))
    return values


def _named(namespace: Mapping[str, object], names: list[str]) -> list[object]:
    return [namespace[name] for name in names if name in namespace]


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The names of the global variables and attributes that a function, or one inside it, uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
