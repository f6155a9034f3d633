"""Choosing a token from logits, on the device.

Top-k and top-p each keep the logits within some gap of the greatest. Nothing is sorted: a gap's
bits, its *key*, order as it does. So the last key to keep is found a hexadecimal digit at a time,
each by one pass over the keys.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import lazygraph as lg
from lazygraph import lang, random

_WAYS = 16  # values of a digit
_DIGITS = 8
_ROWS, _COLUMNS = 4, 512  # of the logits in one task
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


class Weights(NamedTuple):
    """Probabilities over the greatest, or zero where a filter drops a token."""

    tokens: Any  # [blocks, rows, columns], with zeros after the last
    blocks: Any  # the sum of each


class _Pass(NamedTuple):
    """Of a search for the least key, up to which the weights add up to a goal."""

    goal: Any
    low: Any  # the digits that earlier passes found
    step: Any  # what one counts for in this pass's digit
    totals: Any  # [blocks, ways]: the weight up to the last key with each value of it


def choose(logits: lg.Tensor, draw: Draw | None) -> lg.Tensor:
    """A token of shape `[1]`, for `logits[vocabulary]`. Without a draw it is the likeliest."""
    if draw is None:
        return logits.argmax(keepdims=True)
    token = lg.empty(1, lg.int64, logits.device)
    draw_token(token, kept_weights(logits, draw.settings), *draw.fractions)
    return token


def kept_weights(logits: lg.Tensor, settings: lg.Tensor) -> Weights:
    """The filters act in transformers' order: top-k, then top-p of what is left, then min-p.

    Tokens that tie are kept or dropped together.
    """
    temperature, top_k, top_p, min_p = settings[:, None]
    peak, padding = logits.max(), (0, -logits.size % (_ROWS * _COLUMNS))
    gaps = lg.where(logits == peak, 0, abs(peak - logits))  # even if the peak is infinite
    gaps = lg.pad(gaps, padding, constant_values=math.inf).reshape(-1, _ROWS, _COLUMNS).contiguous()
    keys = gaps.view(lg.uint32)
    kept = _kept(lg.exp(-gaps / temperature), keys, _search(keys, None, top_k, top_k > 0))
    nucleus = _search(keys, kept.tokens, top_p * kept.blocks.sum(), top_p < 1)
    return _kept(lg.where(kept.tokens >= min_p, kept.tokens, 0), keys, nucleus)


def _search(
    keys: lg.Tensor, weights: lg.Tensor | None, goal: lg.Tensor, is_wanted: lg.Tensor
) -> _Pass:
    """Gives the last pass. Without weights, keys count."""
    goal = lg.where(is_wanted, goal, math.inf).contiguous()
    low = lg.zeros(1, lg.int64, keys.device).contiguous()
    totals = lg.zeros((len(keys), _WAYS), device=keys.device).contiguous()
    last = _Pass(goal, low, _STEP.bind(0), totals)
    for digit in reversed(range(_DIGITS)):
        following = _Pass(goal, lg.empty_like(low), _STEP.bind(_WAYS**digit), lg.empty_like(totals))
        narrow(following, last, keys, weights)
        last = following
    return last


def _kept(weights: lg.Tensor, keys: lg.Tensor, last: _Pass) -> Weights:
    kept = Weights(lg.empty_like(weights), lg.empty(len(keys), device=keys.device))
    keep(kept, weights, keys, last)
    return kept


def _settled(last: _Pass) -> tuple[lang.Tile, lang.Tile]:
    """The digit that a pass weighed, and all the digits so far.

    Every task works them out for itself, which saves a kernel and a wait for each digit.
    """
    low, goal = last.low[0], last.goal[0]
    blocks, way = map(lang.span, last.totals.shape)
    is_short = lang.sum(last.totals[blocks, way], blocks) < goal
    digit = lang.min(lang.where(is_short, _WAYS - 1, way).astype(lg.int32))
    return digit, low + digit * last.step


@lg.kernel(pure=True)
def narrow(this: _Pass, last: _Pass, keys: Any, weights: Any) -> None:
    """Weigh each value of the next digit."""
    block, way = lang.task(len(keys)), lang.span(_WAYS)
    is_wanted, (digit, low) = last.goal[0] < math.inf, _settled(last)
    with lang.when(block == 0):
        this.low[0] = low
    own = last.totals[block, way]
    below, within = (lang.max(lang.where(way < digit + more, own, 0)) for more in (0, 1))
    total = lang.carry(within, way)
    # After a few digits, most blocks have no weight in the range that is left.
    with lang.when(is_wanted & ((last.step == 0) | (below < within))):
        at = lang.span(_ROWS), lang.span(_COLUMNS)
        probes = (low + (way + 1) * this.step - 1).astype(lg.uint32)
        weight = 1.0 if weights is None else weights[block, *at]
        # With the ways as the outer axis, a GPU's warps share out the rows, and load each key once.
        total.set(lang.sum(lang.where(probes < keys[block, *at], 0, weight), *at))
    this.totals[block, way] = total


@lg.kernel(pure=True)
def keep(kept: Weights, weights: Any, keys: Any, last: _Pass) -> None:
    block, at = lang.task(len(keys)), (lang.span(_ROWS), lang.span(_COLUMNS))
    _, key = _settled(last)
    shares = lang.where(keys[block, *at] <= key.astype(lg.uint32), weights[block, *at], 0)
    kept.tokens[block, *at], kept.blocks[block] = shares, lang.sum(shares)


@lg.kernel(pure=True)
def draw_token(token: Any, weights: Weights, outer: Any, inner: Any) -> None:
    """First a block of tokens by its total, and then one of them."""

    def drawn(shares: lang.Tile, place: lang.Index, count: int, fraction: Any) -> lang.Tile:
        # The last that starts at or before the mark. However sums round, its share is not zero.
        total, found = lang.sum(shares), lang.carry(0, dtype=lg.int32)
        mark = total * (fraction.astype(lg.float32) / _FRACTIONS)
        for bit in lang.range((count - 1).bit_length() - 1, -1, -1):
            probe = found + (1 << bit.astype(lg.int32))
            start = lang.sum(lang.where(place.astype(lg.int32) < probe, shares, 0))
            found.set(lang.where((start <= mark) & (start < total), probe, found))
        return found

    blocks, rows, columns = map(lang.span, weights.tokens.shape)
    block = drawn(weights.blocks[blocks], blocks, len(weights.blocks), outer)
    shares, size = weights.tokens[block, rows, columns], _ROWS * _COLUMNS
    token[0] = block * size + drawn(shares, rows * _COLUMNS + columns, size, inner)
