"""Latent attention, in which all heads share one compressed key and value for each token."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn.functional import scaled_dot_product_attention

from ..config import Config, ModelError
from ..files.stored import Stored
from .rotary import Positions


class LatentCache(NamedTuple):
    latents: lg.Tensor  # [batch, 1, context, rank + the size of the key that heads share]

    @property
    def is_positional(self) -> bool:
        return True


class LatentAttention(nn.Module):
    """Without rotation. Queries move into the latent space, so the cache is never expanded."""

    def __init__(self, config: Config) -> None:
        config.choice("q_lora_rank", None)
        config.choice("attention_bias", False)
        width, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        config.choice("num_key_value_heads", self.heads)
        self.rank, self.shared = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
        self.key_dim, self.value_dim = config.size("qk_nope_head_dim"), config.size("v_head_dim")
        self.q_proj = nn.Linear(width, self.heads * (self.key_dim + self.shared), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, self.rank + self.shared, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(self.rank, 1e-6)  # whatever the model's other norms have
        self.k_b_proj = nn.StackedLinear(self.heads, self.key_dim, self.rank)
        self.v_b_proj = nn.StackedLinear(self.heads, self.rank, self.value_dim)
        self.o_proj = nn.Linear(self.heads * self.value_dim, width, bias=False)

    def halves(self, joined: Stored) -> list[Stored]:
        """The weights of `k_b_proj` and `v_b_proj`, which transformers keeps as `kv_b_proj`."""
        heads, keys, values = self.heads, self.key_dim, self.value_dim
        if joined.shape != (shape := (heads * (keys + values), self.rank)):
            raise ModelError(f"kv_b_proj should have shape {shape}, not {joined.shape}")
        for_keys, for_values = joined.reshaped((heads, keys + values, self.rank)).split(keys)
        return [for_keys.map(np.matrix_transpose, (heads, self.rank, keys)), for_values]

    def empty_cache(self, context: int, dtype: Any) -> LatentCache:
        shape = (1, 1, context, self.rank + self.shared)
        return LatentCache(lg.zeros(shape, dtype, self.o_proj.weight.device))

    def forward(self, x: lg.Tensor, cache: LatentCache, positions: Positions) -> lg.Tensor:
        (tokens,), time = x, x.shape[1]
        start, stop = positions.start, positions.start + time
        latent, shared = lg.split(self.kv_a_proj_with_mqa(tokens), [self.rank], axis=-1)
        cache.latents[0, 0, start:stop] = lg.concat([self.kv_a_layernorm(latent), shared], axis=-1)
        q = self.q_proj(tokens).reshape(time, self.heads, -1).swapaxes(0, 1)
        q, q_shared = lg.split(q, [self.key_dim], axis=-1)
        out = scaled_dot_product_attention(
            lg.concat([self.k_b_proj(q), q_shared], axis=-1)[None],
            cache.latents[:, :, :stop],
            cache.latents[:, :, :stop, : self.rank],
            is_causal=True,
            scale=(self.key_dim + self.shared) ** -0.5,
            offset=start,
            enable_gqa=True,
            precision=cache.latents.dtype,
        )
        return self.o_proj(self.v_b_proj(out[0]).swapaxes(0, 1).reshape(1, time, -1))
