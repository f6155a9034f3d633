"""Machine instructions as LLVM IR, in explicit vectors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from ...ir import dtypes
from ...ir.dtypes import DType, bool_, float32, int64
from ...ir.scalar import COMPARISONS, Math
from .. import transcendental
from ..emitter import Access, Array, Code, Emitter, Register, Space
from ..passes.prefetch import LINE
from . import words
from .access import load, prefetch, store
from .function import Function, element_type, integer_vector, suffix_of, type_of, typed
from .machine import Machine

_STACK_BYTES = 512  # arrays this small go on the stack, from where LLVM moves them to registers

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


class LLVMEmitter(Emitter):
    index_type = int64

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.function = Function()

    def register(self, text: str, dtype: DType, width: int) -> Register:
        return Register(self, self.function.assign(text), dtype, width)

    def permute(self, a: Register, b: Register | None, lanes: list[int]) -> Register:
        second = f"{type_of(a.dtype, a.width)} poison" if b is None else typed(b)
        text = f"shufflevector {typed(a)}, {second}, <{len(lanes)} x i32> {integer_vector(lanes)}"
        return self.register(text, a.dtype, len(lanes))

    # Values

    def literal(self, bits: int, dtype: DType) -> Register:
        text = str(bits)
        if dtype == float32 and bits & 0x7F800000 == 0x7F800000:  # keep a NaN's payload
            text = f"0x{(bits >> 31 << 63) | (0x7FF << 52) | (bits & 0x7FFFFF) << 29:016X}"
        elif dtype in dtypes.FLOATS:
            text = "0x" + struct.pack(">d", dtypes.from_bits(bits, dtype)).hex()
        elif dtype.kind == "i" and bits >> (8 * dtype.itemsize - 1):  # the same, but legible
            text = str(dtypes.from_bits(bits, dtype))
        return Register(self, text, dtype, 1)

    def lanes(self, width: int, dtype: DType) -> Register:
        return self.constants(range(width), dtype)

    def splat(self, value: Register, width: int) -> Register:
        if value.width == width:
            return value
        if not value.code.startswith("%"):
            return Register(self, f"splat ({typed(value)})", value.dtype, width)
        kind = type_of(value.dtype, width)
        first = self.function.assign(f"insertelement {kind} poison, {typed(value)}, i32 0")
        text = f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer"
        return self.register(text, value.dtype, width)

    def part(self, value: Register, first: int, width: int) -> Register:
        if width == value.width:
            return value
        if width == 1:
            return self.register(f"extractelement {typed(value)}, i32 {first}", value.dtype, 1)
        return self.permute(value, None, list(range(first, first + width)))

    def primitive(self, op: Math, operands: list[Register], result: DType, exact: bool) -> str:
        first, dtype, width = operands[0], operands[-1].dtype, operands[0].width
        arguments = [typed(operand) for operand in operands]
        if op is Math.WHERE:
            return self.function.assign(f"select {', '.join(arguments)}")
        if op is Math.NEG:
            return self.function.assign(f"fneg {arguments[0]}")
        if op is Math.FMA and self.machine.is_x86 and "fma" not in self.machine.features:
            return (first * operands[1] + operands[2]).code  # or LLVM would call the C library
        if op in _INTRINSICS:
            name = f"{_INTRINSICS[op]}.{suffix_of(dtype, width)}"
            return self.intrinsic(name, dtype, width, *arguments).code
        column = 0 if dtype in dtypes.FLOATS else 1 if dtype in dtypes.SIGNED else 2
        if name := _INSTRUCTIONS.get(op, ("",) * 3)[column]:
            flag = " nsw" if exact and op not in COMPARISONS else ""
            return self.function.assign(f"{name}{flag} {arguments[0]}, {operands[1].code}")
        return self._from_libm("fmod" if op is Math.MOD else op.value, operands).code

    def _from_libm(self, name: str, operands: list[Register]) -> Register:
        """Call the C library on one lane after another."""
        dtype, width = operands[0].dtype, operands[0].width
        slots = [self.variable(operand) for operand in operands]
        with self.loop(self.constant(width, int64)) as lane:
            places = [Access(Array(slot.code, Space.PRIVATE), dtype, 1, lane) for slot in slots]
            arguments = [typed(self.load(place)) for place in places]
            result = self.function.call(type_of(dtype), name + "f" * (dtype == float32), *arguments)
            self.store(places[0], Register(self, result, dtype, 1))
        return self.get(slots[0])

    def has(self, op: Math, dtype: DType) -> bool:
        if op is Math.CAST:
            converts = "f16c" in self.machine.features or not self.machine.is_x86
            return converts and dtype == dtypes.float16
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
        text = f"{name} {typed(value)} to {type_of(dtype, value.width)}"
        result = self.register(text, dtype, value.width)
        if name.startswith("fpto"):  # out of range gives some number, never poison
            return self.register(f"freeze {typed(result)}", dtype, value.width)
        return result

    def bitcast(self, value: Register, dtype: DType) -> Register:
        width = value.width * value.dtype.itemsize // dtype.itemsize
        return self.register(f"bitcast {typed(value)} to {type_of(dtype, width)}", dtype, width)

    def widen_half(self, bits: Register, dtype: DType) -> Register:
        return bits.view(dtype).to(float32)

    def narrow_half(self, value: Register, dtype: DType) -> Register:
        return value.to(dtype).view(dtypes.uint16)

    def keep_order(self) -> None:
        effects = "nounwind memory(inaccessiblemem: write)"  # so that loads can still be merged
        self.function.add(f'call void asm sideeffect "", ""() {effects}')

    def pinned(self, value: Register) -> Register:
        """It passes through empty assembly, which LLVM cannot see into."""
        text = f'call {type_of(value.dtype)} asm "", "=r,0"({typed(value)}) nounwind memory(none)'
        return self.register(text, value.dtype, 1)

    def intrinsic(self, name: str, dtype: DType, width: int, *operands: Register | str) -> Register:
        arguments = (x if isinstance(x, str) else typed(x) for x in operands)
        result = self.function.call(type_of(dtype, width), f"llvm.{name}", *arguments)
        return Register(self, result, dtype, width)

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
        return Register(self, integer_vector(values, element_type(dtype)), dtype, len(values))

    def _by_register(
        self, own: Callable[..., Register | None], portable: Callable[..., Register],
        *operands: Register,
    ) -> Register:  # fmt: skip
        """The processor's `own` instruction on each register's worth of lanes, if it has one."""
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
        place = self.function.assign(f"getelementptr i64, ptr %record, i64 {word}", at_entry=True)
        return self.function.assign(f"load {kind}, ptr {place}", at_entry=True)

    def pointer(self, word: int) -> Array:
        return Array(self._word("ptr", word), Space.GLOBAL)

    def argument(self, word: int) -> Register:
        return Register(self, self._word("i64", word), int64, 1)

    def allocate(self, space: Space, dtype: DType, count: int) -> Array:
        nbytes = count * dtype.itemsize
        if nbytes <= _STACK_BYTES and space is Space.PRIVATE:
            text = f"alloca [{count} x {element_type(dtype)}], align {LINE}"
        else:
            text = f"getelementptr i8, ptr %scratch, i64 {self.reserve(nbytes)}"
        return Array(self.function.assign(text, at_entry=True), space)

    def load(self, access: Access) -> Register:
        return load(self, access)

    def store(self, access: Access, value: Register) -> None:
        store(self, access, value)

    def prefetch(self, access: Access, ahead: int, is_soon: bool = True) -> None:
        prefetch(self, access, ahead, is_soon)

    def variable(self, initial: Register) -> Register:
        slot = self.function.assign(
            f"alloca {type_of(initial.dtype, initial.width)}", at_entry=True
        )
        variable = Register(self, slot, initial.dtype, initial.width)
        self.set(variable, initial)
        return variable

    def get(self, variable: Register) -> Register:
        text = f"load {type_of(variable.dtype, variable.width)}, ptr {variable.code}"
        return self.register(text, variable.dtype, variable.width)

    def set(self, variable: Register, value: Register) -> None:
        self.function.add(f"store {typed(self.splat(value, variable.width))}, ptr {variable.code}")

    # Control

    @contextmanager
    def _counting(self, start: Register, stop: Register, hint: str = "") -> Iterator[Register]:
        counter, label = self.variable(start), self.function.fresh("loop")
        self.function.branch(f"label %{label}", label)
        trip = self.get(counter)
        with self.when(trip < stop, then=label + hint):
            yield trip
            self.set(counter, self.apply(Math.ADD, trip, 1, exact=True))

    def tasks(self, count: Register) -> AbstractContextManager[Register]:
        first, last = (Register(self, name, int64, 1) for name in ("%first", "%last"))
        return self._counting(first, last)

    def first_time(self) -> AbstractContextManager[None]:
        return self.when(Register(self, "%fresh", int64, 1) != 0)

    def loop(self, count: Register, unroll: bool = False) -> AbstractContextManager[Register]:
        hint = self.function.unrolling() if unroll else ""
        return self._counting(self.constant(0, count.dtype), count, hint)

    @contextmanager
    def when(self, condition: Register, then: str = "") -> Iterator[None]:
        """`then` is a label to go back to after the block, with any hint for that loop."""
        body, end = self.function.fresh("body"), self.function.fresh("end")
        self.function.branch(f"{typed(condition)}, label %{body}, label %{end}", body)
        yield
        self.function.branch(f"label %{then or end}", end)

    def fail(self) -> None:
        self.function.add("store atomic i32 1, ptr %error monotonic, align 4")

    def finish(self, name: str, threads: int) -> Code:
        return Code(self.function.text(name), threads, self.scratch)
