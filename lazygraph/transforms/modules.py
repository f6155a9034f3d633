"""All that transforms know of modules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol, TypeGuard

from ..tensor import Tensor


class HasParameters(Protocol):
    def named_parameters(self) -> Iterable[tuple[str, Tensor]]: ...


def is_module(value: Any) -> TypeGuard[HasParameters]:
    return hasattr(type(value), "named_parameters")
