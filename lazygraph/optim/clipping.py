"""Limits on gradients. Each gives new ones, in a container like the one that it takes."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import lazygraph as lg

from ..nn.common import like, wide
from ..tensor.tracing import trees
from ..tensor.tracing.containers import split


def _taken_apart(name: str, grads: Any, limit: float) -> tuple[trees.Structure, list[lg.Tensor]]:
    structure, leaves = split(grads)
    if not leaves:
        raise TypeError(f"{name}: expected a container of gradients, got {type(grads).__name__}")
    if not limit >= 0:
        raise ValueError(f"{name}: the limit cannot be negative, got {limit}")
    return structure, leaves


def clip_grad_norm(grads: Any, max_norm: float, norm_type: float = 2.0) -> tuple[Any, lg.Tensor]:
    """Scale all gradients alike, down to a joint norm of `max_norm`. Also gives the norm before."""
    structure, leaves = _taken_apart("clip_grad_norm", grads, max_norm)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm: norm_type should be positive, got {norm_type}")
    if norm_type == math.inf:
        norm = reduce(lg.maximum, (abs(wide(grad)).max() for grad in leaves if grad.size))
    else:
        norm = reduce(lg.add, ((abs(wide(grad)) ** norm_type).sum() for grad in leaves))
        norm = norm ** (1 / norm_type)
    scale = lg.minimum(max_norm / (norm + 1e-6), 1)
    return trees.unflatten(structure, (like(grad * scale, grad) for grad in leaves)), norm


def clip_grad_value(grads: Any, clip_value: float) -> Any:
    """The gradients, with each element within `±clip_value`."""
    structure, leaves = _taken_apart("clip_grad_value", grads, clip_value)
    return trees.unflatten(structure, (grad.clip(-clip_value, clip_value) for grad in leaves))
