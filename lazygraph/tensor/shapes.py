"""Checking the shapes and axes that users give."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..ir import integers
from ..ir.integers import Int
from ..ir.symbol import LIMIT, is_traced, unwrap
from ..ir.view import Shape, capacity
from .storage import tracing

MAX_RANK = 32


def require(margin: Int, message: str) -> None:
    """Raise IndexError unless `margin >= 0`: now, and under `jit` before every replay."""
    if integers.least(margin) < 0:
        if integers.evaluate(margin) < 0:
            raise IndexError(message)
        if tracing.trace is not None and is_traced(margin):
            tracing.trace.margins[margin] = message


def as_shape(name: str, shape: Any) -> Shape:
    sizes = tuple(map(unwrap, shape if isinstance(shape, tuple | list) else [shape]))
    if any(integers.evaluate(size) < 0 for size in sizes):
        raise ValueError(f"{name}: a size cannot be negative, got {sizes}")
    for size in sizes:
        require(size, f"{name}: the size {size} is negative")
    return checked(name, sizes)


def checked(name: str, shape: Shape) -> Shape:
    if len(shape) > MAX_RANK or capacity(shape) > LIMIT:
        raise ValueError(
            f"{name}: shape {shape} is past the limit of {MAX_RANK} dimensions and 2**48 elements"
        )
    return shape


def as_axis(name: str, axis: Any, rank: int) -> int:
    axis = operator.index(axis)
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(axis, rank, name)
    return axis % rank


def as_axes(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """None means all of them."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(
        as_axis(name, axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])
    )
    if len(set(found)) < len(found):
        raise ValueError(f"{name}: an axis is repeated in {axes}")
    return found


def broadcast(name: str, *shapes: Shape) -> Shape:
    if all(shape == shapes[0] or not shape for shape in shapes):
        return shapes[0]
    result: list[Int] = [1] * max(map(len, shapes))
    for shape in shapes:
        for at, size in enumerate(shape, len(result) - len(shape)):
            if result[at] == 1:
                result[at] = size
            elif size not in (1, result[at]):
                raise ValueError(
                    f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast"
                )
    return checked(name, tuple(result))
