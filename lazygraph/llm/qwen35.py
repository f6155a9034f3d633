"""Qwen3.5's text model: gated delta nets, with gated attention in every few layers."""

from __future__ import annotations

from functools import partial

from lazygraph import nn

from .config import Config, ModelError
from .decoder import Attention, Block, Decoder, layer_count


def build(config: Config) -> Decoder:
    config.choice("attn_output_gate", True)
    eps, count = config.number("rms_norm_eps", 1e-6), layer_count(config)
    norm = partial(nn.RMSNorm, eps=eps, centered=True)
    interval = config.size("full_attention_interval", 4)
    usual = ["linear_attention" if (at + 1) % interval else "full_attention" for at in range(count)]
    kinds = config.get("layer_types", usual)
    if len(kinds) != count or not set(kinds) <= {"linear_attention", "full_attention"}:
        raise ModelError(
            f"config.json: layer_types should name {count} layers, "
            "each linear_attention or full_attention"
        )

    def mixer(kind: str) -> Attention | nn.GatedDeltaNet:
        if kind == "full_attention":
            return Attention(config, head_norm=norm, gated=True)
        return nn.GatedDeltaNet(
            config.size("hidden_size"),
            key_heads=config.size("linear_num_key_heads"),
            value_heads=config.size("linear_num_value_heads"),
            key_dim=config.size("linear_key_head_dim"),
            value_dim=config.size("linear_value_head_dim"),
            conv_size=config.size("linear_conv_kernel_dim"),
            eps=eps,
        )

    return Decoder(config, norm, [Block(config, norm, mixer(kind)) for kind in kinds], rotated=0.25)
