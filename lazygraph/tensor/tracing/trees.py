"""Nested containers, taken apart into their leaves and a hashable description of the rest.

A structure is LEAF, or `(type, value)` for a constant, or `(type, details, parts)`.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

Structure: TypeAlias = Any  # hashable
LEAF = None
_PLAIN = frozenset({int, bool, str, bytes, type(None)})
_INEXACT = (float, complex, np.generic)  # equal values of these can differ in their effect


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
    """Compares as it prints, so as to tell -0.0 from 0.0 and to match NaN to NaN."""

    def __hash__(self) -> int:
        return hash(repr(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Exactly) and repr(self.value) == repr(other.value)


def is_container(value: Any) -> bool:
    """A dataclass that can be called is a model or a layer, and is known by its identity."""
    is_record = dataclasses.is_dataclass(type(value)) and not callable(value)
    return is_record or isinstance(value, tuple | list | dict | set)


def flatten(tree: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Structure:
    """Append the leaves, and give the structure. `1`, `1.0` and `True` are three structures."""
    if is_leaf(tree):
        leaves.append(tree)
        return LEAF
    kind = type(tree)
    if kind in _PLAIN:
        return kind, tree
    details: Hashable = None
    if isinstance(tree, tuple | list | set):
        items = tree
    elif isinstance(tree, slice):
        items = (tree.start, tree.stop, tree.step)
    elif isinstance(tree, dict):
        keys = flatten([*tree], lambda _: False, [])
        details, items = (keys, getattr(tree, "default_factory", None)), [*tree.values()]
    elif is_container(tree):
        fields = [field.name for field in dataclasses.fields(tree)]
        details = names = tuple(dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]))
        items = [getattr(tree, name) for name in names]
    elif isinstance(tree, _INEXACT):
        return kind, Exactly(tree)
    else:
        return kind, tree if isinstance(tree, Hashable) else Same(tree)
    return kind, details, tuple([flatten(item, is_leaf, leaves) for item in items])


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    if len(structure) == 2:
        return structure[1].value if isinstance(structure[1], Same) else structure[1]
    kind, details, parts = structure
    items = [unflatten(part, leaves) for part in parts]
    if details is None:
        return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)
    if issubclass(kind, dict):
        keys, factory = details
        result = kind(factory) if issubclass(kind, defaultdict) else kind()
        for key, item in zip(unflatten(keys, leaves), items):
            result[key] = item
        return result
    record = object.__new__(kind)
    for name, item in zip(details, items):
        object.__setattr__(record, name, item)
    return record
