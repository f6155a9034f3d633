"""Tensors in safetensors files."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .core.host import realize
from .creation import asarray
from .tensor import Tensor

_RESERVED = "__metadata__"  # by the format, for its table of strings


def save(tensors: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write tensors or arrays under their names. An older file stays whole until this one is."""
    import safetensors.numpy

    if not isinstance(tensors, Mapping):
        raise TypeError(f"save: expected a dict of tensors, got {type(tensors).__name__}")
    for key, value in tensors.items():
        if not isinstance(key, str) or key == _RESERVED:
            raise ValueError(f"save: a name must be a string other than {_RESERVED}, got {key!r}")
        if not isinstance(value, Tensor | np.ndarray):
            raise TypeError(f"save: {key} should be a tensor, not {type(value).__name__}")
    realize(*(value for value in tensors.values() if isinstance(value, Tensor)))
    arrays = {key: np.asarray(value, order="C") for key, value in tensors.items()}
    with _replacing(Path(path).expanduser().resolve()) as draft:
        try:
            safetensors.numpy.save_file(arrays, draft)
        except safetensors.SafetensorError as error:
            raise OSError(f"save: cannot write {path}: {error}") from None


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once all of it is on the disk."""
    if path.exists() and not path.is_file():
        raise OSError(f"save: {path} is not a regular file")
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(f"save: cannot write {path}: {error.strerror}") from None
    try:
        if path.exists():
            shutil.copymode(path, draft)
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # the writer may have made a file of its own
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], device: Any = None) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name. Nothing in a file is ever executed."""
    import safetensors

    if Path(path).expanduser().is_dir():
        raise IsADirectoryError(f"load: expected a safetensors file, but {path} is a folder")
    try:
        with safetensors.safe_open(Path(path).expanduser(), "np") as file:
            return {
                key: asarray(file.get_tensor(key), device=device).realize()
                for key in file.offset_keys()
            }
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(f"load: cannot read {path} as safetensors: {error}") from None
