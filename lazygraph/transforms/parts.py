"""The gradient of a view, as parts of the gradient of the buffer that it views.

A view may repeat elements, run backwards, or overlap itself as sliding windows do. Its gradient is
first cut into *plain* parts, which do none of that. A plain part can be added in place, or be
padded with zeros to the whole buffer's size, which fuses with whatever reads it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ir.integers import ceil_div, greatest, product
from ..ir.view import Shape, View, capacity
from ..tensor import Tensor, shapes
from ..tensor.creation import zeros
from ..tensor.manipulation import along, concat, flip


class Part(NamedTuple):
    value: Tensor
    view: View  # where in the buffer it belongs

    def covers(self, whole: View) -> bool:
        is_as_large = product(self.view.shape) == product(whole.shape)
        return self.view == whole or (is_as_large and self.view.reshape(whole.shape) == whole)

    def reshaped(self, whole: View) -> Tensor:
        """The value in the shape of the buffer, which it covers."""
        view = self.value._view.reshape(whole.shape)
        return self.value._with(view) if view else self.value.copy()._with(whole)

    def padded(self, shape: Shape) -> Tensor:
        """The value in its place, in a buffer of zeros. The part must be plain."""
        flat = _among_zeros(self.value, self.view.strides, self.view.offset, capacity(shape))
        return flat.reshape(shape)


def plain_parts(value: Tensor, view: View) -> list[Part]:
    """The same gradient, for views whose strides descend and whose elements are distinct."""
    shape, strides, offset = view
    repeated = [at for at, step in enumerate(strides) if step == 0 and shape[at] != 1]
    value = value.sum(repeated, keepdims=True) if repeated else value
    backward = [at for at, step in enumerate(strides) if step < 0]
    value = flip(value, backward) if backward else value
    offset = sum((strides[at] * (shape[at] - 1) for at in backward), offset)
    axes = [at for at, step in enumerate(strides) if step]
    axes.sort(key=lambda at: (-abs(strides[at]), greatest(shape[at])))
    view = View(tuple(shape[at] for at in axes), tuple(abs(strides[at]) for at in axes), offset)
    return _without_overlap(value._with(value._view.permute(axes)), view)


def _without_overlap(value: Tensor, view: View) -> list[Part]:
    """Cut a view with descending strides along whichever axis gives the fewest pieces."""
    sizes, strides = [greatest(size) for size in view.shape], view.strides
    reach = 0  # from the first element to the last, of the axes within this one
    for axis in reversed(range(len(sizes))):
        if strides[axis] <= reach:
            break
        reach += (sizes[axis] - 1) * strides[axis]
    else:
        return [Part(value, view)]
    # Either take the windows one at a time, or take of each no more than fits before the next.
    inner = axis + 1
    surplus = ceil_div(reach - strides[axis] + 1, strides[inner])
    lengths = {axis: 1, inner: max(sizes[inner] - surplus, 1)}  # of a piece, by the axis to cut
    counts = {
        at: ceil_div(sizes[at], length)
        for at, length in lengths.items()
        if isinstance(view.shape[at], int)
    }
    if not counts:
        raise NotImplementedError("grad: windows that overlap must have a fixed size or count")
    cut = min(counts, key=counts.__getitem__)
    shapes.few("grad", counts[cut], "overlapping windows")
    pieces = []
    for start in range(0, sizes[cut], lengths[cut]):
        piece = value[along(cut, slice(start, start + lengths[cut]))]
        offset = view.offset + start * strides[cut]
        pieces += plain_parts(piece, View.strided(piece._view.shape, strides, offset))
    return pieces


def _among_zeros(value: Tensor, strides: tuple[int, ...], offset: Any, size: int) -> Tensor:
    """The last axes of `value`, one for each stride, become one axis of this size.

    That axis is seen as rows of the first stride's length. The inner axes are placed within a row,
    and the rows among the others. If the value would straddle two rows, they start where it does.
    """
    if not strides:
        return _pad(value[..., None], -1, offset, size)
    step, inner = strides[0], strides[1:]
    outer = value.shape[: value.ndim - len(strides)]
    reach = sum((n - 1) * stride for n, stride in zip(value.shape[len(outer) + 1 :], inner))
    row, column = divmod(offset, step)
    shift = 0 if column + reach < step else column
    rows = _among_zeros(value, inner, column - shift, step)
    rows = _pad(rows, -2, row, ceil_div(size - shift, step))
    return _pad(rows.reshape(*outer, -1), -1, shift, size)


def _pad(x: Tensor, axis: int, before: int, size: int) -> Tensor:
    """`x` from position `before` on, among zeros, cut off at this size."""
    axis %= x.ndim

    def blank(count: int) -> Tensor:
        return zeros((*x.shape[:axis], max(count, 0), *x.shape[axis + 1 :]), x.dtype, x.device)

    if before or size > x.shape[axis]:
        x = concat([blank(before), x, blank(size - before - x.shape[axis])], axis)
    return x[along(axis, slice(size))]
