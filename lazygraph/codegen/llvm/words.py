"""Each processor's instructions for the bytes and halves within a word."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...ir.dtypes import float32, int8, int16, int32, uint8, uint16
from ..emitter import Register
from .function import typed

if TYPE_CHECKING:
    from .emitter import LLVMEmitter

# By the lanes of a register: the feature that has an instruction, and its intrinsic.
_MULTIPLY_BYTES = {
    16: ("avx512bw", "x86.avx512.pmaddubs.w.512"),
    8: ("avx2", "x86.avx2.pmadd.ub.sw"),
    4: ("ssse3", "x86.ssse3.pmadd.ub.sw.128"),
}
_MULTIPLY_HALVES = {
    16: ("avx512bw", "x86.avx512.pmaddw.d.512"),
    8: ("avx2", "x86.avx2.pmadd.wd"),
    4: ("sse2", "x86.sse2.pmadd.wd"),
}
_VNNI = {16: ("avx512vnni", "x86.avx512.vpdpbusd.512"), 8: ("avxvnni", "x86.avx512.vpdpbusd.256")}
_ARM_MIXED = {4: ("i8mm", "aarch64.neon.usdot.v4i32.v16i8")}
_ARM_SIGNED = {4: ("dotprod", "aarch64.neon.sdot.v4i32.v16i8")}
_SHUFFLE_BYTES = {
    16: ("avx512bw", "x86.avx512.pshuf.b.512"),
    8: ("avx2", "x86.avx2.pshuf.b"),
    4: ("ssse3", "x86.ssse3.pshuf.b.128"),
}
_ARM_TABLE = {4: ("neon", "aarch64.neon.tbl1.v16i8")}


def _find(emitter: LLVMEmitter, table: dict[int, tuple[str, str]], lanes: int) -> str | None:
    feature, name = table.get(lanes, ("", None))
    return name if feature in emitter.machine.features else None


def translate(emitter: LLVMEmitter, word: Register, table: tuple[int, ...]) -> Register | None:
    """`translate` on one register, or None if there is no instruction for it."""
    lanes = word.width
    if not (name := _find(emitter, _SHUFFLE_BYTES, lanes) or _find(emitter, _ARM_TABLE, lanes)):
        return None
    entries = emitter.constants(table * (lanes // 4), uint8)
    return emitter.intrinsic(name, uint8, 4 * lanes, entries, word.view(uint8)).view(word.dtype)


def pairs(
    emitter: LLVMEmitter, total: Register, left: Register, right: Register
) -> Register | None:
    """`dot_pairs` on one register, or None if there is no instruction for it."""
    if "avx512bf16" not in emitter.machine.features or total.width != 16:
        return None
    operands = (_as_bfloat(emitter, word) for word in (right, left))
    return emitter.intrinsic("x86.avx512bf16.dpbf16ps.512", float32, 16, total, *operands)


def _as_bfloat(emitter: LLVMEmitter, pairs: Register) -> str:
    kind = f"<{2 * pairs.width} x bfloat>"
    return f"{kind} {emitter.function.assign(f'bitcast {typed(pairs)} to {kind}')}"


def quads(
    emitter: LLVMEmitter, total: Register, signed: Register, unsigned: Register, bits: int
) -> Register | None:
    """`dot_quads` on one register, or None if there is no instruction for it."""
    lanes = total.width

    def call(name: str, *operands: Register) -> Register:
        return emitter.intrinsic(name, int32, lanes, *operands)

    if name := _find(emitter, _VNNI, lanes) or _find(emitter, _ARM_MIXED, lanes):
        return call(name, total, unsigned.view(int8), signed.view(int8))
    if name := _find(emitter, _ARM_SIGNED, lanes):
        weights, inputs = unsigned.view(int8), signed.view(int8)
        if bits < 8:
            return call(name, total, weights, inputs)
        # It takes only signed bytes, so 128 comes off each weight, and its product goes back on.
        zero, least = total ^ total, emitter.splat(emitter.constant(-128, int8), 4 * lanes)
        return call(name, total, weights ^ least, inputs) - call(name, zero, least, inputs)
    if not (halves := _find(emitter, _MULTIPLY_HALVES, lanes)):
        return None
    if bits < 8 and (name := _find(emitter, _MULTIPLY_BYTES, lanes)):  # more would saturate
        sums = emitter.intrinsic(name, int16, 2 * lanes, unsigned.view(int8), signed.view(int8))
        return total + call(halves, sums, emitter.splat(emitter.constant(1, int16), 2 * lanes))
    # The even bytes and then the odd ones, each widened to a half.
    weights, inputs = unsigned.view(uint16), signed.view(int16)
    return (
        total
        + call(halves, weights & 255, inputs << 8 >> 8)
        + call(halves, weights >> 8, inputs >> 8)
    )
