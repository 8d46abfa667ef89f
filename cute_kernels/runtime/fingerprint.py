"""Tell, without calling a function, that it will do what it did before."""

import builtins
import dataclasses
import dis
import functools
import inspect
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType

_FIXED_PACKAGES = ("cutlass", "math", "operator", "_operator", "primitives")
_FIXED_BUILTINS = (abs, bool, enumerate, float, int, len, max, min, pow, range, reversed, sum, zip)
_MAX_DEPTH = 8


class _Unknown(Exception):
    """The function can reach something whose changes would go unseen."""


def fingerprint(function: object) -> Hashable | None:
    """A key of a function's code and of every value that it can reach, or None if one of them may be mutable."""
    try:
        return _key(function, _MAX_DEPTH)
    except (_Unknown, ValueError):  # An empty cell raises ValueError.
        return None


def surroundings(function: object) -> Hashable:
    """A key that changes when a global that `function` or its helpers read is rebound, as by a notebook cell."""
    seen: dict[FunctionType, None] = {}
    values, pending = [], [function]
    while pending:
        value = pending.pop()
        value = inspect.unwrap(value) if isinstance(value, FunctionType) else value
        if _is_fixed(value):
            continue
        if not isinstance(value, FunctionType):
            plain = isinstance(value, int | float | str | tuple | list | dict) or dataclasses.is_dataclass(value)
            values.append(repr(value) if plain else id(value))
        elif value not in seen:
            seen[value] = None
            pending += (value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__)
    return tuple(seen), tuple(values)


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return tuple(sorted({*code.co_names, *inner}))


def is_self_contained(function: object) -> bool:
    """Whether the function's code alone decides what it does."""
    if _is_fixed(function):
        return True
    return (
        isinstance(function, FunctionType)
        and fingerprint(function) is not None
        and not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)
        and all(map(_is_fixed, _globals(function)))
    )


def _is_fixed(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _FIXED_PACKAGES
    if isinstance(value, FunctionType):
        # A function that one of those packages makes may hold a user's values.
        return "<locals>" not in value.__qualname__ and str(value.__module__).partition(".")[0] in _FIXED_PACKAGES
    return any(value is builtin for builtin in _FIXED_BUILTINS)


def _key(value: object, depth: int) -> Hashable:
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)  # Unlike equality, this tells 1 from 1.0 and 0.0 from -0.0.
    if _is_fixed(value):
        return value
    if depth and type(value) is tuple:
        return tuple(_key(member, depth - 1) for member in value)
    if not depth or not isinstance(value, FunctionType) or vars(value):
        raise _Unknown
    cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
    defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).items())
    return value.__code__, _key((*cells, *defaults, *_globals(value)), depth - 1)


def _globals(function: FunctionType) -> list[object]:
    scope = function.__globals__
    return [scope[name] if name in scope else getattr(builtins, name, ...) for name in _global_names(function.__code__)]


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            raise _Unknown
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(instruction.argval)
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _global_names(constant))
    return (*names, *inner)
