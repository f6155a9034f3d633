"""Choose how each `dot` is computed, and say where its operands must be put first.

Needs: a tile program. Leaves: a copy in which every `Dot` has become a `Product`, or a plain sum.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from ...ir import dtypes, integers
from ...ir.dtypes import DType
from ...ir.integers import divisor
from ...ir.scalar import Math
from ...lang.axes import Axes, Axis, at_start, is_contiguous, union, volume
from ...lang.instructions import Apply, ByteDot, Dot, Instruction, Load, Reduce, Store, Value
from ...lang.program import Program
from ...lang.rewrite import Rewriter
from ...lang.target import Target

_MOST_REGROUPED = 64 * 128  # elements of a result that passes through local memory to be stored
FEW_ROWS = 8  # up to here, transposing the other operand costs more than the product does
_SHALLOW = 64  # below this depth, adding up the lanes of each sum costs as much as the sum
_DEEP = 256  # from this depth on, transposing a product's result costs little


class Method(Enum):
    BLOCKED = auto()  # multiply-adds, on the block of the result that a thread holds in registers
    PAIRED = auto()  # the same for a lone thread, with two bfloat16 in each word
    MMA = auto()  # matrix fragments spread over a warp
    WARPGROUP = auto()  # the same for four warps, whose instruction reads local memory itself


@dataclass(eq=False)
class Product(Dot):
    method: Method


@dataclass(eq=False)
class Stage(Value):
    """An operand of a product, or a result on its way out, held in its own axes' order."""

    operand: Value
    depth: Axis


def choose_products(program: Program, target: Target) -> Program:
    chooser = _Chooser(target)
    body = chooser.block(program.body)
    return replace(program, body=body, grid=[chooser.copy(counter) for counter in program.grid])


def plain_load(value: Value) -> Load | None:
    """The load that a value is, or is a cast of."""
    if isinstance(value, Apply) and value.op is Math.CAST:
        value = value.operands[0]
    return value if isinstance(value, Load) else None


def _runs_along(value: Value, axis: Axis) -> bool:
    load = plain_load(value)
    return load is not None and integers.stride(load.address, axis) == 1


class _Chooser(Rewriter):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.tall: set[frozenset[Axis]] = set()  # the axes of warpgroups' products
        self.stages: dict[tuple[Value, Axes, Axis], Value] = {}  # so that products share them

    def rewrite(self, instruction: Instruction) -> Instruction:
        if isinstance(instruction, Store) and self._writes_fragments(instruction):
            value = instruction.value
            instruction.value = Stage(value.axes, value.dtype, value, value.axes[-1])
            self.bodies[-1].append(instruction.value)
        if not isinstance(instruction, Dot):
            return super().rewrite(instruction)
        if isinstance(instruction, ByteDot):
            return super().rewrite(self._for_bytes(instruction))
        choose = self._for_one_thread if self.target.threads == 1 else self._for_a_group
        return super().rewrite(choose(instruction))

    def _writes_fragments(self, store: Store) -> bool:
        """Halves that would reach memory in scraps, and so had better pass through local memory."""
        axes, value = frozenset(store.axes), store.value
        is_small = value.dtype in dtypes.HALVES and volume(value.axes) <= _MOST_REGROUPED
        return is_small and axes == frozenset(value.axes) and axes in self.tall

    def _beside(self, anchor: Value, new: Value) -> Value:
        """Put a value right after the one it derives from, which hoists it out of loops."""
        body = next(body for body in self.bodies if anchor in body)
        body.insert(body.index(anchor) + 1, new)
        return new

    def _cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype == dtype:
            return value
        return self._beside(value, Apply(value.axes, dtype, Math.CAST, (value,)))

    def _stage(self, value: Value, minor: Axis, depth: Axis) -> Value:
        """A copy of the value with the `minor` axis innermost."""
        order: Axes = (*(axis for axis in value.axes if axis is not minor), minor)
        if (value, order, depth) not in self.stages:
            stage = Stage(order, value.dtype, value, depth)
            self.stages[value, order, depth] = self._beside(value, stage)
        return self.stages[value, order, depth]

    def _stage_as_it_lies(self, value: Value, depth: Axis) -> Value:
        minor = next((axis for axis in value.axes if _runs_along(value, axis)), value.axes[-1])
        return self._stage(value, minor, depth)

    def _for_a_group(self, dot: Dot) -> Value:
        mma = self.target.mma and dot.left.dtype in dtypes.HALVES
        left, right = (
            self._stage_as_it_lies(value if mma else self._cast(value, dot.dtype), dot.depth)
            for value in (dot.left, dot.right)
        )
        method = Method.MMA if mma else Method.BLOCKED
        rows, columns = dot.axes
        if mma and self.target.warpgroups and 32 < rows.extent <= 128 and columns.extent <= 256:
            method = Method.WARPGROUP
            self.tall.add(frozenset(dot.axes))
        return Product(dot.axes, dot.dtype, left, right, dot.initial, dot.depth, method)

    def _for_one_thread(self, dot: Dot) -> Value:
        """It needs vectors along the right operand's columns, and only scalars of the left."""
        (rows, columns), left, right, depth = dot.axes, dot.left, dot.right, dot.depth
        if _runs_along(right, depth):
            if rows.extent <= (FEW_ROWS if depth.extent >= _SHALLOW else FEW_ROWS // 2):
                return self._as_sum(dot)
            # One of them must be transposed: a far smaller one, or one that the loop leaves alone.
            is_small = 4 * rows.extent <= columns.extent and depth.extent >= _DEEP
            if is_small or (left not in self.bodies[-1] and right in self.bodies[-1]):
                rows, columns, left, right = columns, rows, right, left

        method = Method.BLOCKED
        pairs = Axis(depth.start // 2, depth.stop // 2, max(depth.extent // 2, 1))
        left_words, right_words = (_as_pairs(value, depth, pairs) for value in (left, right))
        if left_words and right_words:
            method, depth = Method.PAIRED, pairs
            left, right = self._beside(left, left_words), self._beside(right, right_words)
        else:
            left, right = self._cast(left, dot.dtype), self._cast(right, dot.dtype)

        if not isinstance(left, Load):
            left = self._stage_as_it_lies(left, depth)
        if not self._streams(right, rows, columns):
            if not (isinstance(right, Load) or _runs_along(right, columns)):
                right = self._stage_as_it_lies(right, depth)  # so that whole words are transposed
            right = self._stage(right, columns, depth)
        return Product((rows, columns), dot.dtype, left, right, dot.initial, depth, method)

    def _for_bytes(self, dot: ByteDot) -> ByteDot:
        """Weights are unpacked once, if several blocks of rows will use them."""
        rows, columns = dot.axes

        def unpacked(value: Value) -> Value:
            if plain_load(value) or rows.extent <= self.target.byte_rows:
                return value
            return self._stage(value, columns, dot.depth)

        right, scale = unpacked(dot.right), unpacked(dot.right_scale)
        minimum = dot.minimum and unpacked(dot.minimum)
        return replace(dot, right=right, right_scale=scale, minimum=minimum)

    def _streams(self, value: Value, rows: Axis, columns: Axis) -> bool:
        """Whether the right operand is best read where it lies: it is a panel, or is read once."""
        load = plain_load(value)
        if load is None or not is_contiguous(load.address, columns, columns.extent):
            return False
        packed = self.target.panel in integers.terms(at_start(load.address)).values()
        return packed or rows.extent <= self.target.block.rows

    def _as_sum(self, dot: Dot) -> Value:
        factors = tuple(self._cast(value, dot.dtype) for value in (dot.left, dot.right))
        product = Apply(union([dot.axes, [dot.depth]]), dot.dtype, Math.MUL, factors)
        total = Reduce(dot.axes, dot.dtype, Math.ADD, product, (dot.depth,))
        self.bodies[-1] += [product, total]
        return Apply(dot.axes, dot.dtype, Math.ADD, (total, dot.initial))


def _as_pairs(value: Value, depth: Axis, pairs: Axis) -> Load | None:
    """A load of bfloat16 as a load of words, if neighbours along `depth` share a word."""
    if not isinstance(value, Load) or value.dtype != dtypes.bfloat16 or value.mask is not None:
        return None
    even, odd = (
        integers.substitute(value.address, {depth: pairs.expr * 2 + half}.get) for half in (0, 1)
    )
    multiples = (even, depth.start, depth.stop, depth.extent)
    if odd - even != 1 or any(divisor(n) % 2 for n in multiples) or value.parameter.alignment < 4:
        return None
    axes = tuple(pairs if axis is depth else axis for axis in value.axes)
    return Load(axes, dtypes.uint32, value.parameter, even // 2, None)
