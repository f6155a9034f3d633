"""Calling a kernel of the tile language on tensors."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations, product
from typing import Any, overload
from weakref import WeakKeyDictionary

from ...errors import KernelError
from ...ir import dtypes, integers
from ...ir.region import Region
from ...ir.symbol import Symbol
from ...ir.uop import Call, Op, UOp
from ...lang import Reference, races, rebinding
from ...lang.builder import building
from ...lang.program import Native, Program
from ...lang.values import as_argument
from ...runtime.cache import Recent
from .. import elementwise
from ..core import writing
from ..core.evaluate import lock
from ..core.storage import apply_effect, tracing
from ..tensor import Tensor
from ..tracing import trees

Function = Callable[..., None]
_traces: WeakKeyDictionary[Function, Recent[tuple[Program, tuple[int, ...]]]] = WeakKeyDictionary()


@overload
def kernel(function: Function, *, pure: bool = False) -> Function: ...
@overload
def kernel(*, pure: bool = False) -> Callable[[Function], Function]: ...
def kernel(function: Function | None = None, *, pure: bool = False) -> Any:
    """Make a function of the tile language callable on tensors, which it writes in place, lazily.

    Tensors arrive as references and bound variables as indices. Other arguments arrive as they are.
    `pure` promises that its Python depends on nothing else, so that its traces can be kept.
    """
    if function is None:
        return functools.partial(kernel, pure=pure)
    if pure:  # a promise of this kernel alone, though others may have the same function
        function = functools.update_wrapper(functools.partial(function), function)
        _traces[function] = Recent(64)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        named = dict(signature.bind(*args, **kwargs).arguments)
        with lock:
            Launch(function, signature, named).record()

    return call


class Launch:
    """One call of a kernel, which has no effect until it is recorded."""

    def __init__(
        self, function: Function, signature: inspect.Signature, arguments: dict[str, Any]
    ) -> None:
        self.function, self.signature, self.arguments = function, signature, arguments
        self.name = function.__name__
        self.tensors: dict[str, Tensor] = {}
        self.visit(self.tensors.__setitem__)
        if not self.tensors:
            raise KernelError(f"{self.name}: a kernel needs at least one tensor argument")
        self.device = elementwise.common_device(self.name, self.tensors.values())

    def visit(self, change: Callable[[str, Tensor], Any]) -> dict[str, Any]:
        return {name: as_argument(name, x, Tensor, change) for name, x in self.arguments.items()}

    def trace(self) -> tuple[Program, tuple[int, ...]]:
        if self.function not in _traces:
            return self._trace()
        structure, leaves = trees.flatten(self.arguments, lambda x: isinstance(x, Tensor | Symbol))
        numbers = [x.expr for x in leaves if isinstance(x, Symbol)]
        views = [(x._view, x.dtype) for x in self.tensors.values()]
        key = (self.device.target, structure, *map(type, leaves), *numbers, *views)
        return _traces[self.function].get(key, self._trace)

    def _trace(self) -> tuple[Program, tuple[int, ...]]:
        offsets = []
        with building(self.name, self.device.target) as builder:

            def reference(name: str, _: Tensor) -> Reference:
                tensor = self.tensors[name]
                # A constant offset moves into the pointer, so that one kernel serves every slice.
                start = max(integers.constant(tensor._view.offset), 0)
                offsets.append(start * tensor.dtype.itemsize)
                view = tensor._view._replace(offset=tensor._view.offset - start)
                parameter = builder.parameter(math.gcd(offsets[-1], 16))
                return Reference(name, parameter, view, tensor.dtype)

            bound = inspect.BoundArguments(self.signature, self.visit(reference))
            if self.function(*bound.args, **bound.kwargs) is not None:
                raise KernelError(f"{self.name}: a kernel returns nothing; store to an argument")
            return self._checked(builder.finish()), tuple(offsets)

    def _checked(self, program: Program) -> Program:
        """Refuse what would run, and cannot be what was meant."""
        if store := races.shared_store(program):
            raise KernelError(
                f"{self.name}: several tasks store to the same elements of "
                f"{list(self.tensors)[store.parameter.number]}; give each task its own, or loop "
                "with lang.range or lang.tiles in place of lang.task or lang.tile"
            )
        if not program.written:
            rebound = rebinding.uses(inspect.unwrap(self.function).__code__).assigned
            if name := min(rebound & self.tensors.keys(), default=None):
                raise KernelError(
                    f"{self.name}: it stores nothing, since `{name} = ...` only rebinds a name; "
                    f"write `{name}[i] = ...`"
                )
        return program

    def _sharing(self, pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Those pairs of arguments that may overlap, for some value of the run-time integers."""
        return [(a, b) for a, b in pairs if may_overlap(self.tensors[a], self.tensors[b])]

    def record(self) -> None:
        given = dict(self.tensors)
        self.tensors |= {name: x.copy() for name, x in given.items() if x._packing is not None}
        program, offsets = self.trace()
        written = [name for number, name in enumerate(given) if number in program.written]
        storages = list(dict.fromkeys(writing.writable(self.name, given[name]) for name in written))
        for first, second in self._sharing(combinations(written, 2)):
            message = f"{self.name}: it writes both {first} and {second}, which overlap"
            _keep_apart(given[first], given[second], message)
        # An argument that is only read sees the data from before the call.
        only_read = [name for name in given if name not in written]
        if stale := self._sharing(product(only_read, written)):
            self.tensors |= {name: given[name].copy() for name, _ in stale}
            program, offsets = self.trace()
        if isinstance(program, Native):  # fail at the call, while the arguments are still usable
            self.device.kernel(program)

        def effect() -> UOp:
            states = tuple(tensor._storage.use().state for tensor in self.tensors.values())
            limits = tuple(map(_region, self.tensors.values()))
            call = Call(program, offsets, program.scalars, limits)
            return UOp(Op.CALL, states, call, (), dtypes.bool_, self.device)

        if storages:
            apply_effect(storages, effect)


def _region(x: Tensor) -> Region:
    return Region.of(x._view, x.dtype.itemsize)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    return a._storage.use() is b._storage.use() and _region(a).overlaps(_region(b))


def _keep_apart(first: Tensor, second: Tensor, message: str) -> None:
    """Raise if two views overlap: now, and under `jit` before every replay."""
    views = [(x._view, x.dtype.itemsize) for x in (first, second)]

    def check(values: Mapping[Any, int] | None = None) -> None:
        bound = functools.partial(integers.evaluate, values=values)
        if Region.overlaps(*(Region.of(view.map(bound), size) for view, size in views)):
            raise ValueError(message)

    check()
    if tracing.trace is not None:
        tracing.trace.checks.append(check)
