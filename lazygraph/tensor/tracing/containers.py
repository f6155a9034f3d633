"""The tensors within containers and modules."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeGuard

from ..tensor import Tensor
from . import trees


class HasParameters(Protocol):
    """All that the transforms know of a module."""

    def named_parameters(self) -> Iterable[tuple[str, Tensor]]: ...


def is_module(value: Any) -> TypeGuard[HasParameters]:
    return hasattr(type(value), "named_parameters")


def split(tree: Any) -> tuple[trees.Structure, list[Tensor]]:
    """A container's structure and its tensors. A module is part of the structure."""
    return trees.flatten(tree, lambda value: isinstance(value, Tensor))


def join(structure: trees.Structure, leaves: Sequence[Any]) -> Any:
    return trees.unflatten(structure, iter(leaves))
