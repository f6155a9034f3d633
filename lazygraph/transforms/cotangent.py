"""The gradient with respect to one node, as its users contribute it.

A user of a view contributes to part of the node. A few such parts are padded with zeros and summed,
which fuses. Many are added in place, which costs only their own size.

The states of a buffer hand one gradient back from write to write. Each write takes the part that it
stored, and leaves zeros there for the states before it.
"""

from __future__ import annotations

import operator
from collections import Counter
from functools import reduce
from typing import Any

import numpy as np

from ..ir.uop import UOp
from ..ir.view import View, capacity
from ..tensor import Tensor
from ..tensor.creation import zeros
from .parts import Part, plain_parts

_MAX_FUSED_PARTS = 16
_MAX_FUSED_SUM = 4  # a longer sum comes from a loop, whose trips should all run the same kernel


class Cotangent:
    def __init__(self, node: UOp) -> None:
        self.node, self._whole = node, View.of(node.shape)
        self._parts: dict[View, Tensor] = {}
        self._counts: Counter[View] = Counter()  # of the contributions to each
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
        """The sum of all that has been contributed. Other cotangents may share its storage."""
        terms: list[Tensor] = []  # each as large as the node
        partial: list[Part] = []
        for view, value in self._parts.items():
            for part in [Part(value, view)] if view == self._whole else plain_parts(value, view):
                if part.covers(self._whole):
                    terms.append(part.reshaped(self._whole))
                else:
                    partial.append(part)
        is_static = _is_static(self._whole) and all(_is_static(part.view) for part in partial)
        if self._later is not None:
            terms.append(self._erased.apply(self._later))
        elif is_static and len(partial) <= _MAX_FUSED_PARTS:
            terms += [part.padded(self.node.shape) for part in partial]
            partial = []
        total = reduce(operator.add, terms) if terms else self._zeros()
        if partial and total is not self._later:  # which alone is ours to write
            total = total.copy()
        for value, view in partial:
            total._with(view).assign(total._with(view) + value)
        return total

    def _settled(self) -> Tensor:
        """The total, in a storage of its own that is laid out like the node's."""
        total = self.total()
        self._later, self._parts = total if total is self._later else total.copy(), {}
        return self._later

    def take(self, view: View) -> Tensor:
        """The gradient of what a write stored in this view. Earlier states get none of it."""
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
        # Whether each element is in one of them, as long as none has a run-time size or offset.
        self._marks: np.ndarray | None = None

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
