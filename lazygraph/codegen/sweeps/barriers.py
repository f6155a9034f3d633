"""Barriers between the threads of a task, placed where two sweeps meet in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

Touch = tuple[Any, bool]  # an array, and whether it is written


def _conflict(earlier: set[Touch], later: set[Touch]) -> bool:
    return any(
        (array, True) in earlier or (writes and (array, False) in earlier)
        for array, writes in later
    )


@dataclass
class _Block:
    opening: set[Touch] = field(default_factory=set)  # what it touches before its first barrier
    has_barrier: bool = False


class Barriers:
    def __init__(self, emit: Callable[[], None]) -> None:
        self._emit = emit
        self._pending: set[Touch] = set()  # since the last barrier
        self._blocks: list[_Block] = []

    def now(self) -> None:
        self._emit()
        self.met()

    def met(self) -> None:
        """The threads have all just met."""
        self._pending = set()
        for block in self._blocks[-1:]:
            block.has_barrier = True

    def before(self, reads: Iterable[Any] = (), writes: Iterable[Any] = ()) -> None:
        touches = {(array, False) for array in reads} | {(array, True) for array in writes}
        if _conflict(self._pending, touches):
            self.now()
        self._pending |= touches
        for block in self._blocks:
            if not block.has_barrier:
                block.opening |= touches

    @contextmanager
    def block(self, repeats: bool) -> Iterator[None]:
        """Around the body of a loop or a condition, either of which may not run at all."""
        entering = set(self._pending)
        self._blocks.append(_Block())
        yield
        if repeats and _conflict(self._pending, self._blocks[-1].opening):
            self.now()
        self._blocks.pop()
        self._pending |= entering
