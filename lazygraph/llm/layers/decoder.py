"""The parts that decoder-only language models share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn.functional import cached_attention, sigmoid, silu

from ..config import Config, head_dim, layer_count
from .rotary import Positions, Rotary

Norm = Callable[[int], nn.Module]
FULL, LINEAR = "full_attention", "linear_attention"
Recurrent = nn.GatedDeltaNet | nn.KimiDeltaAttention


class KeyValueCache(NamedTuple):
    keys: lg.Tensor  # [batch, heads, context, dim]
    values: lg.Tensor

    @property
    def is_positional(self) -> bool:
        """It has an entry for each position, so `History` goes back by ignoring the later ones."""
        return True


def rms_norm(config: Config, centered: bool = False) -> Norm:
    """What makes the model's norms, given a width."""
    return partial(nn.RMSNorm, eps=config.number("rms_norm_eps", 1e-6), centered=centered)


def layer_types(config: Config, is_linear: Callable[[int], bool] | None = None) -> list[str]:
    """FULL or LINEAR for each layer. `is_linear` decides by its number, if the config does not."""
    config.choice("use_sliding_window", False)
    config.choice("is_causal", True)
    usual = [LINEAR if is_linear and is_linear(at) else FULL for at in range(layer_count(config))]
    supported = [LINEAR, FULL] if is_linear else [FULL]
    return config.each("layer_types", len(usual), *supported, default=usual)


class Attention(nn.Module):
    """With `gated`, each head's query comes with a gate for its output."""

    def __init__(self, config: Config, head_norm: Norm | None = None, gated: bool = False) -> None:
        width, bias = config.size("hidden_size"), config.choice("attention_bias", False, True)
        self.heads, self.dim = config.size("num_attention_heads"), head_dim(config)
        self.key_heads, self.gated = config.size("num_key_value_heads", self.heads), gated
        if self.heads % self.key_heads:
            config.refuse("num_key_value_heads", f"should divide the {self.heads} query heads")
        qkv_bias = config.one_of("qkv_bias", False, True, default=bias)
        self.q_proj = nn.Linear(width, self.heads * self.dim * (1 + gated), qkv_bias)
        self.k_proj = nn.Linear(width, self.key_heads * self.dim, qkv_bias)
        self.v_proj = nn.Linear(width, self.key_heads * self.dim, qkv_bias)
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
        q, k, v = (x.swapaxes(1, 2) for x in (positions.rotate(q), positions.rotate(k), v))
        out = cached_attention(q, k, v, cache, positions.start, precision=cache.keys.dtype)
        out = out.swapaxes(1, 2)
        return self.o_proj((out * sigmoid(gate) if self.gated else out).reshape(batch, time, -1))


class FeedForward(nn.Module):
    def __init__(self, config: Config, inner: int | None = None) -> None:
        config.choice("hidden_act", "silu", "swish")
        width, inner = config.size("hidden_size"), inner or config.size("intermediate_size")
        bias = config.choice("mlp_bias", False, True)
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """A mixer across tokens, then a feed-forward network, each with a norm and a residual."""

    def __init__(
        self, config: Config, norm: Norm, mixer: nn.Module, mlp: nn.Module, name: str = "self_attn"
    ) -> None:
        self._mixer_name = name  # as checkpoints have it
        setattr(self, name, mixer)
        self.input_layernorm = norm(config.size("hidden_size"))
        self.post_attention_layernorm = norm(config.size("hidden_size"))
        self.mlp = mlp

    @property
    def mixer(self) -> Any:
        return getattr(self, self._mixer_name)

    def initial_state(self, context: int, cache_dtype: Any) -> Any:
        if isinstance(self.mixer, Recurrent):
            return self.mixer.initial_state()
        return self.mixer.empty_cache(context, cache_dtype)

    def forward(self, x: lg.Tensor, state: Any, positions: Positions) -> lg.Tensor:
        where = [] if isinstance(self.mixer, Recurrent) else [positions]
        x = x + self.mixer(self.input_layernorm(x), state, *where)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(
        self, config: Config, norm: Norm, layers: list[Block], rotary: Rotary | None
    ) -> None:
        width, vocabulary = config.size("hidden_size"), config.size("vocab_size")
        self.vocabulary = vocabulary
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.rotary = rotary
        self.layers = nn.ModuleList(layers)
        self.norm = norm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)

    def initial_state(self, context: int, cache_dtype: Any) -> list[Any]:
        """A tuple of tensors for each layer."""
        return [layer.initial_state(context, cache_dtype) for layer in self.layers]

    def forward(self, tokens: lg.Tensor, start: Any, state: list[Any]) -> lg.Tensor:
        """The last layer's output for `tokens[time]`, which follow `start` others."""
        x = self.embed_tokens(tokens[None]).astype(lg.float32, copy=False)
        positions = self.rotary(start, tokens.shape[0]) if self.rotary else Positions(start)
        for layer, own in zip(self.layers, state):
            x = layer(x, own, positions)
        return x[0]

    def logits(self, hidden: lg.Tensor) -> lg.Tensor:
        return self.lm_head(self.norm(hidden))
