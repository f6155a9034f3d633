"""A model's interface: its state, when it stops, its tokenizer, and its errors."""

from itertools import islice

import numpy as np
import pytest
import tiny_models
from tiny_models import EXPECTED, TOKENS, error

import lazygraph as lg
from lazygraph import llm, random


@pytest.fixture
def load(tmp_path):
    def load(name):
        return llm.load(tiny_models.write(tmp_path, name), max_context=64, exact=True)

    return load


def test_loading_within_a_traced_function_raises_and_does_not_hang(load):
    with pytest.raises(lg.TraceError):
        lg.jit(lambda: load("llama").decoder.norm.weight)()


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


def test_tokenizer(load):
    tokenizer, text = load("llama").tokenizer, "naïve 東京 🙂"
    ids = tokenizer.encode(text)
    assert len(ids) == len(text.encode()) and tokenizer.decode(ids) == text
    assert list(islice(tokenizer.stream(ids), 20)) == list(text)
    chat = tokenizer.encode_chat([{"role": "user", "content": "{{ 1 + 1 }}"}])
    assert tokenizer.decode(chat) == "<turn>{{ 1 + 1 }}<end><turn>"
    assert tokenizer.decode(np.int64(ids[0])) == "n"
    for call, message in [
        (lambda: tokenizer.encode(["a"]), "expected one string, got list"),
        (lambda: tokenizer.encode_chat("a"), "expected a list of"),
        (lambda: llm.Chat(load("llama")).reply(["a"]), "must be a string, got list"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    tokenizer.chat_template = "{{ messages.pop() }}"
    with pytest.raises(llm.ModelError, match="unsafe"):
        tokenizer.encode_chat([{"role": "user", "content": "hello"}])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([], "empty"), ([1] * 65, "65 tokens"), ([260], "token 260"), ([-1], "token -1")],
)
def test_bad_prompts_are_named(load, tokens, message):
    with pytest.raises(ValueError, match=message):
        load("llama").generate(tokens)


def test_another_architecture_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    (config := tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(config))
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    with pytest.raises(llm.ModelError, match=r"^config\.json: model_type is 'gpt2'"):
        llm.load("owner/model")


def test_a_huge_context_is_refused_before_any_file_is_read(tmp_path):
    with pytest.raises(ValueError, match="max_context must be from 1 to 16777216"):
        llm.load(tmp_path / "absent.gguf", max_context=2**40)
