"""Machine instructions as portable OpenCL C. A register is a tuple of scalar expressions.

A kernel is a function of its tasks, its threads, the slabs, the argument record, local scratch
memory and the error word. `wrappers` makes something launchable of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from ...ir import dtypes
from ...ir.dtypes import DType, bool_, float32, int32, int64, uint8, uint16, uint32
from ...ir.scalar import Math
from .. import arithmetic
from ..emitter import Access, Array, Code, GroupEmitter, Register, Slice, Space, Totals
from ..passes.spread import PANEL, WARP
from .wrappers import launched

_Function = Callable[[Register], Register]
_OPERATORS = {
    Math.ADD: "+", Math.SUB: "-", Math.MUL: "*", Math.DIV: "/", Math.MOD: "%",
    Math.AND: "&", Math.OR: "|", Math.XOR: "^", Math.SHL: "<<", Math.SHR: ">>",
    Math.LT: "<", Math.LE: "<=", Math.EQ: "==", Math.NE: "!=",
}  # fmt: skip
_WRAPPING = frozenset({Math.ADD, Math.SUB, Math.MUL, Math.SHL})
_FUNCTIONS = {
    Math.ABS: "fabs",
    Math.ROUND: "rint",
    Math.MOD: "fmod",
    Math.NEG: "-",
    Math.FAST_EXP2: "exp2",
}


def c_type(dtype: DType) -> str:
    if dtype in dtypes.FLOATS:
        return "float" if dtype == float32 else "double"
    name = {1: "char", 2: "short", 4: "int", 8: "long"}[dtype.itemsize]
    return "int" if dtype == bool_ else name if dtype in dtypes.SIGNED else f"u{name}"


class OpenCLEmitter(GroupEmitter):
    index_type = int32
    emulation_bytes = 256 * 8 * 4

    def __init__(self, is_gpu: bool) -> None:
        super().__init__()
        self.is_gpu = is_gpu
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.depth = 1
        self.numbers = itertools.count()
        self._exchange: Array | None = None
        self._functions: list[str] = []

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def fresh(self, dtype: DType, expression: str | None = None) -> str:
        name = f"v{next(self.numbers)}"
        self.line(f"{c_type(dtype)} {name}{f' = {expression}' if expression else ''};")
        return name

    def register(self, dtype: DType, expressions: Sequence[str]) -> Register:
        names = {text: self.fresh(dtype, text) for text in dict.fromkeys(expressions)}
        return Register(self, tuple(names[text] for text in expressions), dtype, len(expressions))

    # Values

    def literal(self, bits: int, dtype: DType) -> Register:
        text = f"as_{c_type(dtype)}({bits:#x}{'u' if dtype.itemsize <= 4 else 'ul'})"
        if dtype not in dtypes.FLOATS:
            value = int(dtypes.from_bits(bits, dtype))
            plain = dtype in (int32, bool_) and abs(value) < 2**31
            text = f"({value})" if value < 0 else str(value)
            text = text if plain else f"({c_type(dtype)}){value % 2**64}ul"
        return Register(self, (text,), dtype, 1)

    def lanes(self, width: int, dtype: DType) -> Register:
        return Register(
            self, tuple(self.constant(n, dtype).code[0] for n in range(width)), dtype, width
        )

    def splat(self, value: Register, width: int) -> Register:
        return Register(self, value.code * (width // value.width), value.dtype, width)

    def part(self, value: Register, first: int, width: int) -> Register:
        return Register(self, value.code[first : first + width], value.dtype, width)

    def primitive(
        self, op: Math, operands: list[Register], result: DType, exact: bool
    ) -> tuple[str, ...]:
        dtype = operands[-1].dtype
        if op is Math.WHERE:
            form = "{} ? {} : {}"
        elif op in _OPERATORS and not (op is Math.MOD and dtype in dtypes.FLOATS):
            wraps = op in _WRAPPING and dtype in dtypes.INTEGERS and not exact
            cast = ("(ulong)" if dtype.itemsize == 8 else "(uint)") if wraps else ""
            form = f"{cast}{{}} {_OPERATORS[op]} {cast}{{}}"
        else:
            form = f"{_FUNCTIONS.get(op, op.value)}({', '.join(['{}'] * len(operands))})"
        lanes = zip(*(operand.code for operand in operands))
        return self.register(result, [form.format(*lane) for lane in lanes]).code

    def has(self, op: Math, dtype: DType) -> bool:
        return op is not Math.CAST

    def convert(self, value: Register, dtype: DType) -> Register:
        real_to_integer = value.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS
        form = f"convert_{c_type(dtype)}_sat" if real_to_integer else f"({c_type(dtype)})"
        return self.register(dtype, [f"{form}({lane})" for lane in value.code])

    def bitcast(self, value: Register, dtype: DType) -> Register:
        return self.register(dtype, [f"as_{c_type(dtype)}({lane})" for lane in value.code])

    def widen_half(self, bits: Register, dtype: DType) -> Register:
        raise NotImplementedError

    def narrow_half(self, value: Register, dtype: DType) -> Register:
        raise NotImplementedError

    # Memory

    def pointer(self, word: int) -> Array:
        self.entry.append(f"  global uchar *p{word} = locate(PASS_SLABS, record[{word}]);")
        return Array(f"p{word}", Space.GLOBAL)

    def argument(self, word: int) -> Register:
        self.entry.append(f"  long n{word} = record[{word}];")
        return Register(self, (f"n{word}",), int64, 1)

    def allocate(self, space: Space, dtype: DType, count: int) -> Array:
        name = f"t{next(self.numbers)}"
        if space is Space.PRIVATE:
            self.entry.append(f"  {c_type(dtype)} {name}[{count}];")
            return Array(name, space)
        offset = self.reserve(count * dtype.itemsize)
        self.entry.append(f"  local uchar *{name} = scratch + {offset};")
        return Array(name, Space.LOCAL)

    def address(self, access: Access) -> str:
        """A pointer to lane 0."""
        space = access.array.space
        cast = "" if space is Space.PRIVATE else f"({space.name.lower()} {c_type(access.dtype)} *)"
        return f"({cast}{access.array.name} + {access.base.code[0]})"

    def _elements(self, access: Access) -> list[str]:
        if isinstance(access.step, int):
            return [f"{self.address(access)}[{access.step * lane}]" for lane in range(access.width)]
        return [
            f"{self.address(access)}[{at}]" for at in self.splat(access.step, access.width).code
        ]

    def _chunks(self, access: Access) -> tuple[list[str], int] | None:
        """The vectors that a contiguous, aligned access can be made of, and the words in each."""
        nbytes = access.width * access.dtype.itemsize
        chunk = min(access.alignment, nbytes, 16)
        divided = access.mask is not None and access.mask.width > 1
        contiguous = isinstance(access.step, int) and access.step == 1
        if divided or not contiguous or access.array.space is Space.PRIVATE:
            return None
        if chunk < 4 or chunk <= access.dtype.itemsize or access.dtype.itemsize > 4:
            return None
        kind = f"{access.array.space.name.lower()} {_words(chunk // 4)}"
        return [
            f"(({kind} *){self.address(access)})[{n}]" for n in range(nbytes // chunk)
        ], chunk // 4

    def load(self, access: Access) -> Register:
        dtype, bits = access.dtype, 8 * access.dtype.itemsize
        masks = None if access.mask is None else self.splat(access.mask, access.width).code
        if (chunks := self._chunks(access)) is None:
            places = self._elements(access)
            return self.register(
                dtype, [f"{m} ? {p} : 0" for m, p in zip(masks, places)] if masks else places
            )
        lanes, (places, count) = [], chunks
        for place in places:
            name, kind = f"v{next(self.numbers)}", _words(count)
            self.line(f"{kind} {name} = {f'{masks[0]} ? {place} : ({kind})0' if masks else place};")
            words = [f"{name}.s{n}" for n in range(count)] if count > 1 else [name]
            lanes += [f"{word} >> {shift}" for word in words for shift in range(0, 32, bits)]
        return self.register(dtypes.unsigned(dtype.itemsize), lanes).view(dtype)

    def store(self, access: Access, value: Register) -> None:
        places, values, masks = self._elements(access), value.code, access.mask
        if chunks := self._chunks(access):
            (places, count), bits = chunks, 8 * access.dtype.itemsize
            lanes = iter(value.view(dtypes.unsigned(access.dtype.itemsize)).code)

            def word() -> str:
                return " | ".join(f"(uint){next(lanes)} << {shift}" for shift in range(0, 32, bits))

            values = [
                f"({_words(count)})({', '.join(word() for _ in range(count))})" for _ in places
            ]
        tests = (
            [""] * len(places)
            if masks is None
            else [f"if ({m}) " for m in self.splat(masks, access.width).code]
        )
        for test, place, text in zip(tests, places, values):
            self.line(f"{test}{place} = {text};")

    def prefetch(self, access: Access, ahead: int, is_soon: bool = True) -> None:
        """Other groups hide the latency."""

    def variable(self, initial: Register) -> Register:
        names = tuple(self.fresh(initial.dtype, lane) for lane in initial.code)
        return Register(self, names, initial.dtype, initial.width)

    def get(self, variable: Register) -> Register:
        return self.register(variable.dtype, variable.code)

    def set(self, variable: Register, value: Register) -> None:
        for name, lane in zip(variable.code, self.splat(value, variable.width).code):
            self.line(f"{name} = {lane};")

    # Control

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    @contextmanager
    def counting(self, start: str, count: Register, step: str) -> Iterator[Register]:
        name, kind = f"i{next(self.numbers)}", c_type(count.dtype)
        with self._block(
            f"for ({kind} {name} = {start}; {name} < {count.code[0]}; {name} += {step})"
        ):
            yield Register(self, (name,), count.dtype, 1)

    def tasks(self, count: Register) -> AbstractContextManager[Register]:
        return self.counting("first", count, "step")

    def loop(self, count: Register, unroll: bool = False) -> AbstractContextManager[Register]:
        if unroll and self.is_gpu:  # only then can private arrays be registers
            self.line("#pragma unroll")
        return self.counting("0", count, "1")

    def when(self, condition: Register) -> AbstractContextManager[None]:
        return self._block(f"if ({condition.code[0]})")

    def fail(self) -> None:
        self.line("*error = 1;")

    def finish(self, name: str, threads: int) -> Code:
        # PoCL loses stores if its optimiser hoists a test of the thread's number over a barrier.
        thread = "int thread" if self.is_gpu else "volatile int thread"
        header = [
            f"// {name}",
            f"KERNEL(int first, int step, {thread}, SLABS, global const long *record,",
            "       local uchar *scratch, global int *error) {",
        ]
        function = "\n".join([*self._functions, *header, *self.entry, *self.lines, "}"])
        source = launched(function, threads, self.scratch)
        return Code(source, threads, self.scratch, is_divisible=True)

    # Groups. What a warp does in one instruction goes through local memory here, slowly, so that
    # the layouts made for those instructions can be checked on any device.

    def thread(self) -> Register:
        return Register(self, ("thread",), int32, 1)

    def barrier(self) -> None:
        self.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")

    def first_task(self) -> Register:
        return Register(self, ("first",), int32, 1)

    def await_inputs(self) -> None:
        """A launch has waited already."""

    @contextmanager
    def among_teams(self, count: Register) -> Iterator[Register]:
        with self.loop(count) as trip:  # a launched group is a single team
            yield trip
        self.barrier()

    def _publish(self, words: list[Register]) -> None:
        self._exchange = self._exchange or self.allocate(Space.LOCAL, uint8, self.emulation_bytes)
        self.barrier()
        for number, word in enumerate(words):
            self.store(self._published(self.thread(), number), word.view(uint32))
        self.barrier()

    def _published(self, thread: Register, number: int | Register) -> Access:
        assert self._exchange is not None
        return Access(self._exchange, uint32, 1, thread * 8 + number)

    def _from_lane(self, lane: Register, number: int | Register) -> Register:
        return self.load(self._published((self.thread() & -WARP) + lane, number))

    def shuffle(self, value: Register, partner: int) -> Register:
        self._publish([self.part(value, lane, 1) for lane in range(value.width)])
        lanes = [self.load(self._published(self.thread() ^ partner, n)) for n in range(value.width)]
        return Register(self, tuple(lane.code[0] for lane in lanes), uint32, value.width).view(
            value.dtype
        )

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
        header = (
            f"__attribute__((noinline)) {c_type(result.dtype)} {name}(int number, {parameters})"
        )
        self._functions += [header + " {", *self.lines, f"  return {result.code[0]};", "}"]
        self.lines, self.depth = caller
        passed = ", ".join(types)
        return lambda number: self.register(result.dtype, [f"{name}({number.code[0]}, {passed})"])

    def _place_in_fragment(self) -> tuple[Register, Register]:
        """This thread's row, and the first of its two columns."""
        return (self.thread() & 31) >> 2, (self.thread() & 3) * 2

    def _published_half(self, line: Register, k: Register, word: Register) -> Register:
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
        return self.load(replace(part.corner, base=at ^ ((at >> 3) & 56)))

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


def _words(count: int) -> str:
    return f"uint{count}" if count > 1 else "uint"
