"""Every architecture, from a Hugging Face folder, against what transformers gave."""

import json
import os
from itertools import product

import numpy as np
import pytest
import safetensors.numpy
import tiny_models
from tiny_models import EXPECTED, TOKENS, error

import lazygraph as lg
from lazygraph import llm

DENSE = ["llama", "qwen35"]  # which have every kind of layer that the other dense models have


def load(folder, exact=True, **options):
    return llm.load(folder, max_context=64, exact=exact, **options)


@pytest.mark.parametrize("name", DENSE)
def test_exact_logits_are_transformers_at_any_chunk_size(device, tmp_path, name):
    model = load(tiny_models.write(tmp_path, name))
    for chunk_size in (1, 7) if device == "opencl" else (1, 2, 7, 40, None):
        assert error(model.logits(TOKENS, chunk_size), EXPECTED[name]) < 1e-4


@pytest.mark.parametrize("name", [name for name in tiny_models.CONFIGS if name not in DENSE])
def test_exact_logits_are_transformers(thorough_device, tmp_path, name):
    model = load(tiny_models.write(tmp_path, name))
    for chunk_size in (1, 7):  # the second groups tokens by expert
        assert error(model.logits(TOKENS, chunk_size), EXPECTED[name]) < 1e-4


@pytest.mark.parametrize(
    ("device", "name"),
    [*product(["cpu", "opencl"], DENSE), ("cpu", "kimi_linear")],
    indirect=["device"],
)
def test_default_precision_is_closer_than_transformers_in_bfloat16(device, tmp_path, name):
    model = load(tiny_models.write(tmp_path, name), exact=False)
    theirs = error(EXPECTED[f"{name} in bfloat16"], EXPECTED[name])
    assert 1e-4 < error(model.logits(TOKENS, 7), EXPECTED[name]) < theirs


def test_a_sharded_multimodal_checkpoint_loads(tmp_path):
    tiny_models.write(tmp_path, "qwen35")
    (tmp_path / "model.safetensors").unlink()
    config = {"model_type": "qwen3_5", "text_config": tiny_models.CONFIGS["qwen35"]}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    weights = {
        k.replace("model.", "model.language_model."): v
        for k, v in tiny_models.weights("qwen35").items()
    }
    weights |= {"model.visual.patch.weight": np.ones(3, "i8"), "mtp.fc.weight": np.ones(2, "f4")}
    places = {key: f"model-{at % 2}.safetensors" for at, key in enumerate(weights)}
    for shard in set(places.values()):
        safetensors.numpy.save_file(
            {k: v for k, v in weights.items() if places[k] == shard}, tmp_path / shard
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert error(load(tmp_path).logits(TOKENS, 7), EXPECTED["qwen35"]) < 1e-4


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
        ("llama", {"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ("llama", {"hidden_size": "64"}, "hidden_size should be an integer"),
        ("llama", {"num_hidden_layers": 10**6}, "past the limit"),
        ("llama", {"num_hidden_layers": 3}, "missing weights layers.2"),
        ("llama", {"intermediate_size": 32}, r"gate_proj.weight should have shape \(32, 64\)"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"model_type": ["llama"]}, r"model_type is \['llama'\]"),
        ("llama", {"text_config": 3}, "text_config should be a dict"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling should be a dict"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads should divide"),
        ("llama", {"partial_rotary_factor": 1.5}, "at most 16"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("qwen2", {"rope_scaling": {"type": "linear", "factor": 1e-44}}, "not finite"),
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
