"""Rotary position embeddings, in the half-split form of transformers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import lazygraph as lg
from lazygraph import nn

from ..config import Config, head_dim


class Positions(NamedTuple):
    """Where a chunk of tokens lies in the sequence, and the rotation of each, if there is any."""

    start: Any
    cos: lg.Tensor | None = None
    sin: lg.Tensor | None = None

    def rotate(self, x: lg.Tensor) -> lg.Tensor:
        """Of `[batch, time, heads, dim]`."""
        if self.cos is None or self.sin is None:
            return x
        pairs = self.cos.shape[-1]
        first, second, rest = lg.split(x, [pairs, 2 * pairs], axis=-1)
        turned = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return lg.concat([*turned, rest], axis=-1)


class Rotary(nn.Module):
    """Unless the config says otherwise, `fraction` of a head rotates."""

    def __init__(self, config: Config, fraction: float = 1.0) -> None:
        config.choice("rope_interleaved", False)
        own = config.typed("rope_scaling", dict, {}) or config.typed("rope_parameters", dict, {})
        rope = config.updated({"rope_type": own.get("type")} | own)
        kind = rope.choice("rope_type", "default", *_SLOWING)
        with np.errstate(all="ignore"):
            rates = _plain_rates(rope, fraction)
            if kind != "default":
                rates += _SLOWING[kind](rope, rates) * (rates / rope.number("factor") - rates)
        if not np.isfinite(rates).all():
            rope.refuse("rope_theta", "and its scaling give rotations that are not finite")
        self._rates = lg.asarray(rates, lg.float32)
        self.amplitude = _yarn_amplitude(rope) if kind == "yarn" else 1.0

    def forward(self, start: Any, count: Any) -> Positions:
        places = lg.arange(start, start + count, dtype=lg.float32, device=self._rates.device)
        angles = places[:, None, None] * self._rates
        cos, sin = (self.amplitude * wave(angles) for wave in (lg.cos, lg.sin))
        return Positions(start, cos.contiguous(), sin.contiguous())


def _plain_rates(rope: Config, fraction: float) -> np.ndarray:
    """Radians per token for each rotated pair."""
    dim = head_dim(rope)
    size = rope.size(
        "rotary_dim", int(dim * min(rope.number("partial_rotary_factor", fraction), 2))
    )
    if size % 2 or size > dim:
        rope.refuse("rotary_dim", f"is {size}, and should be even and at most {dim}")
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    rates = 1 / np.float32(rope.number("rope_theta", 10_000)) ** exponents
    if (divisors := rope.get("frequency_divisors")) is None:
        return rates
    if np.shape(divisors) != rates.shape or not np.all(np.greater(divisors, 0)):
        rope.refuse("frequency_divisors", f"should be {len(rates)} positive numbers")
    return rates / divisors


# Each of these gives every pair's share, from 0 to 1, of the slowing by `factor`.


def _llama3(rope: Config, rates: np.ndarray) -> np.ndarray:
    turns = rates * rope.size("original_max_position_embeddings") / (2 * math.pi)
    return 1 - _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))


def _yarn(rope: Config, rates: np.ndarray) -> np.ndarray:
    context = rope.size("original_max_position_embeddings", rope.get("max_position_embeddings"))
    if (base := rope.number("rope_theta", 10_000)) <= 1:
        rope.refuse("rope_theta", f"is {base}, and should be more than 1")
    first, last = (  # the pairs that turn this often in the original context
        len(rates) * math.log(context / (2 * math.pi * turns), base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.choice("truncate", True, False):
        first, last = math.floor(first), math.ceil(last)
    return _ramp(np.arange(len(rates)), max(first, 0), min(last, 2 * len(rates) - 1))


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)


_SLOWING = {"linear": lambda rope, rates: 1, "llama3": _llama3, "yarn": _yarn}


def _yarn_amplitude(rope: Config) -> float:
    for name in ("mscale", "mscale_all_dim"):
        rope.choice(name, None)
    return rope.number("attention_factor", 1 + 0.1 * math.log(max(rope.number("factor"), 1)))
