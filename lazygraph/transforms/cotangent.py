"""The gradient with respect to one node, as its users contribute it.

A user of a view contributes to part of the node. A few such parts are padded with zeros and summed,
which fuses. Many are added in place, which costs only their own size.
"""

from __future__ import annotations

import operator
from collections import Counter
from functools import reduce
from typing import Any

import numpy as np

from ..ir.integers import ceil_div, greatest, product
from ..ir.uop import UOp
from ..ir.view import View, capacity
from ..tensor import Tensor, shapes
from ..tensor.creation import zeros
from ..tensor.manipulation import along, concat, flip

_MAX_FUSED_PARTS = 16
_MAX_FUSED_SUM = 4  # a longer sum comes from a loop, whose trips should all run the same kernel


class Cotangent:
    def __init__(self, node: UOp) -> None:
        self.node, self._whole = node, View.of(node.shape)
        self._parts: dict[View, Tensor] = {}
        self._counts: Counter[View] = Counter()
        # What later states of the buffer have passed back, less the views that writes replaced.
        self._later: Tensor | None = None
        self._erased = _Erased(node)

    def add(self, value: Tensor, view: View | None = None) -> None:
        view = view or self._whole
        self._counts[view] += 1
        if view in self._parts:
            value = self._parts[view] + value
        self._parts[view] = value.contiguous() if self._counts[view] > _MAX_FUSED_SUM else value

    def total(self) -> Tensor:
        """Other cotangents may share its storage."""
        terms: list[Tensor] = []
        parts: list[tuple[Tensor, View]] = []
        for view, value in self._parts.items():
            for part in [(value, view)] if view == self._whole else _injective(value, view):
                if _is_whole(part[1], self._whole):
                    terms.append(_relaid(part[0], self._whole))
                else:
                    parts.append(part)
        is_static = _is_static(self._whole) and all(_is_static(view) for _, view in parts)
        if self._later is not None:
            terms.append(self._erased.apply(self._later))
        elif is_static and len(parts) <= _MAX_FUSED_PARTS:
            size = capacity(self.node.shape)
            padded = (_padded(x, view.strides, view.offset, size) for x, view in parts)
            terms, parts = terms + [x.reshape(self.node.shape) for x in padded], []
        total = reduce(operator.add, terms) if terms else self._zeros()
        total = total.copy() if parts and total is not self._later else total
        for value, view in parts:
            total._with(view).assign(total._with(view) + value)
        return total

    def _settled(self) -> Tensor:
        """The total, in a storage of its own that is laid out like the node's."""
        total = self.total()
        self._later, self._parts = total if total is self._later else total.copy(), {}
        return self._later

    def take(self, view: View) -> Tensor:
        """The part that belongs to the write which made this view what it is."""
        total = self._later
        if total is None or self._parts or self._erased.may_overlap(view):
            total = self._settled()
        self._erased.add(view)
        return total._with(view).copy()

    def pass_to(self, earlier: Cotangent) -> None:
        """Give all that no write has taken to the state before."""
        if self._parts:
            self._settled()
        earlier._later, earlier._erased = self._later, self._erased

    def _zeros(self) -> Tensor:
        return zeros(self.node.shape, self.node.dtype, self.node.device)


class _Erased:
    """Views that are due to become zero. Most writes are disjoint, and never need that done."""

    def __init__(self, node: UOp) -> None:
        self._size = capacity(node.shape)
        self._views: list[View] = []
        self._marks: np.ndarray | None = None  # of each element, while every view is static

    def _marked(self, view: Any) -> np.ndarray:
        return np.ndarray(view.shape, bool, self._marks, view.offset, view.strides)

    def add(self, view: View) -> None:
        if not self._views:
            self._marks = np.zeros(self._size, bool)
        if self._marks is not None and _is_static(view):
            self._marked(view)[...] = True
        else:
            self._marks = None
        self._views.append(view)

    def may_overlap(self, view: View) -> bool:
        is_known = self._marks is not None and _is_static(view)
        return bool(self._views) and (not is_known or bool(self._marked(view).any()))

    def apply(self, total: Tensor) -> Tensor:
        while self._views:
            total._with(self._views.pop()).assign(0)
        return total


def _is_static(view: View) -> bool:
    return all(isinstance(number, int) for number in (*view.shape, view.offset))


def _injective(value: Tensor, view: View) -> list[tuple[Tensor, View]]:
    """The same contribution, to views whose strides descend and whose elements are distinct."""
    shape, strides, offset = view
    repeated = [at for at, step in enumerate(strides) if step == 0 and shape[at] != 1]
    value = value.sum(repeated, keepdims=True) if repeated else value
    backward = [at for at, step in enumerate(strides) if step < 0]
    offset = sum((strides[at] * (shape[at] - 1) for at in backward), offset)
    axes = [at for at, step in enumerate(strides) if step]
    axes.sort(key=lambda at: (-abs(strides[at]), greatest(shape[at])))
    value = flip(value, backward) if backward else value
    view = View(tuple(shape[at] for at in axes), tuple(abs(strides[at]) for at in axes), offset)
    return _without_overlap(value._with(value._view.permute(axes)), view)


def _without_overlap(value: Tensor, view: View) -> list[tuple[Tensor, View]]:
    """Windows that overlap are cut along whichever axis gives the fewest pieces."""
    sizes, strides, reach = [greatest(size) for size in view.shape], view.strides, 0
    for axis in reversed(range(len(sizes))):
        if strides[axis] <= reach:
            break
        reach += (sizes[axis] - 1) * strides[axis]
    else:
        return [(value, view)]
    inner = axis + 1
    surplus = ceil_div(reach - strides[axis] + 1, strides[inner])
    cuts = [(axis, 1), (inner, max(sizes[inner] - surplus, 1))]
    cuts = [cut for cut in cuts if isinstance(view.shape[cut[0]], int)]
    if not cuts:
        raise NotImplementedError("grad: windows that overlap must have a fixed size or count")
    axis, length = min(cuts, key=lambda cut: ceil_div(sizes[cut[0]], cut[1]))
    shapes.few("grad", ceil_div(sizes[axis], length), "overlapping windows")
    pieces = []
    for start in range(0, sizes[axis], length):
        piece = value[along(axis, slice(start, start + length))]
        offset = view.offset + start * strides[axis]
        pieces += _injective(piece, View.strided(piece._view.shape, strides, offset))
    return pieces


def _is_whole(view: View, whole: View) -> bool:
    is_as_large = product(view.shape) == product(whole.shape)
    return view == whole or (is_as_large and view.reshape(whole.shape) == whole)


def _relaid(value: Tensor, whole: View) -> Tensor:
    reshaped = value._view.reshape(whole.shape)
    return value._with(reshaped) if reshaped else value.copy()._with(whole)


def _pad(x: Tensor, axis: int, before: int, size: int) -> Tensor:
    """`x` from position `before` on, among zeros, cut off at this size."""
    axis %= x.ndim

    def blank(count: int) -> Tensor:
        return zeros((*x.shape[:axis], max(count, 0), *x.shape[axis + 1 :]), x.dtype, x.device)

    if before or size > x.shape[axis]:
        x = concat([blank(before), x, blank(size - before - x.shape[axis])], axis)
    return x[along(axis, slice(size))]


def _padded(value: Tensor, strides: tuple[int, ...], offset: Any, size: int) -> Tensor:
    """Zeros of this size in place of the last axes, which lie among them at these strides."""
    if not strides:
        return _pad(value[..., None], -1, offset, size)
    step, inner = strides[0], strides[1:]
    outer = value.shape[: value.ndim - len(strides)]
    reach = sum((n - 1) * stride for n, stride in zip(value.shape[len(outer) + 1 :], inner))
    row, column = divmod(offset, step)
    shift = 0 if column + reach < step else column
    rows = _padded(value, inner, column - shift, step)
    rows = _pad(rows, -2, row, ceil_div(size - shift, step))
    return _pad(rows.reshape(*outer, -1), -1, shift, size)
