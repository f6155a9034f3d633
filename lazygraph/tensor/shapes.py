"""Checking the shapes, axes and counts that users give."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from ..ir import integers
from ..ir.integers import Int
from ..ir.symbol import LIMIT, is_traced, unwrap
from ..ir.view import Shape, capacity
from .core.storage import tracing

MAX_RANK = 32
MAX_PARTS = 1 << 20  # tensors or steps that one call handles in Python, one at a time


def require(margin: Int, message: str, error: type[Exception] = IndexError) -> None:
    """Raise unless `margin >= 0`: now, and under `jit` an IndexError before every replay."""
    if integers.least(margin) < 0:
        if integers.evaluate(margin) < 0:
            raise error(message)
        if tracing.trace is not None and is_traced(margin):
            tracing.trace.margins[margin] = message


def few(name: str, count: int, what: str, limit: int = MAX_PARTS) -> int:
    """A count that Python is about to loop over, where a huge one would hang and not fail."""
    if operator.index(count) > limit:
        raise ValueError(f"{name}: {count} {what} are past the limit of {limit}")
    return count


def listed(name: str, items: Iterable[Any], what: str) -> list[Any]:
    """A range or a lazy tensor can hold any number of items at no cost, and a list cannot."""
    few(name, operator.length_hint(items), what)
    found = list(islice(items, MAX_PARTS + 1))
    few(name, len(found), f"or more {what}")
    return found


def as_sizes(name: str, shape: Any) -> Shape:
    """A size or a sequence of them, of any sign."""
    try:
        if isinstance(shape, tuple | list):
            return tuple(map(unwrap, shape))
        return tuple(map(unwrap, listed(name, shape, "sizes") if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"{name}: a shape must be made of integers, got {shape!r}") from None


def as_shape(name: str, shape: Any) -> Shape:
    sizes = checked(name, as_sizes(name, shape))
    for size in sizes:
        require(size, f"{name}: a size cannot be negative, got {sizes}", ValueError)
    return sizes


def checked(name: str, shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise ValueError(f"{name}: {len(shape)} dimensions are past the limit of {MAX_RANK}")
    # An empty tensor has strides too, and a reduction over its empty axis has elements.
    if (capacity(shape) or math.prod(max(integers.greatest(size), 1) for size in shape)) > LIMIT:
        raise ValueError(f"{name}: shape {shape} is past the limit of 2**48 elements")
    return shape


def as_axis(name: str, axis: Any, rank: int) -> int:
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name}: an axis must be an integer, got {axis!r}") from None
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(axis, rank, name)
    return axis % rank


def as_axes(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """None means all of them."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(name, axis, rank) for axis in (axes if np.iterable(axes) else [axes]))
    if len(set(found)) < len(found):
        raise ValueError(f"{name}: an axis is repeated in {axes}")
    return found


def broadcast(name: str, *shapes: Shape) -> Shape:
    if all(shape == shapes[0] or not shape for shape in shapes):
        return shapes[0] if shapes else ()
    result: list[Int] = [1] * max(map(len, shapes))
    for shape in shapes:
        for at, size in enumerate(shape, len(result) - len(shape)):
            if result[at] == 1:
                result[at] = size
            elif size not in (1, result[at]):
                given = " and ".join(map(str, shapes))
                raise ValueError(f"{name}: shapes {given} do not broadcast")
    return checked(name, tuple(result))
