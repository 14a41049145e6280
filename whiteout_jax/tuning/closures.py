"""Copies a function with the present values of the variables that it reads.

A lambda made in a loop reads the loop's variable when it is called. Called after the loop, it would
build the last model, whichever sweep it came from.
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import TypeVar, cast

T = TypeVar("T")
Copies = dict[int, object]  # By the `id` of the original, so that cycles end and sharing is kept.


def snapshot(function: T) -> T:
    """Follows the functions of the same module, and dicts and lists. Other objects are shared."""
    if isinstance(function, functools.partial):
        args = map(snapshot, function.args)
        keywords = {name: snapshot(value) for name, value in function.keywords.items()}
        return cast(T, functools.partial(snapshot(function.func), *args, **keywords))
    return cast(T, _copy(function, getattr(function, "__globals__", None), {}))


def _copy(value: object, module: dict[str, object] | None, copies: Copies) -> object:
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is dict and value is not module:
        mapping: dict[object, object] = {}
        copies[id(value)] = mapping
        mapping.update({name: _copy(item, module, copies) for name, item in value.items()})
        return mapping
    if type(value) is list:
        items: list[object] = []
        copies[id(value)] = items
        items += [_copy(item, module, copies) for item in value]
        return items
    if isinstance(value, types.FunctionType) and value.__globals__ is module:
        return _copy_function(value, copies)
    return value


def _copy_function(function: types.FunctionType, copies: Copies) -> types.FunctionType:
    module, old_cells = function.__globals__, function.__closure__ or ()
    scope = {name: value for name, value in module.items() if name.startswith("__")}
    cells = tuple(types.CellType() for _ in old_cells)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    copies[id(function)] = copy
    for name in set(_global_names(function.__code__)) & set(module):
        scope[name] = _copy(module[name], module, copies)
    for cell, old in zip(cells, old_cells, strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cell.cell_contents = _copy(old.cell_contents, module, copies)
    return copy


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
