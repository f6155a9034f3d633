"""From a Hugging Face folder or repository to a model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors

import lazygraph as lg
from lazygraph import nn

from . import llama, qwen35
from .config import Config, ModelError, read_json
from .decoder import Decoder
from .model import Model
from .tokenizer import Tokenizer

_ARCHITECTURES = {"llama": llama.build, "qwen3_5": qwen35.build, "qwen3_5_text": qwen35.build}
_PREFIX = re.compile(r"^model\.(language_model\.)?")
_SKIPPED = re.compile(r"^(model\.)?(visual|mtp)\.|\.rotary_emb\.inv_freq$")
_FLOATS = ("BF16", "F16", "F32")


def load(
    path_or_repo: str | os.PathLike[str],
    device: Any = None,
    max_context: int = 4096,
    exact: bool = False,
) -> Model:
    """Load a Llama or a Qwen3.5. With `exact`, products and caches are float32."""
    device = lg.get_device(device)
    folder = find(path_or_repo)
    config = read_config(folder)
    decoder = assemble(config, read_weights(folder), device, exact)
    tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
    extra = folder / "generation_config.json"
    ends = [config.get("eos_token_id"), tokenizer and tokenizer.eos_token_id]
    ends += [read_json(extra).get("eos_token_id")] if extra.exists() else []
    ids = {
        n for end in ends for n in (end if isinstance(end, list) else [end]) if isinstance(n, int)
    }
    return Model(decoder, tokenizer, ids, max_context, exact)


def find(path_or_repo: str | os.PathLike[str]) -> Path:
    """A local folder, or a repository's files once they are downloaded."""
    path, name = Path(path_or_repo).expanduser(), os.fspath(path_or_repo)
    if path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise ModelError(f"{name} is neither a folder nor a repository name such as owner/model")
    import huggingface_hub

    try:
        patterns = ["*.json", "model*.safetensors", "*.jinja"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{name} is not a folder, and did not download: {str(error).splitlines()[0]}"
        ) from error


def read_config(folder: Path) -> Config:
    settings = read_json(folder / "config.json")
    if settings.get("quantization_config"):
        raise ModelError(
            "config.json: quantization_config is set; only F32, F16 and BF16 weights are supported"
        )
    return Config(settings | settings.get("text_config", {}))


def read_weights(folder: Path) -> Iterator[tuple[str, Any]]:
    """The text model's arrays, one at a time, under the names that a Decoder has for them."""
    index = folder / "model.safetensors.index.json"
    shards = (
        read_json(index).get("weight_map", {}).values() if index.exists() else ["model.safetensors"]
    )
    for shard in sorted(set(shards)):
        path = folder / Path(shard).name
        try:
            with safetensors.safe_open(path, "np") as file:
                for key in file.offset_keys():
                    if _SKIPPED.search(key):
                        continue
                    if (kind := file.get_slice(key).get_dtype()) not in _FLOATS:
                        raise ModelError(
                            f"{path}: {key} is {kind}; supported: {', '.join(_FLOATS)}"
                        )
                    yield _PREFIX.sub("", key), file.get_tensor(key)
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"cannot read {path}: {error}") from None


def build(config: Config, device: Any) -> Decoder:
    """A decoder whose weights are not computed yet."""
    kind = config.get("model_type")
    if kind not in _ARCHITECTURES:
        raise ModelError(
            f"config.json: model_type is {kind!r}; supported: {', '.join(_ARCHITECTURES)}"
        )
    with lg.configure(device=device):
        return _ARCHITECTURES[kind](config)


def assemble(
    config: Config, weights: Iterable[tuple[str, Any]], device: Any, exact: bool
) -> Decoder:
    decoder = build(config, device)
    state = {name: _laid_out(lg.asarray(array, device=device)).realize() for name, array in weights}
    if config.get("tie_word_embeddings", False) and "embed_tokens.weight" in state:
        state.setdefault("lm_head.weight", state["embed_tokens.weight"])
    try:
        decoder.load_state_dict(state, assign=True)
    except ValueError as error:
        raise ModelError(f"the weights do not fit config.json: {error}") from None
    for layer in decoder.modules():
        if isinstance(layer, nn.Linear):
            layer.precision = lg.float32 if exact else layer.weight.dtype
        elif isinstance(layer, nn.GatedDeltaNet):
            layer.precision = lg.float32 if exact else layer.out_proj.weight.dtype
    return decoder


def _laid_out(weight: lg.Tensor) -> lg.Tensor:
    """Matrices are packed. The rest are small: they become float32, with channels side by side."""
    return lg.pack(weight) if weight.ndim == 2 else weight.T.astype(lg.float32).T
