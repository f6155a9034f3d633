"""Attention with a streaming softmax, so that no matrix of scores is ever stored."""

from __future__ import annotations

import math
from typing import Any

import lazygraph as lg

from .. import lang
from ..ir import dtypes
from ..ir.integers import ceil_div, greatest
from ..ir.symbol import unwrap
from ..tensor.linalg import operand_type
from ..tensor.tracing.recording import derivative_order
from .attention_gradient import attention_gradient

_NAME = "scaled_dot_product_attention"
_FEW_QUERIES = 8  # that share a key head, and that one task takes on every device


@lg.kernel(pure=True)
def attention(
    out: Any,
    log_total: Any,
    q: Any,
    k: Any,
    v: Any,
    newest: Any,
    mask: Any,
    lengths: Any,
    offset: Any,
    scale: float,
    blocks: tuple[int, int],
) -> None:
    """The queries of all heads that share keys are the rows of one product.

    `out` has a leading axis of parts, each of which attends to its own share of the keys. If
    the last key is given apart as `newest`, the task that will read it stores it first.
    """
    parts, batch, time, heads, _ = out.shape
    group, (height, width) = heads // k.shape[1], blocks
    b, shared, part = lang.task(batch), lang.task(k.shape[1]), lang.task(parts)
    rows = lang.tile(time * group, height)
    t, head = rows // group, shared * group + rows % group
    depth, columns = lang.span(q.shape[3]), lang.span(v.shape[3])

    start, stop = 0, k.shape[2] if lengths is None else lang.minimum(lengths[b], k.shape[2])
    if offset is not None:
        offset = offset[b] if isinstance(offset, lang.Reference) else offset
        last = (rows.start + height - 1) // group
        stop = lang.minimum(stop, last + offset + 1)
    if parts > 1:
        share = ceil_div(lang.maximum(stop, 0), parts * width) * width
        start, stop = part * share, lang.minimum(stop, (part + 1) * share)

    if newest is not None:
        final = lang.Index(unwrap(k.shape[2]) - 1)
        with lang.when((final >= start) & (final < stop)):
            k[b, shared, final, depth] = newest[b, shared, 0, depth]

    queries, wide = q[b, head, t, depth], dtypes.accumulator(q.dtype)
    # Powers of two cost less, but the least float that a mask may add has no room to be scaled.
    is_added = mask is not None and mask.dtype != lg.bool
    power, unit = (lang.exp, 1.0) if is_added else (lang.fast_exp2, math.log(2))
    peak = lang.carry(-math.inf, rows, dtype=wide)
    total = lang.carry(0, rows, dtype=wide)
    mixed = lang.carry(0, rows, columns, dtype=wide)
    for keys in lang.tiles(start, stop, block=width):
        scores = lang.dot(queries, k[b, shared, keys, depth].astype(q.dtype)) * (scale / unit)
        if mask is not None:
            allowed = mask[b, head, t, keys]
            scores = (
                lang.where(allowed, scores, -math.inf)
                if mask.dtype == lg.bool
                else scores + allowed.astype(wide)
            )
        if offset is not None:
            scores = lang.where(keys <= t + offset, scores, -math.inf)
        new_peak = lang.maximum(peak, lang.max(scores, keys))
        base = lang.where(new_peak == -math.inf, 0, new_peak)
        weights, shrink = power(scores - base), power(peak - base)
        total.set(total * shrink + lang.sum(weights, keys))
        values = v[b, shared, keys, columns].astype(q.dtype)
        mixed.set(lang.dot(weights.astype(q.dtype), values, mixed * shrink))
        peak.set(new_peak)
    out[part, b, t, head, columns] = mixed * lang.where(total == 0, 0, 1 / total)
    if log_total is not None:
        log_total[part, b, t, head, 0] = peak * unit + lang.log(total)


@lg.kernel(pure=True)
def join_attention(out: Any, parts: Any, log_total: Any) -> None:
    """Weigh each part's output by its share of the softmax's total."""
    row = [lang.task(size) for size in out.shape[:3]]
    part, columns = lang.span(parts.shape[0]), lang.tile(out.shape[3], 64)
    logs = log_total[part, *row, 0]
    peak = lang.max(logs)
    weights = lang.exp(logs - lang.where(peak == -math.inf, 0, peak))
    total = lang.sum(weights)
    mixed = lang.sum(parts[part, *row, columns] * weights, part)
    out[*row, columns] = mixed * lang.where(total == 0, 0, 1 / total)


@lg.custom_gradient(attention_gradient)
def scaled_dot_product_attention(
    query: lg.Tensor,
    key: lg.Tensor,
    value: lg.Tensor,
    attn_mask: lg.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    lengths: lg.Tensor | None = None,
    offset: Any = 0,
    precision: Any = None,
) -> lg.Tensor:
    """As in PyTorch, on `[batch, heads, time, dim]`. Either length may be a run-time value.

    With `is_causal`, query `i` sees the keys up to `i + offset`, so `offset` is the number of keys
    that a cache held before; it may be a tensor with one for each row of the batch. Row `b` has
    only `lengths[b]` keys. A query that sees no key gives zeros.
    """
    _check(query, key, value, enable_gqa, lengths=lengths, offset=offset)
    return _attend(
        query, key, value, None, attn_mask, lengths, offset if is_causal else None, scale, precision
    )


def cached_attention(
    query: lg.Tensor,
    key: lg.Tensor,
    value: lg.Tensor,
    cache: tuple[lg.Tensor, lg.Tensor],
    start: Any,
    *,
    scale: float | None = None,
    precision: Any = None,
) -> lg.Tensor:
    """Store keys and values in a cache's positions from `start`, and attend causally to it.

    All are `[batch, heads, time, dim]`, and there may be fewer key heads than query heads.
    """
    _check(query, key, value, True)
    stop, (keys, values) = start + key.shape[2], cache
    values[:, :, start:stop] = value
    held = keys[:, :, :stop], values[:, :, :stop]
    is_step = unwrap(query.shape[2]) == unwrap(key.shape[2]) == 1
    if is_step and query.shape[1] <= _FEW_QUERIES * key.shape[1] and not derivative_order():
        _check(query, *held, True)
        return _attend(query, *held, key.astype(keys.dtype), None, None, None, scale, precision)
    keys[:, :, start:stop] = key
    return scaled_dot_product_attention(
        query,
        *held,
        is_causal=True,
        scale=scale,
        enable_gqa=True,
        offset=start,
        precision=precision,
    )


def _check(
    query: lg.Tensor, key: lg.Tensor, value: lg.Tensor, enable_gqa: bool, **by_row: Any
) -> None:
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError(
            f"{_NAME}: expected [batch, heads, time, dim], "
            f"got {query.shape}, {key.shape} and {value.shape}"
        )
    (batch, heads, _, depth), shared = query.shape, key.shape[1]
    fits = key.shape[:3] == value.shape[:3] and (key.shape[0], key.shape[3]) == (batch, depth)
    if not fits or (heads % shared if enable_gqa and shared else heads != shared):
        raise ValueError(
            f"{_NAME}: query {query.shape}, key {key.shape} and value {value.shape} do not match"
            + ("" if enable_gqa or not fits else "; grouped heads need enable_gqa=True")
        )
    for label, each in by_row.items():
        if isinstance(each, lg.Tensor) and each.shape != (batch,):
            raise ValueError(f"{_NAME}: {label} should have shape {(batch,)}, not {each.shape}")


def _attend(
    query: lg.Tensor, key: lg.Tensor, value: lg.Tensor, newest: lg.Tensor | None,
    attn_mask: lg.Tensor | None, lengths: lg.Tensor | None, offset: Any, scale: float | None,
    precision: Any,
) -> lg.Tensor:  # fmt: skip
    (batch, heads, time, depth), shared = query.shape, key.shape[1]
    dtype = lg.result_type(query, key, value, 0.0)
    operand, tiles = operand_type(_NAME, precision, dtype), query.device.target.tiles
    if attn_mask is not None:
        attn_mask = lg.broadcast_to(
            lg.asarray(attn_mask, device=query.device), (batch, heads, time, key.shape[2])
        )

    most = [greatest(unwrap(size)) for size in (batch, time, key.shape[2])]
    rows = most[1] * heads // max(shared, 1)
    blocks = tiles.attention_blocks(operand.itemsize, rows, max(depth, value.shape[3]))
    tasks = most[0] * shared * ceil_div(rows, blocks[0])
    parts = max(1, min(tiles.attention_tasks // max(tasks, 1), most[2] // blocks[1]))
    kept = dtype if parts == 1 else dtypes.accumulator(dtype)
    out = lg.empty((parts, batch, time, heads, value.shape[3]), kept, query.device)
    log_total = lg.empty((parts, batch, time, heads, 1), kept, query.device) if parts > 1 else None
    attention(
        out,
        log_total,
        query.astype(operand, copy=False),
        key,
        value,
        newest,
        attn_mask,
        lengths,
        offset,
        depth**-0.5 if scale is None else scale,
        blocks,
    )
    if log_total is None:
        return out[0].transpose(0, 2, 1, 3)
    joined = lg.empty(out.shape[1:], dtype, query.device)
    join_attention(joined, out, log_total)
    return joined.transpose(0, 2, 1, 3)
