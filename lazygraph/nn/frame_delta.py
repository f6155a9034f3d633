"""The frame-wise delta rule: linear attention whose state takes in a whole frame at once.

What a frame does to the state depends on its tokens only through two small matrices,

    M = g (M - erase M) + write,    where erase = Kᵀ beta K and write = Kᵀ beta V.

So there are three phases: these summaries, for all frames in parallel; a scan, with one step for
each frame; and the outputs, again in parallel. The denominator's state z obeys the same rule with
one column of ones for V, so the first two kernels take it as a second *part*, beside M.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import lazygraph as lg

from .. import lang
from ..ir import dtypes
from ..ir.dtypes import DType

_NAME = "frame_delta_rule"
_OPERANDS = {"bf16": lg.bfloat16, "tf32": lg.float32, "f32": lg.float32}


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


class _Precision(NamedTuple):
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


class _Blocks(NamedTuple):
    rows: int  # of a summary, in one task
    tokens: int  # that a summary takes at a time
    state_columns: int  # in one task of the scan
    depth: int
    outputs: int  # tokens in one task of the last phase
    columns: int

    @staticmethod
    def of(x: lg.Tensor, precision: _Precision) -> _Blocks:
        tiles, is_half = x.device.target.tiles, precision.operand in dtypes.HALVES
        if is_half and tiles.frames and x.shape[4] <= tiles.frames[0]:
            return _Blocks(*tiles.frames)
        rows, columns, depth = tiles.matmul_half if is_half else tiles.matmul
        _, tokens = tiles.attention_blocks(is_half, 1, x.shape[4])
        tokens //= precision.operand.itemsize // 2  # local memory holds several tiles of them
        return _Blocks(rows, tokens, max(tiles.delta_columns, 8), depth, rows, columns)


class _Summary(NamedTuple):
    """Of one part. Each is `[batch, frames, heads, dk, columns]`."""

    erase: Any
    write: Any


class _Part(NamedTuple):
    """`history` gets the state that each frame reads, plus any `other` direction's."""

    summary: _Summary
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


@lg.kernel
def frame_summaries(
    summaries: list[_Summary],
    k: Any,
    v: Any,
    beta: Any,
    features: FrameFeatures | None,
    precision: _Precision,
    blocks: _Blocks,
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


@lg.kernel
def frame_scan(
    parts: list[_Part], g: Any, reverse: bool, precision: _Precision, blocks: _Blocks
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
    part: _Part, g: Any, own: tuple[Any, ...], reverse: bool, precision: _Precision, blocks: _Blocks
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


@lg.kernel
def frame_outputs(
    out: Any,
    denominator: Any,
    q: Any,
    m: Any,
    z: Any,
    features: FrameFeatures | None,
    precision: _Precision,
    blocks: _Blocks,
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


class _Scan(NamedTuple):
    g: lg.Tensor
    beta: lg.Tensor
    reverse: bool


def _histories(
    k: lg.Tensor,
    v: lg.Tensor,
    states: list[lg.Tensor | None],
    scans: list[_Scan],
    features: FrameFeatures | None,
    precision: _Precision,
) -> list[Any]:
    """The M that each frame's queries read, and the z if `states` has a place for one."""
    (batch, frames, _, heads, dk), widths = k.shape, [v.shape[4], 1][: len(states)]
    blocks, wide = _Blocks.of(k, precision), precision.wide

    def matrices(columns: int, dtype: DType) -> lg.Tensor:
        return lg.empty((batch, frames, heads, dk, columns), dtype, k.device)

    histories: list[Any] = [None, None]
    for scan in scans:
        if scan is scans[0] or scan.beta is not scans[0].beta:
            summaries = [
                _Summary(matrices(dk, precision.operand), matrices(n, wide)) for n in widths
            ]
            frame_summaries(summaries, k, v, scan.beta, features, precision, blocks)
        # Only what a product reads next is rounded; a sum still to be added to is not.
        kinds = precision.operand if scan is scans[-1] else wide, wide
        others, histories = histories, list(map(matrices, widths, kinds))
        held = [None if scan.reverse else state for state in states]
        parts = list(map(_Part, summaries, histories, others, held))
        frame_scan(parts, scan.g, scan.reverse, precision, blocks)
    return histories


def _rounded(features: FrameFeatures, precision: _Precision) -> FrameFeatures:
    """Every head reads the angles, which are then most of what a kernel moves."""
    if precision.operand not in dtypes.HALVES:
        return features
    both = lg.stack([features.cos, features.sin]).astype(precision.operand)
    return features._replace(cos=both[0], sin=both[1])


def _check_choice(label: str, given: Any, *choices: Any) -> None:
    if given not in choices:
        known = ", ".join(map(repr, choices))
        raise ValueError(f"{_NAME}: {label} must be one of {known}, got {given!r}")


def _check_shape(label: str, tensor: Any, *shape: Any) -> None:
    if not isinstance(tensor, lg.Tensor):
        raise TypeError(f"{_NAME}: {label} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{_NAME}: {label} should have shape {shape}, not {tensor.shape}")


def _check_features(features: tuple[FrameFeatures, FrameFeatures], shape: tuple[Any, ...]) -> None:
    batch, frames, size, heads, dk = shape
    if len(features) != 2 or not all(isinstance(each, FrameFeatures) for each in features):
        raise TypeError(f"{_NAME}: features must be a pair of FrameFeatures, for q and for k")
    if dk % 2:
        raise ValueError(f"{_NAME}: features rotate pairs of channels, but q and k have {dk}")
    for label, each in zip("qk", features):
        _check_shape(f"{label}'s inverse_norm", each.inverse_norm, batch, frames, size)
        _check_shape(f"{label}'s weight", each.weight, heads, dk)
        _check_shape(f"{label}'s cos", each.cos, frames, size, dk)
        _check_shape(f"{label}'s sin", each.sin, frames, size, dk)


def _states(
    state: Any, has_z: bool, shape: tuple[Any, ...], dtype: DType
) -> tuple[lg.Tensor | None, lg.Tensor | None]:
    """M and z, the latter as a matrix of one column."""
    if state is None:
        return None, None
    if has_z and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(f"{_NAME}: state must be the pair (M, z), unless output='numerator'")
    parts = state if has_z else [state]
    for label, part, sizes in zip("Mz", parts, (shape, shape[:-1])):
        _check_shape(f"the state {label}", part, *sizes)
        if part.dtype != dtype:
            raise TypeError(f"{_NAME}: the state {label} must be {dtype}, not {part.dtype}")
    return parts[0], parts[1][..., None] if has_z else None


def frame_delta_rule(
    q: lg.Tensor,
    k: lg.Tensor,
    v: lg.Tensor,
    g: lg.Tensor,
    beta: lg.Tensor,
    state: lg.Tensor | tuple[lg.Tensor, lg.Tensor] | None = None,
    *,
    features: tuple[FrameFeatures, FrameFeatures] | None = None,
    direction: Literal["forward", "reverse", "both"] = "both",
    reverse_gates: tuple[lg.Tensor, lg.Tensor] | None = None,
    output: Literal["quotient", "parts", "numerator"] = "quotient",
    precision: Literal["bf16", "tf32", "f32"] | None = None,
) -> Any:
    """For each frame: `M = g (I - Kᵀ beta K) M + Kᵀ beta V;  out = q M / (q·z + 1e-6)`.

    z follows M's rule with ones for V. q and k are `[batch, frames, tokens, heads, dk]`, and v and
    the result end in dv instead. beta is `[batch, frames, tokens, heads]`. g is a factor, not a
    logarithm, and is `[batch, frames, heads]`. `features` prepares q and k, in that order.

    A frame reads the state after itself in the forward scan, that of the frames after it in the
    reverse scan, or the sum of both. `reverse_gates` is a `(g, beta)` for the reverse scan alone.
    The forward scan updates `state`, `(M[batch, heads, dk, dv], z[batch, heads, dk])`, in place.

    `output="parts"` returns `(q M, q·z)`. With `"numerator"` there is no z, and `state` is just M.
    `precision` is what the operands of matrix products are rounded to; by default the inputs' type.
    A half type rounds the features' `cos` and `sin` too.
    """
    _check_choice("direction", direction, "forward", "reverse", "both")
    _check_choice("output", output, "quotient", "parts", "numerator")
    _check_choice("precision", precision, *_OPERANDS, None)
    if direction == "reverse" and state is not None:
        raise ValueError(f"{_NAME}: only the forward scan has a state, but direction='reverse'")
    if direction == "forward" and reverse_gates is not None:
        raise ValueError(f"{_NAME}: reverse_gates need a reverse scan, but direction='forward'")
    if not q.ndim == k.ndim == v.ndim == 5:
        raise ValueError(
            f"{_NAME}: q, k and v must be [batch, frames, tokens, heads, dim], "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    (batch, frames, size, heads, dk), dv = q.shape, v.shape[4]
    _check_shape("k", k, *q.shape)
    _check_shape("v", v, batch, frames, size, heads, dv)
    if reverse_gates is not None and len(reverse_gates) != 2:
        raise TypeError(f"{_NAME}: reverse_gates must be the pair (g, beta)")
    reverse_g, reverse_beta = (g, beta) if reverse_gates is None else reverse_gates
    both = {"forward": _Scan(g, beta, False), "reverse": _Scan(reverse_g, reverse_beta, True)}
    for label, scan in zip(("", "the reverse "), both.values()):
        _check_shape(f"{label}g", scan.g, batch, frames, heads)
        _check_shape(f"{label}beta", scan.beta, batch, frames, size, heads)
    if features is not None:
        _check_features(features, q.shape)
    dtype, has_z = lg.result_type(q, k, v, 0.0), output != "numerator"
    rounding = _Precision(_OPERANDS[precision] if precision else dtype, precision == "tf32")
    m_state, z_state = _states(state, has_z, (batch, heads, dk, dv), rounding.wide)

    scans = [scan for way, scan in both.items() if direction in (way, "both")]
    q_features, k_features = (
        each and _rounded(each, rounding) for each in features or (None, None)
    )
    m, z, *_ = *_histories(k, v, [m_state, z_state][: 1 + has_z], scans, k_features, rounding), None
    out = lg.empty(v.shape, dtype, v.device)
    denominator = lg.empty(beta.shape, dtype, v.device) if output == "parts" else None
    frame_outputs(out, denominator, q, m, z, q_features, rounding, _Blocks.of(q, rounding))
    return out if denominator is None else (out, denominator)
