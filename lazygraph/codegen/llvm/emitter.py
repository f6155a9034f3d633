"""Machine instructions as LLVM IR. A kernel runs a range of tasks:

void kernel(i64 first, i64 last, ptr record, ptr scratch, ptr error, i64 fresh)

`fresh` is zero if the worker's last call was for the same row of the table, and left this scratch.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ...ir import dtypes
from ...ir.dtypes import DType, bool_, float32, int32, int64
from ...ir.scalar import COMPARISONS, Math
from .. import transcendental
from ..emitter import Access, Array, Code, Emitter, Register, Space
from . import strided, words
from .machine import Machine

ENTRY = "kernel"
_LINE = 64
_STACK_BYTES = 256  # arrays this small go on the stack, from where LLVM moves them to registers
_KEEP_ORDER = '  call void asm sideeffect "", ""() nounwind memory(inaccessiblemem: write)'

# The instruction for floats, for signed integers and for unsigned ones.
_INSTRUCTIONS = {
    Math.ADD: ("fadd", "add", "add"),
    Math.SUB: ("fsub", "sub", "sub"),
    Math.MUL: ("fmul", "mul", "mul"),
    Math.DIV: ("fdiv", "sdiv", "udiv"),
    Math.MOD: ("", "srem", "urem"),
    Math.AND: ("", "and", "and"),
    Math.OR: ("", "or", "or"),
    Math.XOR: ("", "xor", "xor"),
    Math.SHL: ("", "shl", "shl"),
    Math.SHR: ("", "ashr", "lshr"),
    Math.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Math.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    Math.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Math.NE: ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    Math.ABS: "fabs",
    Math.SQRT: "sqrt",
    Math.FLOOR: "floor",
    Math.CEIL: "ceil",
    Math.TRUNC: "trunc",
    Math.ROUND: "rint",
    Math.FMA: "fma",
}


def _element(dtype: DType) -> str:
    if dtype in dtypes.FLOATS:
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype == bool_ else f"i{8 * dtype.itemsize}"


def _type(dtype: DType, width: int = 1) -> str:
    return _element(dtype) if width == 1 else f"<{width} x {_element(dtype)}>"


def _suffix(dtype: DType, width: int) -> str:
    name = f"{'f' if dtype in dtypes.FLOATS else 'i'}{8 * dtype.itemsize}"
    return name if width == 1 else f"v{width}{name}"


def _typed(value: Register) -> str:
    return f"{_type(value.dtype, value.width)} {value.code}"


def _integers(values: Any, element: str = "i32") -> str:
    return f"<{', '.join(f'{element} {value}' for value in values)}>"


class LLVMEmitter(Emitter):
    index_type = int64

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.declarations: dict[str, None] = {}
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.exit: list[str] = []
        self.numbers = itertools.count()

    def _instruction(self, text: str, into: list[str] | None = None) -> str:
        name = f"%v{next(self.numbers)}"
        (self.lines if into is None else into).append(f"  {name} = {text}")
        return name

    def _register(self, text: str, dtype: DType, width: int) -> Register:
        return Register(self, self._instruction(text), dtype, width)

    def _call(self, result: str, function: str, *arguments: str) -> str:
        kinds = ", ".join(
            text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments
        )
        self.declarations[f"declare {result} @{function}({kinds})"] = None
        call = f"call {result} @{function}({', '.join(arguments)})"
        if result != "void":
            return self._instruction(call)
        self.lines.append(f"  {call}")
        return ""

    def permute(self, a: Register, b: Register | None, lanes: list[int]) -> Register:
        second = f"{_type(a.dtype, a.width)} poison" if b is None else _typed(b)
        text = f"shufflevector {_typed(a)}, {second}, <{len(lanes)} x i32> {_integers(lanes)}"
        return self._register(text, a.dtype, len(lanes))

    # Values

    def literal(self, bits: int, dtype: DType) -> Register:
        text = str(bits)
        if dtype == float32 and bits & 0x7F800000 == 0x7F800000:  # keep a NaN's payload
            text = f"0x{(bits >> 31 << 63) | (0x7FF << 52) | (bits & 0x7FFFFF) << 29:016X}"
        elif dtype in dtypes.FLOATS:
            text = "0x" + struct.pack(">d", dtypes.from_bits(bits, dtype)).hex()
        return Register(self, text, dtype, 1)

    def lanes(self, width: int, dtype: DType) -> Register:
        return self.constants(range(width), dtype)

    def splat(self, value: Register, width: int) -> Register:
        if value.width == width:
            return value
        if not value.code.startswith("%"):
            return Register(self, f"splat ({_typed(value)})", value.dtype, width)
        kind = _type(value.dtype, width)
        first = self._instruction(f"insertelement {kind} poison, {_typed(value)}, i32 0")
        text = f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer"
        return self._register(text, value.dtype, width)

    def riffle(self, a: Register, b: Register, first: int) -> Register:
        return self.permute(a, b, [first + n // 2 + n % 2 * a.width for n in range(a.width)])

    def part(self, value: Register, first: int, width: int) -> Register:
        if width == value.width:
            return value
        if width == 1:
            return self._register(f"extractelement {_typed(value)}, i32 {first}", value.dtype, 1)
        return self.permute(value, None, list(range(first, first + width)))

    def primitive(self, op: Math, operands: list[Register], result: DType, exact: bool) -> str:
        first, dtype, width = operands[0], operands[-1].dtype, operands[0].width
        arguments = [_typed(operand) for operand in operands]
        if op is Math.WHERE:
            return self._instruction(f"select {', '.join(arguments)}")
        if op is Math.NEG:
            return self._instruction(f"fneg {arguments[0]}")
        if op is Math.FMA and self.machine.is_x86 and "fma" not in self.machine.features:
            return (first * operands[1] + operands[2]).code
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{_suffix(dtype, width)}"
            return self._call(_type(dtype, width), name, *arguments)
        column = 0 if dtype in dtypes.FLOATS else 1 if dtype in dtypes.SIGNED else 2
        if name := _INSTRUCTIONS.get(op, ("",) * 3)[column]:
            flag = " nsw" if exact and op not in COMPARISONS else ""
            return self._instruction(f"{name}{flag} {arguments[0]}, {operands[1].code}")
        return self._from_libm("fmod" if op is Math.MOD else op.value, operands).code

    def _from_libm(self, name: str, operands: list[Register]) -> Register:
        """Call the C library on one lane after another."""
        dtype, width = operands[0].dtype, operands[0].width
        slots = [self.variable(operand) for operand in operands]
        with self.loop(self.constant(width, int64)) as lane:
            places = [Access(Array(slot.code, Space.PRIVATE), dtype, 1, lane) for slot in slots]
            arguments = [_typed(self.load(place)) for place in places]
            result = self._call(_type(dtype), name + "f" * (dtype == float32), *arguments)
            self.store(places[0], Register(self, result, dtype, 1))
        return self.get(slots[0])

    def has(self, op: Math, dtype: DType) -> bool:
        if op is Math.CAST:
            return dtype == dtypes.float16 and (
                "f16c" in self.machine.features or not self.machine.is_x86
            )
        return (op, dtype) not in transcendental.FUNCTIONS

    def convert(self, value: Register, dtype: DType) -> Register:
        given, grows = value.dtype, dtype.itemsize > value.dtype.itemsize or value.dtype == bool_
        if given in dtypes.FLOATS and dtype in dtypes.FLOATS:
            name = "fpext" if grows else "fptrunc"
        elif given in dtypes.FLOATS:
            name = "fptosi" if dtype in dtypes.SIGNED else "fptoui"
        elif dtype in dtypes.FLOATS:
            name = "sitofp" if given in dtypes.SIGNED else "uitofp"
        elif grows:
            name = "sext" if given in dtypes.SIGNED else "zext"
        elif dtype.itemsize == given.itemsize:
            return Register(self, value.code, dtype, value.width)
        else:
            name = "trunc"
        text = f"{name} {_typed(value)} to {_type(dtype, value.width)}"
        result = self._register(text, dtype, value.width)
        if name.startswith("fpto"):  # out of range gives some number, never poison
            return self._register(f"freeze {_typed(result)}", dtype, value.width)
        return result

    def bitcast(self, value: Register, dtype: DType) -> Register:
        width = value.width * value.dtype.itemsize // dtype.itemsize
        return self._register(f"bitcast {_typed(value)} to {_type(dtype, width)}", dtype, width)

    def widen_half(self, bits: Register, dtype: DType) -> Register:
        return bits.view(dtype).to(float32)

    def narrow_half(self, value: Register, dtype: DType) -> Register:
        return value.to(dtype).view(dtypes.uint16)

    def settled(self, value: Register) -> Register:
        text = f'call {_type(value.dtype)} asm "", "=r,0"({_typed(value)}) nounwind memory(none)'
        return self._register(text, value.dtype, 1)

    def intrinsic(self, name: str, dtype: DType, width: int, *operands: Register | str) -> Register:
        typed = (operand if isinstance(operand, str) else _typed(operand) for operand in operands)
        return Register(self, self._call(_type(dtype, width), f"llvm.{name}", *typed), dtype, width)

    def as_bfloat(self, pairs: Register) -> str:
        kind = f"<{2 * pairs.width} x bfloat>"
        return f"{kind} {self._instruction(f'bitcast {_typed(pairs)} to {kind}')}"

    def scale(self, value: Register, twos: Register) -> Register:
        if "avx512f" not in self.machine.features or value.width < 16 or value.dtype != float32:
            return super().scale(value, twos)

        def own(a: Register, b: Register) -> Register:
            rest = a, "i16 -1", "i32 4"  # every lane, and the usual rounding
            return self.intrinsic("x86.avx512.mask.scalef.ps.512", float32, 16, a, b, *rest)

        return self._by_register(own, super().scale, value, twos)

    def dot_pairs(self, total: Register, left: Register, right: Register) -> Register:
        return self._by_register(partial(words.pairs, self), super().dot_pairs, total, left, right)

    def dot_quads(
        self, total: Register, signed: Register, unsigned: Register, bits: int
    ) -> Register:
        own, portable = partial(words.quads, self, bits=bits), partial(super().dot_quads, bits=bits)
        return self._by_register(own, portable, total, signed, unsigned)

    def translate(self, word: Register, table: tuple[int, ...]) -> Register:
        own = partial(words.translate, self, table=table)
        return self._by_register(own, partial(super().translate, table=table), word)

    def constants(self, values: Sequence[int], dtype: DType) -> Register:
        return Register(self, _integers(values, _element(dtype)), dtype, len(values))

    def _by_register(
        self, own: Callable[..., Register | None], portable: Callable[..., Register],
        *operands: Register,
    ) -> Register:  # fmt: skip
        """Intrinsics take vectors only as wide as the processor's."""
        width = operands[0].width
        lanes, parts = min(width, self.machine.target.vector), []
        for first in range(0, width, lanes):
            part = [
                self.part(x, first, lanes) if x.width > 1 else self.splat(x, lanes)
                for x in operands
            ]
            if (result := own(*part)) is None:
                return portable(*operands)
            parts.append(result)
        while len(parts) > 1:
            order = list(range(2 * parts[0].width))
            parts = [self.permute(a, b, order) for a, b in zip(parts[::2], parts[1::2])]
        return parts[0]

    # Memory

    def _word(self, kind: str, word: int) -> str:
        place = self._instruction(f"getelementptr i64, ptr %record, i64 {word}", self.entry)
        return self._instruction(f"load {kind}, ptr {place}", self.entry)

    def pointer(self, word: int) -> Array:
        return Array(self._word("ptr", word), Space.GLOBAL)

    def argument(self, word: int) -> Register:
        return Register(self, self._word("i64", word), int64, 1)

    def allocate(self, space: Space, dtype: DType, count: int) -> Array:
        nbytes = count * dtype.itemsize
        if nbytes <= _STACK_BYTES and space is Space.PRIVATE:
            text = f"alloca [{count} x {_element(dtype)}], align {_LINE}"
        else:
            text = f"getelementptr i8, ptr %scratch, i64 {self.reserve(nbytes)}"
        return Array(self._instruction(text, self.entry), space)

    def _address(self, access: Access, shift: int = 0) -> str:
        base = access.base + shift if shift else access.base
        text = f"getelementptr {_element(access.dtype)}, ptr {access.array.name}, {_typed(base)}"
        return self._instruction(text)

    def _addresses(self, access: Access) -> str:
        """A pointer for each lane."""
        step = access.step
        if isinstance(step, int):
            narrow = abs(step) * access.width < 2**31
            step = self.lanes(access.width, int32 if narrow else int64) * step
        offsets = _typed(self.splat(step, access.width))
        text = f"getelementptr {_element(access.dtype)}, ptr {self._address(access)}, {offsets}"
        return f"<{access.width} x ptr> {self._instruction(text)}"

    def any(self, mask: Register) -> Register:
        if mask.width == 1:
            return mask
        return self.intrinsic(f"vector.reduce.or.v{mask.width}i1", bool_, 1, mask)

    def _mask(self, access: Access) -> Register:
        mask = self.constant(True, bool_) if access.mask is None else access.mask
        return self.splat(mask, access.width)

    def load(self, access: Access) -> Register:
        dtype, width, mask = access.dtype, access.width, access.mask
        kind, suffix = _type(dtype, width), _suffix(dtype, width)
        step = access.step if isinstance(access.step, int) else None
        if mask is not None and (mask.width == 1 or access.is_often_unused):
            result = self.variable(self.splat(self.constant(0, dtype), width))
            with self.when(self.any(mask)):
                inner = replace(
                    access, mask=mask if mask.width > 1 else None, is_often_unused=False
                )
                self.set(result, self.load(inner))
            return self.get(result)
        if mask is None and (width == 1 or step == 1):
            return self._register(
                f"load {kind}, ptr {self._address(access)}, align 1", dtype, width
            )
        if mask is None and step == -1:
            ascending = self.load(replace(access, base=access.base - (width - 1), step=1))
            return self.permute(ascending, None, list(reversed(range(width))))
        if step and step in strided.STEPS:
            return strided.load(self, access, step)
        rest = "i32 1", _typed(self._mask(access)), f"{kind} zeroinitializer"
        if step == 1:
            code = self._call(
                kind, f"llvm.masked.load.{suffix}.p0", f"ptr {self._address(access)}", *rest
            )
        else:
            code = self._call(
                kind, f"llvm.masked.gather.{suffix}.v{width}p0", self._addresses(access), *rest
            )
        return Register(self, code, dtype, width)

    def store(self, access: Access, value: Register) -> None:
        width, mask, suffix = access.width, access.mask, _suffix(access.dtype, access.width)
        contiguous = width == 1 or (isinstance(access.step, int) and access.step == 1)
        if mask is not None and mask.width == 1:
            with self.when(mask):
                self.store(replace(access, mask=None), value)
        elif not contiguous and isinstance(access.step, int) and access.step in strided.STEPS:
            strided.store(self, access, access.step, value)
        elif mask is None and contiguous and access.is_uncached:
            self._store_uncached(access, value)
        elif mask is None and contiguous:
            self.lines.append(f"  store {_typed(value)}, ptr {self._address(access)}, align 1")
        else:
            name = f"store.{suffix}.p0" if contiguous else f"scatter.{suffix}.v{width}p0"
            place = f"ptr {self._address(access)}" if contiguous else self._addresses(access)
            self._call(
                "void",
                f"llvm.masked.{name}",
                _typed(value),
                place,
                "i32 1",
                _typed(self._mask(access)),
            )

    def _store_uncached(self, access: Access, value: Register) -> None:
        """Whole lines go straight to memory, and so need not be read from it first."""
        place = self._address(access)
        offset = self._register(f"ptrtoint ptr {place} to i64", int64, 1)
        is_whole = ((offset | access.width * access.dtype.itemsize) & (_LINE - 1)) == 0
        with self.when(is_whole):
            hint = f"align {_LINE}, !nontemporal !{{i32 1}}"
            self.lines.append(f"  store {_typed(value)}, ptr {place}, {hint}")
        with self.when(is_whole ^ True):
            self.store(replace(access, is_uncached=False), value)
        self.exit = ["  fence seq_cst"]  # nothing else orders such stores

    def prefetch(self, access: Access, ahead: int, is_soon: bool = True) -> None:
        size = access.dtype.itemsize
        if access.width > 1 and not (isinstance(access.step, int) and access.step in (0, 1)):
            return
        for offset in range(ahead, ahead + access.width * size, _LINE):
            place = f"ptr {self._address(access, offset // size)}"
            self._call("void", "llvm.prefetch.p0", place, "i32 0", f"i32 {2 + is_soon}", "i32 1")
        if access.width == 1:  # LLVM would gather lines that are spread through a loop into a burst
            self.lines.append(_KEEP_ORDER)

    def variable(self, initial: Register) -> Register:
        slot = self._instruction(f"alloca {_type(initial.dtype, initial.width)}", self.entry)
        variable = Register(self, slot, initial.dtype, initial.width)
        self.set(variable, initial)
        return variable

    def get(self, variable: Register) -> Register:
        text = f"load {_type(variable.dtype, variable.width)}, ptr {variable.code}"
        return self._register(text, variable.dtype, variable.width)

    def set(self, variable: Register, value: Register) -> None:
        self.lines.append(
            f"  store {_typed(self.splat(value, variable.width))}, ptr {variable.code}"
        )

    # Control

    @contextmanager
    def _counting(self, start: Register, stop: Register) -> Iterator[Register]:
        counter, label = self.variable(start), f"loop{next(self.numbers)}"
        self.lines += [f"  br label %{label}", f"{label}:"]
        trip = self.get(counter)
        with self.when(trip < stop, then=label):
            yield trip
            self.set(counter, self.apply(Math.ADD, trip, 1, exact=True))

    def tasks(self, count: Register) -> AbstractContextManager[Register]:
        return self._counting(*(Register(self, name, int64, 1) for name in ("%first", "%last")))

    def first_time(self) -> AbstractContextManager[None]:
        return self.when(Register(self, "%fresh", int64, 1) != 0)

    def loop(self, count: Register, unroll: bool = False) -> AbstractContextManager[Register]:
        return self._counting(self.constant(0, count.dtype), count)

    @contextmanager
    def when(self, condition: Register, then: str = "") -> Iterator[None]:
        body, end = (f"{name}{next(self.numbers)}" for name in ("body", "end"))
        self.lines += [f"  br {_typed(condition)}, label %{body}, label %{end}", f"{body}:"]
        yield
        self.lines += [f"  br label %{then or end}", f"{end}:"]

    def fail(self) -> None:
        self.lines.append("  store atomic i32 1, ptr %error monotonic, align 4")

    def finish(self, name: str, threads: int) -> Code:
        parameters = "i64 %first, i64 %last, ptr noalias %record, ptr noalias %scratch, ptr %error"
        parameters += ", i64 %fresh"
        header = f'define void @{ENTRY}({parameters}) nounwind "min-legal-vector-width"="512" {{'
        lines = [
            f"; {name}",
            header,
            *self.entry,
            *self.lines,
            *self.exit,
            "  ret void",
            "}",
            *self.declarations,
        ]
        return Code("\n".join(lines), threads, self.scratch)
