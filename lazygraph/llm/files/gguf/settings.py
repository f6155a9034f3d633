"""GGUF's settings, under transformers' names. One that is not known here is refused."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...config import Config, head_dim, layer_count, quoted
from ..stored import Weights
from .container import Contents

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "kimi-linear": "kimi_linear",
}
_NAMES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
    "kda.head_dim": "linear_head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "num_shared_experts",
    "expert_group_count": "num_expert_group",
    "leading_dense_block_count": "first_k_dense_replace",
}
# These need more than a new name, and the functions below read them.
_WORKED_OUT = {
    "attention.causal", "attention.key_length_mla", "attention.recurrent_layers",
    "expert_gating_func", "expert_weights_norm", "expert_weights_scale", "nextn_predict_layers",
    "rope.dimension_count", "rope.scale_linear", "rope.scaling.attn_factor", "rope.scaling.type",
    "ssm.inner_size",
}  # fmt: skip
# These repeat what the weights' shapes say, or do not bear on a text's logits.
_WITHOUT_EFFECT = {
    "attention.value_length", "expert_group_used_count", "pooling_type", "rope.dimension_sections",
    "rope.scaling.finetuned", "rope.section_order", "vocab_size",
}  # fmt: skip
_SOFTMAX, _SIGMOID = 1, 2


def translate(contents: Contents) -> Config:
    metadata, tensors = contents
    architecture = metadata.one_of("general.architecture", *_MODEL_TYPES)
    own = _own_settings(metadata, architecture)
    if "token_embd.weight" not in tensors:
        metadata.refuse("token_embd.weight", "is missing")
    spellings = {name: f"{architecture}.{key}" for key, name in _NAMES.items()}
    spellings |= {"rotary_dim": f"{architecture}.rope.dimension_count"}
    spellings |= {"frequency_divisors": "rope_freqs.weight"}
    config = Config({name: own.get(key) for key, name in _NAMES.items()}, own.source, spellings)
    predictors = own.size("nextn_predict_layers", 0, least=0)  # of later tokens; we skip them
    is_kimi = architecture == "kimi-linear"
    own.choice("attention.causal", True)
    own.choice("expert_gating_func", _SIGMOID if is_kimi else _SOFTMAX)
    config = config.updated(
        {
            "model_type": _MODEL_TYPES[architecture],
            "num_hidden_layers": layer_count(config) - predictors,
            "num_mtp_layers": predictors,
            "vocab_size": tensors["token_embd.weight"].height,
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "qkv_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in tensors,
            "norm_topk_prob": own.choice("expert_weights_norm", True),
            "routed_scaling_factor": own.get("expert_weights_scale") or 1.0,
        }
    )
    if is_kimi:
        return config.updated(_kimi_linear(own, config))
    own.choice("expert_weights_scale", 1, 0)
    config = config.updated({"head_dim": head_dim(config)} | _rotary(own, config, tensors))
    return config.updated(_qwen35(own, config)) if architecture.startswith("qwen35") else config


def _own_settings(metadata: Config, architecture: str) -> Config:
    """Those that start with the architecture's name, without it."""
    prefix, known = architecture + ".", {*_NAMES, *_WORKED_OUT, *_WITHOUT_EFFECT}
    for key in metadata:  # `prism` describes a rotation that was folded into the weights
        if key.startswith((prefix, "prism.")) and key.removeprefix(prefix) not in known:
            metadata.refuse(quoted(key), "is a setting that is not supported")
    spellings = {key: prefix + key for key in known}
    return Config({key: metadata.get(prefix + key) for key in known}, metadata.source, spellings)


def _rotary(own: Config, config: Config, tensors: Weights) -> dict[str, Any]:
    own.choice("rope.scaling.attn_factor", 1)
    kind = own.choice("rope.scaling.type", "linear", "none", "yarn")
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    stored = tensors.get("rope_freqs.weight")
    divisors = stored.map(lambda array: array.astype(np.float32)).read() if stored else None
    return {
        "rope_parameters": {"rope_type": kind if factor and kind != "none" else "default"},
        "factor": factor,
        "rotary_dim": own.size("rope.dimension_count", head_dim(config)),
        "frequency_divisors": divisors,
    }


def _layer_types(are_recurrent: list[Any], config: Config) -> list[str]:
    kinds = ["linear_attention" if each else "full_attention" for each in are_recurrent]
    return kinds[: layer_count(config)]


def _qwen35(own: Config, config: Config) -> dict[str, Any]:
    recurrent = own.typed("attention.recurrent_layers", list, [])
    return {
        "layer_types": _layer_types(recurrent, config) or None,
        "linear_value_head_dim": own.size("ssm.inner_size") // own.size("ssm.time_step_rank"),
        "linear_tiled_output": True,
    }


def _kimi_linear(own: Config, config: Config) -> dict[str, Any]:
    key_heads, shared = own.typed("attention.head_count_kv", list), own.size("rope.dimension_count")
    return {
        "layer_types": _layer_types([not count for count in key_heads], config),
        "num_key_value_heads": None,
        "linear_num_heads": config.size("num_attention_heads"),
        "qk_rope_head_dim": shared,
        "qk_nope_head_dim": own.size("attention.key_length_mla") - shared,
        "first_k_dense_replace": own.get("leading_dense_block_count", 0),
    }
