"""Write a Llama, a Qwen3 or a Qwen3.5 as a GGUF file, for both us and llama.cpp to run."""

import ctypes
import itertools
import re

import gguf
import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose
from tokenizers.pre_tokenizers import ByteLevel

from lazygraph.llm import loading
from lazygraph.llm.config import head_dim

NAMES = {
    "embed_tokens.weight": "token_embd.weight",
    "lm_head.weight": "output.weight",
    "norm.weight": "output_norm.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
}


def for_llama(name, array, config):
    """llama.cpp rotates neighbouring elements, and transformers the two halves of a head."""
    if name in ("attn_q.weight", "attn_k.weight"):
        halves = array.reshape(-1, 2, head_dim(config) // 2, array.shape[1])
        array = halves.swapaxes(1, 2).reshape(array.shape)
    return name, array


def for_qwen35(name, array, config):
    if name.endswith("norm.weight") and name != "ssm_norm.weight":
        array = array + 1
    elif name == "ssm_a":
        array = -np.exp(array)
    elif name == "ssm_conv1d.weight":
        array = array[:, 0]
    return name.replace("ffn_norm", "post_attention_norm"), array


ARCHITECTURES = {
    "llama": ("llama", for_llama),
    "qwen3": ("qwen3", lambda name, array, config: (name, array)),
    "qwen3_5_text": ("qwen35", for_qwen35),
}


def add_settings(writer, config):
    rope = config.get("rope_parameters", {})
    writer.add_block_count(config.size("num_hidden_layers"))
    writer.add_context_length(32768)
    writer.add_embedding_length(config.size("hidden_size"))
    writer.add_feed_forward_length(config.size("intermediate_size"))
    writer.add_head_count(config.size("num_attention_heads"))
    writer.add_head_count_kv(config.size("num_key_value_heads"))
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    writer.add_layer_norm_rms_eps(config.number("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(config.number("rope_theta", rope.get("rope_theta")))
    rotated = int(head_dim(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(rotated)
    writer.add_vocab_size(config.size("vocab_size"))
    writer.add_tokenizer_model("none")
    if writer.arch != "qwen35":
        return
    heads = config.size("linear_num_value_heads")
    if heads != config.size("linear_num_key_heads"):
        raise ValueError(
            "grouped delta heads are ordered differently in GGUF, and not written here"
        )
    third = rotated // 6
    writer.add_rope_dimension_sections([third, third, rotated // 2 - 2 * third, 0])
    writer.add_full_attention_interval(config.size("full_attention_interval", 4))
    writer.add_ssm_conv_kernel(config.size("linear_conv_kernel_dim"))
    writer.add_ssm_state_size(config.size("linear_key_head_dim"))
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * config.size("linear_value_head_dim"))


def write(path, config, weights):
    """In BF16."""
    architecture, adapted = ARCHITECTURES[config.get("model_type")]
    writer = gguf.GGUFWriter(path, architecture)
    add_settings(writer, config)
    for key, array in weights:
        layer, rest = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*)", key).groups()
        array = array if array.ndim == 2 else array.astype(np.float32)
        name, array = adapted(NAMES[rest], array, config)
        name = name if layer is None else f"blk.{layer}.{name}"
        if array.dtype == np.float32:
            writer.add_tensor(name, np.ascontiguousarray(array))
        else:
            raw = np.ascontiguousarray(array.astype("bfloat16", copy=False)).view(np.uint8)
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_tokenizer(source, path):
    """The file itself, or a copy with a made-up tokenizer in which every word has a merge."""
    if "tokenizer.ggml.tokens" in (reader := gguf.GGUFReader(source)).fields:
        return source
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    size = next(int(t.shape[1]) for t in reader.tensors if t.name == "token_embd.weight")
    letters = (word for n in itertools.count(2) for word in itertools.product("Ġetaoin", repeat=n))
    words = list(map("".join, itertools.islice(letters, size - 256)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(sorted(ByteLevel.alphabet()) + words)
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_chat_template("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish(writer)
    return path


def convert(name, path):
    """From a Hugging Face folder or repository."""
    config, weights, *_ = loading.read(name)
    write(path, config, ((key, weight.read()) for key, weight in weights.items()))


def quantize(source, path, format):
    """With llama.cpp's own quantiser, which also chooses each matrix's type in a mixture."""
    set_verbose(False)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantise {source} to {format}")
