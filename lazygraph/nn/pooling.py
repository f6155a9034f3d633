"""Pooling over the last one or two axes. A window is a box, so each axis is pooled in turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

import lazygraph as lg

from ..ir import dtypes
from ..ir.integers import ceil_div
from ..tensor.manipulation import along
from .common import Sizes, like, per_axis, wide
from .module import layer_of
from .windows import Window, windows_of

_MAX_TAPS = 8  # that are combined one by one; more make a reduction


class _Combining(NamedTuple):
    """How elements combine: two at a time, or along an axis. `fill` changes nothing."""

    pair: Callable[[lg.Tensor, lg.Tensor], lg.Tensor]
    along: Callable[[lg.Tensor, int], lg.Tensor]
    fill: Any


def _check(name: str, x: lg.Tensor, rank: int) -> None:
    if x.ndim - rank not in (1, 2):
        raise ValueError(
            f"{name}: expected {rank + 2} axes, or {rank + 1} with no batch: {x.shape}"
        )


def _windows(
    name: str, x: lg.Tensor, rank: int, size: Sizes, stride: Any, padding: Sizes, dilation: Sizes
) -> dict[int, Window]:
    _check(name, x, rank)
    windows = windows_of(name, rank, size, size if stride is None else stride, padding, dilation)
    if any(window.before > window.size // 2 for window in windows):
        raise ValueError(f"{name}: padding {padding} is more than half of kernel_size {size}")
    return dict(enumerate(windows, x.ndim - rank))


def _rounded_up(window: Window, length: int) -> Window:
    """With room for a last window that overhangs, if it starts before the input's end."""
    last = ceil_div(length + 2 * window.before - window.span, window.stride) * window.stride
    fits = last >= 0 and last < length + window.before
    return window._replace(after=last + window.span - length - window.before) if fits else window


def _taps(x: lg.Tensor, axis: int, window: Window, count: int, fill: Any) -> list[lg.Tensor]:
    """Each window's first element, each window's second, and so on.

    Each is padded by itself, so that no padded copy of the input is worth storing.
    """
    taps = []
    for start in range(-window.before, window.span - window.before, window.dilation):
        outside = min(max(ceil_div(-start, window.stride), 0), count)
        tap = x[along(axis, slice(max(start + outside * window.stride, 0), None, window.stride))]
        tap = tap[along(axis, slice(count - outside))]
        taps.append(_padded(tap, axis, outside, count - outside - tap.shape[axis], fill))
    return taps


def _padded(x: lg.Tensor, axis: int, before: int, after: int, fill: Any) -> lg.Tensor:
    widths = [(before, after) if at == axis else (0, 0) for at in range(x.ndim)]
    return lg.pad(x, widths, constant_values=fill)


def _pooled(
    name: str, x: lg.Tensor, windows: dict[int, Window], combining: _Combining
) -> lg.Tensor:
    for axis, window in reversed(windows.items()):
        count = window.places(name, x.shape[axis])
        if window.size <= _MAX_TAPS:
            x = reduce(combining.pair, _taps(x, axis, window, count, combining.fill))
        else:
            padded = _padded(x, axis, window.before, window.after, combining.fill)
            x = combining.along(window.slide(padded, axis), axis + 1)
    return x


def _first_greater(best: lg.Tensor, other: lg.Tensor) -> lg.Tensor:
    """A maximum whose gradient goes to the first of equals, as PyTorch's does."""
    return lg.where((other > best) | (other != other), other, best)


def _max_along(x: lg.Tensor, axis: int) -> lg.Tensor:
    first = lg.argmax(lg.stop_gradient(x), axis, keepdims=True)
    return lg.take_along_axis(x, first, axis=axis).squeeze(axis)


def _max_pool(name: str, x: lg.Tensor, windows: dict[int, Window], ceil_mode: bool) -> lg.Tensor:
    if ceil_mode:
        windows = {axis: _rounded_up(window, x.shape[axis]) for axis, window in windows.items()}
    lowest = -math.inf if x.dtype in dtypes.FLOATS else dtypes.limits(x.dtype)[0]
    return _pooled(name, x, windows, _Combining(_first_greater, _max_along, lowest))


def _avg_pool(
    name: str, x: lg.Tensor, windows: dict[int, Window], ceil_mode: bool, count_include_pad: bool
) -> lg.Tensor:
    counts = np.ones(())  # of the elements that each window averages, which is less at the edges
    for axis, window in windows.items():
        length, margin = x.shape[axis], window.before if count_include_pad else 0
        window = windows[axis] = _rounded_up(window, length) if ceil_mode else window
        starts = np.arange(window.places(name, length)) * window.stride - window.before
        counts = counts[..., None] * (
            np.minimum(starts + window.size, length + margin) - np.maximum(starts, -margin)
        )
    total = _pooled(name, wide(x), windows, _Combining(lg.add, lg.sum, 0))
    return like(total / lg.asarray(counts, total.dtype, x.device), x)


def max_pool1d(
    x: lg.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
) -> lg.Tensor:
    windows = _windows("max_pool1d", x, 1, kernel_size, stride, padding, dilation)
    return _max_pool("max_pool1d", x, windows, ceil_mode)


def max_pool2d(
    x: lg.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    ceil_mode: bool = False,
) -> lg.Tensor:
    windows = _windows("max_pool2d", x, 2, kernel_size, stride, padding, dilation)
    return _max_pool("max_pool2d", x, windows, ceil_mode)


def avg_pool1d(
    x: lg.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> lg.Tensor:
    windows = _windows("avg_pool1d", x, 1, kernel_size, stride, padding, 1)
    return _avg_pool("avg_pool1d", x, windows, ceil_mode, count_include_pad)


def avg_pool2d(
    x: lg.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> lg.Tensor:
    windows = _windows("avg_pool2d", x, 2, kernel_size, stride, padding, 1)
    return _avg_pool("avg_pool2d", x, windows, ceil_mode, count_include_pad)


def _adaptive(name: str, x: lg.Tensor, rank: int, output_size: Any, averages: bool) -> lg.Tensor:
    _check(name, x, rank)
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        pairs = zip(x.shape[-rank:], output_size)
        output_size = [old if new is None else new for old, new in pairs]
    counts = per_axis(name, "output_size", output_size, rank)
    result = wide(x) if averages else x
    for axis, count in reversed(list(enumerate(counts, x.ndim - rank))):
        parts, is_own = _parts(result, axis, count)
        if not averages:
            result = _max_along(parts, axis + 1)
        elif is_own is None:
            result = parts.mean(axis + 1)
        else:
            result = lg.where(is_own, parts, 0).sum(axis + 1) / is_own.sum(1).astype(parts.dtype)
    return like(result, x) if averages else result


def _parts(x: lg.Tensor, axis: int, count: int) -> tuple[lg.Tensor, lg.Tensor | None]:
    """Make two axes of one: part `i` is what the `i`th of `count` equal shares touches.

    A short part repeats its last element. If there may be any, a mask tells which are not repeats.
    """
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if length % count == 0:
        return x.reshape(*before, count, length // count, *after), None
    ends = np.arange(count + 1)[:, None] * length
    starts, stops = ends[:-1] // count, ceil_div(ends[1:], count)
    positions = starts + np.arange((stops - starts).max())
    is_own = lg.asarray(positions < stops, device=x.device)
    return x[along(axis, np.minimum(positions, stops - 1))], is_own[..., *[None] * len(after)]


def adaptive_avg_pool1d(x: lg.Tensor, output_size: Sizes) -> lg.Tensor:
    return _adaptive("adaptive_avg_pool1d", x, 1, output_size, averages=True)


def adaptive_avg_pool2d(x: lg.Tensor, output_size: int | Sequence[int | None]) -> lg.Tensor:
    return _adaptive("adaptive_avg_pool2d", x, 2, output_size, averages=True)


def adaptive_max_pool1d(x: lg.Tensor, output_size: Sizes) -> lg.Tensor:
    return _adaptive("adaptive_max_pool1d", x, 1, output_size, averages=False)


def adaptive_max_pool2d(x: lg.Tensor, output_size: int | Sequence[int | None]) -> lg.Tensor:
    return _adaptive("adaptive_max_pool2d", x, 2, output_size, averages=False)


AdaptiveAvgPool1d = layer_of("AdaptiveAvgPool1d", adaptive_avg_pool1d)
AdaptiveAvgPool2d = layer_of("AdaptiveAvgPool2d", adaptive_avg_pool2d)
AdaptiveMaxPool1d = layer_of("AdaptiveMaxPool1d", adaptive_max_pool1d)
AdaptiveMaxPool2d = layer_of("AdaptiveMaxPool2d", adaptive_max_pool2d)
AvgPool1d = layer_of("AvgPool1d", avg_pool1d)
AvgPool2d = layer_of("AvgPool2d", avg_pool2d)
MaxPool1d = layer_of("MaxPool1d", max_pool1d)
MaxPool2d = layer_of("MaxPool2d", max_pool2d)
