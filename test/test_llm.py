import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tiny_models
from tiny_models import TOKENS

from lazygraph import llm, random

EXPECTED = np.load(Path(__file__).parent / "data" / "logits.npz")
NAMES = list(tiny_models.CONFIGS)


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.fixture
def load(tmp_path):
    def load(name, exact=True, max_context=64, **changes):
        return llm.load(
            tiny_models.write(tmp_path, name, **changes), max_context=max_context, exact=exact
        )

    return load


@pytest.mark.parametrize("name", NAMES)
def test_exact_logits_are_transformers(device, load, name):
    model = load(name)
    for chunk_size in (1, 7) if device == "opencl" else (1, 2, 7, 40, None):
        assert error(model.logits(TOKENS, chunk_size), EXPECTED[name]) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_default_precision_is_closer_than_transformers_in_bfloat16(device, load, name):
    theirs = error(EXPECTED[f"{name} in bfloat16"], EXPECTED[name])
    assert 1e-4 < error(load(name, exact=False).logits(TOKENS, 7), EXPECTED[name]) < theirs


def test_reset_clears_a_state_of_nan(load):
    model = load("qwen35")
    for layer in model.state:
        for tensor in layer:
            tensor[...] = np.nan
    assert error(model.logits(TOKENS, 7), EXPECTED["qwen35"]) < 1e-4


def test_generation_stops_at_an_end_token_and_at_the_end_of_the_context(load):
    model = load("llama")
    reply = list(model.generate(TOKENS, chunk_size=7, ignore_eos=True))
    assert len(reply) == 64 - len(TOKENS) + 1
    model.end_tokens = {reply[-1]}
    assert list(model.generate(TOKENS, chunk_size=7)) == reply[: reply.index(reply[-1])]


def test_temperature_draws_from_the_softmax(load):
    model = load("llama")
    weights = np.exp(EXPECTED["llama"][0].astype(float) / 0.25)
    likeliest = np.argsort(weights)[-3:]
    random.seed(0)
    drawn = [
        next(model.generate(TOKENS[:1], temperature=0.25, ignore_eos=True)) for _ in range(2000)
    ]
    shares = np.bincount(drawn, minlength=260)[likeliest] / 2000
    np.testing.assert_allclose(shares, weights[likeliest] / weights.sum(), atol=0.03)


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
    assert (
        error(llm.load(tmp_path, max_context=64, exact=True).logits(TOKENS, 7), EXPECTED["qwen35"])
        < 1e-4
    )


def test_tokenizer(load):
    tokenizer, text = load("llama").tokenizer, "naïve 東京 🙂"
    ids = tokenizer.encode(text)
    assert len(ids) == len(text.encode()) and tokenizer.decode(ids) == text
    assert list(islice(tokenizer.stream(ids), 20)) == list(text)
    chat = tokenizer.encode_chat([{"role": "user", "content": "{{ 1 + 1 }}"}])
    assert tokenizer.decode(chat) == "<turn>{{ 1 + 1 }}<end><turn>"
    tokenizer.chat_template = "{{ messages.pop() }}"
    with pytest.raises(llm.ModelError, match="unsafe"):
        tokenizer.encode_chat([{"role": "user", "content": "hello"}])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"hidden_size": "64"}, "hidden_size should be an integer"),
        ({"num_hidden_layers": 10**6}, "past the limit"),
        ({"num_hidden_layers": 3}, "missing weights layers.2"),
        ({"intermediate_size": 32}, r"gate_proj.weight should have shape \(32, 64\)"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_bad_settings_are_named(load, changes, message):
    with pytest.raises(llm.ModelError, match=message):
        load("llama", **changes)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([], "empty"), ([1] * 65, "65 tokens"), ([260], "token 260"), ([-1], "token -1")],
)
def test_bad_prompts_are_named(load, tokens, message):
    with pytest.raises(ValueError, match=message):
        load("llama").generate(tokens)
