"""Convolution, as a matrix product with a view of the input's windows.

Channels come last in the padded input, so that each row of a window is one run of memory. The
windows are never copied: the product reads them where they lie, and what follows it fuses with it.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import lazygraph as lg

from ..tensor import shapes
from .common import PADDINGS, Sizes, chosen, initial, like, per_axis, wide
from .module import Module
from .windows import Window, windows_of

_PAD_MODES = {"zeros": "constant", **PADDINGS}


def _windows(
    name: str, size: tuple[int, ...], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> list[Window]:
    if not isinstance(padding, str):
        return windows_of(name, len(size), size, stride, padding, dilation)
    windows = windows_of(name, len(size), size, stride, 0, dilation)
    if chosen(name, "padding", padding, "same", "valid") == "valid":
        return windows
    if any(window.stride > 1 for window in windows):
        raise ValueError(f"{name}: padding='same' needs a stride of 1, got {stride}")
    return [w._replace(before=(w.span - 1) // 2, after=w.span // 2) for w in windows]


def _convolve(
    rank: int,
    x: lg.Tensor,
    weight: lg.Tensor,
    bias: lg.Tensor | None,
    moves: tuple[Sizes, Sizes | str, Sizes],
    groups: int,
    padding_mode: str = "zeros",
    precision: Any = None,
) -> lg.Tensor:
    name = f"conv{rank}d"
    if x.ndim == rank + 1:
        return _convolve(rank, x[None], weight, bias, moves, groups, padding_mode, precision)[0]
    fits = x.ndim == weight.ndim == rank + 2 and groups > 0 and weight.shape[0] % groups == 0
    if not fits or x.shape[1] != weight.shape[1] * groups:
        raise ValueError(
            f"{name}: expected x[batch, channels, ...] and weight[outputs, channels / groups, ...]"
            f" with {rank + 2} axes, got {x.shape} and {weight.shape} in {groups} groups"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{name}: bias should have shape {weight.shape[:1]}, not {bias.shape}")
    windows = _windows(name, weight.shape[2:], *moves)
    places = (x.shape[0], *(w.places(name, length) for w, length in zip(windows, x.shape[2:])))

    widths = [(0, 0), *((window.before, window.after) for window in windows), (0, 0)]
    patches = lg.pad(lg.moveaxis(x, 1, -1), widths, _PAD_MODES[padding_mode]).contiguous()
    for axis, window in reversed(list(enumerate(windows, 1))):
        patches = window.slide(patches, axis)
    # From a place and a tap for each axis in turn, to all the places and then all the taps.
    patches = patches.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)

    result = _product(patches, lg.moveaxis(weight, 1, -1), places, groups, precision)
    return lg.moveaxis(result if bias is None else result + bias, -1, 1).copy()


def _product(
    patches: lg.Tensor, filters: lg.Tensor, places: tuple[int, ...], groups: int, precision: Any
) -> lg.Tensor:
    """Of `patches[*places, *taps, channels]` and `filters[outputs, *taps, channels / groups]`."""
    outputs, *kernel, channels = filters.shape
    taps, share = math.prod(kernel), outputs // groups
    matrices = filters.reshape(groups, share, taps * channels).mT
    if groups > 1 and channels == 1:  # each output has one input, which leaves no matrix
        columns = matrices.swapaxes(0, 1).contiguous()
        terms = wide(patches.reshape(*places, taps, groups, 1)) * columns
        return terms.sum(-3).astype(lg.result_type(patches, filters)).reshape(*places, outputs)
    if filters._packing is None:
        matrices = matrices.contiguous()
    # One matrix has the cheapest gradient, but no strides can merge a run-time length into it.
    rows = (math.prod(places),) if all(isinstance(size, int) for size in places[1:]) else places
    left = lg.moveaxis(patches.reshape(*rows, taps, groups, channels), -2, 0)
    right = matrices[:, *[None] * (len(rows) - 1)]
    product = lg.matmul(left.reshape(groups, *rows, taps * channels), right, precision=precision)
    return lg.moveaxis(product, 0, -2).reshape(*places, outputs)


def conv1d(
    x: lg.Tensor,
    weight: lg.Tensor,
    bias: lg.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    precision: Any = None,
) -> lg.Tensor:
    return _convolve(1, x, weight, bias, (stride, padding, dilation), groups, precision=precision)


def conv2d(
    x: lg.Tensor,
    weight: lg.Tensor,
    bias: lg.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    precision: Any = None,
) -> lg.Tensor:
    return _convolve(2, x, weight, bias, (stride, padding, dilation), groups, precision=precision)


class _Convolution(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = lg.float32,
        precision: Any = None,
    ) -> None:
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: {groups} groups do not divide {in_channels} and {out_channels} channels"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self.rank)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.padding_mode = chosen(name, "padding_mode", padding_mode, *_PAD_MODES)
        self.precision = precision
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = initial(shape, math.prod(shape[1:]), device, dtype)
        self.bias = initial(shape[:1], math.prod(shape[1:]), device, dtype) if bias else None

    def pack(self) -> Self:
        if self.groups == 1:
            filters = lg.moveaxis(self.weight, 1, -1)
            matrix = lg.pack(filters.reshape(self.out_channels, -1)).realize()
            self.weight = lg.moveaxis(matrix.reshape(filters.shape), -1, 1)
        return self

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        moves = self.stride, self.padding, self.dilation
        return _convolve(
            self.rank,
            x,
            self.weight,
            self.bias,
            moves,
            self.groups,
            self.padding_mode,
            self.precision,
        )


class Conv1d(_Convolution):
    rank = 1


class Conv2d(_Convolution):
    rank = 2


def causal_conv1d(
    x: lg.Tensor,
    weight: lg.Tensor,
    bias: lg.Tensor | None = None,
    state: lg.Tensor | None = None,
    *,
    lengths: lg.Tensor | None = None,
) -> lg.Tensor:
    """Depthwise, of `x[batch, time, channels]` by `weight[channels, width]`.

    `state[batch, width - 1, channels]` holds the inputs before these, and is updated in place.
    Row `b` has only `lengths[b]` steps: the rest leave its state alone.
    """
    if x.ndim != 3 or weight.ndim != 2 or weight.shape[0] != x.shape[2]:
        raise ValueError(
            f"causal_conv1d: expected x[batch, time, channels] and weight[channels, width], "
            f"got {x.shape} and {weight.shape}"
        )
    (batch, time, channels), width = x.shape, weight.shape[1]
    past = (batch, width - 1, channels)
    if state is not None and state.shape != past:
        raise ValueError(f"causal_conv1d: expected a state of shape {past}, got {state.shape}")
    window = lg.concat([lg.zeros(past, x.dtype, x.device) if state is None else state, x], axis=1)
    shapes.few("causal_conv1d", width, "taps")
    taps = [wide(window[:, tap : tap + time]) * weight[:, tap] for tap in range(width)]
    total = sum(taps[1:], taps[0] if bias is None else taps[0] + bias)
    if state is not None and lengths is None:
        state.assign(window[:, time:])
    elif state is not None and lengths is not None:
        rows, taken = (lg.arange(count, device=x.device) for count in past[:2])
        state.assign(window[rows[:, None], lengths.clip(0, time)[:, None] + taken])
    return like(total, x)


class CausalConv1d(Module):
    """A depthwise convolution over the current and earlier steps of `[batch, time, channels]`."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = lg.float32,
    ) -> None:
        self.weight = initial((channels, 1, kernel_size), kernel_size, device, dtype)
        self.bias = initial((channels,), kernel_size, device, dtype) if bias else None

    def forward(
        self, x: lg.Tensor, state: lg.Tensor | None = None, lengths: lg.Tensor | None = None
    ) -> lg.Tensor:
        return causal_conv1d(x, self.weight[:, 0], self.bias, state, lengths=lengths)
