"""The gated delta rule: linear attention whose state decays and is corrected at each token."""

from __future__ import annotations

from typing import Any

import lazygraph as lg

from .. import lang
from ..ir import dtypes
from ..ir.integers import greatest
from ..ir.symbol import unwrap
from ..tensor.linalg import operand_type
from ..tensor.tracing.recording import derivative_order
from .delta_chunks import in_chunks, unit
from .delta_gradient import Inputs, differentiably


@lg.kernel(pure=True)
def delta_rule(
    out: Any,
    state: Any,
    q: Any,
    k: Any,
    v: Any,
    decay: Any,
    beta: Any,
    lengths: Any,
    scale: float,
    normalize: bool,
    width: int,
) -> None:
    """The state's columns are independent, so a task keeps a block of them for all the tokens.

    A token's update waits for the next token, so that each makes only one pass over the state.
    """
    batch, time, heads, _ = v.shape
    b, head = lang.task(batch), lang.task(heads)
    rows, columns = lang.span(k.shape[3]), lang.tile(v.shape[3], width)
    shared = head // (heads // k.shape[2])
    memory, channels = lang.carry(state[b, head, rows, columns]), [rows] * (decay.ndim - 3)
    last_key, correction = (lang.carry(0, axis, dtype=state.dtype) for axis in (rows, columns))
    last_keep = lang.carry(1, *channels, dtype=state.dtype)

    def load(source: Any, *index: Any) -> lang.Tile:
        return source[(b, t, *index)].astype(state.dtype)

    def updated() -> lang.Tile:
        return lang.fma(last_key, correction, memory * last_keep)

    for t in lang.range(time if lengths is None else lang.minimum(lengths[b], time)):
        query, key, keep = (
            load(q, shared, rows),
            load(k, shared, rows),
            load(decay, head, *channels),
        )
        if normalize:
            query, key = unit(query, rows), unit(key, rows)
        overlap, faded = lang.sum(query * key), [keep * key, keep * query]
        memory.set(updated())
        recalled, seen = (lang.sum(memory * vector, rows) for vector in faded)
        correction.set((load(v, head, columns) - recalled) * load(beta, head))
        out[b, t, head, columns] = lang.fma(overlap, correction, seen) * scale
        last_key.set(key)
        last_keep.set(keep)
    state[b, head, rows, columns] = updated()


def _zero_from(lengths: lg.Tensor, x: lg.Tensor) -> lg.Tensor:
    """A token of zeros leaves the state as it is."""
    real = lg.arange(x.shape[1], device=x.device) < lengths[:, None]
    return lg.where(real[(..., *[None] * (x.ndim - 2))], x, 0)


def gated_delta_rule(
    q: lg.Tensor,
    k: lg.Tensor,
    v: lg.Tensor,
    g: lg.Tensor,
    beta: lg.Tensor,
    state: lg.Tensor | None = None,
    *,
    lengths: lg.Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    precision: Any = None,
) -> lg.Tensor:
    """For each token: `S = exp(g) S;  S += k ⊗ beta (v - Sᵀk);  out = scale Sᵀq`.

    q and k are `[batch, time, key heads, dk]` and v is `[batch, time, heads, dv]`; neighbouring
    heads share a key head. beta is `[batch, time, heads]`, and so is g, unless it has a last axis
    of dk to decay each row of S apart. `state[batch, heads, dk, dv]` is updated in place. Row `b`
    of the batch stops after `lengths[b]` tokens, and its output is zero from there. With
    `normalize`, q and k are first divided by `sqrt(their sum of squares + 1e-6)`. A half
    `precision` lets devices with matrix instructions work on chunks of tokens in that type.
    """
    name = "gated_delta_rule"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(
            f"{name}: q, k and v must be [batch, time, heads, dim], "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    (batch, time, heads, dv), (shared, dk) = v.shape, k.shape[2:]
    if not shared or heads % shared:
        raise ValueError(f"{name}: {shared} key heads do not divide {heads} value heads")
    if state is None:
        state = lg.zeros((batch, heads, dk, dv), lg.result_type(v, lg.float32), v.device)
    expected = [
        ("q", q, (batch, time, shared, dk)),
        ("k", k, (batch, time, shared, dk)),
        ("g", g, (batch, time, heads, dk)[: max(g.ndim, 3)]),
        ("beta", beta, (batch, time, heads)),
        ("state", state, (batch, heads, dk, dv)),
        ("lengths", lengths, (batch,)),
    ]
    for label, tensor, shape in expected:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name}: {label} should have shape {shape}, not {tensor.shape}")
    if state.dtype not in (lg.float32, lg.float64):
        raise TypeError(f"{name}: the state must be float32 or float64, not {state.dtype}")
    scale, tiles = dk**-0.5 if scale is None else scale, v.device.target.tiles
    if derivative_order():
        inputs = [x if lengths is None else _zero_from(lengths, x) for x in (q, k, v, g, beta)]
        options = {"scale": scale, "precision": precision}
        return differentiably(
            gated_delta_rule, Inputs._make([*inputs, state]), normalize, **options
        )
    out = (lg.empty if lengths is None else lg.zeros)(v.shape, lg.result_type(v, 0.0), v.device)
    operand = operand_type(name, precision, lg.result_type(q, k, v, 0.0))
    usual = state.dtype == lg.float32 and max(dk, dv) <= 256
    if usual and operand in dtypes.HALVES and 0 < tiles.delta_chunk[0] <= greatest(unwrap(time)):
        inputs = [x if lengths is None else _zero_from(lengths, x) for x in (q, k, v, g, beta)]
        in_chunks(out, state, inputs, scale, normalize, operand)
    else:
        decay = lg.exp(g.astype(state.dtype, copy=False))
        width = max(tiles.delta_columns, tiles.delta_step_columns * (greatest(unwrap(time)) == 1))
        delta_rule(out, state, q, k, v, decay, beta, lengths, scale, normalize, width)
    return out
