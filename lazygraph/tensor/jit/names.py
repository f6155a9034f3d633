"""The closure and global names that a function reads, watched for rebinding."""

from __future__ import annotations

import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..tracing import trees

_UNBOUND = object()


def is_rebound(old: Any, new: Any) -> bool:
    """An equal number or string is no change; any other new object is."""
    return old is not new and _fingerprint(old) != _fingerprint(new)


def _fingerprint(value: Any) -> object:
    if isinstance(value, float):
        return trees.Exactly(value)
    return (type(value), value) if isinstance(value, int | str) else trees.Same(value)


def _layers(function: Any) -> Iterator[types.FunctionType]:
    """The Python functions within a method, a partial or a stack of decorators."""
    while function is not None:
        function = getattr(function, "__func__", function)
        if isinstance(function, types.FunctionType):
            yield function
        function = getattr(function, "__wrapped__", None) or getattr(function, "func", None)


def _global_names(code: types.CodeType) -> Iterator[str]:
    import dis

    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


@dataclass(slots=True)
class _Name:
    """A global, which has a scope, or a closure's cell."""

    name: str
    scope: Any = None
    cell: Any = None
    seen: Any = _UNBOUND


class Names:
    def __init__(self, function: Any) -> None:
        self._names: list[_Name] = []
        for layer in _layers(function):
            code, cells = layer.__code__, layer.__closure__ or ()
            self._names += [_Name(x, layer.__globals__) for x in dict.fromkeys(_global_names(code))]
            self._names += [_Name(name, cell=cell) for name, cell in zip(code.co_freevars, cells)]
        self.rebound()

    def rebound(self) -> str | None:
        """A name that has been rebound since this was last asked, if there is one."""
        found = None
        for x in self._names:
            try:
                value = x.cell.cell_contents if x.scope is None else x.scope.get(x.name, _UNBOUND)
            except ValueError:
                value = _UNBOUND
            if value is not x.seen:
                found = found or (x.name if is_rebound(x.seen, value) else None)
                x.seen = value
        return found
