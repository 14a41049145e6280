"""Changes how one NNX module is called, by giving it a subclass of its own class.

Its attributes, parameter paths and `isinstance` tests stay as they were.
"""

import functools
import inspect
import types
from collections.abc import Callable

from flax import nnx

Method = Callable[..., object]
# Either a subclass of a stock layer, or a decorator for `__call__`.
Addition = type | Callable[[Method], Method]


def _parts_of(cls: type) -> tuple[type, tuple[Addition, ...]]:
    """The class as it was written, and what has been added to it."""
    return vars(cls).get("_extends", (cls, ()))


@functools.cache
def _extended(original: type, additions: tuple[Addition, ...]) -> type:
    """The class with these additions. It is cached, so that equal models share a compilation."""
    if not additions:
        return original
    base, addition = _extended(original, additions[:-1]), additions[-1]
    members = {
        "_extends": (original, additions),
        "__module__": original.__module__,
        "__reduce_ex__": _reduce,
    }
    bases: tuple[type, ...] = (base,)
    if not isinstance(addition, type):
        members["__call__"] = functools.wraps(base.__call__)(addition(base.__call__))
    elif issubclass(addition, base):
        bases = (addition,)
    else:  # A user's subclass comes first, so that its calls to `super()` reach the addition.
        bases = (base, addition)
    options = {"pytree": getattr(original, "_pytree__is_pytree", True)}
    return types.new_class(original.__name__, bases, options, lambda body: body.update(members))


def _new_instance(original: type, additions: tuple[Addition, ...]) -> object:
    return object.__new__(_extended(original, additions))


def _reduce(module: nnx.Module, protocol: int) -> tuple[object, ...]:
    """`pickle` cannot import a class that was made here, so it is told how to make it."""
    return _new_instance, _parts_of(type(module)), module.__getstate__()


def extend(module: nnx.Module, addition: Addition) -> None:
    """Adds to the module's class, in place, unless that has been done before."""
    original, additions = _parts_of(type(module))
    if addition not in additions:
        object.__setattr__(module, "__class__", _extended(original, (*additions, addition)))


def restore_class(module: nnx.Module) -> None:
    """Takes all additions away again, in place."""
    object.__setattr__(module, "__class__", _parts_of(type(module))[0])


def own_call(module: object) -> Method:
    """The `__call__` of the module's class as it was written."""
    return inspect.unwrap(_parts_of(type(module))[0].__call__)
