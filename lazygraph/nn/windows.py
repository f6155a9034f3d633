"""Sliding windows, as views in which they overlap."""

from __future__ import annotations

from typing import NamedTuple

import lazygraph as lg

from ..ir.symbol import unwrap
from ..ir.view import View
from ..tensor import shapes
from .common import Sizes, per_axis


class Window(NamedTuple):
    """How a convolution or a pool moves along one axis."""

    size: int
    stride: int
    dilation: int
    before: int  # of padding
    after: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, name: str, length: int) -> int:
        """How many fit along an axis of this length, once it is padded."""
        room = length + self.before + self.after - self.span
        message = f"{name}: a kernel that spans {self.span} does not fit in a length of {length}"
        shapes.require(unwrap(room), message, ValueError)
        return room // self.stride + 1

    def slide(self, padded: lg.Tensor, axis: int) -> lg.Tensor:
        """Make two axes of one: the windows, and the elements of each."""
        (shape, strides, offset), step = padded._view, padded._view.strides[axis]
        count = (shape[axis] - self.span) // self.stride + 1
        sizes = (*shape[:axis], count, self.size, *shape[axis + 1 :])
        steps = (*strides[:axis], step * self.stride, step * self.dilation, *strides[axis + 1 :])
        return padded._with(View.strided(sizes, steps, offset))


def windows_of(
    name: str, rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[Window]:
    margins = per_axis(name, "padding", padding, rank, least=0)
    moves = {"kernel_size": size, "stride": stride, "dilation": dilation}
    each = [per_axis(name, label, sizes, rank) for label, sizes in moves.items()]
    return list(map(Window, *each, margins, margins))
