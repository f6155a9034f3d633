"""GGUF's tensors, with the converter's renaming, merging and reordering undone.

Only whole rows move, so quantised blocks stay as they are.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from ...config import Config, ModelError, head_dim, layer_count
from ..stored import Stored, Weights

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)
_NAMES = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in ("q", "k")},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{
        f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")
    },
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_KIMI_LINEAR = {
    **{f"ssm_conv1d_{part}": f"self_attn.{part}_conv1d" for part in ("q", "k", "v")},
    **{f"ssm_{part}": f"self_attn.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("k_b", "v_b", "kv_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
}


def translate(tensors: Weights, config: Config) -> Weights:
    layers: dict[int | None, Weights] = {}
    for name, tensor in tensors.items():
        match = _NAME.fullmatch(name)
        assert match
        number = int(match[1]) if match[1] else None
        layers.setdefault(number, {})[match[2] + match[3]] = tensor
    layers[None].pop("rope_freqs.weight", None)  # it is among the settings
    weights: Weights = {}
    kind, count = config.get("model_type"), layer_count(config)
    for number, layer in layers.items():
        if number is not None and count <= number < count + config.get("num_mtp_layers"):
            continue
        names = _CONVENTIONS.get(kind, _plain)(layer, config)
        prefix = "" if number is None else f"layers.{number}."
        weights |= {prefix + _renamed(name, _NAMES | names): each for name, each in layer.items()}
    return weights


def _renamed(name: str, names: dict[str, str]) -> str:
    stem, dot, suffix = name.rpartition(".")
    return names.get(name) or names.get(stem, stem) + dot + suffix


# Each of these changes one layer's tensors, and gives the names that are special to it.


def _plain(layer: Weights, config: Config, gated: bool = False) -> dict[str, str]:
    heads = config.size("num_attention_heads")
    queries = heads * head_dim(config) * (1 + gated)
    keys = config.size("num_key_value_heads", heads) * head_dim(config)
    _unmerge(layer, "attn_qkv", ["attn_q", "attn_k", "attn_v"], queries, queries + keys)
    return {}


def _llama(layer: Weights, config: Config) -> dict[str, str]:
    """llama.cpp rotates neighbouring elements, and transformers the two halves of a head."""
    _plain(layer, config)
    for name in layer.keys() & {"attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias"}:
        layer[name] = _swapped(layer[name], 0, head_dim(config) // 2, 2, 1)
    return {}


def _qwen35(layer: Weights, config: Config) -> dict[str, str]:
    for name in layer:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            layer[name] = layer[name].map(lambda weight: weight.astype(np.float32) - 1)
    if "ssm_a" not in layer:
        return _plain(layer, config, gated=True)
    key_heads, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    keys = 2 * key_heads * config.size("linear_key_head_dim")
    dim = config.size("linear_value_head_dim")
    _unmerge(layer, "attn_qkv_gate", ["attn_qkv", "attn_gate"], keys + heads * dim)
    _unmerge(layer, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], heads)
    # Value head h has key head h % key_heads here. `ssm_out` keeps that order in its columns.
    for name, (start, run) in {
        "attn_qkv.weight": (keys, dim),
        "ssm_conv1d.weight": (keys, dim),
        "attn_gate.weight": (0, dim),
        **dict.fromkeys(["ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"], (0, 1)),
    }.items():
        if name in layer:
            layer[name] = _swapped(layer[name], start, heads // key_heads, key_heads, run)
    layer["ssm_a"] = layer["ssm_a"].map(_decay_logarithm)
    return _DELTA_NET


def _kimi_linear(layer: Weights, config: Config) -> dict[str, str]:
    if "ssm_a" in layer:
        size = config.size("linear_num_heads") * config.size("linear_head_dim")
        _unmerge(layer, "attn_qkv", ["attn_q", "attn_k", "attn_v"], size, 2 * size)
        layer["ssm_a"] = layer["ssm_a"].map(_decay_logarithm)
    return _KIMI_LINEAR


_CONVENTIONS: dict[str, Callable[[Weights, Config], dict[str, str]]] = {
    "llama": _llama,
    "qwen3_5_text": _qwen35,
    "qwen3_5_moe_text": _qwen35,
    "kimi_linear": _kimi_linear,
}


def _unmerge(layer: Weights, merged: str, names: list[str], *bounds: int) -> None:
    for suffix in (".weight", ".bias"):
        if whole := layer.pop(merged + suffix, None):
            layer.update(zip((name + suffix for name in names), whole.split(*bounds)))


def _swapped(weight: Stored, start: int, outer: int, inner: int, run: int) -> Stored:
    """The rows from `start`, as `[..., outer, inner, run]`, go to `[..., inner, outer, run]`."""
    count = weight.height - start
    if min(outer, inner, count) <= 1 or count % (outer * inner * run):
        return weight  # nothing moves, or the check of shapes will refuse it
    moved = np.arange(start, weight.height).reshape(-1, outer, inner, run).swapaxes(1, 2)
    return weight.rows(np.concatenate([np.arange(start), moved.ravel()]))


def _decay_logarithm(rates: np.ndarray) -> np.ndarray:
    if not (rates <= 0).all():
        raise ModelError("ssm_a should be -exp(A_log), but is not all negative")
    with np.errstate(divide="ignore"):
        return np.log(-rates.astype(np.float32))
