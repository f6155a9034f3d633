"""Accesses a few elements apart, as to an image's channels: whole vectors, and shuffles."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ...ir.dtypes import bool_
from ..emitter import Access, Register

if TYPE_CHECKING:
    from .emitter import LLVMEmitter

STEPS = range(2, 5)  # beyond these, a gather or a scatter is no slower


def _pieces(access: Access, step: int) -> list[tuple[int, Access]]:
    """The vectors that hold the lanes, by their offsets. None reaches past the last lane."""
    last = (access.width - 1) * (step - 1)
    offsets = (min(number * access.width, last) for number in range(step))
    return [(at, replace(access, base=access.base + at, step=1)) for at in offsets]


def _spread(emitter: LLVMEmitter, value: Register, offset: int, step: int) -> Register:
    """The lanes of a value where a piece holds them, and zeros between."""
    zeros, places = emitter.splat(emitter.constant(0, value.dtype), value.width), range(value.width)
    lanes = [value.width if (offset + n) % step else (offset + n) // step for n in places]
    return emitter.permute(value, zeros, lanes)


def load(emitter: LLVMEmitter, access: Access, step: int) -> Register:
    width = access.width
    result = emitter.splat(emitter.constant(0, access.dtype), width)
    for offset, piece in _pieces(access, step):
        mask = access.mask and _spread(emitter, access.mask, offset, step)
        places = (lane * step - offset for lane in range(width))
        lanes = [width + at if 0 <= at < width else lane for lane, at in enumerate(places)]
        result = emitter.permute(result, emitter.load(replace(piece, mask=mask)), lanes)
    return result


def store(emitter: LLVMEmitter, access: Access, step: int, value: Register) -> None:
    valid = access.mask or emitter.splat(emitter.constant(True, bool_), access.width)
    for offset, piece in _pieces(access, step):
        mask, lanes = (_spread(emitter, part, offset, step) for part in (valid, value))
        emitter.store(replace(piece, mask=mask), lanes)
