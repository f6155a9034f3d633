"""The gated delta rule a chunk of tokens at a time, as matrix products.

Within a chunk, let G be the running sum of g, and M[i, j] = exp(G[i] - G[j]) for j <= i. With
L = I + the strictly lower part of (beta K Kᵀ) M, the corrections that the tokens make are

    V' = L⁻¹ (beta V) - L⁻¹ (beta exp(G) K) S = solve V + W S

and then `out = (exp(G) Q) S + (Q Kᵀ M) V'` and `S = exp(G[-1]) S + (exp(G[-1] - G) K)ᵀ V'`. All
that does not depend on S is worked out for every chunk in parallel.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import lazygraph as lg

from .. import lang
from ..ir.integers import ceil_div

_LEAST_G = -100.0  # whose exponential is zero already; less would only cost the running sum digits


class _Terms(NamedTuple):
    """Each is `[batch, heads, time, ...]`; `decay` has a row for each chunk, not each token."""

    w: Any
    solve: Any
    values: Any  # V in the products' type, unless it is that already
    queries: Any
    keys: Any
    scores: Any
    decay: Any


def unit(tile: lang.Tile, axis: lang.Index) -> lang.Tile:
    return tile * (1 / lang.sqrt(lang.sum(tile * tile, axis) + 1e-6))


@lg.kernel(pure=True)
def delta_chunk_terms(
    out: _Terms, q: Any, k: Any, v: Any, g: Any, beta: Any, scale: float, normalize: bool
) -> None:
    (batch, time, heads, _), size, half = v.shape, out.scores.shape[3], out.w.dtype
    b, i, head = lang.task(batch), lang.tile(time, size), lang.task(heads)
    j, m, depth = lang.twin(i), lang.twin(i), lang.span(k.shape[3])

    def vectors(source: Any) -> lang.Tile:
        tile = source[b, i, head // (heads // k.shape[2]), depth].astype(lg.float32)
        return unit(tile, depth) if normalize else tile

    channels = [depth] * (g.ndim - 3)
    steps = lang.maximum(g[b, i, head, *channels].astype(lg.float32), _LEAST_G) / math.log(2)
    running, last = lang.cumsum(steps, i), lang.sum(steps, i)
    earlier = lang.take(running, i, j)
    key = vectors(k)
    out.keys[b, head, i, depth] = key * lang.fast_exp2(last - running)
    grown = (key * lang.fast_exp2(running)).astype(half)
    other = lang.take(key if channels else key.astype(half), i, j)

    def faded(rows: lang.Tile) -> lang.Tile:
        """`rows Kᵀ` times M, which stays inside the sum if each channel has its own."""
        fade = lang.fast_exp2(lang.where(j <= i, running - earlier, -math.inf))
        if channels:
            return lang.sum(rows * other * fade, depth)
        return lang.dot(rows.astype(half), other) * fade

    lower = lang.where(j < i, faded(key) * beta[b, i, head], 0).astype(half)
    query = vectors(q) * scale
    out.queries[b, head, i, depth] = query * lang.fast_exp2(running)
    out.scores[b, head, i, j - j.start] = faded(query)
    out.decay[b, head, i.start // size, *channels] = lang.fast_exp2(last)

    # Forward substitution, in blocks that double: a series would lose accuracy on repeated tokens.
    inverse = lang.carry(lang.where(m - i == 0, 1.0, 0.0))
    for level in lang.range((size - 1).bit_length()):
        row, column = ((at - at.start).astype(lg.int32) >> level.astype(lg.int32) for at in (i, j))
        blocks = inverse.astype(half)
        below = lang.dot(blocks, lang.where(row ^ column == 1, lower, 0))
        inverse.set(lang.dot((-below).astype(half), lang.take(blocks, m, j), inverse))
    solve = (inverse * beta[b, i, head]).astype(half)
    out.solve[b, head, m, i - i.start] = solve
    out.w[b, head, m, depth] = -lang.dot(solve, grown)
    if out.values is not None:
        columns = lang.span(v.shape[3])
        out.values[b, i, head, columns] = v[b, i, head, columns]


@lg.kernel(pure=True)
def delta_chunk_scan(out: Any, state: Any, terms: _Terms, width: int) -> None:
    """The state's columns are each product's rows, so that every result stays in registers."""
    w, solve, values, queries, keys, scores, decay = terms
    (batch, time, heads, dv), size = out.shape, scores.shape[3]
    b, head = lang.task(batch), lang.task(heads)
    depth, columns = lang.span(w.shape[3]), lang.tile(dv, width)
    memory = lang.carry(state[b, head, depth, columns])
    for j in lang.tiles(time, block=size):
        i, held = lang.twin(j), memory.astype(w.dtype)
        kept = decay[b, head, j.start // size, *[depth] * (decay.ndim - 3)]
        given = lang.dot(values[b, i, head, columns], solve[b, head, j, i - i.start])
        fresh = lang.dot(held, w[b, head, j, depth], given).astype(w.dtype)
        recalled = lang.dot(held, queries[b, head, i, depth])
        out[b, i, head, columns] = lang.dot(fresh, scores[b, head, i, j - j.start], recalled)
        memory.set(lang.dot(fresh, keys[b, head, j, depth], memory * kept))
    state[b, head, depth, columns] = memory


def in_chunks(
    out: lg.Tensor,
    state: lg.Tensor,
    inputs: list[lg.Tensor],
    scale: float,
    normalize: bool,
    operand: Any,
) -> None:
    """`inputs` are q, k, v, g and beta."""
    (batch, time, heads, _), dk = out.shape, state.shape[2]
    size, width = out.device.target.tiles.delta_chunk
    if channels := inputs[3].shape[3:]:  # then several whole tiles of keys lie in local memory
        size //= 2 if dk <= 128 else 4

    def empty(last: int) -> lg.Tensor:
        return lg.empty((batch, heads, time, last), operand, out.device)

    decay = lg.empty((batch, heads, ceil_div(time, size), *channels), lg.float32, out.device)
    v = inputs[2]
    values = None if v.dtype == operand else lg.empty(v.shape, operand, out.device)
    terms = _Terms(empty(dk), empty(size), values, empty(dk), empty(dk), empty(size), decay)
    delta_chunk_terms(terms, *inputs, scale, normalize)
    delta_chunk_scan(out, state, terms._replace(values=v) if values is None else terms, width)
