"""The instructions that NVIDIA's OpenCL reaches through inline PTX, from compute capability 8.0."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from ...ir import dtypes
from ...ir.dtypes import DType, float32, uint16, uint32
from ...ir.scalar import Math
from ..emitter import Access, Array, Code, Register
from ..group_emitter import Slice, Totals
from ..passes.spread import WARP, WARPGROUP
from .emitter import OpenCLEmitter

# A build from source refuses Hopper's own instructions, so they pass through it as comments.
HIDDEN = "// sm_90a: "
_CONSTRAINTS = {uint16: "h", uint32: "r", float32: "f"}
_HALVES = {dtypes.float16: "f16", dtypes.bfloat16: "bf16"}


def _operand(value: Register) -> str:
    return f'"{_CONSTRAINTS[value.dtype]}"({value.code[0]})'


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def _updated(totals: Totals) -> list[str]:
    """Operands in the instruction's order, which has both rows of each pair of columns together."""
    width = totals.columns // 4
    pairs = (row * width + at for at in range(0, width, 2) for row in (0, 1))
    return [f'"+f"({totals.array.name}[{pair + n}])' for pair in pairs for n in (0, 1)]


def hidden(text: str) -> str:
    """A statement of OpenCL C, for an instruction or a directive that `revealed` will bring out."""
    return f'__asm__ volatile("{HIDDEN}{text}");'


def revealed(ptx: bytes) -> bytes:
    """A built program's text, with its hidden instructions put to use."""
    text = re.sub(r"\.target sm_90\b", ".target sm_90a", ptx.decode()).replace(HIDDEN, "")
    if groups := re.search(r"\.minnctapersm \d+", text):  # which belongs in the kernel's header
        text = re.sub(r"\.reqntid.*", rf"\g<0>\n{groups[0]}", text.replace(groups[0], ""))
    return text.encode()


class NvidiaEmitter(OpenCLEmitter):
    emulation_bytes = 0

    def __init__(self, is_gpu: bool) -> None:
        super().__init__(is_gpu)
        self._widest = 0  # of the warpgroup's products, in columns
        self._has_loop = False

    def asm(
        self, text: str, outputs: Sequence[DType], inputs: Sequence[str], memory: bool = False
    ) -> list[Register]:
        results = [Register(self, (self.fresh(dtype),), dtype, 1) for dtype in outputs]
        written = ", ".join(_operand(result).replace('"', '"=', 1) for result in results)
        clobbers = ' : "memory"' if memory else ""
        volatile = "" if text.startswith(("cvt", "max", "min", "ex2", "dp4a")) else " volatile"
        self.line(f'__asm__{volatile}("{text};" : {written} : {", ".join(inputs)}{clobbers});')
        return results

    def _each_lane(self, text: str, result: DType, *values: Register) -> Register:
        width = max(value.width for value in values)
        lanes = []
        for lane in range(width):
            inputs = [_operand(self.part(self.splat(value, width), lane, 1)) for value in values]
            lanes += self.asm(text, [result], inputs)[0].code
        return Register(self, tuple(lanes), result, width)

    def _local(self, access: Access) -> str:
        return f'"r"((uint)(ulong){self.address(access)})'

    def has(self, op: Math, dtype: DType) -> bool:
        return True

    def primitive(
        self, op: Math, operands: list[Register], result: DType, exact: bool
    ) -> tuple[str, ...]:
        if op is Math.FAST_EXP2:
            return self._each_lane("ex2.approx.ftz.f32 %0, %1", float32, *operands).code
        return super().primitive(op, operands, result, exact)

    def widen_half(self, bits: Register, dtype: DType) -> Register:
        return self._each_lane(f"cvt.f32.{_HALVES[dtype]} %0, %1", float32, bits)

    def narrow_half(self, value: Register, dtype: DType) -> Register:
        if value.width == 1:
            return self._each_lane(f"cvt.rn.{_HALVES[dtype]}.f32 %0, %1", uint16, value)
        even, odd = (Register(self, value.code[n::2], float32, value.width // 2) for n in (0, 1))
        words = self._each_lane(f"cvt.rn.{_HALVES[dtype]}x2.f32 %0, %2, %1", uint32, even, odd)
        return self.register(uint16, [f"{word} >> {n}" for word in words.code for n in (0, 16)])

    def dot_quads(
        self, total: Register, signed: Register, unsigned: Register, bits: int
    ) -> Register:
        words = (word.view(uint32) for word in (signed, unsigned, total))
        return self._each_lane("dp4a.s32.u32 %0, %1, %2, %3", uint32, *words).view(dtypes.int32)

    def extreme(self, op: Math, a: Register, b: Register) -> Register:
        return self._each_lane(f"{op.name.lower()}.NaN.f32 %0, %1, %2", float32, a, b)

    def loop(self, count: Register, unroll: bool = False) -> AbstractContextManager[Register]:
        self._has_loop |= not unroll
        return super().loop(count, unroll)

    def finish(self, name: str, threads: int) -> Code:
        if not self._widest:
            return super().finish(name, threads)
        if threads == WARPGROUP * WARP and self._widest <= 128 and not self._has_loop:
            # With no trips to load ahead of, only other groups can fill its waits.
            self.line(hidden(".minnctapersm 3"))
        return replace(super().finish(name, threads), is_divisible=False)

    def release_to_warpgroups(self) -> None:
        self.asm("fence.proxy.async.shared::cta", [], [], memory=True)

    def shuffle_words(self, words: Register, partner: int) -> Register:
        text = f"shfl.sync.bfly.b32 %0, %1, {partner}, 31, -1"
        return self._each_lane(text, uint32, words)

    def load_fragments(self, row: Access, transposed: bool) -> list[Register]:
        text = (
            f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list(0, 4)}, [%4]"
        )
        return self.asm(text, [uint32] * 4, [self._local(row)], memory=True)

    def mma(
        self, dtype: DType, a: list[Register], b: list[Register], c: list[Register]
    ) -> list[Register]:
        kinds = f"f32.{_HALVES[dtype]}.{_HALVES[dtype]}.f32"
        operands = ", ".join([_list(0, 4), _list(4, 4), _list(8, 2), _list(10, 4)])
        text = f"mma.sync.aligned.m16n8k16.row.col.{kinds} {operands}"
        return self.asm(text, [float32] * 4, [_operand(value) for value in a + b + c])

    def _descriptor(self, part: Slice) -> str:
        """Its address, the steps between panels and between eights of rows, and the swizzle."""
        fields = (part.panel // 8 if part.transposed else 1) << 16 | 1024 // 16 << 32 | 1 << 62
        return f'"l"((((uint)(ulong){self.address(part.corner)} & 0x3ffff) >> 4) + {fields:#x}ul)'

    def _wgmma(self, instructions: list[str], held: list[str], inputs: list[str]) -> None:
        """One statement, so that nothing moves the totals between registers in its midst."""
        text = "".join(f"{HIDDEN}wgmma.{instruction};\\n" for instruction in instructions)
        self.line(
            f'__asm__ volatile("{text}" : {", ".join(held)} : {", ".join(inputs)} : "memory");'
        )

    def multiply_async(
        self, dtype: DType, totals: Totals, lefts: list[Slice] | Array, rights: list[Slice]
    ) -> None:
        self._widest, held = max(self._widest, totals.columns), _updated(totals)
        kind = f"m64n{totals.columns}k16.f32.{_HALVES[dtype]}.{_HALVES[dtype]}"
        inputs: list[str] = []

        def passed(*operands: str) -> str:
            first = len(held) + len(inputs)
            inputs.extend(operands)
            return _list(first, len(operands)) if len(operands) > 1 else f"%{first}"

        steps = []
        for step, right in enumerate(rights):
            if isinstance(lefts, Array):
                left, flags = passed(*(f'"r"({lefts.name}[{step * 4 + n}])' for n in range(4))), []
            else:
                left, flags = passed(self._descriptor(lefts[step])), [lefts[step].transposed]
            operands = [_list(0, len(held)), left, passed(self._descriptor(right)), "1, 1, 1"]
            operands += [str(int(flag)) for flag in (*flags, right.transposed)]
            steps.append(f"mma_async.sync.aligned.{kind} {', '.join(operands)}")
        self._wgmma(["fence.sync.aligned", *steps, "commit_group.sync.aligned"], held, inputs)

    def await_products(self, pending: int, *finished: Totals) -> None:
        held = [each for totals in finished for each in _updated(totals)]
        self._wgmma([f"wait_group.sync.aligned {pending}"], held, [])

    def copy_async(self, target: Access, source: Access) -> None:
        valid = ("1",) if source.mask is None else source.mask.code
        nbytes = target.width * target.dtype.itemsize
        size = " + ".join(f"({test} ? {nbytes // len(valid)} : 0)" for test in valid)
        inputs = [self._local(target), f'"l"({self.address(source)})', f'"r"({size})']
        text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [%0], [%1], {nbytes}, %2"
        self.asm(text, [], inputs, memory=True)

    def commit_copies(self) -> None:
        self.asm("cp.async.commit_group", [], [], memory=True)

    def await_copies(self, pending: int) -> None:
        self.asm(f"cp.async.wait_group {pending}", [], [], memory=True)
