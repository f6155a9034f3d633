"""Calling a kernel of the tile language on tensors."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from itertools import combinations
from typing import Any

from ..errors import KernelError
from ..ir import dtypes, integers
from ..ir.region import Region
from ..ir.symbol import Symbol
from ..ir.uop import Call, Op, UOp
from ..lang import Index, Reference
from ..lang.builder import building
from ..lang.program import Program
from . import elementwise, writing
from .evaluate import lock
from .storage import apply_effect
from .tensor import Tensor


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make a function of the tile language callable on tensors, which it writes in place, lazily.

    Tensors arrive as references and bound variables as indices. Other arguments arrive as they are.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        named = dict(signature.bind(*args, **kwargs).arguments)
        with lock:
            _Launch(function, signature, named).record()

    return call


class _Launch:
    def __init__(
        self, function: Callable[..., None], signature: inspect.Signature, arguments: dict[str, Any]
    ) -> None:
        self.function, self.signature, self.arguments = function, signature, arguments
        self.name = function.__name__
        self.tensors: dict[str, Tensor] = {}
        self._visit(self.tensors.__setitem__)
        if not self.tensors:
            raise KernelError(f"{self.name}: a kernel needs at least one tensor argument")
        self.device = elementwise.common_device(self.name, self.tensors.values())

    def _visit(self, change: Callable[[str, Tensor], Any]) -> dict[str, Any]:
        """The arguments with each tensor changed, inside tuples, lists and dicts too."""

        def visit(name: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return change(name, value)
            if type(value) in (tuple, list):
                return type(value)(visit(f"{name}[{at}]", item) for at, item in enumerate(value))
            if isinstance(value, dict):
                return {key: visit(f"{name}[{key!r}]", item) for key, item in value.items()}
            return Index(value.expr) if isinstance(value, Symbol) else value

        return {name: visit(name, value) for name, value in self.arguments.items()}

    def _trace(self) -> tuple[Program, tuple[int, ...]]:
        offsets = []
        with building(self.name, self.device.target) as builder:

            def reference(name: str, _: Tensor) -> Reference:
                tensor = self.tensors[name]
                start = max(integers.constant(tensor._view.offset), 0)
                offsets.append(start * tensor.dtype.itemsize)
                view = tensor._view._replace(offset=tensor._view.offset - start)
                return Reference(
                    name, builder.parameter(math.gcd(offsets[-1], 16)), view, tensor.dtype
                )

            bound = inspect.BoundArguments(self.signature, self._visit(reference))  # type: ignore[arg-type]
            if self.function(*bound.args, **bound.kwargs) is not None:
                raise KernelError(f"{self.name}: a kernel returns nothing; store to an argument")
            return builder.finish(), tuple(offsets)

    def _overlap(self, first: str, second: str) -> bool:
        a, b = self.tensors[first], self.tensors[second]
        shared = a._storage.use() is b._storage.use()
        return shared and Region.of(a._view, a.dtype.itemsize).overlaps(
            Region.of(b._view, b.dtype.itemsize)
        )

    def record(self) -> None:
        names, given = list(self.tensors), dict(self.tensors)
        self.tensors |= {name: x.copy() for name, x in given.items() if x._packing is not None}
        program, offsets = self._trace()
        written = [names[number] for number in program.written]
        storages = list(dict.fromkeys(writing.writable(self.name, given[name]) for name in written))
        for first, second in combinations(written, 2):
            if self._overlap(first, second):
                raise ValueError(f"{self.name}: it writes both {first} and {second}, which overlap")
        # An argument that is only read sees the data from before the call.
        if stale := [
            n for n in names if n not in written and any(self._overlap(n, w) for w in written)
        ]:
            self.tensors |= {name: self.tensors[name].copy() for name in stale}
            program, offsets = self._trace()

        def effect() -> UOp:
            states = tuple(tensor._storage.use().state for tensor in self.tensors.values())
            call = Call(program, offsets, tuple(variable.expr for variable in program.variables))
            return UOp(Op.CALL, states, call, (), dtypes.bool_, self.device)

        if storages:
            apply_effect(storages, effect)
