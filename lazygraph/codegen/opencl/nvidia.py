"""The instructions that NVIDIA's OpenCL reaches through inline PTX, from compute capability 8.0."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import dtypes
from ...ir.dtypes import DType, float32, uint16, uint32
from ...ir.scalar import Math
from ..emitter import Access, Register
from .emitter import OpenCLEmitter

_CONSTRAINTS = {uint16: "h", uint32: "r", float32: "f"}
_HALVES = {dtypes.float16: "f16", dtypes.bfloat16: "bf16"}


def _operand(value: Register) -> str:
    return f'"{_CONSTRAINTS[value.dtype]}"({value.code[0]})'


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


class NvidiaEmitter(OpenCLEmitter):
    def _asm(
        self, text: str, outputs: Sequence[DType], inputs: Sequence[str], memory: bool = False
    ) -> list[Register]:
        results = [Register(self, (self.fresh(dtype),), dtype, 1) for dtype in outputs]
        written = ", ".join(_operand(result).replace('"', '"=', 1) for result in results)
        clobbers = ' : "memory"' if memory else ""
        volatile = "" if text.startswith("cvt") else " volatile"
        self.line(f'__asm__{volatile}("{text};" : {written} : {", ".join(inputs)}{clobbers});')
        return results

    def _each_lane(self, text: str, value: Register, result: DType) -> Register:
        lanes = [
            self._asm(text, [result], [_operand(self.part(value, n, 1))])
            for n in range(value.width)
        ]
        return Register(self, tuple(lane.code[0] for (lane,) in lanes), result, value.width)

    def _local(self, access: Access) -> str:
        return f'"r"((uint)(ulong){self.address(access)})'

    def has(self, op: Math, dtype: DType) -> bool:
        return True

    def widen_half(self, bits: Register, dtype: DType) -> Register:
        return self._each_lane(f"cvt.f32.{_HALVES[dtype]} %0, %1", bits, float32)

    def narrow_half(self, value: Register, dtype: DType) -> Register:
        return self._each_lane(f"cvt.rn.{_HALVES[dtype]}.f32 %0, %1", value, uint16)

    def barrier(self) -> None:
        """Only this team's threads, so that several teams can share a work-group."""
        self._asm("bar.sync %0, %1", [], ['"r"(team + 1)', '"n"(THREADS)'], memory=True)

    def shuffle(self, value: Register, partner: int) -> Register:
        text = f"shfl.sync.bfly.b32 %0, %1, {partner}, 31, -1"
        return self._each_lane(text, value.view(uint32), uint32).view(value.dtype)

    def load_fragments(self, row: Access, transposed: bool) -> list[Register]:
        text = (
            f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list(0, 4)}, [%4]"
        )
        return self._asm(text, [uint32] * 4, [self._local(row)], memory=True)

    def mma(
        self, dtype: DType, a: list[Register], b: list[Register], c: list[Register]
    ) -> list[Register]:
        kinds = f"f32.{_HALVES[dtype]}.{_HALVES[dtype]}.f32"
        operands = ", ".join([_list(0, 4), _list(4, 4), _list(8, 2), _list(10, 4)])
        text = f"mma.sync.aligned.m16n8k16.row.col.{kinds} {operands}"
        return self._asm(text, [float32] * 4, [_operand(value) for value in a + b + c])

    def copy_async(self, target: Access, source: Access) -> None:
        size = "16" if source.mask is None else f"{source.mask.code[0]} ? 16 : 0"
        inputs = [self._local(target), f'"l"({self.address(source)})', f'"r"({size})']
        self._asm("cp.async.cg.shared.global [%0], [%1], 16, %2", [], inputs, memory=True)

    def commit_copies(self) -> None:
        self._asm("cp.async.commit_group", [], [], memory=True)

    def await_copies(self, pending: int) -> None:
        self._asm(f"cp.async.wait_group {pending}", [], [], memory=True)
