"""Nested containers, taken apart into their leaves and a hashable description of the rest.

That description is a *structure*: LEAF, or `(type, value)` for a constant, or `(type, details,
parts)` for a container, whose details are a dict's keys or a dataclass's field names. Structures
are plain tuples because `jit` makes and hashes one on every call.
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


def flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[Structure, list[Any]]:
    """The structure and the leaves. `1`, `1.0` and `True` are three different constants."""
    leaves: list[Any] = []
    return _structure(tree, is_leaf, leaves), leaves


def leaves_of(tree: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    return flatten(tree, is_leaf)[1]


def _structure(tree: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Structure:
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
        keys = _structure([*tree], lambda _: False, [])
        details, items = (keys, getattr(tree, "default_factory", None)), [*tree.values()]
    elif is_container(tree):
        fields = [field.name for field in dataclasses.fields(tree)]
        details = names = tuple(dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]))
        items = [getattr(tree, name) for name in names]
    elif isinstance(tree, _INEXACT):
        return kind, Exactly(tree)
    else:
        return kind, tree if isinstance(tree, Hashable) else Same(tree)
    return kind, details, tuple([_structure(item, is_leaf, leaves) for item in items])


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


def paths(structure: Structure, path: str) -> Iterator[str]:
    """Each leaf as one would index for it, starting from `path`: `carry[0]['h']`."""
    if structure is LEAF:
        yield path
    elif len(structure) == 3:
        kind, details, parts = structure
        is_dict = issubclass(kind, dict)
        keys = unflatten(details[0], iter(())) if is_dict else details or range(len(parts))
        for key, part in zip(keys, parts):
            yield from paths(part, f"{path}[{key!r}]")
