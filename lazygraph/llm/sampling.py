"""Choosing a token from logits, on the device.

Top-k and top-p each keep the logits above some threshold. Nothing is sorted: a float's bits order
as it does, so a threshold is found a hexadecimal digit at a time, each by one pass over the logits.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

import lazygraph as lg
from lazygraph import lang, random

_WAYS = 16  # values of a digit
_DIGITS = 8
_SEARCH_BLOCK = 2048
_DRAW_BLOCK = 512
_FRACTIONS = 1 << 24  # as many as float32 tells apart
_STEP = lg.variable("step", 0, _WAYS**_DIGITS)
_FRACTION = lg.variable("fraction", 0, _FRACTIONS - 1)


class Draw(NamedTuple):
    """All that one choice takes. Nothing in it is baked into a capture."""

    settings: lg.Tensor  # temperature, top-k, top-p and min-p
    fractions: tuple[Any, Any]  # random run-time integers, below _FRACTIONS


@dataclass
class Sampler:
    device: Any
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, expected, holds in [
            ("temperature", "zero or a positive number", 0 <= self.temperature < math.inf),
            ("top_k", "zero or a positive whole number", operator.index(self.top_k) >= 0),
            ("top_p", "from 0 to 1", 0 <= self.top_p <= 1),
            ("min_p", "from 0 to 1", 0 <= self.min_p <= 1),
            ("seed", "zero or a positive whole number", operator.index(self.seed or 0) >= 0),
        ]:
            if not holds:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)}")
        if self.temperature:
            limits = np.finfo(np.float32)
            heat = min(max(self.temperature, float(limits.tiny)), float(limits.max))
            values = [heat, min(self.top_k, 2**32), self.top_p, self.min_p]
            self._settings = lg.asarray(values, lg.float32, self.device)
            self._seed = random.bits((), self.device).item() if self.seed is None else self.seed

    def draw(self, position: int) -> Draw | None:
        """It depends on the seed and the position alone, so a step can be dropped and run again."""
        if not self.temperature:
            return None
        fractions = np.random.default_rng([self._seed, position]).integers(_FRACTIONS, size=2)
        return Draw(self._settings, (_FRACTION.bind(fractions[0]), _FRACTION.bind(fractions[1])))


def choose(logits: lg.Tensor, draw: Draw | None) -> lg.Tensor:
    """A token of shape `[1]`, for `logits[vocabulary]`. Without a draw it is the likeliest."""
    if draw is None:
        return logits.argmax(keepdims=True)
    weights = kept_weights(logits, draw.settings)
    totals = lg.empty(-(-weights.size // _DRAW_BLOCK), device=logits.device)
    token = lg.empty(1, lg.int64, logits.device)
    block_totals(totals, weights)
    draw_token(token, totals, weights, *draw.fractions)
    return token


def kept_weights(logits: lg.Tensor, settings: lg.Tensor) -> lg.Tensor:
    """Each token's probability over the greatest, or zero if a filter drops it.

    The filters act in transformers' order: top-k, then top-p of what is left, then min-p. Tokens
    that tie are kept or dropped together.
    """
    temperature, top_k, top_p, min_p = settings
    gaps = abs(logits.max() - logits).contiguous()
    keys = gaps.view(lg.uint32)
    last = _threshold(keys, None, top_k, top_k > 0)
    weights = lg.where(keys <= last, lg.exp(-gaps / temperature), 0).contiguous()
    last = _threshold(keys, weights, top_p * weights.sum(), top_p < 1)
    return lg.where((keys <= last) & (weights >= min_p), weights, 0)


def _threshold(
    keys: lg.Tensor, weights: lg.Tensor | None, goal: lg.Tensor, is_wanted: lg.Tensor
) -> lg.Tensor:
    """The least key, up to which the weights add up to the goal. Without weights, keys count."""
    goal = lg.where(is_wanted, goal, math.inf).reshape(1).contiguous()
    blocks, device = -(-keys.size // _SEARCH_BLOCK), keys.device
    low = lg.zeros(1, lg.int64, device).contiguous()
    totals = lg.zeros((blocks, _WAYS), device=device).contiguous()
    steps = [0, *(_WAYS**digit for digit in reversed(range(_DIGITS))), 0]
    for before, step in pairwise(steps):
        known, (low, totals) = (low, totals), (lg.empty_like(low), lg.empty_like(totals))
        narrow(low, totals, *known, keys, weights, goal, _STEP.bind(before), _STEP.bind(step))
    return low[0]


@lg.kernel(pure=True)
def narrow(
    low: Any,
    totals: Any,
    old_low: Any,
    old_totals: Any,
    keys: Any,
    weights: Any,
    goal: Any,
    old_step: Any,
    step: Any,
) -> None:
    """Settle the digit that the last pass weighed, and weigh each value of the next.

    Every task does the first part for itself, which saves a kernel and a wait for each digit.
    """
    at, way = lang.tile(keys.shape[0], _SEARCH_BLOCK), lang.span(_WAYS)
    others, earlier = lang.span(totals.shape[0]), lang.span(_WAYS - 1)
    digit = lang.sum(lang.sum(old_totals[others, earlier], others) < goal[0], earlier)
    start, block = old_low[0] + digit * old_step, at.start // _SEARCH_BLOCK
    with lang.when(block == 0):
        low[0] = start
    own = old_totals[block, way]
    below, within = (lang.max(lang.where(way < digit + more, own, 0), way) for more in (0, 1))
    total = lang.carry(within, way)
    # After a few digits, most blocks have no weight in the range that is left.
    with lang.when((goal[0] < math.inf) & (step > 0) & ((old_step == 0) | (below < within))):
        probes = (start + (way + 1) * step - 1).astype(lg.uint32)
        weight = 1.0 if weights is None else weights[at]
        total.set(lang.sum(lang.where(keys[at] <= probes, weight, 0.0), at))
    totals[block, way] = total


@lg.kernel(pure=True)
def block_totals(totals: Any, weights: Any) -> None:
    at = lang.tile(weights.shape[0], _DRAW_BLOCK)
    totals[at.start // _DRAW_BLOCK] = lang.sum(weights[at], at)


@lg.kernel(pure=True)
def draw_token(token: Any, totals: Any, weights: Any, outer: Any, inner: Any) -> None:
    """First a block of tokens by its total, and then one of them."""

    def drawn(shares: lang.Tile, axis: lang.Index, fraction: Any) -> lang.Tile:
        # The last that starts at or before the mark. However sums round, its share is not zero.
        mark = lang.sum(shares, axis) * (fraction.astype(lg.float32) / _FRACTIONS)
        is_reached = (shares > 0) & (lang.take(lang.cumsum(shares, axis), axis, axis - 1) <= mark)
        return lang.max(lang.where(is_reached, axis, 0), axis)

    blocks, within = lang.span(totals.shape[0]), lang.span(_DRAW_BLOCK)
    first = drawn(totals[blocks], blocks, outer) * _DRAW_BLOCK
    shares = weights.load(first + within, mask=first + within < weights.shape[0])
    token[0] = first + drawn(shares, within, inner)
