"""Records what functions and objects would read if they were traced now.

`jax.jit` traces a function once, and silently keeps the values that its closure and its module's
variables had then. A prepared fit compares these records instead, and traces again on a change.
"""

import array
import collections
import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx
from flax.core import FrozenDict
from flax.ids import FlaxId
from jax.tree_util import PyTreeDef

from whiteout_jax.data import storage

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, range)
# The variables of these packages' modules and classes are taken to be constants.
_LIBRARIES = {
    "whiteout_jax", "jax", "jaxlib", "flax", "optax", "chex", "equinox", "numpy", "pandas", "scipy",
}  # fmt: skip
_MOST_OBJECTS = 50_000


class _Identity:
    """Equals another that holds the very same object, and keeps that object alive."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value


def captured(*roots: object) -> list[object]:
    """A record, to compare with `==`, of all that `roots` can reach, and of JAX's own settings.

    It follows closures, default arguments, the global variables that a function names, and the
    contents of containers, objects, classes and modules. It cannot see what is read from outside
    Python, such as a file, a clock or the environment. If there is too much to follow, the record
    equals no other.

    Args:
        *roots: Functions, or any other objects.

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
    waiting, modules = list(roots), _ModuleVariables()
    seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no id is used twice.
    while waiting:
        node = waiting.pop()
        if isinstance(node, _PLAIN):
            record.append((type(node), node))
        elif id(node) in seen:
            record.append(seen[id(node)][0])
        else:
            seen[id(node)] = len(seen), node
            modules.meet(node)
            label, children = _parts(node)
            if len(record) + len(waiting) + len(children) > _MOST_OBJECTS:
                return [object()]
            record.append((label, len(children)))
            waiting += children
        if not waiting:
            waiting = modules.newly_readable()
    return record


def captured_by_model(model: nnx.Module, variables: nnx.State, *others: object) -> list[object]:
    """The same for a model's code and static attributes, without the values of its `variables`.

    Those values do count if a function reaches the model by another way, as through a closure.
    """
    arrays = set(map(id, jax.tree.leaves(variables)))
    roots = list(others)
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable):  # Its metadata may have hooks, such as `on_get_value`.
            roots += [type(node), *filter(callable, node.get_metadata().values())]
        elif isinstance(node, nnx.Pytree):
            roots.append(type(node))
        elif not str(path[-1]).startswith("_pytree__"):  # NNX's own book-keeping.
            leaves, structure = jax.tree.flatten(node, is_leaf=_is_graph_node)
            roots += [
                leaf for leaf in leaves if not _is_graph_node(leaf) and id(leaf) not in arrays
            ]
            if not jax.tree_util.treedef_is_leaf(structure):
                roots.append(structure)
    return captured(*roots)


def _is_graph_node(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


class _ModuleVariables:
    """Finds what may be read from the user's own modules, such as `self.config.RATE`.

    A module can hold far too much to follow. Only a variable that some function names can be read.
    """

    def __init__(self) -> None:
        self._modules: list[types.ModuleType] = []
        self._names: set[str] = set()
        self._followed: set[tuple[int, str]] = set()

    def meet(self, node: object) -> None:
        if isinstance(node, types.ModuleType) and not _is_library(node.__name__):
            self._modules.append(node)
        elif isinstance(node, types.FunctionType) and _is_users(node):
            self._names.update(_names_in(node.__code__))

    def newly_readable(self) -> list[object]:
        found = []
        for module in self._modules:
            for name in sorted(self._names & vars(module).keys()):
                if (id(module), name) not in self._followed:
                    self._followed.add((id(module), name))
                    found.append(vars(module)[name])
        return found


def _parts(node: object) -> tuple[object, list[object]]:
    """What to compare of an object itself, and the objects that it refers to."""
    if isinstance(node, jax.Array | types.ModuleType):
        return _Identity(node), []
    if isinstance(node, bytearray | array.array | memoryview):
        return type(node), [bytes(node)]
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
    if type(node) is np.ndarray:
        return _contents(node), []
    if hasattr(type(node), "__array__") and not isinstance(node, nnx.Variable):
        labels = getattr(node, "axes", None)  # Those of a data frame's rows and columns.
        return (_contents(node), _Identity(node)), [labels, type(node), *_attributes(node)]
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
        values = np.asarray(array_like)
    except (TypeError, ValueError, RuntimeError):  # Such as a tensor on a GPU.
        return object()
    if values.dtype.kind in "biuf":
        return storage.digest(values)
    return values.dtype, repr(values.tolist())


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
    if not _is_users(function):
        return values
    scope = function.__globals__
    for name in sorted(set(_names_in(function.__code__))):
        if name in scope:
            values.append(scope[name])
        # The function may import a module in its own body, perhaps from its own package.
        for full_name in (name, f"{scope.get('__package__')}.{name}"):
            if full_name in sys.modules:
                values.append(sys.modules[full_name])
    return values


def _is_users(function: types.FunctionType) -> bool:
    return not _is_library(function.__globals__.get("__name__", ""))


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The names of the global variables and attributes that a function, or one inside it, uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
