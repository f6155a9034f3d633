"""A jitted call's arguments, split into what a capture bakes in and what it takes each time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...errors import TraceError
from ...ir.dtypes import DType
from ...ir.integers import Int, Variable
from ...ir.region import Region
from ...ir.symbol import Symbol, wrap
from ...ir.view import Shape, View, capacity
from ...runtime.device import Device
from ...schedule.graph import Renamer
from ...settings import settings
from .. import creation
from ..core.storage import AnyStorage, Storage
from ..tensor import Packing, Tensor
from ..tracing import trees

_LEAVES = (Tensor, Symbol, np.ndarray)
_OWN_LEAVES = frozenset({Tensor, Symbol})


def is_leaf(value: Any) -> bool:
    return isinstance(value, _LEAVES)


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    return trees.flatten((args, kwargs) if kwargs else [*args], is_leaf)


def unflatten(structure: Hashable, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    tree = trees.unflatten(structure, iter(leaves))
    return tree if isinstance(tree, tuple) else (tuple(tree), {})


def uploaded(leaves: Sequence[Any]) -> Sequence[Any]:
    """The same leaves or, if there are NumPy arrays among them, a list with tensors instead."""
    for leaf in leaves:
        if isinstance(leaf, np.ndarray):
            device = next((x.device for x in leaves if isinstance(x, Tensor)), None)
            upload = creation.asarray
            return [upload(x, device=device) if isinstance(x, np.ndarray) else x for x in leaves]
    return leaves


def check_unwritten(leaves: Sequence[Any], tensors: Sequence[Any]) -> None:
    """After a call. A write to an array's upload would be lost, where NumPy would keep it."""
    for leaf, tensor in zip(leaves, tensors):
        if leaf is not tensor and tensor._storage.use().version:
            raise TraceError(
                "jit: the function writes a NumPy array among its arguments, of which it has only "
                "a copy; pass a tensor from lg.asarray, or write to x.copy()"
            )


class Outline(NamedTuple):
    """A tensor, with a number in place of its storage."""

    storage: int
    view: View
    dtype: DType
    device: Device
    packing: Packing


def fill(
    outline: Outline | Int, storages: Sequence[AnyStorage], rename: Callable[[Int], Int] | None
) -> Any:
    """The tensor or the run-time integer that an outline stands for."""
    if not isinstance(outline, Outline):
        return wrap(rename(outline) if rename else outline)
    number, view, dtype, device, packing = outline
    view = view.map(rename) if rename else view
    return Tensor._make(storages[number], view, dtype, device, packing)


# What it means when each part of a key differs from one call to the next.
KEY_PARTS = (
    "a Python value among its arguments changes",
    "an argument's shape, dtype, layout or sharing of storage changes",
    "the size of a tensor that an argument is sliced from changes",
    "the default device changes",
)


class _Offset(Variable):
    """A variable in place of what the caller had as a constant."""


class Arguments:
    """Every replay makes one, so its outlines are plain tuples, which take half as long."""

    __slots__ = ("key", "leaves", "storages", "tensors", "variables")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        structure: Hashable = None  # if the arguments are all leaves, as they usually are
        self.leaves: Sequence[Any] = args
        self.tensors: Sequence[Any] = args
        if kwargs or not _OWN_LEAVES.issuperset(map(type, args)):
            if kwargs or not all(map(is_leaf, args)):
                structure, self.leaves = flatten(args, kwargs)
            self.tensors = uploaded(self.leaves)
        self.storages: list[Storage] = []
        self.variables = rename = Renamer()
        numbers: dict[Storage, int] = {}
        outlines: list[Any] = []
        sizes: list[int] = []
        for leaf in self.tensors:
            if type(leaf) is Symbol:
                outlines.append(rename(leaf.expr))
                continue
            storage, view = leaf._storage.use(), leaf._view
            state = storage.state
            whole, nbytes = _extent(state.shape, state.dtype)
            if storage not in numbers:
                numbers[storage] = len(sizes)
                self.storages.append(storage)
                sizes.append(nbytes)
            if view is not whole and view != whole:
                if leaf._packing is None:
                    view = _movable(view, nbytes, leaf.dtype, leaf.device, len(rename))
                view = view.map(rename)
            outlines.append((numbers[storage], view, leaf.dtype, leaf.device, leaf._packing))
        self.key = (structure, tuple(outlines), tuple(sizes), settings.device)

    @property
    def structure(self) -> Hashable:
        return self.key[0] or flatten(tuple(self.leaves), {})[0]

    @property
    def outlines(self) -> list[Outline | Int]:
        return [Outline(*x) if isinstance(x, tuple) else x for x in self.key[1]]

    def integers(self) -> list[Int]:
        """What each variable is to the caller."""
        return [x.value or 0 if isinstance(x, _Offset) else x.expr for x in self.variables]


@lru_cache(maxsize=1024)
def _extent(shape: Shape, dtype: DType) -> tuple[View | None, int]:
    """The view of a whole state, if it has no variables, and the size of its buffer."""
    is_static = all(isinstance(size, int) for size in shape)
    return View.of(shape) if is_static else None, capacity(shape) * dtype.itemsize


@lru_cache(maxsize=1024)
def _movable(view: View, nbytes: int, dtype: DType, device: Device, number: int) -> View:
    """The view with a variable for its offset, so that every slice like it shares a capture."""
    if not isinstance(view.offset, int) or 0 in view.shape:
        return view
    unit = math.gcd(view.offset, max(device.target.alignment // dtype.itemsize, 1))
    region, at = Region.of(view, 1), view.offset // unit
    below, above = region.start // unit, (nbytes // dtype.itemsize - region.stop) // unit
    if min(below, above) < 0 or below == above == 0:
        return view
    offset = _Offset(f"offset{number}", at - below, at + above, at)
    return view._replace(offset=offset.expr * unit)
