"""Normalisation. Statistics are taken in float32 at least."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

import lazygraph as lg

from .common import Sizes, like, wide
from .module import Module


def _last_axes(name: str, x: lg.Tensor, normalized_shape: Any) -> tuple[int, ...]:
    shape = tuple(normalized_shape if np.iterable(normalized_shape) else [normalized_shape])
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name}: expected a shape that ends in {shape}, got {x.shape}")
    return tuple(range(-len(shape), 0))


def _affine(x: lg.Tensor, weight: lg.Tensor | None, bias: lg.Tensor | None = None) -> lg.Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _over_rms(x: lg.Tensor, axes: tuple[int, ...], eps: float) -> lg.Tensor:
    return x * (1 / lg.sqrt((x**2).mean(axes, keepdims=True) + eps))


def normalize(x: lg.Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> lg.Tensor:
    if not 0 < p < math.inf:
        raise ValueError(f"normalize: p should be positive and finite, got {p}")
    length = (abs(wide(x)) ** p).sum(dim, keepdims=True) ** (1 / p)
    return like(wide(x) / lg.maximum(length, eps), x)


def rms_norm(
    x: lg.Tensor,
    normalized_shape: Sizes | None = None,
    weight: lg.Tensor | None = None,
    eps: float | None = None,
) -> lg.Tensor:
    """Over the last axis, or over as many as `normalized_shape` has."""
    axes = _last_axes("rms_norm", x, normalized_shape or x.shape[-1:])
    if eps is None:
        eps = 2.0**-52 if x.dtype == lg.float64 else 2.0**-23
    return like(_affine(_over_rms(wide(x), axes, eps), weight), x)


class RMSNorm(Module):
    """If `centered`, the weight is stored less one, as in Gemma and Qwen3.5."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = lg.float32,
        centered: bool = False,
    ) -> None:
        if not isinstance(elementwise_affine, bool):
            raise TypeError(
                f"RMSNorm: elementwise_affine must be a bool, got {elementwise_affine!r}; "
                "give a device by keyword"
            )
        self.normalized_shape, self.eps, self.centered = normalized_shape, eps, centered
        start = 0.0 if centered else 1.0
        self.weight = (
            lg.full(normalized_shape, start, dtype, device) if elementwise_affine else None
        )

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        weight = self.weight
        if weight is not None and self.centered:
            weight = 1 + weight.astype(lg.result_type(x, lg.float32))
        return rms_norm(x, self.normalized_shape, weight, self.eps)


def layer_norm(
    x: lg.Tensor,
    normalized_shape: Sizes,
    weight: lg.Tensor | None = None,
    bias: lg.Tensor | None = None,
    eps: float = 1e-5,
) -> lg.Tensor:
    axes = _last_axes("layer_norm", x, normalized_shape)
    centered = wide(x) - wide(x).mean(axes, keepdims=True)
    return like(_affine(_over_rms(centered, axes, eps), weight, bias), x)


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = lg.float32,
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self.weight = lg.ones(normalized_shape, dtype, device) if elementwise_affine else None
        has_bias = elementwise_affine and bias
        self.bias = lg.zeros(normalized_shape, dtype, device) if has_bias else None

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


def batch_norm(
    x: lg.Tensor,
    running_mean: lg.Tensor | None,
    running_var: lg.Tensor | None,
    weight: lg.Tensor | None = None,
    bias: lg.Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> lg.Tensor:
    """Of `x[batch, channels, ...]`. Training updates the running statistics in place."""
    for part in (running_mean, running_var, weight, bias):
        if x.ndim < 2 or (part is not None and part.shape != x.shape[1:2]):
            wanted = "channels" if part is None else part.size
            raise ValueError(f"batch_norm: expected [batch, {wanted}, ...], got {x.shape}")
    if training:
        mean, variance = _batch_statistics(wide(x), running_mean, running_var, momentum)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm: running statistics are needed, unless training")
    else:
        mean, variance = wide(running_mean), wide(running_var)
    channel = (..., *[None] * (x.ndim - 2))
    scale = _affine(1 / lg.sqrt(variance + eps), weight)[channel]
    return like(_affine(wide(x) - mean[channel], scale, None if bias is None else bias[channel]), x)


def _batch_statistics(
    x: lg.Tensor, running_mean: lg.Tensor | None, running_var: lg.Tensor | None, momentum: Any
) -> tuple[lg.Tensor, lg.Tensor]:
    axes, count = (0, *range(2, x.ndim)), x.shape[0] * math.prod(x.shape[2:])
    if isinstance(count, int) and count < 2:
        raise ValueError(f"batch_norm: training needs two values for each channel, got {x.shape}")
    mean, variance = x.mean(axes), x.var(axes)
    unbiased = variance * count / (count - 1)
    for running, seen in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            running.assign((1 - momentum) * wide(running) + momentum * lg.stop_gradient(seen))
    return mean, variance


class _BatchNorm(Module):
    ranks: ClassVar[tuple[int, ...]]
    running_mean: lg.Tensor | None
    running_var: lg.Tensor | None
    num_batches_tracked: lg.Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = lg.float32,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = lg.ones(num_features, dtype, device) if affine else None
        self.bias = lg.zeros(num_features, dtype, device) if affine else None
        statistics = {
            "running_mean": lg.zeros(num_features, dtype, device),
            "running_var": lg.ones(num_features, dtype, device),
            "num_batches_tracked": lg.zeros((), lg.int64, device),
        }
        for name, start in statistics.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        if x.ndim not in self.ranks:
            ranks = " or ".join(map(str, self.ranks))
            raise ValueError(f"{type(self).__name__}: expected {ranks} axes, got {x.shape}")
        momentum: Any = self.momentum
        seen, training = self.num_batches_tracked, self.training or self.running_mean is None
        if momentum is None and seen is not None:  # a plain average of all batches
            momentum = 1 / (seen + 1).astype(wide(x).dtype)
        statistics = self.running_mean, self.running_var
        result = batch_norm(x, *statistics, self.weight, self.bias, training, momentum, self.eps)
        if self.training and seen is not None:
            seen += 1
        return result


class BatchNorm1d(_BatchNorm):
    ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    ranks = (4,)
