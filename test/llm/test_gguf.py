"""GGUF files: they give the model that the folder gives, and damage gives a clean error."""

import struct

import numpy as np
import pytest
import tiny_gguf
import tiny_models
from tiny_gguf import gguf, settings, tensors
from tiny_models import EXPECTED, TOKENS, error

import lazygraph as lg
from lazygraph import llm
from lazygraph.llm.files.gguf import container

QUANTIZED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"


def load(path, exact=True):
    return llm.load(path, max_context=64, exact=exact)


def in_bfloat16(name, array):
    """Which loses nothing, as the tiny models were drawn in it."""
    return "BF16" if array.ndim > 1 and (array == array.astype(lg.bfloat16)).all() else "F32"


@pytest.fixture
def write(tmp_path):
    def write(name, changes=None, arrays=None, kind=in_bfloat16, **options):
        metadata = settings(name) | (changes or {})
        arrays = tensors(name) if arrays is None else arrays
        return tiny_gguf.write(tmp_path / "model.gguf", metadata, arrays, kind, **options)

    return write


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("name", tiny_models.CONFIGS)
def test_exact_logits_are_transformers(write, name, merged):
    model = load(write(name, arrays=tensors(name, merged)))
    assert error(model.logits(TOKENS, 1), EXPECTED[name]) < 1e-4


def test_mixed_types_stay_quantised_and_give_the_logits_of_their_values(device, write):
    def kind(name, array):
        if array.ndim == 1 or array.shape[-1] % 32 or "gate_inp" in name:
            return "F32"
        return "Q5_1" if "ssm" in name else "Q4_0" if "exps" in name else "Q8_0"

    def rounded(name, array):
        type = gguf.GGMLQuantizationType[kind(name, array)]
        return gguf.quants.dequantize(gguf.quants.quantize(array, type), type)

    arrays = tensors("kimi_linear")
    values = {name: rounded(name, array) for name, array in arrays.items()}
    with lg.configure(device="cpu"):
        wanted = load(write("kimi_linear", arrays=values)).logits(TOKENS, 1)
    model = load(write("kimi_linear", arrays=arrays, kind=kind))
    assert model.decoder.layers[0].self_attn.f_a_proj.weight.format == "q5_1"
    assert error(model.logits(TOKENS, 7), wanted) < 1e-4


def test_every_type_has_the_name_and_size_that_the_gguf_package_gives(write):
    def blocks(name):
        block, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        return np.random.default_rng(0).integers(0, 256, (2, 3, 512 // block * nbytes), np.uint8)

    arrays = {name: blocks(name) for name in [*QUANTIZED.split(), "F32", "F16", "BF16"]}
    found = container.read(write("llama", arrays=arrays, kind=lambda name, _: name)).tensors
    for name, array in arrays.items():
        assert found[name].shape == (2, 3, 512) and found[name].read().tobytes() == array.tobytes()
        assert found[name].format == (name.lower() if name in QUANTIZED.split() else None)


def test_a_split_file_loads_by_any_of_its_parts(write, tmp_path):
    write("llama", split_max_tensors=12)
    first, second, third = sorted(tmp_path.iterdir())
    assert error(load(second).logits(TOKENS, 1), EXPECTED["llama"]) < 1e-4
    third.unlink()
    with pytest.raises(llm.ModelError, match=f"cannot read .*{third.name}"):
        load(first)
    with pytest.raises(llm.ModelError, match=r"split\.count is 3"):
        load(first.rename(tmp_path / "renamed.gguf"))


def test_a_repository_gives_all_the_parts_of_a_file(write, tmp_path, monkeypatch):
    write("llama", split_max_tensors=12)
    names, asked = sorted(path.name for path in tmp_path.iterdir()), []

    def download(repository, file):
        asked.append((repository, file))
        return tmp_path / file.removeprefix("q8/")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert error(load(f"own/er:q8/{names[0]}").logits(TOKENS, 1), EXPECTED["llama"]) < 1e-4
    assert asked == [("own/er", f"q8/{name}") for name in names]


def test_layers_that_predict_later_tokens_are_skipped(write):
    changes = {
        "qwen35.block_count": 3,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": [True, False, False],
    }
    arrays = tensors("qwen35") | {"blk.2.nextn.eh_proj.weight": np.ones((2, 2), np.float32)}
    assert (
        error(load(write("qwen35", changes, arrays)).logits(TOKENS, 1), EXPECTED["qwen35"]) < 1e-4
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"general.architecture": "gemma3"}, "general.architecture is 'gemma3'"),
        ("llama", {"llama.attention.sliding_window": 8}, "sliding_window' is a setting that"),
        ("llama", {"prism.hadamard.version": 1}, "hadamard.version' is a setting that"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, "scaling.type is 'longrope'"),
        ("llama", {"llama.attention.causal": False}, "llama.attention.causal is False"),
        ("llama", {"llama.block_count": 10**6}, "llama.block_count is 1000000, past the limit"),
        ("llama", {"llama.block_count": 1}, "unexpected weights layers.1"),
        ("llama", {"llama.embedding_length": [64]}, "llama.embedding_length should be an integer"),
        ("llama", {"llama.feed_forward_length": 32}, r"should have shape \(32, 64\)"),
        ("llama", {"llama.rope.dimension_count": 8}, "rope_freqs.weight should be 4 positive"),
        ("qwen3_moe", {"qwen3moe.expert_gating_func": 2}, "expert_gating_func is 2"),
        ("qwen3_moe", {"qwen3moe.expert_weights_scale": 2.0}, "expert_weights_scale is 2"),
        ("kimi_linear", {"kimi-linear.expert_group_count": 2}, "expert_group_count is 2"),
    ],
)
def test_bad_settings_are_named(write, name, changes, message):
    with pytest.raises(llm.ModelError, match=message):
        load(write(name, changes))


def test_an_unsupported_type_is_named(write):
    path = write("llama", arrays={"a": np.zeros((1, 66), np.uint8)}, kind=lambda *_: "IQ2_XXS")
    with pytest.raises(llm.ModelError, match="'a' has type IQ2_XXS; supported: F32"):
        load(path)


def patched(offset, code, value):
    return lambda data: struct.pack_into(code, data, offset, value) or data


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-100], "truncated: .* ends at byte"),
        (patched(4, ">I", 3), "little-endian"),
        (patched(8, "<Q", 2**62), f"claims {2**62} tensors"),
        (patched(16, "<Q", 2**64 - 1), "settings, past the limit"),
        (patched(24, "<Q", 2**63), "runs past the end"),
    ],
)
def test_damage_is_named(write, damage, message):
    path = write("llama")
    path.write_bytes(damage(bytearray(path.read_bytes())))
    with pytest.raises(llm.ModelError, match=message):
        load(path)


def test_a_missing_file_is_not_taken_for_a_repository():
    with pytest.raises(llm.ModelError, match=r"there is no file models/none\.gguf"):
        load("models/none.gguf")


def mutate(data, end, random):
    """Change a byte of the header, write an extreme integer in it, shift it, or cut the file."""
    data, at, choice = bytearray(data), random.integers(end), random.integers(8)
    if choice < 4:
        data[at] = random.integers(256) if choice else data[at] ^ 1 << random.integers(8)
    elif choice < 6:
        number = [0, 1, 9, 2**24, 2**31, 2**32 - 1, 2**63, 2**64 - 1][random.integers(8)]
        data[at : at + 8] = number.to_bytes(8, "little")
    else:
        del data[at : at + random.integers(1, 9) if choice == 6 else None]
    return data


@pytest.mark.parametrize("name", ["llama", "qwen35_moe", "kimi_linear"])
def test_a_mutated_header_loads_or_gives_one_line(write, name, rounds=200):
    path = write(name, tiny_gguf.BYTE_LEVEL, tensors(name, merged=True))
    data, end, refused = path.read_bytes(), gguf.GGUFReader(path).data_offset, 0
    random = np.random.default_rng(0)
    for _ in range(rounds):
        path.write_bytes(mutate(data, end, random))
        try:
            load(path)
        except llm.ModelError as problem:
            refused += 1
            assert len(str(problem).splitlines()) == 1 and len(str(problem)) < 600
    assert refused > rounds // 2
