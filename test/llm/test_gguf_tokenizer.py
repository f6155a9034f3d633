"""A GGUF file's tokenizer, against transformers' own with the same vocabulary."""

import json

import numpy as np
import pytest
import tiny_gguf
import tokenizers

from lazygraph import llm
from lazygraph.llm.files.gguf import container, vocabulary

BITS = [
    "naïve", "e\u0301", "Ça", "東京", "한국어", "हिन्दी", "🙂", "👩\u200d🚀", "1234567", "3.14", "½",
    " ", "  ", "     ", "\n", "\r\n", "\t", "\u00a0", "'s", "'LL", "Hello", "camelCase", "!!", "/",
]  # fmt: skip
RANDOM = np.random.default_rng(0)
TEXTS = ["".join(RANDOM.choice(BITS, RANDOM.integers(1, 12))) for _ in range(300)]


def read(tmp_path, **settings):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return opened(tmp_path, metadata)


def opened(tmp_path, metadata):
    path = tiny_gguf.write(tmp_path / "a.gguf", {"general.architecture": "llama"} | metadata, {})
    return vocabulary.translate(container.read(path).metadata)


@pytest.fixture(scope="module")
def trained():
    """Its merges cross every boundary between words, so any wrong cut changes the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = bytewise
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=bytewise.alphabet(), special_tokens=["<|endoftext|>"]
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


@pytest.mark.parametrize(
    ("rule", "name"), [("gpt-2", "GPT2"), ("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")]
)
def test_byte_level_ids_are_transformers(tmp_path, trained, rule, name):
    ids, merges = trained
    theirs = getattr(pytest.importorskip("transformers"), f"{name}Tokenizer")(ids, merges)
    ours, ends = read(
        tmp_path,
        model="gpt2",
        pre=rule,
        tokens=sorted(ids, key=ids.get),
        token_type=[3] + [1] * (len(ids) - 1),
        merges=[" ".join(merge) for merge in merges],
    )
    assert ends == {0}
    for text in [*TEXTS, "a <|endoftext|> b"]:
        wanted = theirs.encode(text)
        assert ours.encode(text) == wanted and ours.decode(wanted) == theirs.decode(wanted)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("smollm", "It|'|S|  |1|2|3|4| 東京aB|!/|\n"),
        ("llama-bpe", "It|'S| | |123|4| 東京aB|!/\n"),
        ("tekken", "It|'S| | |1|2|3|4| 東京a|B|!/\n"),
        ("kimi-k2", "It'S| | |123|4| |東京|a|B|!/\n"),
    ],
)
def test_each_rule_cuts_its_own_words(tmp_path, rule, words):
    words = words.split("|")
    inner = opened(tmp_path, tiny_gguf.BYTE_LEVEL | {"tokenizer.ggml.pre": rule})[0]._inner
    text = "".join(words)
    cuts = inner.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:stop] for _, (start, stop) in cuts] == words


def test_sentence_piece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = {
        "▁": -9,
        "a": -9,
        "b": -9,
        "c": -9,
        "ab": -2,
        "bc": -1,
        "▁a": -3,
        "▁▁": -5,
        "▁abc": -4,
    }
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokenizer, ends = read(
        tmp_path,
        model="llama",
        tokens=tokens,
        scores=[0.0] * 259 + [float(score) for score in pieces.values()],
        token_type=[2, 3, 3] + [6] * 256 + [1] * len(pieces),
        bos_token_id=1,
        eos_token_id=2,
    )
    ids = tokenizer.encode("abc   abé")
    assert [tokens[at] for at in ids] == ["<s>", "▁abc", "▁▁", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert "".join(tokenizer.stream(ids)) == "abc   abé" and ends == {2}


def test_the_template_and_special_tokens_come_from_the_file(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}<t>{{ m.content }}{{ eos_token }}{% endfor %}"
    changes = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": True}
    tokenizer, ends = opened(tmp_path, tiny_gguf.BYTE_LEVEL | changes)
    assert tokenizer.encode("a b") == [5, 0, 3] and ends == {4, 6}
    chat = tokenizer.encode_chat([{"role": "user", "content": "b"}])
    assert chat == [5, 7, 1, 4] and "".join(tokenizer.stream([*chat, 8])) == "<t>b"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "default", "tokenizer.ggml.pre is 'default'; supported: gpt-2"),
        ("model", "bert", "tokenizer.ggml.model is 'bert'"),
        ("merges", ["<t >"], "the tokenizer is damaged"),
        ("merges", ["< t >"], "the tokenizer is damaged"),
        ("merges", ["<|im_end|> <|im_end|>"], "merges makes something that is not a token"),
        ("merges", ["<|im_ end|>", "日本語 日本語"], "merges makes something that is not a token"),
        ("tokens", [1, 2], "should be a list of str"),
        ("token_type", [1], "has 1 entries for 9 tokens"),
    ],
)
def test_a_bad_vocabulary_is_named(tmp_path, key, value, message):
    with pytest.raises(llm.ModelError, match=message):
        opened(tmp_path, tiny_gguf.BYTE_LEVEL | {f"tokenizer.ggml.{key}": value})
