"""NumPy's indexing, for reads and for writes.

A key's slices, integers and `None`s only make a view. Its arrays and masks then *pick* from that
view, by a gather or a scatter.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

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

_BASIC = (int, slice, Symbol, type(None), EllipsisType)


def _shape_of(x: Any) -> Shape:
    return x._view.shape if isinstance(x, Tensor) else np.shape(x)


class _Dimension(NamedTuple):
    size: Int
    stride: int


@dataclass
class _Selection:
    """`base[indices]`, with the dimensions that the indices make then moved to `position`."""

    base: Tensor
    indices: list[Any]  # tensors, or host arrays that are known to be in range
    position: int

    @property
    def picked(self) -> Shape:
        """The shape that the indices broadcast to."""
        try:
            return shapes.broadcast("index", *map(_shape_of, self.indices))
        except ValueError as error:
            raise IndexError(str(error)) from None

    @property
    def gathered(self) -> Shape:
        """The shape of `base[indices]`."""
        return self.picked + self.base._view.shape[len(self.indices) :]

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
    """One part of a key: one of `_BASIC`, or an array or tensor of integers or bools."""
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


def _axes_of(entry: Any) -> int:
    """How many axes a slice, an integer or an array indexes."""
    return entry.ndim if _is_mask(entry) else 1


def _entries(x: Tensor, key: Any) -> tuple[list[Any], int]:
    """The parts of a key, with one ellipsis, and the number of dimensions that it stands for."""
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(entry is ... for entry in entries)
    used = sum(_axes_of(entry) for entry in entries if entry is not None and entry is not ...)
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
    """An integer index, checked and counted from the start."""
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


def _check_array(entry: Any, size: Int) -> None:
    """As far as the host can. A tensor's values are checked by the kernel that reads them."""
    if isinstance(entry, np.ndarray) and entry.size:
        _position(entry.min(), size)
        _position(entry.max(), size)
    elif size == 0 and entry.size != 0:
        raise IndexError("index: the axis is empty")


def _select(x: Tensor, entries: list[Any], skipped: int) -> _Selection:
    sizes, steps, offset = x._view
    plain: list[_Dimension] = []  # that slices, `None` and the ellipsis leave
    picked: list[_Dimension] = []  # that the indices pick from
    indices: list[Any] = []
    advanced: list[int] = []  # where in the key the arrays are, and the integers, which count too
    axis = position = 0
    for number, entry in enumerate(entries):
        if entry is None:
            plain.append(_Dimension(1, 0))
        elif entry is ...:
            plain += map(_Dimension, sizes[axis : axis + skipped], steps[axis:])
            axis += skipped
        elif isinstance(entry, slice):
            start, count, step = _slice(entry, sizes[axis])
            plain.append(_Dimension(count, steps[axis] * step))
            offset, axis = offset + start * steps[axis], axis + 1
        else:
            advanced.append(number)
            position, end = len(plain), axis + _axes_of(entry)
            if isinstance(entry, int | Symbol):
                offset = offset + _position(entry, sizes[axis]) * steps[axis]
            elif _is_mask(entry):
                _check_mask(entry, sizes[axis:end])
                indices += np.nonzero(np.atleast_1d(host.for_shape("index", entry)))
                # A lone True or False indexes no axis, and picks from a new one.
                picked += [*map(_Dimension, sizes[axis:end], steps[axis:])] or [_Dimension(1, 0)]
            else:
                _check_array(entry, sizes[axis])
                indices.append(entry)
                picked.append(_Dimension(sizes[axis], steps[axis]))
            axis = end
    dimensions = picked + plain
    shape = shapes.checked("index", tuple([each.size for each in dimensions]))
    base = x._with(View.strided(shape, [each.stride for each in dimensions], offset))
    # NumPy leaves the picked dimensions in place if they are neighbours, and else puts them first.
    are_neighbours = advanced and advanced[-1] - advanced[0] < len(advanced)
    return _Selection(base, indices, position if are_neighbours else 0)


def read(x: Tensor, key: Any) -> Tensor:
    selection = _select(x, *_entries(x, key))
    base = selection.base
    if not selection.indices:
        has_ellipsis = any(item is ... for item in (key if isinstance(key, tuple) else (key,)))
        return base if base.ndim or has_ellipsis else base.copy()  # NumPy gives a scalar
    shape = shapes.checked("index", selection.gathered)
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
    gathered, order = selection.gathered, selection.order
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
    others = [at for at, entry in enumerate(entries) if not isinstance(entry, slice | EllipsisType)]
    if len(others) != 1 or not _is_mask(mask := entries[others[0]]):
        return False
    leading, following = entries[: others[0]], entries[others[0] + 1 :]
    region = _select(x, [*leading, *[slice(None)] * mask.ndim, *following], skipped).base
    before = sum(skipped if entry is ... else 1 for entry in leading)
    shape, after = region._view.shape, before + mask.ndim  # the mask's axes lie between
    _check_mask(mask, shape[before:after])
    given = _shape_of(value)
    trailing = len(shape) - after
    if 0 in _shape_of(mask) or (len(given) > trailing and given[-trailing - 1] != 1):
        return False  # the value may differ from one true element to the next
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
    indices = creation.as_tensor(indices, x)
    at = shapes.as_axis("take_along_axis", axis or 0, x.ndim)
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
