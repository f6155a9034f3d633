"""Sorting and top-k, by way of integer *keys* in the order of the elements.

To find positions, a key becomes a *word*: its 32 bits above the 32 of its position. No two words
are equal, so every sort is stable. `sort` needs none, and turns the sorted keys back into elements.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from ..ir import dtypes, integers
from ..ir.dtypes import DType
from . import bitonic, creation, elementwise, indexing, manipulation, merge_sort, reductions, shapes
from .tensor import Tensor
from .tracing.recording import derivative_order

_POSITION = 2**32 - 1  # the bits of a word that hold it
_FEW = 256  # words, which are sorted sooner than they are thinned out


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _sorted_rows(words: Tensor) -> Tensor:
    tiles = words.device.target.tiles.merge
    return merge_sort.sorted_rows(words, tiles) if tiles else bitonic.sorted_rows(words)


def _key_type(x: Tensor) -> DType:
    return dtypes.int64 if x.dtype.itemsize == 8 else dtypes.int32


def _float_bits(x: Tensor) -> Tensor:
    return elementwise.bitcast(x.astype(dtypes.accumulator(x.dtype), copy=False), _key_type(x))


def _keys(x: Tensor, descending: bool) -> Tensor:
    """Both zeros are equal, and NaN is greatest."""
    least, greatest = dtypes.limits(signed := _key_type(x))
    if x.dtype in dtypes.FLOATS:
        bits = _float_bits(x)
        keys = elementwise.where(x != x, greatest, elementwise.where(bits < 0, least - bits, bits))
    else:
        keys = x.astype(signed) ^ least if x.dtype in dtypes.UNSIGNED else x.astype(signed)
    return ~keys if descending else keys


def _sorted_integers(x: Tensor, descending: bool) -> Tensor:
    """Flipping the top bit orders unsigned integers as signed ones, and flipping all reverses."""
    top = dtypes.limits(_key_type(x))[0] if x.dtype in dtypes.UNSIGNED else 0
    flips = ~top if descending else top
    return (_sorted_rows(x.astype(_key_type(x)) ^ flips) ^ flips).astype(x.dtype)


def _spare_keys(x: Tensor) -> int:
    """How many keys of each sign no float needs, once all NaNs share one."""
    infinity = dtypes.to_bits(math.inf, dtypes.accumulator(x.dtype))
    return dtypes.limits(_key_type(x))[1] - 1 - infinity


def _sorted_floats(x: Tensor, descending: bool) -> Tensor:
    """Sort keys that can be turned back into the floats.

    0.0 and -0.0 are equal and yet differ, so a stable sort must keep their order. All other keys
    move outwards to leave the spare ones in the middle, where a zero's has its position and sign.
    """
    (least, greatest), spare = dtypes.limits(_key_type(x)), _spare_keys(x)
    bits, flips = _float_bits(x), -1 if descending else 0
    top = 8 * bits.dtype.itemsize - 1
    size, sign = bits & greatest, bits >> top  # which is -1 or 0
    positions = creation.arange(x._view.shape[-1], dtype=bits.dtype, device=x.device)
    keys = elementwise.where(x != x, greatest, (size + spare) ^ sign) ^ flips
    keys = _sorted_rows(elementwise.where(size == 0, 2 * positions - sign - spare, keys))

    sign = (keys ^ flips) >> top
    size = (keys ^ flips ^ sign) - spare
    bits = elementwise.where(size > 0, size | (sign & least), ((keys + spare) & 1) * least)
    values = elementwise.bitcast(bits, dtypes.accumulator(x.dtype))
    return elementwise.where(values != values, math.nan, values).astype(x.dtype)


def _words(keys: Tensor) -> Tensor:
    size = keys._view.shape[-1]
    if integers.greatest(size) >= _POSITION:
        raise ValueError(f"sort: an axis of {size} elements is past the limit of {_POSITION - 1}")
    return keys.astype(dtypes.int64) << 32 | creation.arange(size, device=keys.device)


def _order(keys: Tensor) -> Tensor:
    """Long keys are sorted by their lower halves, and then by their upper ones."""
    if keys.dtype == dtypes.int32:
        return _sorted_rows(_words(keys)) & _POSITION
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
    is_float, size = rows.dtype in dtypes.FLOATS, integers.greatest(rows._view.shape[-1])
    if 0 in rows._view.shape or (is_float and (derivative_order() or size > _spare_keys(rows))):
        return _restored(indexing.take_along_axis(rows, argsort(rows, descending=descending)), at)
    return _restored((_sorted_floats if is_float else _sorted_integers)(rows, descending), at)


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
    """The `count` least of each row, in order.

    They all lie in the `count` groups whose own least words are least, so only those are sorted.
    """
    *rows, size = words.shape
    group = math.isqrt(size // count)
    if group > 2 and size > _FEW:
        padded = bitonic.padded(words, -size % group)
        groups = padded.reshape(*rows, integers.ceil_div(size, group), group)
        best = _sorted_rows(reductions.min(groups, -1))[..., :count]
        chosen = indexing.take_along_axis(groups, ((best & _POSITION) // group)[..., None], -2)
        words = chosen.reshape(*rows, count * group)
    return _sorted_rows(words)[..., :count]
