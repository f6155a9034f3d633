"""Local arrays whose tiles are finished with.

A later tile takes one over whole, and so the barriers between the two are those of any one array.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...ir.integers import round_up
from ..emitter import ALIGNMENT, Array

_WASTE = 4


class Spare:
    def __init__(self) -> None:
        self.sizes: dict[Array, int] = {}  # in bytes, of every local array
        self.free: list[Array] = []

    def take(self, nbytes: int) -> Array | None:
        """The smallest that is large enough, unless most of it would go to waste."""
        fitting = (array for array in self.free if nbytes <= self.sizes[array] <= _WASTE * nbytes)
        array = min(fitting, key=self.sizes.__getitem__, default=None)
        self.free = [other for other in self.free if other is not array]
        return array

    def lacking(self, wanted: Iterable[int]) -> int:
        """The bytes that would be new, if arrays of these sizes were asked for."""
        before = self.free
        missing = sum(round_up(nbytes, ALIGNMENT) for nbytes in wanted if self.take(nbytes) is None)
        self.free = before
        return missing
