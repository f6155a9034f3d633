"""The gated delta rule a chunk of tokens at a time, as matrix products.

Within a chunk, let G be the running sum of g, and M[i, j] = exp(G[i] - G[j]) for j <= i. With
L = I + the strictly lower part of (beta K Kᵀ) M, the corrections that the tokens make are

    V' = L⁻¹ (beta V) - L⁻¹ (beta exp(G) K) S = U + W S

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
    u: Any
    queries: Any
    keys: Any
    scores: Any
    decay: Any


def unit(tile: lang.Tile, axis: lang.Index) -> lang.Tile:
    return tile * (1 / lang.sqrt(lang.sum(tile * tile, axis) + 1e-6))


@lg.kernel
def delta_chunk_terms(
    terms: tuple[Any, ...], q: Any, k: Any, v: Any, g: Any, beta: Any, scale: float, normalize: bool
) -> None:
    out = _Terms(*terms)
    (batch, time, heads, _), size, half = v.shape, out.scores.shape[3], out.w.dtype
    b, head, i = lang.task(batch), lang.task(heads), lang.tile(time, size)
    j, depth, columns = lang.twin(i), lang.span(k.shape[3]), lang.span(v.shape[3])

    def vectors(source: Any, at: lang.Index) -> lang.Tile:
        tile = source[b, at, head // (heads // k.shape[2]), depth].astype(lg.float32)
        return unit(tile, depth) if normalize else tile

    channels = [depth] * (g.ndim - 3)
    steps = lang.maximum(g[b, i, head, *channels].astype(lg.float32), _LEAST_G)
    running, last = lang.cumsum(steps, i), lang.sum(steps, i)
    earlier = lang.take(running, i, j)
    query, key, other = vectors(q, i) * scale, vectors(k, i), vectors(k, j)
    others = other.astype(half)

    def faded(rows: lang.Tile) -> lang.Tile:
        """`rows Kᵀ` times M, which stays inside the sum if each channel has its own."""
        fade = lang.exp(lang.where(j <= i, running - earlier, -math.inf))
        if channels:
            return lang.sum(rows * other * fade, depth)
        return lang.dot(rows.astype(half), others) * fade

    out.scores[b, head, i, j - j.start] = faded(query)
    out.queries[b, head, i, depth] = query * lang.exp(running)
    out.keys[b, head, i, depth] = key * lang.exp(last - running)
    out.decay[b, head, i.start // size, *channels] = lang.exp(last)

    # Forward substitution: a series for the inverse would lose accuracy on repeated tokens.
    lower = lang.where(j < i, faded(key) * beta[b, i, head], 0)
    inverse = lang.carry(lang.where(i - j == 0, 1.0, 0.0))
    for row in lang.range(i.start, lang.minimum(i.start + size, time) - 1):
        inverse.set(lang.fma(-lang.take(lower, j, row), lang.take(inverse, i, row), inverse))
    solve = (inverse * beta[b, j, head]).astype(half)
    out.w[b, head, i, depth] = -lang.dot(solve, (other * lang.exp(earlier)).astype(half))
    out.u[b, head, i, columns] = lang.dot(solve, v[b, j, head, columns].astype(half))


@lg.kernel
def delta_chunk_scan(out: Any, state: Any, terms: tuple[Any, ...], width: int) -> None:
    w, u, queries, keys, scores, decay = terms
    (batch, time, heads, _), size = out.shape, scores.shape[3]
    b, head = lang.task(batch), lang.task(heads)
    depth, columns = lang.span(w.shape[3]), lang.tile(u.shape[3], width)
    memory = lang.carry(state[b, head, depth, columns])
    for j in lang.tiles(time, block=size):
        i, held = lang.twin(j), memory.astype(w.dtype)
        fresh = lang.dot(w[b, head, j, depth], held, u[b, head, j, columns]).astype(w.dtype)
        recalled = lang.dot(queries[b, head, i, depth], held)
        out[b, i, head, columns] = lang.dot(scores[b, head, i, j - j.start], fresh, recalled)
        kept = memory * decay[b, head, j.start // size, *[depth] * (decay.ndim - 3)]
        memory.set(lang.dot(keys[b, head, j, depth], fresh, kept))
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
    (batch, time, heads, dv), dk = out.shape, state.shape[2]
    size, width = out.device.target.tiles.delta_chunk

    def empty(last: int) -> lg.Tensor:
        return lg.empty((batch, heads, time, last), operand, out.device)

    channels = inputs[3].shape[3:]
    decay = lg.empty((batch, heads, ceil_div(time, size), *channels), lg.float32, out.device)
    terms = tuple(_Terms(empty(dk), empty(dv), empty(dk), empty(dk), empty(size), decay))
    delta_chunk_terms(terms, *inputs, scale, normalize)
    delta_chunk_scan(out, state, terms, width)
