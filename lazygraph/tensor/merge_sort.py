"""Sorting rows of distinct int64 words, which is all the sorting that there is.

Short runs are sorted by counting, and then merged in pairs. Each lane of a merge finds where its
own piece of the result begins, so every pass is as parallel as the first.
"""

from __future__ import annotations

import math
from typing import Any

from .. import lang
from ..ir import dtypes, integers
from ..ir.symbol import variable
from . import creation
from .kernel import kernel
from .kernel.grids import unravel
from .tensor import Tensor

LAST = dtypes.limits(dtypes.int64)[1]  # comes after every word
RUN = 56  # an odd number of cache lines, so that lanes a run apart use different cache sets
_LANES = 64


def sorted_words(words: Tensor) -> Tensor:
    """Each row, along the last axis, in ascending order."""
    size, width = integers.greatest(words._view.shape[-1]), RUN
    result = creation.empty_like(words)
    sort_runs(result, words)
    while width < size:
        words, result = result, creation.empty_like(words)
        bits = variable("bits", 0, 64).bind(width.bit_length())
        merge_runs(result, words, variable("width", RUN, size).bind(width), bits)
        width *= 2
    return result


@kernel(pure=True)
def sort_runs(out: Any, words: Any) -> None:
    """A word's place in its run is the number of smaller words there."""
    *rows, size = words.shape
    row = [lang.task(count) for count in rows]
    run = lang.tile(size, RUN)
    own, place = words[(*row, run)], lang.carry(0, run)
    for other in lang.range(run.start, lang.minimum(run.start + RUN, size)):
        place += words[(*row, other)] < own
    out[(*row, run.start + place)] = own


@kernel(pure=True)
def merge_runs(out: Any, words: Any, width: Any, bits: Any) -> None:
    """Merge pairs of runs of this width, which has so many bits. Every pass has one program."""
    *rows, size = words.shape
    pieces = [*rows, integers.ceil_div(size, RUN)]
    *row, piece = unravel(lang.tile(math.prod(pieces), _LANES), pieces)
    first = piece * RUN
    start = first - first % (2 * width)
    middle, stop = lang.minimum(start + width, size), lang.minimum(start + 2 * width, size)

    def word(at: Any, wanted: Any) -> Any:
        return lang.where(wanted, words.load(*row, at, mask=wanted), LAST)

    # Bisect for the piece's first word of the left run. Its first of the right run then follows.
    left = lang.carry(lang.maximum(start, first - (stop - middle)))
    limit = lang.carry(lang.minimum(first, middle))
    for _ in lang.range(bits):
        probe, is_open = (left + limit) >> 1, left < limit
        is_before = word(probe, is_open) < word(middle + first - probe - 1, is_open)
        limit.set(lang.where(is_before, limit, probe))
        left.set(lang.where(is_before, probe + 1, left))

    # `other` is the waiting head of one run, and the other run's is read at `at`.
    at, end = lang.carry(left), lang.carry(middle)
    other_at, other_end = lang.carry(middle + first - left), lang.carry(stop)
    other = lang.carry(word(other_at, other_at < stop))
    for step in lang.range(RUN):
        head = word(at, at < end)
        out.store(*row, first + step, value=lang.minimum(head, other), mask=first + step < size)
        switches = other < head
        other.set(lang.maximum(head, other))
        for mine, others in ((at, other_at), (end, other_end)):
            swapped = lang.where(switches, others, mine), lang.where(switches, mine, others)
            mine.set(swapped[0])
            others.set(swapped[1])
        at += 1
