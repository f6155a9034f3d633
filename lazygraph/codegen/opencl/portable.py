"""OpenCL C that runs on any device, with NVIDIA's warp instructions emulated.

What a warp does in one instruction goes through local memory here, slowly: each thread *publishes*
its registers, and then reads the others'. So the layouts that are made for those instructions can
be checked without the hardware. A real device's own target never asks for them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...ir.dtypes import DType, float32, int32, uint8, uint16, uint32
from ...ir.scalar import Math
from .. import arithmetic
from ..emitter import Access, Array, Register, Space
from ..group_emitter import Slice, Totals
from ..passes.spread import PANEL, WARP
from .emitter import OpenCLEmitter, c_type

_Function = Callable[[Register], Register]
_PUBLISHED = 8  # words of each thread, at most


class PortableEmitter(OpenCLEmitter):
    emulation_bytes = 256 * _PUBLISHED * 4  # for the largest group

    def __init__(self, is_gpu: bool) -> None:
        super().__init__(is_gpu)
        self._exchange: Array | None = None

    def has(self, op: Math, dtype: DType) -> bool:
        return op is not Math.CAST

    def widen_half(self, bits: Register, dtype: DType) -> Register:
        raise NotImplementedError

    def narrow_half(self, value: Register, dtype: DType) -> Register:
        raise NotImplementedError

    def _publish(self, words: list[Register]) -> None:
        self._exchange = self._exchange or self.allocate(Space.LOCAL, uint8, self.emulation_bytes)
        self.barrier()
        for number, word in enumerate(words):
            self.store(self._published(self.thread(), number), word.view(uint32))
        self.barrier()

    def _published(self, thread: Register, number: int | Register) -> Access:
        assert self._exchange is not None
        return Access(self._exchange, uint32, 1, thread * _PUBLISHED + number)

    def _from_lane(self, lane: Register, number: int | Register) -> Register:
        return self.load(self._published((self.thread() & -WARP) + lane, number))

    def shuffle_words(self, words: Register, partner: int) -> Register:
        self._publish([self.part(words, lane, 1) for lane in range(words.width)])
        lanes = [self.load(self._published(self.thread() ^ partner, n)) for n in range(words.width)]
        return Register(self, tuple(lane.code[0] for lane in lanes), uint32, words.width)

    def extreme(self, op: Math, a: Register, b: Register) -> Register:
        tied = self.apply(Math.AND if op is Math.MAX else Math.OR, a.view(uint32), b.view(uint32))
        return (a == b).select(tied.view(float32), arithmetic.compute(op, [a, b], float32, float32))

    def _apart(self, body: _Function, *used: Register | Array) -> _Function:
        """`body`, as a function that is never inlined. It can use the exchange and what is named.

        The time that PoCL takes over a function with barriers is quadratic in its length.
        """
        name, caller = f"f{next(self.numbers)}", (self.lines, self.depth)
        types = {"thread": "int"}
        for item in (*used, self._exchange) if self._exchange else used:
            if isinstance(item, Array):
                types[item.name] = "local uchar *"
            elif item.code[0].isidentifier():
                types[item.code[0]] = c_type(item.dtype)
        self.lines, self.depth = [], 1
        result = body(Register(self, ("number",), int32, 1))
        parameters = ", ".join(f"{kind} {passed}" for passed, kind in types.items())
        header = f"{c_type(result.dtype)} {name}(int number, {parameters})"
        self.functions += [f"__attribute__((noinline)) {header} {{"]
        self.functions += [*self.lines, f"  return {result.code[0]};", "}"]
        self.lines, self.depth = caller
        passed = ", ".join(types)
        return lambda number: self.register(result.dtype, [f"{name}({number.code[0]}, {passed})"])

    def _place_in_fragment(self) -> tuple[Register, Register]:
        """This thread's row, and the first of its two columns."""
        return (self.thread() & 31) >> 2, (self.thread() & 3) * 2

    def _published_half(self, line: Register, k: Register, word: Register) -> Register:
        """Element `k` of a fragment's line, which one of that line's four threads holds."""
        pair = self._from_lane(line * 4 + ((k & 7) >> 1), word)
        return (pair >> ((k & 1) * 16).view(uint32)).to(uint16)

    def _dot(self, dtype: DType, halves: Callable[[Register], Sequence[Register]]) -> Register:
        total = self.variable(self.constant(0, float32))
        with self.loop(self.constant(16, int32)) as k:
            a, b = (arithmetic.cast(half, dtype, float32) for half in halves(k))
            self.set(total, a.fma(b, self.get(total)))
        return self.get(total)

    def load_fragments(self, row: Access, transposed: bool) -> list[Register]:
        def word(matrix: Register) -> Register:
            (group, pair), halves = self._place_in_fragment(), []
            for half in range(2):
                line, column = (pair + half, group) if transposed else (group, pair + half)
                start = self._from_lane(line + matrix * 8, 0).view(int32)
                halves.append(self.load(replace(row, base=start + column)).to(uint32))
            return halves[0] | (halves[1] << 16)

        self._publish([row.base.to(int32)])
        call = self._apart(word, row.array)
        return [call(self.constant(matrix, int32)) for matrix in range(4)]

    def mma(
        self, dtype: DType, a: list[Register], b: list[Register], c: list[Register]
    ) -> list[Register]:
        def product(number: Register) -> Register:
            group, pair = self._place_in_fragment()

            def halves(k: Register) -> list[Register]:
                left = self._published_half(group, k, (k >> 3) * 2 + (number >> 1))
                return [left, self._published_half(pair + (number & 1), k, (k >> 3) + 4)]

            return self._dot(dtype, halves)

        self._publish(a + b)
        call = self._apart(product)
        return [total + call(self.constant(number, int32)) for number, total in enumerate(c)]

    def release_to_warpgroups(self) -> None:
        """A barrier is enough."""

    def _in_slice(self, part: Slice, free: Register, k: Register) -> Register:
        at = free * PANEL + k
        if part.transposed:
            at = free / PANEL * part.panel + k * PANEL + free % PANEL
        at = part.corner.base + at
        return self.load(replace(part.corner, base=at ^ ((at >> 3) & 56)))  # the swizzle

    def multiply_async(
        self, dtype: DType, totals: Totals, lefts: list[Slice] | Array, rights: list[Slice]
    ) -> None:
        for step, right in enumerate(rights):
            if isinstance(lefts, Array):
                words = (self.constant(step * 4 + word, int32) for word in range(4))
                self._publish([self.load(Access(lefts, uint32, 1, at)) for at in words])
            self._multiply(dtype, totals, None if isinstance(lefts, Array) else lefts[step], right)

    def _multiply(self, dtype: DType, totals: Totals, left: Slice | None, right: Slice) -> None:
        """One slice of the depth. Without a left one, that operand has been published."""

        def product(held: Register) -> Register:
            group, pair = self._place_in_fragment()
            lower, at = held / (totals.columns // 4), held % (totals.columns // 4)

            def halves(k: Register) -> list[Register]:
                if left is None:
                    a = self._published_half(group, k, (k >> 3) * 2 + lower)
                else:
                    a = self._in_slice(left, ((self.thread() >> 5) & 3) * 16 + lower * 8 + group, k)
                return [a, self._in_slice(right, (at >> 1) * 8 + pair + (at & 1), k)]

            return self._dot(dtype, halves)

        corners = [part.corner for part in (left, right) if part]
        call = self._apart(product, *(x.array for x in corners), *(x.base for x in corners))
        with self.loop(self.constant(totals.columns // 2, int32)) as held:
            place = Access(totals.array, float32, 1, held)
            self.store(place, self.load(place) + call(held))

    def await_products(self, pending: int, *finished: Totals) -> None:
        """The products above are complete already."""

    def copy_async(self, target: Access, source: Access) -> None:
        self.store(target, self.load(source))

    def commit_copies(self) -> None:
        """The copies above are complete already."""

    def await_copies(self, pending: int) -> None:
        """The copies above are complete already."""
