"""Linear maps, embeddings, dropout and reshaping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import lazygraph as lg

from .. import random
from ..ir import dtypes
from ..tensor import shapes
from .common import (
    PADDINGS,
    checked_labels,
    chosen,
    initial,
    is_class,
    like,
    unwrapped,
    wide,
    written,
)
from .module import Module, layer_of

_PADDINGS = {"constant": "constant", **PADDINGS}


def linear(
    x: lg.Tensor, weight: lg.Tensor, bias: lg.Tensor | None = None, *, precision: Any = None
) -> lg.Tensor:
    product = lg.matmul(x, weight.T, precision=precision)
    return product if bias is None else product + bias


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
        self.in_features, self.out_features = in_features, out_features
        self.weight = initial((out_features, in_features), in_features, device, dtype)
        self.bias = initial((out_features,), in_features, device, dtype) if bias else None
        self.precision = precision

    def pack(self) -> Self:
        self.weight = lg.pack(self.weight).realize()
        return self

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        return linear(x, self.weight, self.bias, precision=self.precision)


def one_hot(indices: Any, num_classes: int) -> lg.Tensor:
    """A class that is negative, or past the last, raises IndexError."""
    return is_class(checked_labels(lg.asarray(indices), num_classes), num_classes).astype(lg.int64)


def pad(x: lg.Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> lg.Tensor:
    """`pad` is what goes before and after the last axis, then the one before it, and so on."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad: expected a pair for each of up to {x.ndim} axes, got {pad}")
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[-2::-2], pad[::-2])]
    mode = _PADDINGS[chosen("pad", "mode", mode, *_PADDINGS)]
    return lg.pad(x, widths, mode, constant_values=0 if value is None else value)


def embedding(indices: Any, weight: lg.Tensor, padding_idx: int | None = None) -> lg.Tensor:
    """An index that is negative raises IndexError. Row `padding_idx` gets no gradient."""
    indices = lg.asarray(indices, device=weight.device)
    if indices.dtype not in dtypes.INTEGERS and indices.size:
        raise TypeError(f"embedding: expected integer indices, got {indices.dtype}")
    rows = weight[unwrapped(indices.astype(lg.int64, copy=False), weight.shape[0])]
    if padding_idx is None:
        return rows
    is_padding = indices == padding_idx % weight.shape[0]
    return lg.where(is_padding[..., None], lg.stop_gradient(rows), rows)


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = lg.float32,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.weight = random.normal((num_embeddings, embedding_dim), dtype=dtype, device=device)
        if padding_idx is not None:
            self.weight[padding_idx] = 0

    def forward(self, indices: lg.Tensor) -> lg.Tensor:
        return embedding(indices, self.weight, self.padding_idx)


def dropout(
    x: lg.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> lg.Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p should be from 0 to 1, got {p}")
    if not training or p == 0:
        return x
    is_kept = random.uniform(x.shape, device=x.device) >= p
    scale = 1 / (1 - p) if p < 1 else 0.0
    factors = lg.where(is_kept, lg.full_like(wide(x), scale), 0)
    return written(like(wide(x) * factors, x), x, inplace)


def flatten(x: lg.Tensor, start_dim: int = 1, end_dim: int = -1) -> lg.Tensor:
    first, last = (shapes.as_axis("Flatten", axis, x.ndim) for axis in (start_dim, end_dim))
    if first > last:
        raise ValueError(f"Flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    merged = x.shape[first : last + 1]
    has_gaps = not all(isinstance(size, int) for size in merged[1:])  # after each run-time size
    shape = (*x.shape[:first], math.prod(merged), *x.shape[last + 1 :])
    return x.reshape(shape, copy=has_gaps or None)


class Identity(Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """It can stand in for any layer's class."""

    def forward(self, x: Any) -> Any:
        return x


Dropout = layer_of("Dropout", dropout)
Flatten = layer_of("Flatten", flatten)
