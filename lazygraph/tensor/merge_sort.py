"""Sorting rows of integers on a large GPU: blocks by a network, and then a pass for each doubling.

A merge of two runs is cut into *pieces* of equal length. A search finds how many words before a
piece come from each run. From there on, one run forwards and the other backwards, the lesser of
each pair are the piece's own words, in bitonic order.

Past its end a run reads as the greatest word. Equal words are alike, so that changes no result.
"""

from __future__ import annotations

import math
from typing import Any

from .. import lang
from ..ir import dtypes, integers
from ..ir.integers import ceil_div, ceil_power_of_two, log2, round_up
from ..ir.symbol import variable
from ..lang.axes import Computed
from ..lang.target import MergeTiles
from . import bitonic, creation
from .kernel import kernel
from .tensor import Tensor


def sorted_rows(words: Tensor, tiles: MergeTiles) -> Tensor:
    """Each row, along the last axis, in ascending order."""
    (*rows, size), most = words.shape, integers.greatest(words._view.shape[-1])
    block = min(ceil_power_of_two(most), tiles.block)
    length = round_up(most, block)
    # With run-time sizes, only a copy can always be reshaped. Both are fused.
    words = bitonic.padded(words, length - size).reshape(math.prod(rows), length, copy=True)
    sort_blocks(words.reshape(-1, block), together=tiles.block // block)
    for level in range(log2(block), log2(ceil_power_of_two(length))):
        run = variable("run", 1, length).bind(1 << level)  # so that all levels share a program
        words, runs = creation.empty_like(words), words
        merge_runs(words, runs, run, tiles)
    return words.reshape(*rows, length, copy=True)[..., :size]


@kernel(pure=True)
def sort_blocks(blocks: Any, together: int) -> None:
    count, size = blocks.shape
    number, lane = lang.tile(count, together), lang.span(size)
    blocks[number, lane] = bitonic.sorted_block(blocks[number, lane], lane, size)


@kernel(pure=True)
def merge_runs(merged: Any, words: Any, run: Any, tiles: MergeTiles) -> None:
    row, length, size = lang.task(words.shape[0]), words.shape[1], tiles.piece
    first = lang.tile(length // size, tiles.together) * size
    start = first - first % (2 * run)
    middle, stop = start + run, start + 2 * run

    def word(at: Any, end: Any) -> Any:
        loaded = words[row, lang.maximum(lang.minimum(at, length - 1), 0)]
        return lang.where(at < lang.minimum(end, length), loaded, dtypes.limits(words.dtype)[1])

    def facing(left: Any) -> Any:
        """Where the piece starts in the second run, if it starts here in the first."""
        return middle + first - left

    left, limit, probe = start, lang.minimum(middle, first), lang.span(tiles.probes)
    step = ceil_power_of_two(length) // 2
    while step > 1:
        step = ceil_div(step, tiles.probes)
        at = lang.minimum(left + (probe + 1) * step - 1, limit)
        is_before = (at < limit) & (word(at, middle) <= word(facing(at) - 1, stop))
        steps = lang.max(lang.where(is_before, probe + 1, 0).astype(dtypes.int32), probe)
        left += step * lang.Index(Computed(steps.value, 0, tiles.probes + 1).expr)

    lane = lang.span(size)
    least = lang.minimum(word(left + lane, middle), word(facing(left) + size - 1 - lane, stop))
    merged[row, first + lane] = bitonic.merged_block(least, lane, size)
