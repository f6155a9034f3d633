"""Qwen3.5's text model: gated delta nets, with gated attention in every few layers."""

from __future__ import annotations

from collections.abc import Callable

from lazygraph import nn

from ..config import Config
from ..layers.decoder import LINEAR, Attention, Block, Decoder, FeedForward, layer_types, rms_norm
from ..layers.mixture import Mixture
from ..layers.rotary import Rotary


def build(config: Config, mlp: Callable[[Config], nn.Module] = FeedForward) -> Decoder:
    config.choice("attn_output_gate", True)
    norm, interval = rms_norm(config, centered=True), config.size("full_attention_interval", 4)
    layers = [
        Block(config, norm, _delta_net(config), mlp(config), "linear_attn")
        if kind == LINEAR
        else Block(config, norm, Attention(config, head_norm=norm, gated=True), mlp(config))
        for kind in layer_types(config, is_linear=lambda at: (at + 1) % interval != 0)
    ]
    return Decoder(config, norm, layers, Rotary(config, fraction=0.25))


def build_mixture(config: Config) -> Decoder:
    shared = config.size("shared_expert_intermediate_size")
    config = config.updated({"norm_topk_prob": config.choice("norm_topk_prob", True)})
    return build(config, lambda config: Mixture(config, shared, gated=True))


def _delta_net(config: Config) -> nn.GatedDeltaNet:
    return nn.GatedDeltaNet(
        config.size("hidden_size"),
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        conv_size=config.size("linear_conv_kernel_dim"),
        eps=config.number("rms_norm_eps", 1e-6),
        tiled_output=config.choice("linear_tiled_output", False, True),
    )
