"""Sorting and top-k. Kernels find the positions and a gather moves the values.

An element becomes a *word*: a 32-bit key above its 32-bit position. No two words are equal, so
every sort is stable.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from ..ir import dtypes, integers
from . import creation, elementwise, indexing, manipulation, merge_sort, padding, reductions, shapes
from .tensor import Tensor

_POSITION = 2**32 - 1  # the bits of a word that hold it


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _keys(x: Tensor, descending: bool) -> Tensor:
    """int32 or int64 in the order of the elements. Both zeros are equal, and NaN is greatest."""
    signed = dtypes.int64 if x.dtype.itemsize == 8 else dtypes.int32
    least, greatest = dtypes.limits(signed)
    if x.dtype in dtypes.FLOATS:
        bits = elementwise.bitcast(x.astype(dtypes.accumulator(x.dtype), copy=False), signed)
        keys = elementwise.where(x != x, greatest, elementwise.where(bits < 0, least - bits, bits))
    else:
        keys = x.astype(signed) ^ least if x.dtype in dtypes.UNSIGNED else x.astype(signed)
    return ~keys if descending else keys


def _words(keys: Tensor) -> Tensor:
    size = keys._view.shape[-1]
    if integers.greatest(size) >= _POSITION:
        raise ValueError(f"sort: an axis of {size} elements is past the limit of {_POSITION - 1}")
    return keys.astype(dtypes.int64) << 32 | creation.arange(size, device=keys.device)


def _order(keys: Tensor) -> Tensor:
    """Long keys are sorted by their lower halves, and then by their upper ones."""
    if keys.dtype == dtypes.int32:
        return merge_sort.sorted_words(_words(keys)) & _POSITION
    lower = _order(_keys(keys.astype(dtypes.uint32), descending=False))
    upper = _order((indexing.take_along_axis(keys, lower) >> 32).astype(dtypes.int32))
    return indexing.take_along_axis(lower, upper)


def _rows(name: str, x: Any, axis: int | None) -> tuple[Tensor, int]:
    """The tensor with the axis last, and where that axis was."""
    x = manipulation.flatten(x) if axis is None else creation.as_tensor(x)
    at = shapes.as_axis(name, axis or 0, x.ndim)
    return manipulation.moveaxis(x, at, -1), at


def _restored(rows: Tensor, axis: int) -> Tensor:
    return manipulation.moveaxis(rows, -1, axis).copy()


def argsort(
    x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Equal elements keep their order, whatever `stable` is. NaN counts as the greatest."""
    rows, at = _rows("argsort", x, axis)
    if 0 in rows._view.shape:
        return _restored(creation.empty_like(rows, dtypes.int64), at)
    return _restored(_order(_keys(rows, descending)), at)


def sort(
    x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    rows, at = _rows("sort", x, axis)
    return _restored(indexing.take_along_axis(rows, argsort(rows, descending=descending)), at)


def top_k(x: Any, k: int, /, axis: int | None = -1, *, largest: bool = True) -> TopK:
    """The first `k` of a stable sort, with their positions."""
    (rows, at), k = _rows("top_k", x, axis), operator.index(k)
    size = rows._view.shape[-1]
    for margin in (k, size - k):
        shapes.require(margin, f"top_k: k must be from 0 to {size}, got {k}", ValueError)
    if k and isinstance(size, int) and rows.dtype.itemsize <= 4 and 0 not in rows._view.shape:
        order = _least_words(_words(_keys(rows, largest)), k) & _POSITION
    else:
        order = argsort(rows, descending=largest)[..., :k]
    return TopK(_restored(indexing.take_along_axis(rows, order), at), _restored(order, at))


def _least_words(words: Tensor, count: int) -> Tensor:
    """They all lie in the `count` groups whose own least words are least, so few are sorted."""
    *rows, size = words.shape
    group = math.isqrt(size // count)
    if size > merge_sort.RUN and group > 2:
        widths = [*[(0, 0)] * len(rows), (0, -size % group)]
        padded = padding.pad(words, widths, constant_values=merge_sort.LAST)
        groups = padded.reshape(*rows, integers.ceil_div(size, group), group)
        best = merge_sort.sorted_words(reductions.min(groups, -1))[..., :count]
        chosen = indexing.take_along_axis(groups, ((best & _POSITION) // group)[..., None], -2)
        words = chosen.reshape(*rows, count * group)
    return merge_sort.sorted_words(words)[..., :count]
