"""NumPy's indexing, for reads and for writes."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import dtypes, integers
from ..ir.integers import Int
from ..ir.symbol import Symbol, unwrap
from ..ir.uop import Op
from ..ir.view import Shape, View
from . import creation, elementwise, manipulation, scatter, shapes
from .core import host, writing
from .core.evaluate import lock
from .kernel import may_overlap
from .tensor import Tensor

_BASIC = (int, slice, Symbol, type(None), type(...))


def _shape_of(x: Any) -> Shape:
    return x._view.shape if isinstance(x, Tensor) else np.shape(x)


@dataclass
class _Selection:
    """`base[indices]`, with the dimensions that the indices make then moved to `position`."""

    base: Tensor
    indices: list[Any]  # tensors, or host arrays that are known to be in range
    position: int

    @property
    def picked(self) -> Shape:
        try:
            return shapes.broadcast("index", *map(_shape_of, self.indices))
        except ValueError as error:
            raise IndexError(str(error)) from None

    @property
    def order(self) -> list[int]:
        """From the gathered dimensions, picked ones first, to the result's."""
        count = len(self.picked)
        rest = list(range(count, count + self.base.ndim - len(self.indices)))
        return [*rest[: self.position], *range(count), *rest[self.position :]]

    def tensors(self) -> list[Tensor]:
        found = (creation.asarray(x, int, self.base.device) for x in self.indices)
        return [manipulation.broadcast_to(x, self.picked) for x in found]


def _entry(item: Any) -> Any:
    if isinstance(item, bool | np.bool_):
        return np.asarray(item)
    if isinstance(item, _BASIC):
        return item
    if hasattr(item, "__index__") and not isinstance(item, Tensor | np.ndarray):
        return operator.index(item)
    if hasattr(item, "bind"):
        raise IndexError("a variable can be an index once it has a value: use variable.bind(value)")
    if not isinstance(item, Tensor):
        is_typed = isinstance(item, np.ndarray) or np.size(item)  # an empty list counts as integers
        item = np.asarray(item, None if is_typed else int)
    if item.dtype not in dtypes.INTEGERS and item.dtype != dtypes.bool_:
        raise IndexError(
            f"an index must be an integer, a slice, or integers or bools, not {item.dtype}"
        )
    return item


def _is_mask(entry: Any) -> bool:
    return not isinstance(entry, _BASIC) and entry.dtype == dtypes.bool_


def _entries(x: Tensor, key: Any) -> tuple[list[Any], int]:
    """The parts of a key, with one ellipsis, and the number of dimensions that it stands for."""
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(entry is ... for entry in entries)
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
    if ellipses > 1 or used > x.ndim:
        problem = "more than one ellipsis" if ellipses > 1 else f"{used} indices"
        raise IndexError(f"index: got {problem} for a tensor of shape {x.shape}")
    return entries + [...] * (not ellipses), x.ndim - used


def _slice(part: slice, size: Int) -> tuple[Int, Int, int]:
    """Start, count and step. Run-time bounds are never clamped: they must fit."""
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError("index: a slice's step cannot be zero")
    is_symbolic = isinstance(part.start, Symbol) or isinstance(part.stop, Symbol)
    if isinstance(size, int) and not is_symbolic:
        chosen = range(*part.indices(size))
        return chosen.start if chosen else 0, len(chosen), step

    def end(bound: Any, default: Int) -> Int:
        at = default if bound is None else unwrap(bound)
        return at + size if bound is not None and integers.greatest(at) < 0 else at

    first, last = (0, size) if step > 0 else (size - 1, -1)
    start, stop = end(part.start, first), end(part.stop, last)
    low, high = (start, stop) if step > 0 else (stop + 1, start + 1)
    for margin in (low, high - low, size - high):
        shapes.require(margin, f"index: the slice {start}:{stop} does not fit in size {size}")
    return start, integers.ceil_div(high - low, abs(step)), step


def _position(at: Any, size: Int) -> Int:
    index, message = unwrap(at), f"index {at} is out of range for size {size}"
    index = index + size if integers.greatest(index) < 0 else index
    has_either_sign = integers.least(index) < 0 <= integers.greatest(unwrap(at))
    shapes.require(index + size if has_either_sign else index, message)
    shapes.require(size - 1 - index, message)
    return index % size if has_either_sign else index


def _check_mask(mask: Any, sizes: Shape) -> None:
    shape = _shape_of(mask)
    if any(own not in (0, size) for own, size in zip(shape, sizes)):  # 0 fits any, as in NumPy
        raise IndexError(f"index: a mask of shape {shape} does not match dimensions {sizes}")


def _select(x: Tensor, entries: list[Any], skipped: int) -> _Selection:
    sizes, steps, offset = x._view
    plain: list[tuple[Int, int]] = []  # the size and stride of each dimension
    picked: list[tuple[Int, int]] = []
    indices: list[Any] = []
    places: list[tuple[int, int]] = []  # of arrays and integers: in the key, and among `plain`
    axis = 0
    for number, entry in enumerate(entries):
        if entry is None:
            plain.append((1, 0))
        elif entry is ...:
            plain += zip(sizes[axis : axis + skipped], steps[axis:])
            axis += skipped
        elif isinstance(entry, slice):
            start, count, step = _slice(entry, sizes[axis])
            plain.append((count, steps[axis] * step))
            offset, axis = offset + start * steps[axis], axis + 1
        else:
            places.append((number, len(plain)))
            width = entry.ndim if _is_mask(entry) else 1
            if isinstance(entry, int | Symbol):
                offset = offset + _position(entry, sizes[axis]) * steps[axis]
            elif _is_mask(entry):
                _check_mask(entry, sizes[axis : axis + width])
                indices += np.nonzero(np.atleast_1d(host.for_shape("index", entry)))
                picked += list(zip(sizes[axis : axis + width], steps[axis:])) or [(1, 0)]
            else:
                if isinstance(entry, np.ndarray) and entry.size:
                    _position(entry.min(), sizes[axis])
                    _position(entry.max(), sizes[axis])
                elif sizes[axis] == 0 and entry.size != 0:
                    raise IndexError("index: the axis is empty")
                indices.append(entry)
                picked.append((sizes[axis], steps[axis]))
            axis += width
    dimensions = picked + plain
    shape = shapes.checked("index", tuple(size for size, _ in dimensions))
    base = x._with(View.strided(shape, [step for _, step in dimensions], offset))
    together = places and places[-1][0] - places[0][0] < len(places)
    return _Selection(base, indices, places[0][1] if together else 0)


def read(x: Tensor, key: Any) -> Tensor:
    selection = _select(x, *_entries(x, key))
    base = selection.base
    if not selection.indices:
        has_ellipsis = any(item is ... for item in (key if isinstance(key, tuple) else (key,)))
        return base if base.ndim or has_ellipsis else base.copy()
    shape = shapes.checked("index", selection.picked + base._view.shape[len(selection.indices) :])
    with lock:
        src = (base._value(), *(index._value() for index in selection.tensors()))
        gathered = Tensor._computed(Op.GATHER, src, None, shape, x.dtype, x.device)
    return gathered.transpose(selection.order).copy() if selection.position else gathered


def write(x: Tensor, key: Any, value: Any) -> None:
    entries, skipped = _entries(x, key)
    if not _write_where(x, entries, skipped, value):
        _put(_select(x, entries, skipped), value, add=False)


def scatter_add(x: Any, key: Any, values: Any, /) -> Tensor:
    """A copy of `x` with `values` added at `key`, each time that it is picked: `np.add.at`."""
    result = creation.as_tensor(x).copy()
    operand = values if elementwise.is_scalar(values) else creation.as_tensor(values, result)
    writing.check_kind("scatter_add", elementwise.result_type(result, operand), result)
    _put(_select(result, *_entries(result, key)), values, add=True)
    return result


def _put(selection: _Selection, value: Any, add: bool) -> None:
    base = selection.base
    if not selection.indices:
        writing.assign(base, base + writing.fitted(value, base, base._view.shape) if add else value)
        return
    gathered, order = selection.picked + base._view.shape[len(selection.indices) :], selection.order
    value = writing.fitted(value, base, tuple(gathered[at] for at in order))
    writing.writable("assign", base)
    if 0 not in gathered:
        rows = manipulation.permute_dims(value, np.argsort(order).tolist())
        rows = rows.copy() if may_overlap(rows, base) else rows
        distinct = integers.product(selection.picked) == 1 or _are_distinct(selection)
        scatter.scatter(base, selection.tensors(), rows, add, distinct)


def _are_distinct(selection: _Selection) -> bool:
    """Whether the host can tell that no element is picked twice."""
    sizes: Any = selection.base._view.shape[: len(selection.indices)]
    if not all(isinstance(known, np.ndarray | int) for known in [*selection.indices, *sizes]):
        return False
    flat = np.ravel_multi_index([x.astype(int) for x in selection.indices], sizes, mode="wrap")
    return len(np.unique(flat)) == np.size(flat)


def _write_where(x: Tensor, entries: list[Any], skipped: int, value: Any) -> bool:
    """Write through a lone mask without counting its true elements, if the value allows that."""
    arrays = [
        at for at, entry in enumerate(entries) if not isinstance(entry, slice) and entry is not ...
    ]
    if len(arrays) != 1 or not _is_mask(mask := entries[arrays[0]]):
        return False
    whole = [*entries[: arrays[0]], *[slice(None)] * mask.ndim, *entries[arrays[0] + 1 :]]
    region = _select(x, whole, skipped).base
    before = sum(skipped if entry is ... else 1 for entry in entries[: arrays[0]])
    shape, after = region._view.shape, before + mask.ndim
    _check_mask(mask, shape[before:after])
    given = _shape_of(value)
    trailing = len(shape) - after
    if 0 in _shape_of(mask) or (len(given) > trailing and given[-trailing - 1] != 1):
        return False
    value = writing.fitted(value, x, (*shape[:before], 1, *shape[after:]))
    value = value.reshape(*shape[:before], *[1] * mask.ndim, *shape[after:])
    mask = creation.asarray(mask, device=x.device)[(..., *[None] * trailing)]
    writing.assign(region, elementwise.where(mask, value, region))
    return True


def take(x: Any, indices: Any, /, axis: int | None = None) -> Tensor:
    x = manipulation.flatten(x) if axis is None else creation.as_tensor(x)
    at = shapes.as_axis("take", axis or 0, x.ndim)
    return x[manipulation.along(at, creation.as_tensor(indices, x))]


def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1) -> Tensor:
    x = manipulation.flatten(x) if axis is None else creation.as_tensor(x)
    indices, at = (
        creation.as_tensor(indices, x),
        shapes.as_axis("take_along_axis", axis or 0, x.ndim),
    )
    if indices.ndim != x.ndim or indices.dtype not in dtypes.INTEGERS:
        raise ValueError(
            f"take_along_axis: expected integers with {x.ndim} dimensions, "
            f"got {indices.dtype}{list(indices.shape)}"
        )
    rank = x.ndim
    while rank > at + 1 and indices._view.shape[rank - 1] == 1:  # so that whole rows move
        rank -= 1
    key = creation.index_grids(x.shape[:rank], x.device)
    key[at] = indices.squeeze(range(rank, x.ndim))
    return x[tuple(key)]
