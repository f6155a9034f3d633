"""The gradient of the gated delta rule, which stores no state but the first and the last.

A token makes `S' = exp(g) S`, `r = v - Sᵀk`, `S = S' + k ⊗ beta r`. Going back, with D the state's
cotangent and G the output's, `D += q ⊗ G`, `d = Dᵀk`, `D' = D - k ⊗ beta d` and `D = exp(g) D'`.
The columns are independent in both, so one kernel finds r and d. Given those the rows are
independent too, and a second finds `dq = S G` and `dk = D (beta r) - S' (beta d)`.

The gradient of g is `sum(D' S')`, which changes from token to token by products of those alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import lazygraph as lg

from .. import lang
from ..tensor.tracing.recording import derivative_order
from .plain_gradient import gradient_of


class Inputs(NamedTuple):
    """What the rule is differentiated with respect to."""

    q: lg.Tensor
    k: lg.Tensor
    v: lg.Tensor
    g: lg.Tensor
    beta: lg.Tensor
    state: lg.Tensor


class _Tokens(NamedTuple):
    """Each is `[batch, time, heads, ...]`."""

    q: Any
    k: Any
    v: Any
    decay: Any
    beta: Any
    g: Any  # the output's cotangent, times the scale

    def along_rows(self, b: Any, t: Any, head: Any, rows: Any) -> tuple[Any, Any, Any]:
        """A token's query, key and decay, for these rows of the state."""
        shared = head // (self.v.shape[2] // self.k.shape[2])
        keep = self.decay[b, t, head, *[rows] * (self.decay.ndim - 3)]
        return self.q[b, t, shared, rows], self.k[b, t, shared, rows], keep


@lg.kernel(pure=True)
def delta_by_columns(
    residuals: Any, slopes: Any, to_first: Any, x: _Tokens, first: Any, to_last: Any, width: int
) -> None:
    """Find r, the residuals, going forward; then d, the slopes, and the first D going back."""
    batch, time, heads, _ = x.v.shape
    b, head = lang.task(batch), lang.task(heads)
    rows, columns = lang.span(x.k.shape[3]), lang.tile(x.v.shape[3], width)
    memory = lang.carry(first[b, head, rows, columns])
    for t in lang.range(time):
        _, key, keep = x.along_rows(b, t, head, rows)
        residual = x.v[b, t, head, columns] - lang.sum(memory * (keep * key), rows)
        residuals[b, t, head, columns] = residual
        memory.set(lang.fma(key, residual * x.beta[b, t, head], memory * keep))
    memory.set(to_last[b, head, rows, columns])
    for t in lang.range(time - 1, -1, -1):
        query, key, keep = x.along_rows(b, t, head, rows)
        memory.set(lang.fma(query, x.g[b, t, head, columns], memory))
        slopes[b, t, head, columns] = slope = lang.sum(memory * key, rows)
        memory.set(lang.fma(key, -slope * x.beta[b, t, head], memory) * keep)
    to_first[b, head, rows, columns] = memory


@lg.kernel(pure=True)
def delta_by_rows(
    found: list[Any], x: _Tokens, added: Any, taken: Any, first: Any, to_last: Any, width: int
) -> None:
    """`added` is `beta r` and `taken` is `beta d`. The states come transposed."""
    (batch, time, heads, _), (to_queries, by_reading, by_writing) = x.v.shape, found
    b, head = lang.task(batch), lang.task(heads)
    rows, columns = lang.tile(x.k.shape[3], width), lang.span(x.v.shape[3])
    memory = lang.carry(first[b, head, columns, rows])
    for t in lang.range(time):
        _, key, keep = x.along_rows(b, t, head, rows)
        recalled = lang.sum(memory * taken[b, t, head, columns], columns)
        by_reading[b, t, head, rows] = -recalled * keep
        memory.set(lang.fma(added[b, t, head, columns], key, memory * keep))
        to_queries[b, t, head, rows] = lang.sum(memory * x.g[b, t, head, columns], columns)
    memory.set(to_last[b, head, columns, rows])
    for t in lang.range(time - 1, -1, -1):
        query, key, keep = x.along_rows(b, t, head, rows)
        memory.set(lang.fma(x.g[b, t, head, columns], query, memory))
        by_writing[b, t, head, rows] = lang.sum(memory * added[b, t, head, columns], columns)
        memory.set(lang.fma(taken[b, t, head, columns], -key, memory) * keep)


def _plain(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> list[lg.Tensor]:
    def step(memory: lg.Tensor, token: list[lg.Tensor]) -> tuple[lg.Tensor, lg.Tensor]:
        query, key, value, keep, rate = (x.reshape(*x.shape[:2], -1, 1) for x in token)
        memory = memory * keep
        memory = memory + key * (rate * (value.mT - key.mT @ memory))
        return memory, (query.mT @ memory)[:, :, 0]

    q, k = (lg.repeat(x, v.shape[2] // k.shape[2], axis=2) for x in (q, k))
    last, out = lg.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, lg.exp(g), beta)])
    return [out.swapaxes(0, 1), last]


def _gradient(cotangents: Any, results: Any, inputs: Inputs, *, scale: float, **_: Any) -> Any:
    wide, last = inputs.state.dtype, results[1]
    q, k, v, g, beta, first = (x.astype(wide, copy=False) for x in inputs)
    to_out, to_last = (x.astype(wide, copy=False) for x in cotangents)
    if derivative_order():
        return (gradient_of(_plain, [to_out * scale, to_last], q, k, v, g, beta, first),)
    tokens = _Tokens(q, k, v, lg.exp(g), beta, to_out * scale)
    width = v.device.target.tiles.delta_columns
    residuals, slopes, to_first = lg.empty_like(v), lg.empty_like(v), lg.empty_like(first)
    delta_by_columns(residuals, slopes, to_first, tokens, first, to_last, width)
    added, taken = residuals * beta[..., None], slopes * beta[..., None]
    found = [lg.empty((*v.shape[:3], k.shape[3]), v.dtype, v.device) for _ in range(3)]
    delta_by_rows(found, tokens, added, taken, first.mT.copy(), to_last.mT.copy(), width)

    # The heads that share a key head get an axis of their own.
    dq, by_reading, by_writing = (x.reshape(*k.shape[:3], -1, k.shape[3]) for x in found)
    changes = q[:, :, :, None] * dq + k[:, :, :, None] * (by_reading - by_writing)
    changes, final = changes.reshape(found[0].shape), (to_last * last).sum(-1)
    if g.ndim == 3:
        changes, final = changes.sum(-1), final.sum(-1)
    dg = lg.flip(lg.cumsum(lg.flip(changes, 1), 1), 1) + final[:, None]
    dk, to_beta = (by_reading + by_writing).sum(3), (slopes * residuals).sum(-1)
    return (Inputs(dq.sum(3), dk, taken, dg, to_beta, to_first),)


@lg.custom_gradient(_gradient)
def _with_state(inputs: Inputs, *, rule: Callable[..., lg.Tensor], **options: Any) -> Any:
    """The rule writes its state in place, and a stated gradient needs that among the results."""
    return rule(*inputs, **options), inputs.state


def differentiably(
    rule: Callable[..., lg.Tensor], inputs: Inputs, normalize: bool, **options: Any
) -> lg.Tensor:
    """`rule(*inputs, **options)`. Normalising is done here, in tensor code that `grad` follows."""

    def unit(x: lg.Tensor) -> lg.Tensor:
        x = x.astype(inputs.state.dtype, copy=False)
        return x * (1 / lg.sqrt((x * x).sum(-1, keepdims=True) + 1e-6))

    if normalize:
        inputs = inputs._replace(q=unit(inputs.q), k=unit(inputs.k))
    return _with_state(inputs, rule=rule, **options)[0]
