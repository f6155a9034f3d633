"""llama.cpp's GGUF files, translated to what a Hugging Face folder would hold."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from ..checkpoint import Checkpoint
from . import container, settings, vocabulary, weights
from .container import parts

__all__ = ["parts", "read"]


def read(path: Path) -> Checkpoint:
    contents = container.read(path)
    config = settings.translate(contents)
    translated = weights.translate(contents.tensors, config)
    return Checkpoint(config, translated, partial(vocabulary.translate, contents.metadata))
