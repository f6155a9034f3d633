"""Sorting rows of integers with a bitonic network.

Two sorted runs are merged by comparing each position with its mirror image, and then with the
positions half as far apart, and half as far again. No address depends on the data, so every step is
on whole vectors. The smaller always goes first, so padding at the end stays there.

Within a *block* of four vectors, lanes are exchanged in registers. A pass over memory takes each
*group* of eight vectors through three steps. A task has a *chunk* that its cache holds, for as long
as that suffices. A GPU's task takes several groups at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .. import lang
from ..ir import dtypes, integers
from ..ir.integers import ceil_power_of_two, log2
from ..ir.symbol import variable, wrap
from ..lang.axes import Computed
from ..lang.builder import builder
from ..lang.target import SortTiles
from . import creation, manipulation
from .kernel import kernel
from .tensor import Tensor

_BLOCK_STEPS, _PASS_STEPS = 2, 3  # between whole vectors
_VECTORS = 1 << _PASS_STEPS  # of a pass; more would evict each other from the first cache


def sorted_rows(words: Tensor) -> Tensor:
    """Each row, along the last axis, in ascending order."""
    size, tiles = words._view.shape[-1], words.device.target.tiles.sort
    length = ceil_power_of_two(integers.greatest(size))
    words = padded(words, wrap(length - size))
    chunk = min(length, tiles.chunk // words.dtype.itemsize)
    chunks, within = wrap(integers.ceil_div(size, chunk)), log2(chunk // tiles.lanes)
    sort_chunks(words, tiles, chunks, chunk, is_bitonic=False)
    for level in range(within + 1, log2(length // tiles.lanes) + 1):
        for steps in range(level, within, -_PASS_STEPS):
            left = variable("steps", 0, 64).bind(steps)  # so that all levels share their programs
            pass_over_rows(words, tiles, left, mirrors=steps == level)
        sort_chunks(words, tiles, chunks, chunk, is_bitonic=True)
    return words[..., : wrap(size)]


def padded(words: Tensor, count: Any) -> Tensor:
    """A copy, with so many of the greatest word after each row."""
    last = dtypes.limits(words.dtype)[1]
    end = creation.full((*words.shape[:-1], count), last, words.dtype, words.device)
    return manipulation.concat([words, end], -1)


@kernel(pure=True)
def sort_chunks(words: Any, tiles: SortTiles, chunks: Any, chunk: int, is_bitonic: bool) -> None:
    """If the chunks are halfway through a merge of longer runs, this only finishes that."""
    row, number = _Row(words, tiles.lanes), lang.task(chunks)
    size, top = min(tiles.lanes << _BLOCK_STEPS, chunk), log2(chunk // tiles.lanes)

    def each(count: int) -> Iterator[Any]:
        return (number * count + at for at in lang.tiles(count, block=tiles.together))

    def in_blocks(network: Callable[..., Any]) -> None:
        for block in each(chunk // size):
            at = block * size + (lane := lang.span(size))
            row[at] = network(row[at], lane, size)

    def in_groups(steps: Any, mirrors: bool) -> None:
        for group in each(chunk // row.group):
            row.exchange(group, steps, mirrors)

    def finish(left: Any) -> None:
        # The last pass may take a block's steps too, and taking those again changes nothing.
        for steps in lang.range(left, _BLOCK_STEPS, -_PASS_STEPS):
            in_groups(steps, mirrors=False)
        in_blocks(_riffled if tiles.riffles else merged_block)

    if is_bitonic:
        finish(top)
        return
    in_blocks(sorted_block)
    if top > _BLOCK_STEPS:
        for level in lang.range(_BLOCK_STEPS + 1, top + 1):
            in_groups(level, mirrors=True)
            finish(level - _PASS_STEPS)


@kernel(pure=True)
def pass_over_rows(words: Any, tiles: SortTiles, steps: Any, mirrors: bool) -> None:
    row = _Row(words, tiles.lanes)
    row.exchange(lang.tile(words.shape[-1] // row.group, tiles.together), steps, mirrors)


class _Row:
    """This task's."""

    def __init__(self, words: Any, lanes: int) -> None:
        self.words, self.lanes, self.group = words, lanes, lanes * _VECTORS
        self.number = [lang.task(count) for count in words.shape[:-1]]

    def __getitem__(self, at: Any) -> Any:
        return self.words[*self.number, at]

    def __setitem__(self, at: Any, tile: Any) -> None:
        self.words[*self.number, at] = tile

    def exchange(self, group: Any, steps: Any, mirrors: bool) -> None:
        """The next three steps of a merge that has so many left between vectors."""
        lane, half = lang.span(self.lanes), _VECTORS // 2
        stride = 1 << (steps - _PASS_STEPS)
        offset = group & (stride - 1)
        turned = [mirrors and n >= half for n in range(_VECTORS)]
        places = [
            self._start(((group - offset) * _VECTORS + n * stride + offset) ^ (stride - 1) * turns)
            for n, turns in enumerate(turned)
        ]

        def facing(vector: Any, turns: bool) -> Any:
            is_same = self.lanes == 1 or not turns
            return vector if is_same else lang.take(vector, lane, self.lanes - 1 - lane)

        vectors = [facing(self[at + lane], turns) for at, turns in zip(places, turned)]
        for apart in (_VECTORS - 1 if mirrors else half, half // 2, half // 4):
            vectors = [
                (lang.minimum if n < n ^ apart else lang.maximum)(vectors[n], vectors[n ^ apart])
                for n in range(_VECTORS)
            ]
        for at, turns, vector in zip(places, turned, vectors):
            self[at + lane] = facing(vector, turns)

    def _start(self, vector: Any) -> lang.Index:
        """An index that needs no check."""
        count = self.words.shape[-1] // self.lanes
        return lang.Index(Computed(vector.value, 0, count).expr * self.lanes)


def _ordered(block: Any, lane: Any, run: int, mirrors: bool) -> Any:
    """One step, between the halves of each run."""
    half = run // 2
    other, is_low = lang.take(block, lane, lane ^ (run - 1 if mirrors else half)), lane % run < half
    if block.dtype.itemsize == 8 and builder().target.threads > 1:  # a GPU has no such minimum
        return lang.where((block < other) == is_low, block, other)
    return lang.where(is_low, lang.minimum(block, other), lang.maximum(block, other))


def sorted_block(block: Any, lane: Any, size: int) -> Any:
    for level in range(1, log2(size) + 1):
        for step in range(level):
            block = _ordered(block, lane, 1 << level - step, mirrors=step == 0)
    return block


def merged_block(block: Any, lane: Any, size: int) -> Any:
    """Sort a bitonic block."""
    for step in range(log2(size)):
        block = _ordered(block, lane, size >> step, mirrors=False)
    return block


def _riffled(block: Any, lane: Any, size: int) -> Any:
    """The same. Riffling the block after each step keeps the pairs in different vectors."""
    for _ in range(log2(size)):
        block = _ordered(block, lane, size, mirrors=False)
        block = lang.take(block, lane, lane // 2 + lane % 2 * (size // 2))
    return block
