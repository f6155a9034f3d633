"""Optimisers with PyTorch's names and defaults, gradient clipping, and checkpoints."""

from .checkpoint import load_checkpoint, save_checkpoint
from .clipping import clip_grad_norm, clip_grad_value
from .optimizer import Optimizer
from .rules import SGD, Adam, AdamW

__all__ = [
    "SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm", "clip_grad_value", "load_checkpoint",
    "save_checkpoint",
]  # fmt: skip
