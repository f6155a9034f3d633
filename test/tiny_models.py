"""Tiny Hugging Face folders, in which every weight is random, norms and biases included."""

import json
import zlib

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
    "qwen35": COMMON
    | {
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
    },
}
TOKENS = [(n * n + 7 * n) % 256 for n in range(40)]


def weights(name):
    found = {}
    for key, weight in loading.build(Config(CONFIGS[name]), "cpu").state_dict().items():
        # RandomState's stream is frozen, which the recorded logits rely on.
        values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(weight.shape)
        values *= 0.08 if weight.ndim == 2 else 0.4
        values += "norm" in key and (name == "llama" or "linear_attn" in key)
        found[key if key == "lm_head.weight" else f"model.{key}"] = values.astype(lg.bfloat16)
    if CONFIGS[name]["tie_word_embeddings"]:
        del found["lm_head.weight"]
    return found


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
