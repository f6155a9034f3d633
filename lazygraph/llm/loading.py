"""From a GGUF file or a Hugging Face folder, here or in a repository, to a model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import lazygraph as lg

from ..runtime.collector import Uncollected
from . import placing
from .architectures import ARCHITECTURES
from .config import Config, ModelError
from .files import folder, gguf
from .files.checkpoint import Checkpoint
from .files.stored import Stored
from .layers.decoder import Decoder
from .model import Model, check_context

_REMOTE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")


def load(
    path_or_repo: str | os.PathLike[str],
    device: Any = None,
    max_context: int = 4096,
    exact: bool = False,
    quantize: str | None = None,
    tensor_parallel: bool = False,
) -> Model:
    """Load a GGUF file, a Hugging Face folder, `owner/model` or `owner/model:file.gguf`.

    With `exact`, products and caches are float32. `quantize` is "q8_0" or "q4_0", for the
    matrices that are not quantised already. With `tensor_parallel`, each MPI rank loads a share.
    """
    if quantize not in (None, "q8_0", "q4_0"):
        raise ValueError(f"quantize must be 'q8_0', 'q4_0' or None, got {quantize!r}")
    check_context(max_context)  # before a download that would be in vain
    kind, divide = Model, None
    if tensor_parallel:
        from . import parallel  # which joins the job, and so decides what device this rank has

        kind, divide = parallel.ParallelModel, parallel.divide
    device = lg.get_device(device)
    config, weights, read_vocabulary = read(path_or_repo)
    with Uncollected():
        decoder = build(config, device)
        placing.fill(decoder, config, weights, exact, quantize, divide)
        return kind(decoder, *read_vocabulary(), max_context, exact)


def read(path_or_repo: str | os.PathLike[str]) -> Checkpoint:
    path = find(path_or_repo)
    return folder.read(path) if path.is_dir() else gguf.read(path)


def find(path_or_repo: str | os.PathLike[str]) -> Path:
    """A local file or folder, or a repository's once it is downloaded."""
    path, name = Path(path_or_repo).expanduser(), os.fspath(path_or_repo)
    if path.is_dir() or path.is_file():
        return path
    if name.endswith(".gguf") and ":" not in name:
        raise ModelError(f"there is no file {name}")
    if not (remote := _REMOTE.fullmatch(name)):
        raise ModelError(
            f"{name} is neither a folder, a file, nor a repository such as owner/model or "
            "owner/model:file.gguf"
        )
    import huggingface_hub

    repository, file = remote.groups()
    try:
        if file is None:
            # Refuse another architecture before its weights, which may be large, are downloaded.
            known = huggingface_hub.try_to_load_from_cache(repository, "config.json")
            if not isinstance(known, str):
                known = huggingface_hub.hf_hub_download(repository, "config.json")
            folder.read_config(Path(known).parent).one_of("model_type", *ARCHITECTURES)
            return Path(huggingface_hub.snapshot_download(repository, allow_patterns=folder.FILES))
        paths = [huggingface_hub.hf_hub_download(repository, part) for part in gguf.parts(file)]
        return Path(paths[0])
    except ModelError:
        raise
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        reason = str(error).partition("\n")[0]
        raise ModelError(f"{name} is not here, and did not download: {reason}") from error


def build(config: Config, device: Any) -> Decoder:
    """A decoder whose weights are not computed yet."""
    architecture = ARCHITECTURES[config.one_of("model_type", *ARCHITECTURES)]
    try:
        with lg.configure(device=device):
            return architecture(config)
    except ModelError:
        raise
    except ValueError as error:  # a layer refused its sizes
        raise ModelError(f"{config.source}: {error}") from None


def assemble(
    config: Config,
    weights: Iterable[tuple[str, Stored | np.ndarray]],
    device: Any,
    exact: bool,
    quantize: str | None = None,
) -> Decoder:
    """A decoder from weights that are in no file."""
    decoder = build(config, device)
    stored = {name: w if isinstance(w, Stored) else Stored.of(w) for name, w in weights}
    placing.fill(decoder, config, stored, exact, quantize)
    return decoder
