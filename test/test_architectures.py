"""Every architecture, from a Hugging Face folder, against what transformers gave."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
import tiny_models
from tiny_models import EXPECTED, TOKENS, error

import lazygraph as lg
from lazygraph import llm

LATER = [name for name in tiny_models.ARCHITECTURES if name not in tiny_models.CONFIGS]


def load(folder, exact=True, **options):
    return llm.load(folder, max_context=64, exact=exact, **options)


@pytest.mark.parametrize("name", LATER)
def test_exact_logits_are_transformers(tmp_path, name):
    model = load(tiny_models.write(tmp_path, name))
    for chunk_size in (1, 33):  # the second groups tokens by expert
        assert error(model.logits(TOKENS, chunk_size), EXPECTED[name]) < 1e-4


def test_experts_and_latent_attention_at_default_precision(tmp_path):
    model = load(tiny_models.write(tmp_path, "kimi_linear"), exact=False)
    theirs = error(EXPECTED["kimi_linear in bfloat16"], EXPECTED["kimi_linear"])
    assert 1e-4 < error(model.logits(TOKENS, 33), EXPECTED["kimi_linear"]) < theirs


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantize_rounds_the_matrices_as_llama_cpp_does(tmp_path, format):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[format.upper()]
    decoder = load(tiny_models.write(tmp_path, "qwen3_moe"), False, quantize=format).decoder
    given = tiny_models.values("qwen3_moe")
    for name, weight in decoder.state_dict().items():
        wanted = given[name].astype(np.float32)
        if name.endswith(("norm.weight", "mlp.gate.weight")):
            assert type(weight) is lg.Tensor and np.array_equal(weight.numpy(), wanted)
        else:
            assert np.array_equal(weight.to_blocks(), gguf.quants.quantize(wanted, kind))
    assert decoder.lm_head.precision == decoder.layers[0].mlp.experts.up_proj.precision == "int8"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": ["llama"]}, r"model_type is \['llama'\]"),
        ("llama", {"text_config": 3}, "text_config should be a dict"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling should be a dict"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads should divide"),
        ("llama", {"partial_rotary_factor": 1.5}, "at most 16"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "layer_types should name 2"),
        ("qwen3", {"rope_scaling": tiny_models.YARN | {"mscale": 2}}, "mscale is 2"),
        ("qwen35", {"linear_num_key_heads": 3}, "3 key heads do not divide"),
        ("qwen35", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "is 6, of only 5 experts"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "missing weights layers.1.mlp.down_proj"),
        ("kimi_linear", {"num_expert_group": 2}, "num_expert_group is 2"),
        ("kimi_linear", {"q_lora_rank": 8}, "q_lora_rank is 8"),
        ("kimi_linear", {"v_head_dim": 8}, "kv_b_proj should have shape"),
    ],
)
def test_bad_settings_are_named(tmp_path, name, changes, message):
    with pytest.raises(llm.ModelError, match=message):
        load(tiny_models.write(tmp_path, name, **changes))


def test_a_missing_expert_is_named(tmp_path):
    weights = tiny_models.weights("qwen3_moe")
    del weights["model.layers.1.mlp.experts.2.up_proj.weight"]
    safetensors.numpy.save_file(
        weights, tiny_models.write(tmp_path, "qwen3_moe") / "model.safetensors"
    )
    with pytest.raises(llm.ModelError, match=r"experts\.up_proj\.weight' lacks expert 2"):
        load(tmp_path)


def test_weights_at_odd_addresses_load(tmp_path):
    path = tiny_models.write(tmp_path, "llama") / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    assert error(load(tmp_path).logits(TOKENS, 7), EXPECTED["llama"]) < 1e-4


def test_a_model_outlives_its_files(tmp_path):
    model = load(tiny_models.write(tmp_path, "llama"))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    assert error(model.logits(TOKENS, 7), EXPECTED["llama"]) < 1e-4


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer_config.json", {"chat_template": [{}]}, "chat_template"),
        ("model.safetensors.index.json", {"weight_map": []}, "weight_map should be a dict"),
        ("model.safetensors.index.json", {"weight_map": {"a": "b"}}, "cannot read .*/b"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, file, content, message):
    (tiny_models.write(tmp_path, "llama") / file).write_text(json.dumps(content))
    with pytest.raises(llm.ModelError, match=message):
        load(tmp_path)
