"""Hugging Face folders: config.json, safetensors and tokenizer.json."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import safetensors
import tokenizers

import lazygraph as lg

from ..config import Config, ModelError, quoted, read_json, reading
from ..tokenizer import Tokenizer
from .checkpoint import Checkpoint, Vocabulary
from .stored import Stored, Weights, mapped, stack

FILES = ["*.json", "model*.safetensors", "*.jinja"]
_FLOATS = {"BF16": lg.bfloat16, "F16": lg.float16, "F32": lg.float32}
_SKIPPED = re.compile(r"^(model\.)?(visual|mtp)\.|\.rotary_emb\.inv_freq$")
_RENAMED = {
    r"^model\.(language_model\.)?": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.shared_experts\.": ".shared_expert.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"(?<=\.experts\.)(\w+_proj)$": r"\1.weight",
}
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(.*)")


def read(folder: Path) -> Checkpoint:
    config = read_config(folder)
    return Checkpoint(config, read_weights(folder), partial(_vocabulary, folder, config))


def _vocabulary(folder: Path, config: Config) -> Vocabulary:
    tokenizer, extra = read_tokenizer(folder), folder / "generation_config.json"
    ends = [config.get("eos_token_id"), tokenizer and tokenizer.eos_token_id]
    ends += [read_json(extra).get("eos_token_id")] if extra.exists() else []
    ids = [n for end in ends for n in (end if isinstance(end, list) else [end])]
    return Vocabulary(tokenizer, {n for n in ids if isinstance(n, int)})


def read_config(folder: Path) -> Config:
    config = Config(read_json(folder / "config.json"))
    config = config.updated(config.typed("text_config", dict, {}))
    if config.get("quantization_config"):
        config.refuse("quantization_config", "is set; for quantised weights, use a GGUF file")
    return config


def read_weights(folder: Path) -> Weights:
    """The text model's weights, with each layer's experts in one stack."""
    index, shards = folder / "model.safetensors.index.json", {"model.safetensors"}
    if index.exists():
        places = Config(read_json(index), index.name).typed("weight_map", dict)
        shards = {Path(str(shard)).name for shard in places.values()}
    weights: Weights = {}
    experts: dict[str, dict[int, Stored]] = defaultdict(dict)
    for name, weight in (entry for shard in sorted(shards) for entry in _entries(folder / shard)):
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if expert := _EXPERT.fullmatch(name):
            experts[f"{expert[1]}.{expert[3]}"][int(expert[2])] = weight
        else:
            weights[name] = weight
    for name, parts in experts.items():
        if absent := set(range(len(parts))) - parts.keys():
            raise ModelError(f"{folder}: {quoted(name)} lacks expert {min(absent)}")
        weights[name] = stack([parts[number] for number in range(len(parts))])
    return weights


def _entries(path: Path) -> Iterator[tuple[str, Stored]]:
    """The library checks the file. It can only copy arrays out, so we map them ourselves."""
    try:
        with reading(path), safetensors.safe_open(path, "np"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except safetensors.SafetensorError as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    for key, entry in header.items():
        if key == "__metadata__" or _SKIPPED.search(key):
            continue
        if (kind := entry["dtype"]) not in _FLOATS:
            raise ModelError(f"{path}: {quoted(key)} is {kind}; supported: {', '.join(_FLOATS)}")
        shape, offset = tuple(entry["shape"]) or (1,), start + entry["data_offsets"][0]
        yield key, Stored(shape, partial(mapped, path, offset, shape, _FLOATS[kind]))


def read_tokenizer(folder: Path) -> Tokenizer | None:
    if not (path := folder / "tokenizer.json").exists():
        return None
    try:
        inner = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"cannot read {path}: {error}") from None
    inner.no_truncation()
    inner.no_padding()
    path = folder / "tokenizer_config.json"
    settings = Config(read_json(path) if path.exists() else {}, path.name)
    special = {}
    for name in settings:
        token = settings.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(token, str):
            special[name] = token
    return Tokenizer(inner, special, _chat_template(folder, settings))


def _chat_template(folder: Path, settings: Config) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        with reading(path):
            return path.read_text("utf-8-sig", errors="replace")
    match settings.get("chat_template"):
        case str() | None as template:
            return template
        case list(several) if all(isinstance(each, dict) and "name" in each for each in several):
            return next(
                (each.get("template") for each in several if each["name"] == "default"), None
            )
    settings.refuse("chat_template", "should be a text, or a list of named ones")
