"""The gradient of attention, which stores no matrix of scores either.

With weights `P = softmax(S)` and the output's cotangent G, `dS = P (G Vᵀ - sum(G out))`. Then
`dQ = dS K`, `dK = dSᵀ Q` and `dV = Pᵀ G`. One kernel takes blocks of queries, and finds the
softmax's totals on its way. A second takes blocks of keys, so that no two tasks add to one element.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import lazygraph as lg

from .. import lang
from ..ir import dtypes
from ..tensor.creation import index_grids
from ..tensor.linalg import operand_type
from ..tensor.tracing.recording import derivative_order
from .plain_gradient import gradient_of

_MAX_ROWS = 32  # of a task, which holds twice the tiles that the forward kernel's does


class _Scoring(NamedTuple):
    """What decides the scores besides queries and keys. Only causal attention has an offset."""

    scale: float
    mask: Any
    lengths: Any
    offset: Any

    def shift(self, b: Any) -> Any:
        """How many keys come before the first query of this row of the batch."""
        return self.offset[b] if getattr(self.offset, "ndim", 0) else self.offset

    def scores(self, products: Any, where: Any, b: Any, head: Any, t: Any, key: Any) -> Any:
        """Of tiles or of tensors alike, with the `where` that suits them."""
        scores = products * self.scale
        if self.mask is not None and self.mask.dtype == lg.bool:
            scores = where(self.mask[b, head, t, key], scores, -math.inf)
        elif self.mask is not None:
            scores = scores + self.mask[b, head, t, key].astype(scores.dtype)
        if self.lengths is not None:
            scores = where(key < self.lengths[b], scores, -math.inf)
        if self.offset is not None:
            scores = where(key <= t + self.shift(b), scores, -math.inf)
        return scores


class _Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    g: Any  # the output's cotangent
    mean: Any  # of `G Vᵀ` under the weights, for each query
    log_total: Any  # of each query's softmax; the first kernel writes it for the second


@lg.kernel(pure=True)
def attention_by_queries(dq: Any, x: _Operands, scoring: _Scoring, blocks: tuple[int, int]) -> None:
    (batch, heads, time, _), wide = x.q.shape, x.mean.dtype
    b, head, t = lang.task(batch), lang.task(heads), lang.tile(time, blocks[0])
    shared, stop = head // (heads // x.k.shape[1]), x.k.shape[2]
    depth, columns = lang.span(x.q.shape[3]), lang.span(x.v.shape[3])
    if scoring.lengths is not None:
        stop = lang.minimum(stop, scoring.lengths[b])
    if scoring.offset is not None:
        stop = lang.minimum(stop, t.start + blocks[0] + scoring.shift(b))

    queries, cotangent, mean = x.q[b, head, t, depth], x.g[b, head, t, columns], x.mean[b, head, t]
    peak, total = lang.carry(-math.inf, t, dtype=wide), lang.carry(0, t, dtype=wide)
    summed = lang.carry(0, t, depth, dtype=wide)
    for key in lang.tiles(stop, block=blocks[1]):
        keys = x.k[b, shared, key, depth]
        scores = scoring.scores(lang.dot(queries, keys), lang.where, b, head, t, key)
        new_peak = lang.maximum(peak, lang.max(scores, key))
        base = lang.where(new_peak == -math.inf, 0, new_peak)
        weights, shrink = lang.exp(scores - base), lang.exp(peak - base)
        slopes = weights * (lang.dot(cotangent, x.v[b, shared, key, columns]) - mean)
        total.set(total * shrink + lang.sum(weights, key))
        summed.set(lang.dot(slopes.astype(keys.dtype), x.k[b, shared, key, depth], summed * shrink))
        peak.set(new_peak)
    dq[b, head, t, depth] = summed * lang.where(total == 0, 0, scoring.scale / total)
    x.log_total[b, head, t] = lang.where(total == 0, 0, peak + lang.log(total))


@lg.kernel(pure=True)
def attention_by_keys(
    dk: Any, dv: Any, x: _Operands, scoring: _Scoring, blocks: tuple[int, int]
) -> None:
    (batch, heads, time, _), wide = x.q.shape, x.mean.dtype
    b, shared, key = lang.task(batch), lang.task(x.k.shape[1]), lang.tile(x.k.shape[2], blocks[0])
    depth, columns, group = lang.span(x.q.shape[3]), lang.span(x.v.shape[3]), heads // x.k.shape[1]
    first = 0 if scoring.offset is None else lang.maximum(key.start - scoring.shift(b), 0)

    keys, values = x.k[b, shared, key, depth], x.v[b, shared, key, columns]
    to_keys, to_values = (lang.carry(0, key, axis, dtype=wide) for axis in (depth, columns))
    for head in lang.range(shared * group, (shared + 1) * group):
        for t in lang.tiles(first, time, block=blocks[1]):
            queries, cotangent = x.q[b, head, t, depth], x.g[b, head, t, columns]
            scores = scoring.scores(lang.dot(keys, queries), lang.where, b, head, t, key)
            weights = lang.exp(scores - x.log_total[b, head, t])
            slopes = weights * (lang.dot(values, cotangent) - x.mean[b, head, t])
            slopes = lang.where(weights == 0, 0, slopes)  # a key that is unseen may hold anything
            to_values.set(lang.dot(weights.astype(keys.dtype), x.g[b, head, t, columns], to_values))
            to_keys.set(lang.dot(slopes.astype(keys.dtype), x.q[b, head, t, depth], to_keys))
    dk[b, shared, key, depth] = to_keys * scoring.scale
    dv[b, shared, key, columns] = to_values


def _plain(q: lg.Tensor, k: lg.Tensor, v: lg.Tensor, scoring: _Scoring) -> lg.Tensor:
    """Attention in tensor code, which `grad` can differentiate any number of times."""
    k, v = (lg.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    products = (q @ k.mT).astype(lg.result_type(q, k, lg.float32), copy=False)
    scores = scoring.scores(products, lg.where, *index_grids(products.shape, q.device))
    peak = lg.stop_gradient(scores.max(-1, keepdims=True))
    weights = lg.exp(scores - lg.where(peak == -math.inf, 0, peak))
    total = weights.sum(-1, keepdims=True)
    return weights / lg.where(total == 0, 1, total) @ v


def _by_time(x: lg.Tensor) -> lg.Tensor:
    """Memory for a gradient, with the heads of a token together as projections have them."""
    batch, heads, time, depth = x.shape
    return lg.empty((batch, time, heads, depth), lg.result_type(x, 0.0), x.device).swapaxes(1, 2)


def attention_gradient(
    g: lg.Tensor,
    out: lg.Tensor,
    q: lg.Tensor,
    k: lg.Tensor,
    v: lg.Tensor,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    lengths: lg.Tensor | None = None,
    offset: Any = 0,
    precision: Any = None,
    **_: Any,
) -> tuple[Any, ...]:
    """A second derivative, or that of a mask which is added, does store the scores."""
    mask = None if attn_mask is None else lg.asarray(attn_mask, device=q.device)
    added = [mask] if mask is not None and mask.dtype in dtypes.FLOATS else []

    def scoring(mask: lg.Tensor | None = mask) -> _Scoring:
        whole = None if mask is None else lg.broadcast_to(mask, (*q.shape[:3], k.shape[2]))
        factor = q.shape[3] ** -0.5 if scale is None else scale
        return _Scoring(factor, whole, lengths, offset if is_causal else None)

    def plain(q: lg.Tensor, k: lg.Tensor, v: lg.Tensor, *added: lg.Tensor) -> list[lg.Tensor]:
        return [_plain(q, k, v, scoring(*added))]

    if derivative_order():
        return gradient_of(plain, [g], q, k, v, *added)
    operand, wide = operand_type("attention", precision, out.dtype), dtypes.accumulator(out.dtype)
    tiles, head = q.device.target.tiles, max(q.shape[3], v.shape[3])
    rows, width = tiles.attention_blocks(operand.itemsize, _MAX_ROWS, head)
    blocks = min(rows, _MAX_ROWS), width
    mean = (g.astype(wide, copy=False) * out).sum(-1)
    narrow = (x.astype(operand, copy=False) for x in (q, k, v, g))
    operands = _Operands._make([*narrow, mean, lg.empty_like(mean)])
    dq, dk, dv = map(_by_time, (q, k, v))
    attention_by_queries(dq, operands, scoring(), blocks)
    attention_by_keys(dk, dv, operands, scoring(), blocks)
    return dq, dk, dv, *(gradient_of(lambda x: plain(q, k, v, x), [g], *added) if added else ())
