"""All that a training run needs to go on, in one safetensors file."""

from __future__ import annotations

import os
from typing import Any

import lazygraph as lg

from ..nn.module import Module, fitting
from ..tensor.core.writing import writable
from .optimizer import Optimizer, named_tensors


def _state(model: Any, optimizer: Optimizer) -> dict[str, lg.Tensor]:
    parts = {
        "model": model,
        "optimizer": optimizer.state_dict(),
        "random": lg.random.get_state(optimizer.device),
    }
    return dict(named_tensors(parts, Module.state_dict))


def save_checkpoint(path: str | os.PathLike[str], model: Any, optimizer: Optimizer) -> None:
    """Write both, and the random generator's state. `model` may be any container of modules."""
    lg.save(_state(model, optimizer), path)


def load_checkpoint(path: str | os.PathLike[str], model: Any, optimizer: Optimizer) -> None:
    """Restore both in place, and the random sequence. Nothing changes unless everything fits."""
    own = _state(model, optimizer)
    saved = fitting("load_checkpoint", own, lg.load(path, "cpu"))
    for key in saved:
        writable(f"load_checkpoint: {key}", own[key])
    lg.random.set_state(saved.pop("random"), optimizer.device)
    for key, value in saved.items():
        own[key].assign(value)
