"""The derivative of each operation on values, as the product of a cotangent and its Jacobian."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..ir import dtypes
from ..ir.scalar import Math
from ..ir.symbol import wrap
from ..ir.uop import Op, UOp
from ..tensor import Tensor
from ..tensor.creation import zeros
from ..tensor.cumulative import products_before
from ..tensor.elementwise import cos, exp, isfinite, log, sign, sin, where
from ..tensor.indexing import scatter_add
from ..tensor.linalg import matmul
from ..tensor.manipulation import along, flip
from ..tensor.tracing.standins import tensor_of


def _times(g: Tensor, slope: Tensor) -> Tensor:
    """`g * slope`, but zero wherever `g` is, even if the slope there is not finite."""
    return g * where((g != 0) | isfinite(slope), slope, 0)


def _share(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    """An operand's part of the gradient of a maximum or minimum. A tie halves it."""
    return where(wins, g, where(ties, g * 0.5, 0))


# For each operand, a function of the cotangent `g`, the result `y` and the operands.
MATH: dict[Math, list[Callable[..., Tensor]]] = {
    Math.NEG: [lambda g, y, x: -g],
    Math.ABS: [lambda g, y, x: g * sign(x)],
    Math.SQRT: [lambda g, y, x: _times(g, 0.5 / y)],
    Math.EXP: [lambda g, y, x: _times(g, y)],
    Math.EXP2: [lambda g, y, x: _times(g, y * math.log(2))],
    Math.EXPM1: [lambda g, y, x: _times(g, exp(x))],
    Math.LOG: [lambda g, y, x: _times(g, 1 / x)],
    Math.LOG1P: [lambda g, y, x: _times(g, 1 / (1 + x))],
    Math.LOG2: [lambda g, y, x: _times(g, (1 / math.log(2)) / x)],
    Math.LOG10: [lambda g, y, x: _times(g, (1 / math.log(10)) / x)],
    Math.SIN: [lambda g, y, x: g * cos(x)],
    Math.COS: [lambda g, y, x: -g * sin(x)],
    Math.TANH: [lambda g, y, x: g * (1 - y * y)],
    Math.ERF: [lambda g, y, x: g * (exp(-x * x) * (2 / math.sqrt(math.pi)))],
    Math.ADD: [lambda g, y, a, b: g, lambda g, y, a, b: g],
    Math.SUB: [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    Math.MUL: [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    Math.DIV: [lambda g, y, a, b: _times(g, 1 / b), lambda g, y, a, b: _times(g, -y / b)],
    Math.MOD: [lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)],
    Math.POW: [
        lambda g, y, a, b: _times(g, b * where((a == 0) & (b == 0), 1, a) ** (b - 1)),
        lambda g, y, a, b: _times(g, y * log(where(a == 0, 1, a))),
    ],
    Math.ATAN2: [
        lambda g, y, a, b: _times(g, b / (a * a + b * b)),
        lambda g, y, a, b: _times(g, -a / (a * a + b * b)),
    ],
    Math.MAX: [
        lambda g, y, a, b: _share(g, a > b, a == b),
        lambda g, y, a, b: _share(g, a < b, a == b),
    ],
    Math.MIN: [
        lambda g, y, a, b: _share(g, a < b, a == b),
        lambda g, y, a, b: _share(g, a > b, a == b),
    ],
    Math.WHERE: [
        lambda g, y, test, a, b: test,  # never asked for: bools have no gradient
        lambda g, y, test, a, b: where(test, g, 0),
        lambda g, y, test, a, b: where(test, 0, g),
    ],
    Math.FMA: [lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g],
    Math.CAST: [lambda g, y, x: g.astype(x.dtype)],
}


def _reduce(node: UOp, g: Tensor, at: int) -> Tensor:
    (op, axis), shape = node.arg, node.src[0].shape
    if op is Math.ADD:
        return g._with(g._view.broadcast(shape))
    x = tensor_of(node.src[0])
    if op is Math.MUL:
        after = flip(products_before(flip(x, axis), axis), axis)
        return g * (products_before(x, axis) * after)
    # The elements that equal the maximum or minimum share its gradient.
    chosen = (x == tensor_of(node)).astype(g.dtype)
    return chosen * (g / chosen.sum(axis, keepdims=True))


def _matmul(node: UOp, g: Tensor, at: int) -> Tensor:
    own, other = tensor_of(node.src[at]), tensor_of(node.src[1 - at])
    g = g.astype(own.dtype, copy=False)
    left, right = (g, other.mT) if at == 0 else (other.mT, g)
    # Stacks that share one matrix are summed over by the product itself.
    *steps, down, across = own._view.strides
    shared = [axis for axis, step in enumerate(steps) if step == 0]
    if shared and all(isinstance(size, int) for size in (*own.shape[:-2], left.shape[-1])):
        kept = [axis for axis, step in enumerate(steps) if step]
        sizes = [size if step else 1 for size, step in zip(own.shape, steps)]
        left = left.transpose(*kept, -2, *shared, -1).reshape(*sizes, own.shape[-2], -1)
        right = right.transpose(*kept, *shared, -2, -1).reshape(*sizes, -1, own.shape[-1])
    is_transposed = 0 < abs(down) < abs(across)  # then so is the result, to lie as the operand does
    return matmul(right.mT, left.mT).mT if is_transposed else matmul(left, right)


def _concat(node: UOp, g: Tensor, at: int) -> Tensor:
    start = sum(part.shape[node.arg] for part in node.src[:at])
    stop = start + node.src[at].shape[node.arg]
    return g[along(node.arg, slice(wrap(start), wrap(stop)))]


def _gather(node: UOp, g: Tensor, at: int) -> Tensor:
    table = zeros(node.src[0].shape, dtypes.accumulator(g.dtype), g.device)
    indices = tuple(map(tensor_of, node.src[1:]))
    return scatter_add(table, indices, g.astype(table.dtype, copy=False))


# Each takes a node, its cotangent and the number of a source. The result may be larger than a
# scalar source, and may be summed already along axes that a source is broadcast on.
DERIVATIVES: dict[Op, Callable[[UOp, Tensor, int], Tensor]] = {
    Op.REDUCE: _reduce,
    Op.MATMUL: _matmul,
    Op.CONCAT: _concat,
    Op.GATHER: _gather,
    Op.COPY: lambda node, g, at: g,
    Op.CONTIGUOUS: lambda node, g, at: g.contiguous(),
    Op.TRANSFER: lambda node, g, at: g.to_device(node.src[0].device),
}
