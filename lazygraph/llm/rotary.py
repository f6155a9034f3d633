"""Rotary position embeddings, in the half-split form of transformers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import lazygraph as lg

from .config import Config


def frequencies(config: Config, head_dim: int, fraction: float) -> np.ndarray:
    """Radians per token for each rotated pair. By default `fraction` of a head rotates."""
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    inner = config.get("rope_scaling") or config.get("rope_parameters", {})
    rope = Config(outer | {"rope_type": inner.get("type")} | inner)
    size = int(head_dim * rope.number("partial_rotary_factor", fraction))
    rates = 1 / np.float32(rope.number("rope_theta", 10_000)) ** (
        np.arange(0, size, 2, dtype=np.float32) / size
    )
    kind = rope.choice("rope_type", "default", "linear", "llama3")
    if kind == "default":
        return rates
    slowed = rates / rope.number("factor")
    if kind == "linear":
        return slowed
    turns = rates * rope.size("original_max_position_embeddings") / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return slowed + np.clip((turns - low) / (high - low), 0, 1) * (rates - slowed)


class Positions(NamedTuple):
    """Where a chunk of tokens lies in the sequence, and the rotation of each."""

    start: Any
    cos: lg.Tensor
    sin: lg.Tensor

    @staticmethod
    def of(start: Any, count: Any, rates: lg.Tensor) -> Positions:
        angles = (
            lg.arange(start, start + count, dtype=lg.float32, device=rates.device)[:, None, None]
            * rates
        )
        return Positions(start, lg.cos(angles).contiguous(), lg.sin(angles).contiguous())

    def rotate(self, x: lg.Tensor) -> lg.Tensor:
        """Of `[batch, time, heads, dim]`."""
        pairs = self.cos.shape[-1]
        first, second, rest = lg.split(x, [pairs, 2 * pairs], axis=-1)
        turned = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return lg.concat([*turned, rest], axis=-1)
