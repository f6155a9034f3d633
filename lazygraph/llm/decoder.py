"""The parts that decoder-only language models share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn.functional import scaled_dot_product_attention, sigmoid, silu

from .config import Config, ModelError
from .rotary import Positions, frequencies

Norm = Callable[[int], nn.Module]
_MAX_LAYERS = 1024


class KeyValueCache(NamedTuple):
    keys: lg.Tensor  # [batch, heads, context, dim]
    values: lg.Tensor


def head_dim(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def layer_count(config: Config) -> int:
    if (count := config.size("num_hidden_layers")) > _MAX_LAYERS:
        raise ModelError(
            f"config.json: num_hidden_layers is {count}, past the limit of {_MAX_LAYERS}"
        )
    return count


class Attention(nn.Module):
    """With `gated`, each head's query comes with a gate for its output."""

    def __init__(self, config: Config, head_norm: Norm | None = None, gated: bool = False) -> None:
        width, bias = config.size("hidden_size"), config.choice("attention_bias", False, True)
        self.heads, self.dim, self.gated = (
            config.size("num_attention_heads"),
            head_dim(config),
            gated,
        )
        self.key_heads = config.size("num_key_value_heads", self.heads)
        self.q_proj = nn.Linear(width, self.heads * self.dim * (1 + gated), bias)
        self.k_proj = nn.Linear(width, self.key_heads * self.dim, bias)
        self.v_proj = nn.Linear(width, self.key_heads * self.dim, bias)
        self.o_proj = nn.Linear(self.heads * self.dim, width, bias)
        self.q_norm, self.k_norm = (head_norm(self.dim) if head_norm else None for _ in range(2))

    def empty_cache(self, context: int, dtype: Any) -> KeyValueCache:
        shape, device = (1, self.key_heads, context, self.dim), self.o_proj.weight.device
        return KeyValueCache(lg.zeros(shape, dtype, device), lg.zeros(shape, dtype, device))

    def forward(self, x: lg.Tensor, cache: KeyValueCache, positions: Positions) -> lg.Tensor:
        batch, time, _ = x.shape
        q, gate = lg.split(self.q_proj(x).reshape(batch, time, self.heads, -1), [self.dim], axis=-1)
        k, v = (
            p(x).reshape(batch, time, self.key_heads, self.dim) for p in (self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        start, stop = positions.start, positions.start + time
        cache.keys[:, :, start:stop] = positions.rotate(k).swapaxes(1, 2)
        cache.values[:, :, start:stop] = v.swapaxes(1, 2)
        out = scaled_dot_product_attention(
            positions.rotate(q).swapaxes(1, 2),
            cache.keys[:, :, :stop],
            cache.values[:, :, :stop],
            is_causal=True,
            offset=start,
            enable_gqa=True,
            precision=cache.keys.dtype,
        ).swapaxes(1, 2)
        return self.o_proj((out * sigmoid(gate) if self.gated else out).reshape(batch, time, -1))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        config.choice("hidden_act", "silu", "swish")
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        bias = config.choice("mlp_bias", False, True)
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """A mixer across tokens, then a feed-forward network, each with a norm and a residual."""

    def __init__(self, config: Config, norm: Norm, mixer: Attention | nn.GatedDeltaNet) -> None:
        self.self_attn = mixer if isinstance(mixer, Attention) else None
        self.linear_attn = mixer if isinstance(mixer, nn.GatedDeltaNet) else None
        self.input_layernorm = norm(config.size("hidden_size"))
        self.post_attention_layernorm = norm(config.size("hidden_size"))
        self.mlp = FeedForward(config)

    def forward(self, x: lg.Tensor, state: Any, positions: Positions) -> lg.Tensor:
        normal = self.input_layernorm(x)
        if self.self_attn:
            x = x + self.self_attn(normal, state, positions)
        elif self.linear_attn:
            x = x + self.linear_attn(normal, state)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(
        self, config: Config, norm: Norm, layers: list[Block], rotated: float = 1.0
    ) -> None:
        width, vocabulary = config.size("hidden_size"), config.size("vocab_size")
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(layers)
        self.norm = norm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self._rates = lg.asarray(frequencies(config, head_dim(config), rotated), lg.float32)

    def initial_state(self, context: int, cache_dtype: Any) -> list[Any]:
        return [
            layer.self_attn.empty_cache(context, cache_dtype)
            if layer.self_attn
            else layer.linear_attn.initial_state()
            for layer in self.layers
        ]

    def forward(self, tokens: lg.Tensor, start: Any, state: list[Any]) -> lg.Tensor:
        """The last layer's output for `tokens[time]`, which follow `start` others."""
        x = self.embed_tokens(tokens[None]).astype(lg.float32, copy=False)
        positions = Positions.of(start, tokens.shape[0], self._rates)
        for layer, own in zip(self.layers, state):
            x = layer(x, own, positions)
        return x[0]

    def logits(self, hidden: lg.Tensor) -> lg.Tensor:
        return self.lm_head(self.norm(hidden))
