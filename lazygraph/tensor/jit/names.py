"""The closure and global names that a function reads, watched for rebinding."""

from __future__ import annotations

import operator
import types
from collections.abc import Iterator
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


class Names:
    def __init__(self, function: Any) -> None:
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._cells: list[tuple[types.CellType, str]] = []
        for layer in _layers(function):
            names = dict.fromkeys(_global_names(layer.__code__))
            self._globals += [(layer.__globals__, name) for name in names]
            self._cells += zip(layer.__closure__ or (), layer.__code__.co_freevars)
        self._seen = self._values()

    def _values(self) -> list[Any]:
        found = []
        for scope, name in self._globals:
            found.append(scope.get(name, _UNBOUND))
        for cell, _ in self._cells:
            try:
                found.append(cell.cell_contents)
            except ValueError:
                found.append(_UNBOUND)
        return found

    def rebound(self) -> str | None:
        """A name that has been rebound since this was last asked, if there is one."""
        if not self._seen:
            return None
        old, self._seen = self._seen, self._values()
        if all(map(operator.is_, old, self._seen)):
            return None
        entries = zip([*self._globals, *self._cells], old, self._seen)
        return next((name for (_, name), *values in entries if is_rebound(*values)), None)
