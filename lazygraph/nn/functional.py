"""Layers as functions."""

from __future__ import annotations

from typing import Any

import lazygraph as lg

from .attention import scaled_dot_product_attention
from .delta_rule import gated_delta_rule
from .frame_delta import FrameFeatures, frame_delta_rule

__all__ = [
    "FrameFeatures", "causal_conv1d", "frame_delta_rule", "gated_delta_rule", "gelu", "linear",
    "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid", "silu", "softmax", "softplus",
]  # fmt: skip


def _wide(x: lg.Tensor) -> lg.Tensor:
    return x.astype(lg.result_type(x, lg.float32), copy=False)


def _like(result: lg.Tensor, x: lg.Tensor) -> lg.Tensor:
    return result.astype(lg.result_type(x, 0.0), copy=False)


def relu(x: lg.Tensor) -> lg.Tensor:
    return lg.maximum(x, 0)


def sigmoid(x: lg.Tensor) -> lg.Tensor:
    return _like(1 / (1 + lg.exp(-_wide(x))), x)


def silu(x: lg.Tensor) -> lg.Tensor:
    return _like(_wide(x) / (1 + lg.exp(-_wide(x))), x)


def gelu(x: lg.Tensor) -> lg.Tensor:
    return _like(0.5 * _wide(x) * (1 + lg.erf(_wide(x) * 0.5**0.5)), x)


def softplus(x: lg.Tensor) -> lg.Tensor:
    return _like(relu(_wide(x)) + lg.log1p(lg.exp(-abs(_wide(x)))), x)


def softmax(x: lg.Tensor, dim: int = -1) -> lg.Tensor:
    weights = lg.exp(_wide(x) - _wide(x).max(dim, keepdims=True))
    return _like(weights / weights.sum(dim, keepdims=True), x)


def rms_norm(
    x: lg.Tensor,
    normalized_shape: Any = None,
    weight: lg.Tensor | None = None,
    eps: float = 2.0**-23,
) -> lg.Tensor:
    """Over the last axis, or over as many as `normalized_shape` has."""
    axes = tuple(range(-len(normalized_shape or [None]), 0))
    normal = _wide(x) * (1 / lg.sqrt((_wide(x) ** 2).mean(axes, keepdims=True) + eps))
    return _like(normal if weight is None else normal * weight, x)


def linear(
    x: lg.Tensor, weight: lg.Tensor, bias: lg.Tensor | None = None, *, precision: Any = None
) -> lg.Tensor:
    product = lg.matmul(x, weight.T, precision=precision)
    return product if bias is None else product + bias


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
    taps = [_wide(window[:, tap : tap + time]) * weight[:, tap] for tap in range(width)]
    total = sum(taps[1:], taps[0] if bias is None else taps[0] + bias)
    if state is not None and lengths is None:
        state.assign(window[:, time:])
    elif state is not None and lengths is not None:
        rows, taken = (lg.arange(count, device=x.device) for count in past[:2])
        state.assign(window[rows[:, None], lengths.clip(0, time)[:, None] + taken])
    return _like(total, x)
