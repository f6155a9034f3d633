"""Sums of products over named axes. Each pair of operands becomes one matrix product."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from ..ir import integers
from ..ir.integers import Int
from ..ir.view import View, capacity
from . import creation, elementwise, linalg, manipulation, reductions, shapes
from .tensor import Tensor

Labels = list[Hashable]  # a letter for each axis, or for one of an ellipsis its negative position

_MAX_OPERANDS = 64  # as in NumPy; choosing the order of many more products would take minutes
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    tensor: Tensor
    labels: Labels


def _labels(term: str, rank: int) -> Labels:
    """`rank` is how many axes an ellipsis should bring the term up to."""
    if not (parts := _TERM.fullmatch(term)):
        raise ValueError(f"einsum: {term!r} must be letters, with at most one '...'")
    before, ellipsis, after = parts.groups()
    return [*before, *(range(len(before + after) - rank, 0) if ellipsis else ()), *after]


def einsum(subscripts: str, /, *operands: Any, precision: Any = None) -> Tensor:
    """NumPy's einsum. The result is always new. `precision` is as for matmul."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum: expected subscripts in a string, got {type(subscripts).__name__}")
    shapes.few("einsum", len(operands), "operands", _MAX_OPERANDS)
    tensors = manipulation.on_one_device("einsum", operands)
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(tensors):
        raise ValueError(f"einsum: {subscripts!r} takes {len(terms)} operands, got {len(tensors)}")
    given = [_Operand(x, _labels(term, x.ndim)) for term, x in zip(terms, tensors)]
    for term, (x, labels) in zip(terms, given):
        if len(labels) != x.ndim:
            raise ValueError(f"einsum: {term!r} does not fit an operand of shape {x.shape}")
    counts = Counter(label for operand in given for label in operand.labels)
    unnamed = {label for label in counts if isinstance(label, int)}
    if not arrow:
        single = (label for label, count in counts.items() if count == 1 and isinstance(label, str))
        result = "..." + "".join(sorted(single))
    output = _labels(result, len(result.replace("...", "")) + len(unnamed))
    if len(set(output)) < len(output) or not unnamed <= set(output) <= counts.keys():
        raise ValueError(
            f"einsum: the result of {subscripts!r} must name only the operands' axes, each once, "
            "and have '...' if they do"
        )
    return _contract("einsum", given, output, precision)


def _contract(name: str, given: list[_Operand], output: Labels, precision: Any = None) -> Tensor:
    sizes: dict[Hashable, Int] = {}
    for x, labels in given:
        for label, size in zip(labels, x._view.shape):
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
            if size not in (1, sizes[label]):
                raise ValueError(f"{name}: axis {label} has sizes {sizes[label]} and {size}")
    dtype = elementwise.result_type(*(x for x, _ in given))
    pending = [_Operand(x.astype(dtype, copy=False), labels) for x, labels in given]
    pending = [_diagonal(name, operand) for operand in pending]

    def remaining(*taken: int) -> Labels:
        """The labels of these operands that something else still needs."""
        needed = set(output).union(*(x.labels for at, x in enumerate(pending) if at not in taken))
        return list(dict.fromkeys(c for at in taken for c in pending[at].labels if c in needed))

    for at, operand in enumerate(pending):
        pending[at] = _summed(operand, remaining(at))
    while len(pending) > 1:  # multiply the pair whose product is the smallest
        pairs = combinations(range(len(pending)), 2)
        a, b = min(pairs, key=lambda pair: capacity(tuple(sizes[c] for c in remaining(*pair))))
        pending[a] = _product(pending[a], pending[b], remaining(a, b), sizes, precision)
        del pending[b]
    return _grouped(pending[0], [[label] for label in output], sizes)


def _diagonal(name: str, operand: _Operand) -> _Operand:
    """A view with one axis for each label, and none of size 1, so that nothing need broadcast."""
    x, axes = operand.tensor, dict[Hashable, tuple[Int, int]]()
    for label, size, step in zip(operand.labels, *x._view[:2]):
        first, so_far = axes.get(label, (size, 0))
        if first != size:
            raise ValueError(f"{name}: the diagonal {label} has sizes {first} and {size}")
        axes[label] = size, so_far + step
    labels = [label for label in axes if axes[label][0] != 1]
    view = View.strided([axes[c][0] for c in labels], [axes[c][1] for c in labels], x._view.offset)
    return _Operand(x._with(view), labels)


def _summed(operand: _Operand, kept: Labels) -> _Operand:
    x, labels = operand
    axes = [at for at, label in enumerate(labels) if label not in kept]
    return _Operand(reductions.sum(x, axes, x.dtype), kept) if axes else operand


def _grouped(operand: _Operand, groups: Sequence[Labels], sizes: dict[Hashable, Int]) -> Tensor:
    """A copy with an axis for each group of labels."""
    x, labels = operand
    order = [labels.index(label) for group in groups for label in group if label in labels]
    shape = [integers.product(sizes[label] for label in group) for group in groups]
    return manipulation.reshape(manipulation.permute_dims(x, order), shape, copy=True)


def _product(
    a: _Operand, b: _Operand, kept: Labels, sizes: dict[Hashable, Int], precision: Any
) -> _Operand:
    shared = [label for label in a.labels if label in b.labels]
    batch, depth = [c for c in shared if c in kept], [c for c in shared if c not in kept]
    rows, columns = ([c for c in x.labels if c not in shared] for x in (a, b))
    outer = [[label] for label in batch]
    left = _grouped(a, [*outer, rows, depth], sizes)
    right = _grouped(b, [*outer, depth, columns], sizes)
    product = linalg.matmul(left, right, precision=precision) if depth else left * right
    labels = batch + rows + columns
    return _Operand(manipulation.reshape(product, [sizes[c] for c in labels], copy=True), labels)


def _same_sizes(name: str, a: Tensor, b: Tensor, pairs: Iterable[tuple[int, int]]) -> None:
    if any(a._view.shape[i] != b._view.shape[j] for i, j in pairs):
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} differ along a summed axis")


def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> Tensor:
    a, b = manipulation.on_one_device("tensordot", (x1, x2))
    if not isinstance(axes, Sequence):
        shapes.require(operator.index(axes), "tensordot: axes cannot be negative", ValueError)
        axes = range(-axes, 0), range(axes)
    first, second = (shapes.as_axes("tensordot", at, x.ndim) for at, x in zip(axes, (a, b)))
    if len(first) != len(second):
        raise ValueError(f"tensordot: the two lists of axes differ in length: {axes}")
    _same_sizes("tensordot", a, b, zip(first, second))
    left: Labels = list(range(a.ndim))
    right: Labels = [
        first[second.index(at)] if at in second else a.ndim + at for at in range(b.ndim)
    ]
    output = [label for label in left + right if label not in first]
    return _contract("tensordot", [_Operand(a, left), _Operand(b, right)], output)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    a, b = (
        manipulation.moveaxis(x, shapes.as_axis("vecdot", axis, x.ndim), -1)
        for x in manipulation.on_one_device("vecdot", (x1, x2))
    )
    _same_sizes("vecdot", a, b, [(-1, -1)])
    given = [_Operand(x, list(range(-x.ndim, 0))) for x in (a, b)]
    return _contract("vecdot", given, list(range(-max(a.ndim, b.ndim), -1)))


def outer(x1: Any, x2: Any, /) -> Tensor:
    a, b = map(manipulation.flatten, manipulation.on_one_device("outer", (x1, x2)))
    return a[:, None] * b


def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A view, with the diagonal as its last axis."""
    x = creation.as_tensor(x)
    x = manipulation.moveaxis(x, shapes.as_axes("diagonal", (axis1, axis2), x.ndim), (-2, -1))
    corner = x[..., max(-offset, 0) :, max(offset, 0) :]  # whose main diagonal is the one wanted
    (*sizes, rows, columns), (*steps, down, across), start = corner._view
    length = integers.minimum(rows, columns)
    return x._with(View.strided([*sizes, length], [*steps, down + across], start))
