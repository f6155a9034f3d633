"""Llama, and models with its architecture such as SmolLM2."""

from __future__ import annotations

from ..config import Config
from ..layers.decoder import Attention, Block, Decoder, FeedForward, layer_types, rms_norm
from ..layers.rotary import Rotary


def build(config: Config) -> Decoder:
    norm = rms_norm(config)
    layers = [
        Block(config, norm, Attention(config), FeedForward(config)) for _ in layer_types(config)
    ]
    return Decoder(config, norm, layers, Rotary(config))
