"""`jit`: capture a function once for each kind of arguments, and replay it natively."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar

import numpy as np

from ..errors import TraceError
from ..ir.symbol import Symbol
from ..settings import settings
from . import creation, elementwise, trees
from .capture import Arguments, Capture, is_leaf
from .evaluate import lock
from .storage import tracing
from .tensor import Tensor

_MAX_CAPTURES = 64
_WARN_AFTER = 16  # captures with hardly a replay between them
_UNBOUND = object()


class Watched:
    """An object whose attributes `jit` sees change. One counter guards them all."""

    version: ClassVar[int] = 0

    def __setattr__(self, name: str, value: Any) -> None:
        old = getattr(self, name, value)
        Watched.version += old is not value and _fingerprint(old) != _fingerprint(value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        Watched.version += 1
        super().__delattr__(name)


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, float):
        return trees.Exactly(value)
    return (type(value), value) if isinstance(value, int | str) else trees.Same(value)


def _global_names(code: types.CodeType) -> Iterator[str]:
    import dis

    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


class _Names:
    """The closure and global names that a function reads."""

    def __init__(self, function: Any) -> None:
        while inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
            function = inner
        function = getattr(function, "__func__", function)
        plain = isinstance(function, types.FunctionType)
        self.cells = (
            dict(zip(function.__code__.co_freevars, function.__closure__ or ())) if plain else {}
        )
        self.scope = function.__globals__ if plain else {}
        self.globals = list(dict.fromkeys(_global_names(function.__code__))) if plain else []

    def values(self) -> list[Any]:
        found = [self.scope.get(name, _UNBOUND) for name in self.globals]
        for cell in self.cells.values():
            try:
                found.append(cell.cell_contents)
            except ValueError:
                found.append(_UNBOUND)
        return found

    def changed(self, old: list[Any], new: list[Any]) -> str | None:
        for name, before, after in zip([*self.globals, *self.cells], old, new):
            if before is not after and _fingerprint(before) != _fingerprint(after):
                return name
        return None


class Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._names = function, _Names(function)
        self._name = getattr(function, "__name__", type(function).__name__)
        self._captures: dict[Hashable, list[Capture]] = {}
        self._seen, self._version = self._names.values(), Watched.version
        self._escapes: set[Hashable] = set()
        self._churn, self._cause = 0, ""
        self.captures = 0  # how many times the function has been traced

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing.trace is not None or not settings.replay:
            leaves: list[Any] = []
            structure = trees.flatten((args, kwargs), is_leaf, leaves)
            if any(isinstance(leaf, np.ndarray) for leaf in leaves):
                args, kwargs = trees.unflatten(structure, iter(_uploaded(leaves)))
            return self._function(*args, **kwargs)
        with lock:
            leaves = []
            structure = trees.flatten((args, kwargs), is_leaf, leaves)
            arguments = Arguments(structure, _uploaded(leaves))
            self._forget_if_rebound()
            for capture in self._captures.get(arguments.key, ()):
                if capture.accepts(arguments):
                    self._churn = (
                        max(self._churn - 1, 0) if self._churn < _WARN_AFTER else self._churn
                    )
                    return capture.replay(arguments)
            return self._capture(arguments)

    def _forget_if_rebound(self) -> None:
        values = self._names.values()
        name = self._names.changed(self._seen, values)
        if name or self._version != Watched.version:
            self._cause = (
                f"the name {name} is rebound" if name else "a Module's attribute is rebound"
            )
            self._seen, self._version = values, Watched.version
            self._captures.clear()

    def _capture(self, arguments: Arguments) -> Any:
        self._warn_if_frequent(arguments)
        self.captures += 1
        capture = Capture(self._function, arguments)
        result, capture.result = capture.result, None
        if not capture.escaped:
            self._escapes.discard(arguments.key)
            if len(self._captures) >= _MAX_CAPTURES:
                del self._captures[next(iter(self._captures))]
            self._captures[arguments.key] = [capture, *self._captures.get(arguments.key, [])[:7]]
        elif arguments.key in self._escapes:  # the first call may create state, but only the first
            raise TraceError(
                f"jit: {self._name} keeps a tensor that it computed, as in `self.h = step(self.h)`, "
                "which a replay cannot repeat; write in place instead: `self.h.assign(step(self.h))`"
            )
        else:
            self._escapes.add(arguments.key)
        return result

    def _warn_if_frequent(self, arguments: Arguments) -> None:
        if self._captures:
            last: Any = next(reversed(self._captures))
            causes = [
                "a Python value",
                "a tensor's shape, dtype or layout",
                "the size of the tensor that is sliced",
            ]
            differing = (
                cause for cause, old, new in zip(causes, last, arguments.key) if old != new
            )
            self._cause = f"{next(differing, 'the sharing of storage')} among its arguments changes"
        self._churn += 1
        if self._churn == _WARN_AFTER:
            warnings.warn(
                f"jit: {self._name} is captured again and again because {self._cause}; "
                "pass what changes as a tensor or a bound lg.variable",
                stacklevel=4,
            )


def _uploaded(leaves: list[Any]) -> list[Tensor | Symbol]:
    """NumPy arrays among the arguments become tensors."""
    if not any(isinstance(leaf, np.ndarray) for leaf in leaves):
        return leaves
    device = elementwise.common_device(
        "jit", [leaf for leaf in leaves if isinstance(leaf, Tensor)][:1]
    )
    return [
        creation.asarray(leaf, device=device) if isinstance(leaf, np.ndarray) else leaf
        for leaf in leaves
    ]


def jit(function: Callable[..., Any]) -> Jitted:
    """A function that gives what `function` gives, but runs its Python only when it must."""
    if not callable(function):
        raise TypeError(f"jit: expected a function, got {type(function).__name__}")
    return Jitted(function)
