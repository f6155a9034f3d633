"""`jit`: capture a function once for each kind of arguments, and replay it natively."""

from __future__ import annotations

import copy
import functools
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, overload

from ...errors import TraceError
from ...runtime.collector import Uncollected
from ...settings import settings
from ..core.evaluate import lock, ordering
from ..core.storage import tracing
from ..tracing import trees
from .arguments import KEY_PARTS, Arguments, check_unwritten, flatten, unflatten, uploaded
from .capture import Capture, capture
from .names import Names
from .watching import Switch, Watched

_MAX_KEYS = 64
_MAX_PER_KEY = 8  # These differ in which arguments are also captured, or in their switches.
_WARN_AFTER = 16  # captures with hardly a replay between them


def _changes() -> int:
    """Grows whenever a layer is changed, after which a function may create state once more."""
    return Watched.version + Switch.flips


class Jitted:
    def __init__(self, function: Callable[..., Any], waits: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._names, self._waits = function, Names(function), waits
        self._name = getattr(function, "__name__", type(function).__name__)
        self._captures: dict[tuple[Any, ...], list[Capture]] = {}
        self._version, self._choose = Watched.version, ordering.choose
        # The keys whose last call let a tensor escape, each with `_changes()` after that call.
        self._escapes: dict[tuple[Any, ...], int] = {}
        self._methods: dict[int, _Method] = {}  # by the identity of their instance
        self._churn = 0  # captures, less the replays since, and never below zero
        self._cause, self._has_warned = "", False  # of the latest capture, for the warning
        self.captures = 0  # how many times the function has been traced

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not isinstance(self._function, types.FunctionType | Jitted):
            return self
        if (key := id(instance)) not in self._methods:
            if trees.is_container(instance) or not hasattr(instance, "__weakref__"):
                return types.MethodType(self, instance)
            reference = weakref.ref(instance, lambda _: self._methods.pop(key, None))
            self._methods[key] = _Method(self._function, self._waits, reference)
        return types.MethodType(self._methods[key], instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        """A copy of a model must not replay captures that name the original's tensors."""
        return Jitted(copy.deepcopy(self._function, memo), self._waits)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.is_active or not settings.replay:
            leaves: Sequence[Any]
            structure, leaves = flatten(args, kwargs)
            if (tensors := uploaded(leaves)) is not leaves:
                args, kwargs = unflatten(structure, tensors)
            result = self._function(*args, **kwargs)
        else:
            with lock:
                arguments = Arguments(args, kwargs)
                leaves, tensors = arguments.leaves, arguments.tensors
                self._forget_if_outdated()
                for known in self._captures.get(arguments.key, ()):
                    if known.accepts(arguments):
                        self._churn -= self._churn > 0
                        result = known.replay(arguments, self._waits)
                        break
                else:
                    result = self._capture(arguments)
        if tensors is not leaves:
            check_unwritten(leaves, tensors)
        return result

    def _forget_if_outdated(self) -> None:
        name = self._names.rebound()
        if name or self._version != Watched.version:
            self._cause = f"the name {name}" if name else "a Module's attribute"
            self._cause += " is rebound"
            self._captures.clear()
            self._version = Watched.version
        if self._choose is not ordering.choose:  # a test wants to choose the order of every plan
            self._captures.clear()
            self._escapes.clear()
            self._choose, self._churn = ordering.choose, 0

    def _capture(self, arguments: Arguments) -> Any:
        key, changes = arguments.key, _changes()
        self._warn_if_frequent(key)
        self.captures += 1
        with Uncollected():
            result, made = capture(self._function, arguments)
        if made is not None:
            self._escapes.pop(key, None)
            self._captures[key] = [made, *self._captures.get(key, [])][:_MAX_PER_KEY]
        elif self._escapes.get(key) == changes:  # only a first call may create state
            raise TraceError(
                f"jit: {self._name} keeps a tensor that it computed, as in `self.h = step(self.h)`,"
                " which a replay cannot repeat; write in place: `self.h.assign(step(self.h))`"
            )
        else:
            self._escapes[key] = _changes()
        for table in (self._captures, self._escapes):
            if len(table) > _MAX_KEYS:
                del table[next(iter(table))]
        return result

    def _warn_if_frequent(self, key: tuple[Any, ...]) -> None:
        if self._captures:
            parts = zip(KEY_PARTS, next(reversed(self._captures)), key)
            self._cause = next((cause for cause, old, new in parts if old != new), KEY_PARTS[1])
        self._churn += 1
        if self._churn >= _WARN_AFTER and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"jit: {self._name} is captured again and again because "
                f"{self._cause or 'it keeps tensors that it computed'}; "
                "pass what changes as a tensor or a bound lg.variable",
                stacklevel=5 if isinstance(self, _Method) else 4,
            )


class _Method(Jitted):
    """A jitted method's captures for one instance. They hold its tensors, so they die with it."""

    def __init__(
        self, function: Callable[..., Any], waits: bool, instance: weakref.ref[Any]
    ) -> None:
        super().__init__(function, waits)
        self._function = lambda *args, **kwargs: function(instance(), *args, **kwargs)

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)


@overload
def jit(function: Callable[..., Any], *, wait: bool = True) -> Jitted: ...
@overload
def jit(*, wait: bool = True) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, *, wait: bool = True) -> Any:
    """A function that gives what `function` gives, but runs its Python only when it must.

    With `wait=False` a replay on the CPU returns while it runs, as one on OpenCL always does.
    """
    if function is None:
        return functools.partial(jit, wait=wait)
    if not callable(function):
        raise TypeError(f"jit: expected a function, got {type(function).__name__}")
    return Jitted(function, wait)
