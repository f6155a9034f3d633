"""Nested containers, taken apart into their leaves and a hashable description of the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

LEAF = None
_PLAIN = frozenset({int, bool, str, bytes, type(None)})


class Same:
    """Compares by identity, and keeps the object alive so that its identity means something."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value


class Exactly(Same):
    """A float, which must tell -0.0 from 0.0 and match NaN to NaN."""

    def __hash__(self) -> int:
        return hash(repr(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Exactly) and repr(self.value) == repr(other.value)


def flatten(tree: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Hashable:
    """Append the leaves, and give the structure. `1`, `1.0` and `True` are three structures."""
    kind = type(tree)
    if is_leaf(tree):
        leaves.append(tree)
        return LEAF
    if kind in _PLAIN:
        return kind, tree
    if isinstance(tree, tuple | list):
        return kind, None, tuple([flatten(item, is_leaf, leaves) for item in tree])
    if isinstance(tree, dict):
        keys = tuple([flatten(key, lambda _: False, []) for key in tree])
        return kind, keys, tuple([flatten(item, is_leaf, leaves) for item in tree.values()])
    if dataclasses.is_dataclass(kind) and not callable(tree):
        names = tuple(field.name for field in dataclasses.fields(tree))
        return kind, names, tuple([flatten(getattr(tree, name), is_leaf, leaves) for name in names])
    if isinstance(tree, float) or kind is slice:
        return kind, Exactly(tree)
    return kind, tree if isinstance(tree, Hashable) else Same(tree)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    if len(structure) == 2:
        return structure[1].value if isinstance(structure[1], Same) else structure[1]
    kind, names, parts = structure
    items = [unflatten(part, leaves) for part in parts]
    if names is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if issubclass(kind, dict):
        result = kind()
        result.update(zip((unflatten(name, leaves) for name in names), items))
        return result
    result = object.__new__(kind)
    for name, item in zip(names, items):
        object.__setattr__(result, name, item)
    return result
