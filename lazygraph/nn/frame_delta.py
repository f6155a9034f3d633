"""The frame-wise delta rule: linear attention whose state takes in a whole frame at once."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import lazygraph as lg

from ..ir import dtypes
from ..ir.dtypes import DType
from .frame_kernels import (
    FrameFeatures,
    Part,
    Precision,
    Summary,
    blocks_for,
    frame_outputs,
    frame_scan,
    frame_summaries,
)

_NAME = "frame_delta_rule"
_OPERANDS = {"bf16": lg.bfloat16, "tf32": lg.float32, "f32": lg.float32}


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
    precision: Precision,
) -> list[Any]:
    """The M that each frame's queries read, and the z if `states` has a place for one."""
    (batch, frames, _, heads, dk), widths = k.shape, [v.shape[4], 1][: len(states)]
    blocks, wide = blocks_for(k, precision), precision.wide

    def matrices(columns: int, dtype: DType) -> lg.Tensor:
        return lg.empty((batch, frames, heads, dk, columns), dtype, k.device)

    histories: list[Any] = [None, None]
    for scan in scans:
        if scan is scans[0] or scan.beta is not scans[0].beta:
            summaries = [
                Summary(matrices(dk, precision.operand), matrices(n, wide)) for n in widths
            ]
            frame_summaries(summaries, k, v, scan.beta, features, precision, blocks)
        # Only what a product reads next is rounded; a sum still to be added to is not.
        kinds = precision.operand if scan is scans[-1] else wide, wide
        others, histories = histories, list(map(matrices, widths, kinds))
        held = [None if scan.reverse else state for state in states]
        parts = list(map(Part, summaries, histories, others, held))
        frame_scan(parts, scan.g, scan.reverse, precision, blocks)
    return histories


def _rounded(features: FrameFeatures, precision: Precision) -> FrameFeatures:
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
    rounding = Precision(_OPERANDS[precision] if precision else dtype, precision == "tf32")
    m_state, z_state = _states(state, has_z, (batch, heads, dk, dv), rounding.wide)

    scans = [scan for way, scan in both.items() if direction in (way, "both")]
    q_features, k_features = (
        each and _rounded(each, rounding) for each in features or (None, None)
    )
    states = [m_state, z_state] if has_z else [m_state]
    histories = _histories(k, v, states, scans, k_features, rounding)
    m, z = histories[0], histories[1] if has_z else None
    out = lg.empty(v.shape, dtype, v.device)
    denominator = lg.empty(beta.shape, dtype, v.device) if output == "parts" else None
    frame_outputs(out, denominator, q, m, z, q_features, rounding, blocks_for(q, rounding))
    return out if denominator is None else (out, denominator)
