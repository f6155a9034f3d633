"""Weights as they lie in files. Nothing is read until a weight goes to its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import lazygraph as lg

from ..config import ModelError, reading

FORMATS = lg.QuantizedTensor.formats()


@dataclass(frozen=True)
class Stored:
    """`read` gives an array of floats or, with a quantised `format`, the bytes of each row."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    format: str | None = None

    @staticmethod
    def of(array: np.ndarray) -> Stored:
        return Stored(array.shape, lambda: array)

    def rows(self, index: slice | np.ndarray) -> Stored:
        """Of a matrix, of each matrix of a stack, or the elements of a vector."""
        return self.take(np.arange(self.height)[index], max(len(self.shape) - 2, 0))

    def take(self, index: np.ndarray, axis: int) -> Stored:
        """These positions along an axis. Quantised columns must come in whole blocks."""
        axis %= len(self.shape)
        shape = (*self.shape[:axis], len(index), *self.shape[axis + 1 :])
        if self.format and axis == len(shape) - 1:
            nbytes = FORMATS[self.format].nbytes
            index = runs(index[:: self.block] // self.block, nbytes)
        is_slice = len(index) and (np.diff(index) == 1).all()  # which copies nothing
        key = (*[slice(None)] * axis, slice(index[0], index[-1] + 1) if is_slice else index)
        return Stored(shape, lambda: self.read()[key], self.format)

    @property
    def block(self) -> int:
        """How many columns share their scales."""
        return FORMATS[self.format].elements if self.format else 1

    @property
    def height(self) -> int:
        return self.shape[-2:][0]

    def split(self, *bounds: int) -> list[Stored]:
        """The runs of rows between these bounds."""
        return [self.rows(slice(*run)) for run in pairwise([None, *bounds, None])]

    def reshaped(self, shape: tuple[int, ...]) -> Stored:
        return self if shape == self.shape else self.map(lambda array: array.reshape(shape), shape)

    def map(self, function: Callable[[np.ndarray], np.ndarray], shape: Any = None) -> Stored:
        """A function of the values, which keeps their shape unless another is given."""
        if self.format:
            raise ModelError(f"a weight of shape {self.shape} should be floats, not {self.format}")
        return Stored(shape or self.shape, lambda: function(self.read()))


Weights = dict[str, Stored]


def runs(numbers: np.ndarray, length: int) -> np.ndarray:
    """The positions within these runs, such as the channels of some heads."""
    return (numbers[:, None] * length + np.arange(length)).ravel()


def mapped(path: Path, offset: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A mapping of its own, so that its pages leave the process as soon as it is dropped."""
    with reading(path):  # given a Path, NumPy would resolve it again for every weight
        return np.asarray(np.memmap(str(path), dtype, "c", offset, shape))


def stack(parts: Sequence[Stored]) -> Stored:
    if len({(part.shape, part.format) for part in parts}) != 1:
        raise ModelError("the experts of a layer differ in shape")

    def read() -> np.ndarray:
        return np.stack([part.read() for part in parts])

    return Stored((len(parts), *parts[0].shape), read, parts[0].format)
