"""Machine instructions as OpenCL C. A register is a tuple of scalar expressions.

A kernel is a function of its tasks, its threads, the slabs, the argument record, local scratch
memory and the error word. `wrappers` makes something launchable of it. What a warp does
together is left to `portable` and `nvidia`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from ...ir import dtypes
from ...ir.dtypes import DType, bool_, float32, int32, int64
from ...ir.scalar import Math
from ..emitter import Access, Array, Code, Register, Space
from ..group_emitter import GroupEmitter
from .wrappers import launched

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

    def __init__(self, is_gpu: bool) -> None:
        super().__init__()
        self.is_gpu = is_gpu
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.depth = 1
        self.numbers = itertools.count()
        self.functions: list[str] = []  # that the kernel calls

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
        numbers = tuple(self.constant(n, dtype).code[0] for n in range(width))
        return Register(self, numbers, dtype, width)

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
            # Signed overflow is undefined in C, so what may wrap round is done unsigned.
            wraps = op in _WRAPPING and dtype in dtypes.INTEGERS and not exact
            cast = ("(ulong)" if dtype.itemsize == 8 else "(uint)") if wraps else ""
            form = f"{cast}{{}} {_OPERATORS[op]} {cast}{{}}"
        else:
            form = f"{_FUNCTIONS.get(op, op.value)}({', '.join(['{}'] * len(operands))})"
        lanes = zip(*(operand.code for operand in operands))
        return self.register(result, [form.format(*lane) for lane in lanes]).code

    def convert(self, value: Register, dtype: DType) -> Register:
        real_to_integer = value.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS
        form = f"convert_{c_type(dtype)}_sat" if real_to_integer else f"({c_type(dtype)})"
        return self.register(dtype, [f"{form}({lane})" for lane in value.code])

    def bitcast(self, value: Register, dtype: DType) -> Register:
        return self.register(dtype, [f"as_{c_type(dtype)}({lane})" for lane in value.code])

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
            offsets = [access.step * lane for lane in range(access.width)]
        else:
            offsets = self.splat(access.step, access.width).code
        return [f"{self.address(access)}[{offset}]" for offset in offsets]

    def _vectors(self, access: Access, words: int) -> list[str]:
        kind = f"{access.array.space.name.lower()} {_vector_type(access.dtype, words)}"
        count = access.width * access.dtype.itemsize // (_word(access.dtype).itemsize * words)
        return [f"(({kind} *){self.address(access)})[{n}]" for n in range(count)]

    def _masks(self, access: Access) -> Sequence[str | None]:
        if access.mask is None:
            return [None] * access.width
        return self.splat(access.mask, access.width).code

    def load(self, access: Access) -> Register:
        dtype, masks = access.dtype, self._masks(access)
        if not (count := _words_at_once(access)):
            places = zip(masks, self._elements(access))
            return self.register(dtype, [_masked(mask, place, "0") for mask, place in places])
        lanes, kind, shifts = [], _vector_type(dtype, count), range(0, 32, 8 * dtype.itemsize)
        for place in self._vectors(access, count):
            name = f"v{next(self.numbers)}"
            self.line(f"{kind} {name} = {_masked(masks[0], place, f'({kind})0')};")
            words = [f"{name}.s{n}" for n in range(count)] if count > 1 else [name]
            lanes += [f"{word} >> {shift}" for word in words for shift in shifts]
        return self.register(dtypes.unsigned(dtype.itemsize), lanes).view(dtype)

    def store(self, access: Access, value: Register) -> None:
        if count := _words_at_once(access):
            places, values = self._vectors(access, count), self._packed(value, count)
        else:
            places, values = self._elements(access), value.code
        for mask, place, text in zip(self._masks(access), places, values):
            self.line(f"if ({mask}) {place} = {text};" if mask else f"{place} = {text};")

    def _packed(self, value: Register, count: int) -> list[str]:
        """The lanes as vectors of so many words."""
        size = value.dtype.itemsize
        lanes = value.view(dtypes.unsigned(size)).code
        word = _word(value.dtype)
        each = word.itemsize // size
        parts = [f"({c_type(word)}){lane} << {n % each * size * 8}" for n, lane in enumerate(lanes)]
        words = [" | ".join(parts[at : at + each]) for at in range(0, len(parts), each)]
        vectors = (", ".join(words[at : at + count]) for at in range(0, len(words), count))
        return [f"({_vector_type(value.dtype, count)})({vector})" for vector in vectors]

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
        header = f"for ({kind} {name} = {start}; {name} < {count.code[0]}; {name} += {step})"
        with self._block(header):
            yield Register(self, (name,), count.dtype, 1)

    def tasks(self, count: Register) -> AbstractContextManager[Register]:
        if self.is_gpu:  # most groups have one task, and would first divide to count them
            self.line("#pragma unroll 1")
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
        function = "\n".join([*self.functions, *header, *self.entry, *self.lines, "}"])
        source = launched(function, threads, self.scratch)
        return Code(source, threads, self.scratch, is_divisible=True)

    # Groups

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


def _words_at_once(access: Access) -> int:
    """In each of the vectors that an access can be made of. Zero if it must go lane by lane."""
    size = access.dtype.itemsize
    nbytes = min(access.alignment, access.width * size, 16)
    is_divided = access.mask is not None and access.mask.width > 1
    is_contiguous = isinstance(access.step, int) and access.step == 1
    if is_divided or not is_contiguous or access.array.space is Space.PRIVATE:
        return 0
    return nbytes // _word(access.dtype).itemsize if size < nbytes else 0


def _word(dtype: DType) -> DType:
    """What vectors of these elements are made of."""
    return dtypes.unsigned(max(dtype.itemsize, 4))


def _vector_type(dtype: DType, words: int) -> str:
    return c_type(_word(dtype)) + (str(words) if words > 1 else "")


def _masked(mask: str | None, place: str, zero: str) -> str:
    return f"{mask} ? {place} : {zero}" if mask else place
