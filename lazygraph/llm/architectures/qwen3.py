"""Qwen3: Llama, with a norm on each head's query and key. It may have experts."""

from __future__ import annotations

from collections.abc import Callable

from lazygraph import nn

from ..config import Config
from ..layers.decoder import Attention, Block, Decoder, FeedForward, layer_types, rms_norm
from ..layers.mixture import Mixture
from ..layers.rotary import Rotary


def build(config: Config) -> Decoder:
    config = config.updated({"head_dim": config.get("head_dim", 128)})
    return _build(config, lambda _: FeedForward(config))


def build_mixture(config: Config) -> Decoder:
    step, dense = config.size("decoder_sparse_step", 1), config.typed("mlp_only_layers", list, [])
    return _build(
        config,
        lambda at: FeedForward(config) if at in dense or (at + 1) % step else Mixture(config),
    )


def _build(config: Config, mlp: Callable[[int], nn.Module]) -> Decoder:
    norm = rms_norm(config)
    layers = [
        Block(config, norm, Attention(config, head_norm=norm), mlp(at))
        for at, _ in enumerate(layer_types(config))
    ]
    return Decoder(config, norm, layers, Rotary(config))
