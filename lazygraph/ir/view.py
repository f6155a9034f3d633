"""Strided views of a C-ordered buffer.

A dimension may be a run-time value. The buffer is then laid out for the dimension's greatest
value, so that strides are always constants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from .integers import Expr, Int, Variable, greatest

Shape = tuple[Int, ...]


def capacity(shape: Shape) -> int:
    """The number of elements that a buffer of this shape has room for."""
    return math.prod(map(greatest, shape))


def unravel(position: Int, shape: Shape) -> list[Int]:
    """The index of an element, from its position in a buffer of this shape."""
    return [*_unravel(position, shape)]


@lru_cache(maxsize=1024)  # the layers of a model ask the same questions
def _unravel(position: Int, shape: Shape) -> tuple[Int, ...]:
    index: list[Int] = []
    outermost = True
    for size, step in zip(shape, View.of(shape).strides):
        if greatest(size) <= 1:
            index.append(0)
        else:
            index.append(position // step if outermost else position // step % greatest(size))
            outermost = False
    return tuple(index)


def counters(shape: Shape) -> list[Int]:
    """An index that ranges over the shape: a variable for each dimension that needs one."""
    return [
        0 if size == 1 else Variable(f"i{axis}", 0, max(greatest(size) - 1, 0)).expr
        for axis, size in enumerate(shape)
    ]


class View(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]  # in elements
    offset: Int = 0

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(shape: Shape) -> View:
        """The whole of a buffer of this shape."""
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(0 if size == 1 else step)
            step *= max(greatest(size), 1)
        return View(shape, tuple(reversed(strides)))

    @staticmethod
    def strided(shape: Sequence[Int], strides: Sequence[int], offset: Int) -> View:
        """Dimensions of size 1 get stride 0, so that equal views compare equal."""
        steps = tuple(0 if size == 1 else step for size, step in zip(shape, strides))
        return View(tuple(shape), steps, offset)

    @property
    def is_broadcast(self) -> bool:
        return any(step == 0 and size != 1 for size, step in zip(self.shape, self.strides))

    def address(self, index: Sequence[Int]) -> Int:
        return sum((at * step for at, step in zip(index, self.strides)), self.offset)

    @lru_cache(maxsize=1024)  # noqa: B019  (a view is a small value)
    def locate(self, position: Int) -> Int:
        """Where the view's element number `position` lies in the buffer."""
        shape: list[int] = []
        strides: list[int] = []
        for size, step in zip(map(greatest, self.shape), self.strides):
            if shape and strides[-1] == size * step:
                shape[-1], strides[-1] = shape[-1] * size, step
            elif size != 1:
                shape.append(size)
                strides.append(step)
        merged = View(tuple(shape), tuple(strides), self.offset)
        return merged.address(unravel(position, merged.shape))

    def map(self, function: Callable[[Int], Int]) -> View:
        return View(tuple(map(function, self.shape)), self.strides, function(self.offset))

    def permute(self, order: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in order)
        return View(shape, tuple(self.strides[axis] for axis in order), self.offset)

    def broadcast(self, shape: Shape) -> View:
        return View(shape, (0,) * (len(shape) - len(self.shape)) + self.strides, self.offset)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in a shape of equal size, if strides can describe that."""
        if capacity(shape) == 0:
            return View.of(shape)
        runs: list[tuple[Int, int]] = []  # evenly spaced elements, innermost first
        for size, step in zip(reversed(self.shape), reversed(self.strides)):
            if runs and isinstance(runs[-1][0], int) and step == runs[-1][0] * runs[-1][1]:
                runs[-1] = (size * runs[-1][0], runs[-1][1])
            elif size != 1:
                runs.append((size, step))
        strides = []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs:
                return None
            count, step = runs[0]
            strides.append(step)
            if size == count:
                del runs[0]
            elif isinstance(size, Expr) or count % size != 0:
                return None
            else:
                runs[0] = (count // size, step * size)
        return View(shape, tuple(reversed(strides)), self.offset)
