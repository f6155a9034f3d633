"""Layers that are one function and its weights. Initial weights are lazy, and free if replaced."""

from __future__ import annotations

from typing import Any

import lazygraph as lg

from .. import random
from . import functional
from .module import Module


def _initial(shape: tuple[int, ...], inputs: int, device: Any, dtype: Any) -> lg.Tensor:
    return random.uniform(shape, -(inputs**-0.5), inputs**-0.5, dtype, device)


class Linear(Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = lg.float32,
        precision: Any = None,
    ) -> None:
        self.weight = _initial((out_features, in_features), in_features, device, dtype)
        self.bias = _initial((out_features,), in_features, device, dtype) if bias else None
        self.precision = precision

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        return functional.linear(x, self.weight, self.bias, precision=self.precision)


class Embedding(Module):
    def __init__(
        self, num_embeddings: int, embedding_dim: int, device: Any = None, dtype: Any = lg.float32
    ) -> None:
        self.weight = random.normal((num_embeddings, embedding_dim), dtype=dtype, device=device)

    def forward(self, indices: lg.Tensor) -> lg.Tensor:
        return self.weight[indices]


class RMSNorm(Module):
    """Over the last axis. If `centered`, the weight is stored less one, as in Gemma and Qwen3.5."""

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 2.0**-23,
        device: Any = None,
        dtype: Any = lg.float32,
        centered: bool = False,
    ) -> None:
        self.weight = lg.full(normalized_shape, 0.0 if centered else 1.0, dtype, device)
        self.eps, self.centered = eps, centered

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        weight = (
            1 + self.weight.astype(lg.result_type(x, lg.float32)) if self.centered else self.weight
        )
        return functional.rms_norm(x, weight=weight, eps=self.eps)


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
        self.weight = _initial((channels, 1, kernel_size), kernel_size, device, dtype)
        self.bias = _initial((channels,), kernel_size, device, dtype) if bias else None

    def forward(
        self, x: lg.Tensor, state: lg.Tensor | None = None, lengths: lg.Tensor | None = None
    ) -> lg.Tensor:
        return functional.causal_conv1d(x, self.weight[:, 0], self.bias, state, lengths=lengths)
