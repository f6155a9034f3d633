"""The tokenizer inside a GGUF file, rebuilt from the parts of the `tokenizers` library."""

from __future__ import annotations

from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from ...config import Config, ModelError
from ...tokenizer import Tokenizer
from ..checkpoint import Vocabulary

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_MAX_PIECE = 512  # characters, which is the most that SentencePiece trains
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file records one end token, and models such as Llama 3 and Qwen stop at several.
_ENDS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}


class _Rule(NamedTuple):
    """How a byte-level vocabulary cuts text into words, which a file only names."""

    patterns: list[str]
    composes: bool = False  # Unicode's NFC comes first
    whole_words: bool = False  # a word that is a token is not built from merges
    adds_start: bool = False


def _words(letters: str, digits: str, marks: str = "", breaks: str = r"\r\n") -> str:
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[{breaks}]*"
    return rf"{letters}|\p{{N}}{digits}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_case(without: str = "", ending: str = "") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LETTERS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_KIMI = r"\p{Han}+|" + _by_case(r"&&[^\p{Han}]", _CONTRACTION + "?")
_RULES = {
    "gpt-2": _Rule([_GPT2]),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _Rule([r"\p{N}", _GPT2])),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3"],
        _Rule([_words(_LETTERS, "{1,3}")], whole_words=True, adds_start=True),
    ),
    "smaug-bpe": _Rule([_words(_LETTERS, "{1,3}")]),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Rule([_words(_LETTERS, "")], composes=True)),
    "qwen35": _Rule(
        [_words(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", "", r"\p{M}")], composes=True
    ),
    "tekken": _Rule([_words(_by_case(), "", breaks=r"\r\n/")], whole_words=True, adds_start=True),
    "kimi-k2": _Rule([_words(_KIMI, "{1,3}")], whole_words=True),
}


def translate(metadata: Config) -> Vocabulary:
    ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    end_tokens = {end for end in ends if isinstance(end, int)}
    model = metadata.choice("tokenizer.ggml.model", "none", "no_vocab", "gpt2", "llama")
    if model in ("none", "no_vocab"):
        return Vocabulary(None, end_tokens)
    tokens = _list(metadata, "tokens", str)
    kinds = _list(metadata, "token_type", int, [_NORMAL] * len(tokens))
    ids = {token: at for at, token in enumerate(tokens) if kinds[at] != _UNUSED}
    special = {
        f"{name}_token": tokens[at]
        for name, key in _SPECIAL.items()
        if (at := metadata.typed(f"tokenizer.ggml.{key}_token_id", int, -1)) in range(len(tokens))
    }
    if model == "gpt2":
        rule = _RULES[metadata.one_of("tokenizer.ggml.pre", *_RULES)]
        inner, adds_start = _byte_level(metadata, ids, rule), rule.adds_start
    else:
        inner, adds_start = _sentence_piece(metadata, tokens, kinds, ids), True
    inner.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    inner.post_processor = _framing(metadata, special, ids, adds_start)
    end_tokens |= {ids[end] for end in _ENDS & ids.keys() if kinds[ids[end]] == _CONTROL}
    template = metadata.typed("tokenizer.chat_template", str, "") or None
    return Vocabulary(Tokenizer(inner, special, template), end_tokens)


def _list(metadata: Config, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    """With a `default`, it must be as long as that."""
    key = f"tokenizer.ggml.{name}"
    values = metadata.typed(key, list, default)
    if values and not isinstance(values[0], kind):
        metadata.refuse(key, f"should be a list of {kind.__name__}")
    if default is not None and len(values) != len(default):
        metadata.refuse(key, f"has {len(values)} entries for {len(default)} tokens")
    return values


def _pair_encoder(
    metadata: Config, ids: dict[str, int], merges: list[Any], **options: Any
) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(models.BPE(ids, merges, **options))
    except Exception as error:  # the library raises nothing narrower
        reason = str(error).encode("unicode_escape").decode()[:200]
        raise ModelError(f"{metadata.source}: the tokenizer is damaged: {reason}") from None


def _byte_level(metadata: Config, ids: dict[str, int], rule: _Rule) -> tokenizers.Tokenizer:
    metadata.choice("tokenizer.ggml.add_space_prefix", False)
    merges = _list(metadata, "merges", str)
    # The library checks them all, but panics on one that has more bytes than any token.
    if merges and max(map(str.encode, merges), key=len).decode().replace(" ", "") not in ids:
        metadata.refuse("tokenizer.ggml.merges", "makes something that is not a token")
    pairs = [tuple(merge.split(" ")) for merge in merges]
    inner = _pair_encoder(metadata, ids, pairs, ignore_merges=rule.whole_words)
    if rule.composes:
        inner.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    inner.decoder = decoders.ByteLevel()
    return inner


def _sentence_piece(
    metadata: Config, tokens: list[str], kinds: list[int], ids: dict[str, int]
) -> tokenizers.Tokenizer:
    """It joins whichever neighbours make the piece of highest score, so any two halves merge."""
    metadata.choice("tokenizer.ggml.remove_extra_whitespaces", False)
    scores = _list(metadata, "scores", float, [0.0] * len(tokens))
    pieces = sorted(
        (token for token in ids if kinds[ids[token]] == _NORMAL), key=lambda t: -scores[ids[t]]
    )
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(min(len(piece) - 1, _MAX_PIECE), 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown = tokens[kinds.index(_UNKNOWN)] if _UNKNOWN in kinds else None
    inner = _pair_encoder(metadata, ids, merges, unk_token=unknown, byte_fallback=True)
    spaced = metadata.choice("tokenizer.ggml.add_space_prefix", True, False)
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend(" ")] * spaced + [normalizers.Replace(" ", "▁")]
    )
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", left=1)] * spaced
    )
    return inner


def _framing(
    metadata: Config, special: dict[str, str], ids: dict[str, int], adds_start: bool
) -> processors.TemplateProcessing:
    """The tokens that go before and after a text."""

    def wanted(name: str, default: bool) -> list[str]:
        added = metadata.typed(f"tokenizer.ggml.add_{name}", bool, default)
        return [name] if added and special.get(name) in ids else []

    before, after = wanted("bos_token", adds_start), wanted("eos_token", False)
    known = [(name, ids[special[name]]) for name in before + after]
    return processors.TemplateProcessing([*before, "$A", *after], special_tokens=known)
