"""Llama, and models with its architecture such as SmolLM2."""

from __future__ import annotations

from functools import partial

from lazygraph import nn

from .config import Config
from .decoder import Attention, Block, Decoder, layer_count


def build(config: Config) -> Decoder:
    config.choice("rope_interleaved", False)
    norm = partial(nn.RMSNorm, eps=config.number("rms_norm_eps", 1e-6))
    layers = [Block(config, norm, Attention(config)) for _ in range(layer_count(config))]
    return Decoder(config, norm, layers)
