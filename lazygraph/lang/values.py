"""The objects that a kernel's Python code computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NoReturn

from ..errors import KernelError
from ..ir import dtypes, integers
from ..ir.dtypes import DType
from ..ir.integers import Expr, Int
from ..ir.scalar import Math, Operators, signature
from ..ir.symbol import LIMIT, Symbol, unwrap, wrap
from ..ir.view import View
from . import instructions
from .axes import Axes, Axis, Computed, axes_of, union
from .builder import builder
from .instructions import Value

_INDEX_ARITHMETIC: dict[Math, Callable[..., Any]] = {
    Math.NEG: operator.neg,
    Math.ADD: operator.add,
    Math.SUB: operator.sub,
    Math.MUL: operator.mul,
    Math.MIN: integers.minimum,
    Math.MAX: integers.maximum,
    Math.FLOORDIV: operator.floordiv,
    Math.MOD: operator.mod,
    Math.XOR: integers.exclusive_or,
}


def _refusal(message: str) -> Any:
    """A method for what tensors can do and tiles cannot."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise KernelError(message)

    return refuse


class Tile(Operators):
    """A value inside a kernel. It has an element for each position along each of its axes."""

    __array_ufunc__ = None

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def value(self) -> Value:
        return self._value

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    def _apply(self, op: Math, *operands: Any) -> Any:
        return apply(op, *operands)

    def astype(self, dtype: Any) -> Tile:
        return Tile(as_value(self, dtypes.as_dtype(dtype)))

    def bitcast(self, dtype: Any) -> Tile:
        dtype, value = dtypes.as_dtype(dtype), self.value
        if dtype.itemsize != value.dtype.itemsize or dtypes.bool_ in (dtype, value.dtype):
            raise KernelError(f"bitcast: {value.dtype} and {dtype} are not numbers of one size")
        return emit(instructions.Apply(value.axes, dtype, Math.BITCAST, (value,)))

    def copy(self) -> Tile:
        """What a carry holds now, whatever it is set to later."""
        return Tile(self.value)

    def __repr__(self) -> str:
        extents = [axis.extent for axis in axes_in(self)]
        return f"{type(self).__name__}(traced, axes={extents}, dtype={self.dtype})"

    __bool__ = _refusal(
        "a tile has no value while tracing; use lang.where or lang.when for `if`, "
        "& or | for `and` or `or`, and lang.maximum or lang.minimum for `max` or `min`"
    )
    __float__ = _refusal("a tile has no value while tracing; use lang's functions, not math's")
    __index__ = _refusal(
        "a tile has no value while tracing, so it cannot be a Python int; loop with lang.range, "
        "and index only the kernel's tensor arguments"
    )
    __array__ = _refusal(
        "a tile works only with lang's functions, and indexes only the kernel's tensor arguments: "
        "lazygraph's tensors in a call, or NumPy's arrays in lang.interpret"
    )
    __getitem__ = __iter__ = _refusal(
        "a tile cannot be indexed or iterated: tiles broadcast by their axes, lang.sum reduces "
        "one, and lang.take picks from one"
    )
    __matmul__ = __rmatmul__ = _refusal("@ is not defined for tiles; use lang.dot")


class Index(Tile):
    """An integer tile that the compiler can reason about, and so load whole vectors with."""

    def __init__(self, index: Int, axes: Axes = ()) -> None:
        self.index = index
        self.axes = union([axes, axes_of(index)])  # `i // 8` keeps its axis even if it is always 0

    @property
    def value(self) -> Value:
        return builder().add(instructions.Position(self.axes, dtypes.int64, self.index))

    @property
    def dtype(self) -> DType:
        return dtypes.int64

    @property
    def start(self) -> Index:
        """Of an axis: its first position."""
        return Index(as_axis(self).start)


def _updating(op: Math) -> Any:
    return lambda self, other: self.set(apply(op, self, other))


class Carry(Tile):
    """A tile that keeps what it is set to, from one trip round a loop to the next."""

    def __init__(self, cell: instructions.Cell) -> None:
        self._cell = cell

    @property
    def value(self) -> Value:
        return builder().add(instructions.Current(self._cell.axes, self._cell.dtype, self._cell))

    @property
    def dtype(self) -> DType:
        return self._cell.dtype

    def set(self, new: Any) -> Carry:
        if dtypes.promote(kind_of(new), self.dtype) != self.dtype:
            raise KernelError(
                f"set: a carry of {self.dtype} cannot hold {dtypes.promote(kind_of(new))}; cast "
                "it, or start the carry from a value of that type, such as 0.0 in place of 0"
            )
        value = as_value(new, self.dtype)
        if not set(value.axes) <= set(self._cell.axes):
            raise KernelError(
                "set: the value has an axis that the carry was not created with; reduce it, or "
                "give the axis too: lang.carry(initial, axis)"
            )
        builder().add(instructions.Assign(self._cell.axes, self._cell, value))
        return self

    __iadd__, __isub__, __imul__ = map(_updating, (Math.ADD, Math.SUB, Math.MUL))
    __itruediv__, __ifloordiv__, __imod__ = map(_updating, (Math.DIV, Math.FLOORDIV, Math.MOD))
    __iand__, __ior__, __ixor__ = map(_updating, (Math.AND, Math.OR, Math.XOR))
    __ilshift__, __irshift__, __ipow__ = map(_updating, (Math.SHL, Math.SHR, Math.POW))


def emit(value: Value) -> Tile:
    return Tile(builder().add(value))


def kind_of(operand: Any) -> DType | type:
    if isinstance(operand, Index | Symbol | Expr):
        return int
    if isinstance(operand, Tile):
        return operand.dtype
    operand = dtypes.as_python(operand)
    for kind in (bool, int, float):
        if isinstance(operand, kind):
            return kind
    hint = ""
    if isinstance(operand, Reference):
        hint = "; index it to load a tile"
    elif hasattr(operand, "shape"):
        hint = "; give it to the kernel as a tensor argument, and index that"
    raise KernelError(f"expected a tile or a number, got {type(operand).__name__}{hint}")


def axes_in(operand: Any) -> Axes:
    if isinstance(operand, Index):
        return operand.axes
    if isinstance(operand, Carry):
        return operand._cell.axes
    return operand.value.axes if isinstance(operand, Tile) else ()


def as_value(operand: Any, dtype: DType | None = None) -> Value:
    kind = kind_of(operand)
    dtype = dtypes.promote(kind) if dtype is None else dtype
    if isinstance(operand, Symbol | Expr):
        operand = Index(unwrap(operand))
    if not isinstance(operand, Tile):
        return instructions.constant(dtypes.as_python(operand), dtype)
    value = operand.value
    if value.dtype == dtype:
        return value
    return builder().add(instructions.Apply(value.axes, dtype, Math.CAST, (value,)))


def as_index(operand: Any) -> Int:
    if isinstance(operand, Index):
        return operand.index
    kind = kind_of(operand)
    if kind is int:
        return unwrap(operand)
    if kind not in dtypes.INTEGERS:
        raise KernelError(f"an index must be an integer, got {dtypes.promote(kind)}")
    # Addresses are signed, so the largest uint64 must be checked as the negatives that they become.
    value = as_value(operand, dtypes.int64 if kind == dtypes.uint64 else operand.dtype)
    least, greatest = dtypes.limits(value.dtype)  # no tensor reaches LIMIT, so checks remain
    return Computed(value, max(least, -LIMIT), min(greatest, LIMIT) + 1).expr


def as_axis(operand: Any) -> Axis:
    if isinstance(operand, Index):
        for axis in operand.axes:
            if operand.index == axis.expr:
                return axis
    raise KernelError(
        f"expected an axis, the object that lang.tile, lang.tiles or lang.span gave, not {operand}"
    )


def holds(index: Int, axes: Axes = ()) -> Tile:
    """Whether `index >= 0`."""
    return emit(instructions.Holds(union([axes, axes_of(index)]), dtypes.bool_, index))


def _is_in_domain(op: Math, indices: list[Int]) -> bool:
    """Whether the integer algebra has this operation for all that the operands may be."""
    if op is Math.XOR:
        return min(map(integers.least, indices)) >= 0
    return op not in (Math.FLOORDIV, Math.MOD) or integers.least(indices[1]) >= 1


def apply(op: Math, *operands: Any) -> Tile:
    kinds = [kind_of(operand) for operand in operands]
    if all(kind is int for kind in kinds):
        indices = [as_index(operand) for operand in operands]
        axes = union(map(axes_in, operands))
        if op in (Math.LT, Math.LE):
            margin = indices[1] - indices[0] - (op is Math.LT)
            if integers.fits_int64(margin):
                return holds(margin, axes)
        if op in _INDEX_ARITHMETIC and _is_in_domain(op, indices):
            index = _INDEX_ARITHMETIC[op](*indices)
            if integers.fits_int64(index):
                return Index(index, axes)
    if any(isinstance(operand, Index | Symbol | Expr) for operand in operands):
        # A position adapts to floats, but must not wrap round in a narrow integer.
        narrow = any(kind in dtypes.INTEGERS - {dtypes.uint64} for kind in kinds)
        kinds = [dtypes.int64 if narrow and kind is int else kind for kind in kinds]
    inputs, result = signature(op, *kinds)
    values = tuple(as_value(operand, dtype) for operand, dtype in zip(operands, inputs))
    return emit(instructions.Apply(union(value.axes for value in values), result, op, values))


def load(
    parameter: instructions.Parameter,
    dtype: DType,
    address: Int,
    mask: Tile | None,
    axes: Axes = (),
) -> Tile:
    """Load with no check of the address. `axes` may add some that the address does not vary on."""
    condition = None if mask is None else as_value(mask, dtypes.bool_)
    axes = union([axes, axes_of(address), condition.axes if condition else ()])
    return emit(instructions.Load(axes, dtype, parameter, address, condition))


def store(
    parameter: instructions.Parameter,
    address: Int,
    value: Value,
    mask: Tile | None,
    axes: Axes = (),
) -> None:
    """Store with no check of the address."""
    condition = None if mask is None else as_value(mask, dtypes.bool_)
    axes = union([axes, axes_of(address)])
    if not set(union([value.axes, condition.axes if condition else ()])) <= set(axes):
        raise KernelError(
            "store: the value has an axis that the index lacks; reduce it first, or index both "
            "with the same axis, since each call of lang.tile or lang.span makes a new one"
        )
    builder().add(instructions.Store(axes, parameter, address, condition, value))


def check(condition: Tile, refusal: str | None = None) -> None:
    value = condition.value
    builder().add(instructions.Check(value.axes, value, refusal))


class Reference(Operators):
    """A tensor argument of a kernel. Indexing it loads a tile; assigning to it stores one."""

    def __init__(
        self, name: str, parameter: instructions.Parameter, view: View, dtype: DType
    ) -> None:
        self._name, self._parameter, self._view = name, parameter, view
        self.dtype = dtype
        self.shape = tuple(map(wrap, view.shape))
        self.ndim = len(view.shape)

    @property
    def size(self) -> Any:
        return wrap(integers.product(self._view.shape))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __repr__(self) -> str:
        return f"Reference({self._name}, shape={self.shape}, dtype={self.dtype})"

    def _apply(self, op: Math, *operands: Any) -> Any:
        return apply(op, *operands)  # which refuses, and says why

    def __bool__(self) -> bool:
        """So that `if bias:` asks whether one was given."""
        return True

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def _locate(self, key: tuple[Any, ...], mask: Tile | None) -> tuple[Int, Tile | None, Axes]:
        """The address, the mask narrowed to what is in range, and the axes. The rest must fail."""
        if len(key) != self.ndim or any(isinstance(at, slice) or at is None for at in key):
            raise KernelError(
                f"{self._name} has {self.ndim} dimensions and takes an integer or a tile for each; "
                "in place of a slice, use an axis from lang.span or lang.tile"
            )
        index = [as_index(at) for at in key]
        mask = None if mask is None else Tile(as_value(mask, dtypes.bool_))
        tests = []
        for axis, size in enumerate(self._view.shape):
            at = index[axis]
            if isinstance(at, int) and at < 0 and not isinstance(key[axis], Index):
                at = index[axis] = at + size
            if not integers.is_nonnegative(at):
                tests.append(holds(at))
            if not integers.is_nonnegative(size - 1 - at):
                tests.append(holds(size - 1 - at))
        if tests:
            inside = reduce(operator.and_, tests)
            check(inside if mask is None else inside | ~mask)
            mask = inside if mask is None else inside & mask
        return self._view.address(index), mask, union(map(axes_in, key))

    def load(self, *key: Any, mask: Tile | None = None, other: Any = None) -> Tile:
        """Like indexing, but reads nothing where `mask` is false, and gives `other` or zero."""
        loaded = load(self._parameter, self.dtype, *self._locate(key, mask))
        return loaded if mask is None or other is None else apply(Math.WHERE, mask, loaded, other)

    def store(self, *key: Any, value: Any, mask: Tile | None = None) -> None:
        """Like assignment, but writes nothing where `mask` is false."""
        address, mask, axes = self._locate(key, mask)
        store(self._parameter, address, as_value(value, self.dtype), mask, axes)

    def __iter__(self) -> NoReturn:
        """Without this Python would iterate by indexing, for ever."""
        raise KernelError(f"{self._name} cannot be iterated; loop with lang.range")

    def __getitem__(self, key: Any) -> Tile:
        return self.load(*key if isinstance(key, tuple) else (key,))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.store(*key if isinstance(key, tuple) else (key,), value=value)


def as_argument(name: str, value: Any, array: type, reference: Callable[[str, Any], Any]) -> Any:
    """What a kernel receives for a value: `reference` of each array, inside containers too."""
    if isinstance(value, array):
        return reference(name, value)
    if isinstance(value, dict):
        return {k: as_argument(f"{name}[{k!r}]", x, array, reference) for k, x in value.items()}
    if isinstance(value, tuple | list):
        items = [as_argument(f"{name}[{at}]", x, array, reference) for at, x in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return Index(value.expr) if isinstance(value, Symbol) else value
