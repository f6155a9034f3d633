"""The kernels of the frame-wise delta rule.

What a frame does to the state depends on its tokens only through two small matrices,

    M = g (M - erase M) + write,    where erase = Kᵀ beta K and write = Kᵀ beta V.

So there are three phases: these summaries, for all frames in parallel; a scan, with one step for
each frame; and the outputs, again in parallel. The denominator's state z obeys the same rule with
one column of ones for V, so the first two kernels take it as a second *part*, beside M.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import lazygraph as lg

from .. import lang
from ..ir import dtypes
from ..ir.dtypes import DType
from ..lang.target import FrameTiles


class FrameFeatures(NamedTuple):
    """Turns q or k into `x = relu(given * inverse_norm * weight) * scale`, as it is loaded.

    The denominator uses x. The numerator uses its rotary form, `x[d] cos[d] + x[d ^ 1] sin[d]`, so
    the rotation's signs belong in `sin`.
    """

    inverse_norm: Any  # [batch, frames, tokens]
    weight: Any  # [heads, dk]
    cos: Any  # [frames, tokens, dk]
    sin: Any
    scale: float = 1.0


class Precision(NamedTuple):
    operand: DType
    tf32: bool

    @property
    def wide(self) -> DType:
        return dtypes.accumulator(self.operand)

    def round(self, tile: lang.Tile) -> lang.Tile:
        tile = tile.astype(self.operand)
        if not self.tf32:
            return tile
        # To nearest, on the 13 bits that go. A NaN is left alone: its bits could carry into a zero.
        rounded = ((tile.bitcast(lg.int32) + (1 << 12)) & -(1 << 13)).bitcast(lg.float32)
        return lang.where(tile == tile, rounded, tile)

    def dot(self, left: lang.Tile, right: lang.Tile, initial: lang.Tile) -> lang.Tile:
        return lang.dot(self.round(left), self.round(right), initial)


def blocks_for(x: lg.Tensor, precision: Precision) -> FrameTiles:
    tiles, is_half = x.device.target.tiles, precision.operand in dtypes.HALVES
    if is_half and tiles.frames and x.shape[4] <= tiles.frames.rows:
        return tiles.frames
    rows, columns, depth = tiles.matmul_half if is_half else tiles.matmul
    _, tokens = tiles.attention_blocks(precision.operand.itemsize, 1, x.shape[4])
    tokens //= precision.operand.itemsize // 2  # local memory holds several tiles of them
    return FrameTiles(rows, tokens, max(tiles.delta_columns, 8), depth, rows, columns)


class Summary(NamedTuple):
    """Of one part. Each is `[batch, frames, heads, dk, columns]`."""

    erase: Any
    write: Any


class Part(NamedTuple):
    """`history` gets the state that each frame reads, plus any `other` direction's."""

    summary: Summary
    history: Any
    other: Any
    state: Any


def _vectors(
    source: Any, features: FrameFeatures | None, at: tuple[lang.Index, ...], dtype: DType
) -> tuple[lang.Tile, lang.Tile]:
    """A tile of queries or keys as the numerator uses it, and as the denominator does."""
    b, frame, tokens, head, depth = at
    x = source[at].astype(dtype)
    if features is None:
        return x, x
    x = x * features.inverse_norm[b, frame, tokens] * features.weight[head, depth]
    x = lang.maximum(x.astype(dtype), 0) * features.scale
    partner = lang.take(x, depth, depth // 2 * 2 + 1 - depth % 2)
    rotated = x * features.cos[frame, tokens, depth] + partner * features.sin[frame, tokens, depth]
    return rotated.astype(dtype), x


@lg.kernel(pure=True)
def frame_summaries(
    summaries: list[Summary],
    k: Any,
    v: Any,
    beta: Any,
    features: FrameFeatures | None,
    precision: Precision,
    blocks: FrameTiles,
) -> None:
    """A task sums a block of rows over one frame."""
    (batch, frames, size, heads, dk), wide = k.shape, precision.wide
    b, frame, head = lang.task(batch), lang.task(frames), lang.task(heads)
    rows, depth = lang.tile(dk, blocks.rows), lang.span(dk)
    columns = [lang.span(summary.write.shape[4]) for summary in summaries]
    sums = [[lang.carry(0, rows, axis, dtype=wide) for axis in (depth, own)] for own in columns]
    for tokens in lang.tiles(size, block=blocks.tokens):
        both = _vectors(k, features, (b, frame, tokens, head, depth), wide)
        ones = lang.where(tokens + columns[-1] >= 0, 1.0, 0.0)
        values = v[b, frame, tokens, head, columns[0]], ones.astype(precision.operand)
        gate = beta[b, frame, tokens, head].astype(wide)
        # All the operands come first, so that the threads meet once for them all.
        weighted = [(keys * gate).astype(precision.operand) for keys in both]
        rights = [precision.round(keys) for keys in both]
        lefts = [lang.take(keys, depth, rows) for keys in weighted]
        for own, keys, value, (erased, written) in zip(lefts, rights, values, sums):
            erased.set(precision.dot(own, keys, erased))
            written.set(precision.dot(own, value, written))
    for (erase, write), own, (erased, written) in zip(summaries, columns, sums):
        erase[b, frame, head, rows, depth] = erased
        write[b, frame, head, rows, own] = written


@lg.kernel(pure=True)
def frame_scan(
    parts: list[Part], g: Any, reverse: bool, precision: Precision, blocks: FrameTiles
) -> None:
    """The state's columns are independent, so a task keeps a block of them for all the frames."""
    batch, _, heads, _, dv = parts[0].history.shape
    which, b, head = lang.task(len(parts)), lang.task(batch), lang.task(heads)
    columns = lang.tile(dv, blocks.state_columns)
    with lang.when(which < 1):
        _scan_columns(parts[0], g, (b, head, columns), reverse, precision, blocks)
    for z in parts[1:]:
        with lang.when((which > 0) & (columns.start < 1)):
            _scan_columns(z, g, (b, head, lang.span(1)), reverse, precision, blocks)


def _scan_columns(
    part: Part,
    g: Any,
    own: tuple[Any, ...],
    reverse: bool,
    precision: Precision,
    blocks: FrameTiles,
) -> None:
    ((erase, write), history, other, state), (b, head, columns) = part, own
    (_, frames, _, dk, _), wide = write.shape, precision.wide
    rows = lang.span(dk)
    initial = 0 if state is None else state[b, head, rows, columns]
    memory = lang.carry(initial, rows, columns, dtype=wide)

    def record(*at: lang.Index) -> None:
        history[at] = memory if other is None else memory + other[at]

    for trip in lang.range(frames):
        frame = frames - 1 - trip if reverse else trip
        at, gate = (b, frame, head, rows, columns), g[b, frame, head].astype(wide)
        if reverse:  # a frame sees itself only in the forward scan
            record(*at)
        # In blocks, since all of `erase` may not fit in local memory.
        erased, held = lang.carry(0, rows, columns, dtype=wide), memory.astype(precision.operand)
        for depth in lang.tiles(dk, block=blocks.depth):
            some = lang.take(held, rows, depth)
            erased.set(precision.dot(erase[b, frame, head, rows, depth], some, erased))
        memory.set((memory - erased) * gate + write[at])
        if not reverse:
            record(*at)
    if state is not None:
        state[b, head, rows, columns] = memory


@lg.kernel(pure=True)
def frame_outputs(
    out: Any,
    denominator: Any,
    q: Any,
    m: Any,
    z: Any,
    features: FrameFeatures | None,
    precision: Precision,
    blocks: FrameTiles,
) -> None:
    """Given `z`, it stores the `denominator`, or divides by it if there is nowhere to store it."""
    batch, frames, size, heads, dv = out.shape
    b, frame, tokens = lang.task(batch), lang.task(frames), lang.tile(size, blocks.outputs)
    head, columns = lang.task(heads), lang.tile(dv, blocks.columns)
    mixed = lang.carry(0, tokens, columns, dtype=precision.wide)
    total = lang.carry(0, tokens, dtype=precision.wide)
    for depth in lang.tiles(q.shape[4], block=blocks.depth):
        rotated, plain = _vectors(q, features, (b, frame, tokens, head, depth), precision.wide)
        mixed.set(precision.dot(rotated, m[b, frame, head, depth, columns], mixed))
        if z is not None:
            total += lang.sum(plain * z[b, frame, head, depth, 0], depth)
    divides = z is not None and denominator is None
    out[b, frame, tokens, head, columns] = mixed * (1 / (total + 1e-6)) if divides else mixed
    if denominator is not None:
        with lang.when(columns.start < 1):  # every block of columns has worked it out
            denominator[b, frame, tokens, head] = total
