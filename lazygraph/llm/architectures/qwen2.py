"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values."""

from __future__ import annotations

from ..config import Config
from ..layers.decoder import Decoder
from . import llama


def build(config: Config) -> Decoder:
    return llama.build(config.updated({"qkv_bias": True, "attention_bias": False}))
