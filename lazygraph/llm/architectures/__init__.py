"""One file for each family of models, by the `model_type` of its config."""

from __future__ import annotations

from collections.abc import Callable

from ..config import Config
from ..layers.decoder import Decoder
from . import kimi_linear, llama, qwen2, qwen3, qwen35

ARCHITECTURES: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3.build_mixture,
    "qwen3_5": qwen35.build,
    "qwen3_5_text": qwen35.build,
    "qwen3_5_moe": qwen35.build_mixture,
    "qwen3_5_moe_text": qwen35.build_mixture,
    "kimi_linear": kimi_linear.build,
}
