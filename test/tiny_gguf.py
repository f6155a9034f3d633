"""The models of `tiny_models` as GGUF files, with the conventions of llama.cpp's converter."""

import re

import numpy as np
import pytest
import tiny_models

gguf = pytest.importorskip("gguf")

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "qwen35_moe": "qwen35moe", "kimi_linear": "kimi-linear"}
SHARED = {
    "block_count": 2,
    "context_length": 1024,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
QWEN = {"rope.freq_base": 500.0, "attention.key_length": 16}
EXPERTS = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 32}
QWEN35 = {
    "attention.key_length": 32,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 96,
}
SETTINGS = {
    "llama": {"rope.freq_base": 1000.0, "attention.layer_norm_rms_epsilon": 1e-5},
    "qwen2": QWEN | {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
    "qwen3": QWEN
    | {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 256,
    },
    "qwen3_moe": QWEN | EXPERTS,
    "qwen35": QWEN35 | {"full_attention_interval": 4, "attention.recurrent_layers": [True, False]},
    "qwen35_moe": QWEN35
    | EXPERTS
    | {"full_attention_interval": 2, "expert_shared_feed_forward_length": 96},
    "kimi_linear": EXPERTS
    | {
        "attention.head_count_kv": [0, 1],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.kv_lora_rank": 64,
        "attention.key_length": 72,
        "attention.key_length_mla": 40,
        "attention.value_length_mla": 24,
        "rope.dimension_count": 8,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 32,
        "expert_gating_func": 2,
        "expert_shared_count": 3,
        "expert_weights_scale": 2.5,
        "leading_dense_block_count": 1,
    },
}
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": ["a", "b", "Ġ", "Ġb", "</s>", "<s>", "<|im_end|>", "<t>", "[PAD8]"],
    "tokenizer.ggml.token_type": [1, 1, 1, 1, 3, 3, 3, 4, 5],
    "tokenizer.ggml.merges": ["Ġ b"],
    "tokenizer.ggml.eos_token_id": 4,
    "tokenizer.ggml.bos_token_id": 5,
}
SUFFIXES = (".weight", ".bias")
MERGES = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}


def settings(name):
    architecture = ARCHITECTURES.get(name, name)
    own = {f"{architecture}.{key}": value for key, value in (SHARED | SETTINGS[name]).items()}
    return {"general.architecture": architecture} | own


def tensors(name, merged=False):
    """The gguf package knows the names. What happens to the values is written out here."""
    by_name = {known: key for key, known in gguf.MODEL_ARCH_NAMES.items()}
    names, found = gguf.get_tensor_name_map(by_name[ARCHITECTURES.get(name, name)], 2), {}
    for key, array in tiny_models.values(name).items():
        array = _converted(name, key, array.astype(np.float32))
        key = key.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        found[names.get_name(key if "lm_head" in key else f"model.{key}", SUFFIXES)] = array
    if name == "llama":
        turns = 64 / (2 * np.pi) / 1000 ** (np.arange(8) / 8)
        smooth = np.clip((turns - 1) / 3, 0, 1)
        found["rope_freqs.weight"] = (1 / ((1 - smooth) / 8 + smooth)).astype(np.float32)
    for whole, parts in MERGES.items() if merged else ():
        for key in [key for key in found if f".{parts[0]}." in key]:
            keys = [key.replace(parts[0], part) for part in parts]
            if all(part in found for part in keys):
                axis = max(found[key].ndim - 2, 0)
                found[key.replace(parts[0], whole)] = np.concatenate(
                    [found.pop(part) for part in keys], axis
                )
    return found


def _converted(name, key, array):
    if name == "llama" and re.search("[qk]_proj", key):
        return array.reshape(-1, 2, 8, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    if "A_log" in key:
        array = -np.exp(array)
    if not name.startswith("qwen35"):
        return array[None] if "conv1d" in key else array
    if "linear_attn" not in key:
        return array + ("norm" in key) if "shared_expert_gate" not in key else array[0]

    def tiled(rows, start=0):
        heads = rows[start:].reshape(2, 2, -1, *rows.shape[1:]).swapaxes(0, 1)
        return np.concatenate([rows[:start], heads.reshape(rows[start:].shape)])

    if "out_proj" in key:
        return tiled(array.T).T
    if re.search("qkv|conv1d", key):
        return tiled(array.squeeze(), 64)
    return array if "norm" in key else tiled(array)


def write(path, metadata, arrays, kind=lambda name, array: "F32", **options):
    """`kind` gives each tensor's type. Bytes are written as they are, and floats are rounded."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in arrays.items():
        type = gguf.GGMLQuantizationType[kind(name, array)]
        data = array if array.dtype == np.uint8 else gguf.quants.quantize(array, type)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
