"""Matrix products, and weights laid out for them."""

from __future__ import annotations

import math
from typing import Any

from ..codegen.passes.spread import FRAGMENT
from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.integers import ceil_div, greatest, round_up
from ..ir.quantization import BLOCK, Encoding, Format
from ..ir.uop import Op, UOp
from ..ir.view import Shape, View
from ..lang.target import ProductTile
from . import creation, elementwise, manipulation, reductions, shapes
from .core.evaluate import lock
from .custom import custom_gradient
from .tensor import Tensor

_DEEP, _PARTS = 8192, 16  # from this depth, a product with a small result is summed in parts
_SYMMETRIC = 256, 1024  # the rows and depth from which mirroring costs less than multiplying
_ROUNDS, _SHALLOWEST = 4, 128  # on a GPU: tasks for each multiprocessor, and the depth of a part
_ALIGNED = 8  # parts start at multiples of this, so that they are loaded in whole vectors
_PRECISIONS = {"bf16": dtypes.bfloat16, "f16": dtypes.float16, "f32": dtypes.float32}


def operand_type(name: str, precision: Any, given: DType) -> DType:
    """The type that a `precision=` argument asks products to be formed from."""
    if precision is None:
        return given
    known = {**_PRECISIONS, **{str(dtype): dtype for dtype in _PRECISIONS.values()}}
    if str(precision) not in known:
        raise ValueError(
            f"{name}: precision must be one of {', '.join(_PRECISIONS)}, got {precision!r}"
        )
    if given not in dtypes.FLOATS:
        raise TypeError(f"{name}: precision applies to floats, got {given}")
    return known[str(precision)]


def _quantized_format(matrix: Tensor) -> Format | None:
    """That of a weight, or of some picked from a stack, if its blocks run down its columns."""
    with lock:
        node = matrix._value()
    while node.op in (Op.VIEW, Op.GATHER):
        node = node.src[0]
    if node.op is not Op.DECODE or matrix.ndim < 2 or matrix._view.strides[-2] != 1:
        return None
    depth = matrix._view.shape[-2]
    return node.arg.format if isinstance(depth, int) and depth % BLOCK == 0 else None


@custom_gradient(lambda g, *_: g)
def _rounded(x: Tensor, format: Format) -> Tensor:
    shape = x._view.shape
    encoding = Encoding(format, tuple(map(greatest, shape)), panel=1)
    with lock:
        encoded = UOp.shared(
            Op.ENCODE, (x._value(),), encoding, (encoding.nbytes,), dtypes.uint8, x.device
        )
        return Tensor._computed(Op.DECODE, (encoded,), encoding, shape, x.dtype, x.device)


def _in_place_of_int8(b: Tensor, on_fragments: bool) -> DType:
    """The fastest type that is at least as accurate."""
    if b.dtype in dtypes.HALVES:
        return b.dtype
    return dtypes.bfloat16 if on_fragments else dtypes.float32


def _shape(left: Tensor, right: Tensor) -> Shape:
    return shapes.checked("matmul", (*left._view.shape[:-1], right._view.shape[-1]))


def _product(left: Tensor, right: Tensor) -> Tensor:
    shape, dtype = _shape(left, right), dtypes.accumulator(left.dtype)
    with lock:
        src = left._value(), right._value()
        return Tensor._computed(Op.MATMUL, src, None, shape, dtype, left.device)


def _is_narrowed_instead(left: Tensor, right: Tensor, whole: ProductTile) -> bool:
    """A GPU also gets more tasks from narrower tiles, which saves the kernel that adds up parts."""
    (rows, columns, depth), target = whole, left.device.target
    step = right._view.strides[-2] if rows == 1 else left._view.strides[-1] if columns == 1 else 1
    if step != 1:  # a vector goes down a whole band of the matrix, which is never narrowed
        return depth < 8 * _SHALLOWEST
    if min(rows, columns) > target.byte_rows and left.dtype not in dtypes.HALVES:
        return depth < 16 * _SHALLOWEST  # bound by arithmetic, at which narrow tiles are slow
    most_tasks = ceil_div(rows, FRAGMENT) * ceil_div(columns, FRAGMENT)
    return depth < _DEEP or most_tasks >= target.tiles.tasks


def _part_depth(left: Tensor, right: Tensor) -> int:
    """That of the parts to sum a product in, if its result alone makes too few tasks. Else 0."""
    depth, target = left._view.shape[-1], left.device.target
    if not isinstance(depth, int) or math.prod(map(greatest, left._view.shape[:-2])) > 1:
        return 0
    (rows, columns), tile = map(greatest, _shape(left, right)[-2:]), target.tiles.matmul
    if target.threads == 1:
        is_small = max(rows, columns) <= 2 * tile.columns and not right._packing
        return depth // _PARTS if is_small and depth >= _DEEP else 0
    if _is_narrowed_instead(left, right, ProductTile(rows, columns, depth)):
        return 0
    tasks = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    parts = max(_ROUNDS * target.tiles.tasks // max(tasks, 1), 1)
    least = round_up(max(ceil_div(depth, parts), _SHALLOWEST), _ALIGNED)
    part = next((n for n in range(least, 2 * least, _ALIGNED) if depth % n == 0), least)
    return part if 2 * part <= depth else 0


def _in_parts(left: Tensor, right: Tensor, part: int) -> Tensor:
    (*batch, rows, depth), columns = left.shape, right.shape[-1]
    count, whole = depth // part, depth - depth % part
    lefts = left[..., :whole].reshape(*batch, rows, count, part).swapaxes(-2, -3)
    parts = _product(lefts, right[..., :whole, :].reshape(*batch, count, part, columns))
    total = reductions.sum(parts, -3, parts.dtype)
    return total if whole == depth else total + _product(left[..., whole:], right[..., whole:, :])


def _is_symmetric(left: Tensor, right: Tensor) -> bool:
    """Whether this is a matrix times its own transpose, and large enough to gain by that."""
    sizes = zip(left._view.shape[-2:], _SYMMETRIC)
    is_large = all(isinstance(size, int) and size >= least for size, least in sizes)
    with lock:
        return is_large and left.device.target.threads == 1 and left._value() is right.mT._value()


def _symmetric(x: Tensor) -> Tensor:
    """`x @ x.mT`, from three of its quarters."""
    panel = x.device.target.panel
    half = round(x.shape[-2] / (2 * panel)) * panel
    top, bottom = x[..., :half, :], x[..., half:, :]
    corner = _product(top, bottom.mT)
    bands = [_product(top, top.mT), corner], [corner.mT, _product(bottom, bottom.mT)]
    return manipulation.concat([manipulation.concat(band, axis=-1) for band in bands], axis=-2)


def matmul(x1: Any, x2: Any, /, *, precision: Any = None) -> Tensor:
    """NumPy's matmul. With a `precision`, the operands are first rounded to that type.

    "int8" lets a quantised `x2` be multiplied as it is, by `x1` rounded to 8 bits in blocks.
    """
    device = elementwise.common_device("matmul", (x1, x2))
    a, b = (creation.asarray(x, device=device) for x in (x1, x2))
    if not a.ndim or not b.ndim or a._view.shape[-1] != b._view.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul: cannot multiply shapes {a.shape} and {b.shape}")
    dtype = dtypes.promote(a.dtype, b.dtype)
    target, weights = device.target, _quantized_format(b)
    rows = 1 if a.ndim == 1 else greatest(a._view.shape[-2])
    is_short, is_tall = rows <= target.byte_rows, rows > target.tiles.matmul_half[0]
    in_bytes = str(precision) == "int8" and target.byte_rows and (is_short or target.threads == 1)
    if str(precision) == "int8":
        precision = _in_place_of_int8(b, target.mma and not is_short)
    operand = operand_type("matmul", precision, dtype)
    left = (a[None] if a.ndim == 1 else a).astype(operand, copy=False)
    right = (b[:, None] if b.ndim == 1 else b).astype(operand, copy=False)
    if weights and in_bytes and 0 not in left._view.shape:
        left = _rounded(left, weights.inputs(with_sums=target.threads == 1))
    elif weights and target.mma and is_tall and b.ndim == 2 and operand in dtypes.HALVES:
        right = b.T.astype(operand).contiguous().T  # decoded once, and not for each block of rows
    batch = shapes.broadcast("matmul", left._view.shape[:-2], right._view.shape[:-2])
    left, right = (manipulation.broadcast_to(x, batch + x._view.shape[-2:]) for x in (left, right))
    if left._view.shape[-1] == 0:
        result = creation.zeros(_shape(left, right), dtype, device)
    elif not weights and (part := _part_depth(left, right)):
        result = _in_parts(left, right, part)
    elif _is_symmetric(left, right):
        result = _symmetric(left)
    else:
        result = _product(left, right)
    return result.astype(dtype, copy=False).squeeze([-2] * (a.ndim == 1) + [-1] * (b.ndim == 1))


def pack(weight: Tensor) -> Tensor:
    """An immutable copy of `weight[..., outputs, inputs]`, laid out for `x @ weight.mT`.

    It reads like any tensor. On a CPU its rows lie in panels as wide as `dot`'s register block, and
    bfloat16 lies in pairs along a row, as the processor multiplies it.
    """
    weight = creation.as_tensor(weight)
    if weight._packing is not None:
        return weight
    if weight.ndim < 2 or not all(isinstance(size, int) for size in weight.shape):
        raise ValueError(f"pack: expected matrices of fixed shape, got {weight.shape}")
    (*stack, rows, columns), dtype, device = weight.shape, weight.dtype, weight.device
    panel = device.target.panel
    pair = 2 if dtype == dtypes.bfloat16 and panel > 1 else 1
    height, width = round_up(rows, panel), round_up(columns, pair)
    if (height, width) != (rows, columns):
        padded = creation.zeros((*stack, height, width), dtype, device)
        padded[..., :rows, :columns] = weight
        weight = padded
    count = math.prod(stack) * height // panel
    panels = creation.empty((count, width // pair, panel, pair), dtype, device)
    word = dtypes.uint32 if pair > 1 else dtype  # a pair moves as one
    words = weight.ravel().view(word).reshape(count, panel, width // pair)
    panels.view(word)[..., 0] = words.mT
    view = View.strided((*stack, rows, columns), View.of(weight.shape).strides, 0)
    return Tensor._make(panels._storage, view, dtype, device, panels._view.permute((0, 2, 1, 3)))
