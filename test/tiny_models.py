"""Tiny Hugging Face folders, in which every weight is random, norms and biases included."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

import lazygraph as lg
from lazygraph.llm import loading
from lazygraph.llm.config import Config

COMMON = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 260,
    "eos_token_id": 256,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN = COMMON | {"num_hidden_layers": 2, "head_dim": 16, "rms_norm_eps": 1e-6, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
QWEN35 = COMMON | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 4,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
    },
}
CONFIGS = {
    "llama": COMMON
    | {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen35": QWEN35,
    "qwen2": QWEN | {"model_type": "qwen2", "rope_scaling": {"type": "linear", "factor": 2.0}},
    "qwen3": QWEN | {"model_type": "qwen3", "tie_word_embeddings": True, "rope_scaling": YARN},
    "qwen3_moe": QWEN | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen35_moe": QWEN35
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 96},
    "kimi_linear": COMMON
    | {
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "num_key_value_heads": 4,
        "pad_token_id": 257,
        "bos_token_id": 258,
        "rms_norm_eps": 1e-5,
        "linear_attn_config": {
            "kda_layers": [1],
            "full_attn_layers": [2],
            "num_heads": 4,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
        },
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "num_experts": 5,
        "num_experts_per_token": 2,
        "num_shared_experts": 3,
        "moe_intermediate_size": 32,
        "moe_router_activation_func": "sigmoid",
        "moe_renormalize": True,
        "routed_scaling_factor": 2.5,
    },
}
TOKENS = [(n * n + 7 * n) % 256 for n in range(40)]
EXPECTED = np.load(Path(__file__).parent / "data" / "logits.npz")


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def values(name):
    """Under the names that our layers have."""
    found, config = {}, CONFIGS[name]
    for key, weight in loading.build(Config(config), "cpu").state_dict().items():
        # RandomState's stream is frozen, which the recorded logits rely on.
        drawn = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(weight.shape)
        drawn *= 0.08 if weight.ndim > 1 and not re.search("conv1d|A_log", key) else 0.4
        drawn += "norm" in key and (not name.startswith("qwen35") or "linear_attn" in key)
        found[key] = drawn.astype(lg.bfloat16)
    if config.get("tie_word_embeddings"):
        del found["lm_head.weight"]
    return found


def weights(name):
    """As each architecture's published checkpoints have them."""
    found, own = {}, values(name)
    for key, array in own.items():
        if ".experts." in key and name != "qwen35_moe":
            found |= {key.replace("experts", f"experts.{at}"): one for at, one in enumerate(array)}
        elif "experts.gate_proj" in key:
            both = np.concatenate([array, own[key.replace("gate", "up")]], axis=1)
            found[key.replace("_proj.weight", "_up_proj")] = both
        elif "experts.down_proj" in key:
            found[key.removesuffix(".weight")] = array
        elif "k_b_proj" in key:
            both = np.concatenate([array.mT, own[key.replace("k_b", "v_b")]], axis=1)
            found[key.replace("k_b", "kv_b")] = both.reshape(-1, both.shape[-1])
        elif not re.search("experts.up_proj|v_b_proj", key):
            found[key] = array
    if name == "kimi_linear":
        found = {_for_kimi(key): array for key, array in found.items()}
    return {key if "lm_head" in key else f"model.{key}": array for key, array in found.items()}


def _for_kimi(key):
    for number, part in enumerate(["gate", "down", "up"], 1):
        key = re.sub(rf"(experts\.\d+)\.{part}_proj", rf"\1.w{number}", key)
    return key.replace("1.mlp", "1.block_sparse_moe").replace("shared_expert", "shared_experts")


def write(folder, name, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    safetensors.numpy.save_file(weights(name), folder / "model.safetensors")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<turn>", "<a>", "<b>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}<turn>{{ m.content }}{{ eos_token }}{% endfor %}<turn>"
    settings = {"eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
