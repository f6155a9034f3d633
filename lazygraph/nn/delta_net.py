"""The recurrent layers of Qwen3.5 and of Kimi Linear."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import lazygraph as lg

from .. import random
from .convolution import CausalConv1d
from .functional import gated_delta_rule, sigmoid, silu, softplus
from .layers import Linear
from .module import Module
from .norms import RMSNorm


class DeltaNetState(NamedTuple):
    """What a delta net carries from one call to the next. A call updates it in place."""

    conv: lg.Tensor  # [batch, conv_size - 1, channels]: the convolution's last inputs
    recurrent: lg.Tensor  # [batch, value_heads, key_dim, value_dim]


class GatedDeltaNet(Module):
    """Qwen3.5's recurrent layer, on `[batch, time, hidden_size]`, with transformers' weight names.

    Neighbouring value heads share a key head. With `tiled_output`, the columns of `out_proj` are
    in GGUF's order instead, which cycles through the key heads.
    """

    def __init__(
        self,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        conv_size: int = 4,
        eps: float = 1e-6,
        device: Any = None,
        precision: Any = None,
        tiled_output: bool = False,
    ) -> None:
        if value_heads % key_heads:
            raise ValueError(
                f"GatedDeltaNet: {key_heads} key heads do not divide {value_heads} value heads"
            )
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_dim, self.value_dim, self.tiled_output = key_dim, value_dim, tiled_output
        self.precision = precision  # of the delta rule; each projection has its own
        values = value_heads * value_dim
        channels = 2 * key_heads * key_dim + values
        self.in_proj_qkv = Linear(hidden_size, channels, bias=False, device=device)
        self.in_proj_z = Linear(hidden_size, values, bias=False, device=device)
        self.in_proj_b = Linear(hidden_size, value_heads, bias=False, device=device)
        self.in_proj_a = Linear(hidden_size, value_heads, bias=False, device=device)
        self.conv1d = CausalConv1d(channels, conv_size, bias=False, device=device)
        self.A_log = lg.log(random.uniform(value_heads, 1, 16, device=device))
        self.dt_bias = lg.ones(value_heads, device=device)
        self.norm = RMSNorm(value_dim, eps, device=device)
        self.out_proj = Linear(values, hidden_size, bias=False, device=device)

    def initial_state(self, batch: int = 1) -> DeltaNetState:
        """The state before any token, for `layer(x, state)`."""
        channels, _, width = self.conv1d.weight.shape
        shapes = (
            (batch, width - 1, channels),
            (batch, self.value_heads, self.key_dim, self.value_dim),
        )
        return DeltaNetState(*(lg.zeros(shape, device=self.dt_bias.device) for shape in shapes))

    def forward(
        self, x: lg.Tensor, state: DeltaNetState | None = None, lengths: lg.Tensor | None = None
    ) -> lg.Tensor:
        """Continues from `state`, and updates it in place. Row `b` has `lengths[b]` tokens."""
        (batch, time), heads = _batch_and_time(self, x), self.key_heads
        conv, recurrent = state or self.initial_state(batch)
        mixed = silu(self.conv1d(self.in_proj_qkv(x), conv, lengths))
        q, k, v = lg.split(mixed, [heads * self.key_dim, 2 * heads * self.key_dim], axis=-1)
        q, k = (part.reshape(batch, time, heads, self.key_dim) for part in (q, k))
        v = v.reshape(batch, time, self.value_heads, self.value_dim)
        g = _log_decay(self.A_log, self.in_proj_a(x) + self.dt_bias)
        beta = sigmoid(self.in_proj_b(x))
        out = gated_delta_rule(
            q, k, v, g, beta, recurrent, lengths=lengths, normalize=True, precision=self.precision
        )
        gated = self.norm(out) * silu(self.in_proj_z(x).reshape(out.shape))
        if self.tiled_output and heads < self.value_heads:
            gated = gated.reshape(batch, time, heads, -1, self.value_dim).swapaxes(2, 3)
        return self.out_proj(gated.reshape(batch, time, -1))


class KimiDeltaAttention(Module):
    """As `GatedDeltaNet`, with a decay for each key channel. Its weights are Kimi Linear's."""

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        head_dim: int,
        conv_size: int = 4,
        eps: float = 1e-5,
        device: Any = None,
        precision: Any = None,
    ) -> None:
        self.heads, self.head_dim, self.precision = heads, head_dim, precision
        channels, linear = heads * head_dim, partial(Linear, bias=False, device=device)
        self.q_proj, self.k_proj, self.v_proj = (linear(hidden_size, channels) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            CausalConv1d(channels, conv_size, bias=False, device=device) for _ in range(3)
        )
        self.f_a_proj, self.f_b_proj = linear(hidden_size, head_dim), linear(head_dim, channels)
        self.g_a_proj, self.g_b_proj = linear(hidden_size, head_dim), linear(head_dim, channels)
        self.b_proj = linear(hidden_size, heads)
        self.A_log = lg.log(random.uniform((1, 1, heads, 1), 1, 16, device=device))
        self.dt_bias = lg.ones(channels, device=device)
        self.o_norm = RMSNorm(head_dim, eps, device=device)
        self.o_proj = linear(channels, hidden_size)

    def initial_state(self, batch: int = 1) -> DeltaNetState:
        (channels, _, width), dim = self.q_conv1d.weight.shape, self.head_dim
        shapes = (batch, width - 1, 3 * channels), (batch, self.heads, dim, dim)
        return DeltaNetState(*(lg.zeros(shape, device=self.dt_bias.device) for shape in shapes))

    def forward(
        self, x: lg.Tensor, state: DeltaNetState | None = None, lengths: lg.Tensor | None = None
    ) -> lg.Tensor:
        shape = batch, time, _, _ = *_batch_and_time(self, x), self.heads, self.head_dim
        conv, recurrent = state or self.initial_state(batch)
        pasts = lg.split(conv, 3, axis=-1)
        q = silu(self.q_conv1d(self.q_proj(x), pasts[0], lengths)).reshape(shape)
        k = silu(self.k_conv1d(self.k_proj(x), pasts[1], lengths)).reshape(shape)
        v = silu(self.v_conv1d(self.v_proj(x), pasts[2], lengths)).reshape(shape)
        g = _log_decay(self.A_log, (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias).reshape(shape))
        beta = sigmoid(self.b_proj(x))
        out = gated_delta_rule(
            q, k, v, g, beta, recurrent, lengths=lengths, normalize=True, precision=self.precision
        )
        gate = sigmoid(self.g_b_proj(self.g_a_proj(x)))
        return self.o_proj(self.o_norm(out).reshape(batch, time, -1) * gate)


def _batch_and_time(layer: Module, x: lg.Tensor) -> tuple[Any, Any]:
    if x.ndim != 3:
        raise ValueError(
            f"{type(layer).__name__}: expected [batch, time, hidden_size], got {x.shape}"
        )
    return x.shape[0], x.shape[1]


def _log_decay(log_rate: lg.Tensor, step: lg.Tensor) -> lg.Tensor:
    return -lg.exp(log_rate.astype(lg.float32)) * softplus(step)
