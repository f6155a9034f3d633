"""The recurrent layer of Qwen3.5."""

from __future__ import annotations

from typing import Any, NamedTuple

import lazygraph as lg

from .. import random
from .functional import gated_delta_rule, sigmoid, silu, softplus
from .layers import CausalConv1d, Linear, RMSNorm
from .module import Module


class DeltaNetState(NamedTuple):
    conv: lg.Tensor  # [batch, conv_size - 1, channels]: the convolution's last inputs
    recurrent: lg.Tensor  # [batch, value_heads, key_dim, value_dim]


class GatedDeltaNet(Module):
    """Maps `[batch, time, hidden_size]` to the same. Its weights have transformers' names."""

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
    ) -> None:
        if value_heads % key_heads:
            raise ValueError(
                f"GatedDeltaNet: {key_heads} key heads do not divide {value_heads} value heads"
            )
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_dim, self.value_dim = key_dim, value_dim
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
        self.norm = RMSNorm(value_dim, eps, device)
        self.out_proj = Linear(values, hidden_size, bias=False, device=device)

    def initial_state(self, batch: int = 1) -> DeltaNetState:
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
        if x.ndim != 3:
            raise ValueError(f"GatedDeltaNet: expected [batch, time, hidden_size], got {x.shape}")
        (batch, time, _), heads = x.shape, self.key_heads
        conv, recurrent = state or self.initial_state(batch)
        mixed = silu(self.conv1d(self.in_proj_qkv(x), conv, lengths))
        q, k, v = lg.split(mixed, [heads * self.key_dim, 2 * heads * self.key_dim], axis=-1)
        q, k = (part.reshape(batch, time, heads, self.key_dim) for part in (q, k))
        v = v.reshape(batch, time, self.value_heads, self.value_dim)
        g = -lg.exp(self.A_log.astype(lg.float32)) * softplus(self.in_proj_a(x) + self.dt_bias)
        beta = sigmoid(self.in_proj_b(x))
        out = gated_delta_rule(
            q, k, v, g, beta, recurrent, lengths=lengths, normalize=True, precision=self.precision
        )
        gated = self.norm(out) * silu(self.in_proj_z(x).reshape(out.shape))
        return self.out_proj(gated.reshape(batch, time, -1))
