"""Barriers between the threads of a task, placed where two sweeps meet in shared memory.

Each sweep says what it will touch. It gets a barrier first if that conflicts with anything touched
since the last one. A loop gets one more at its end if its next trip would conflict in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class Touch(NamedTuple):
    memory: Hashable  # a local array, or a parameter
    writes: bool


def _conflict(earlier: set[Touch], later: set[Touch]) -> bool:
    return any(
        Touch(memory, True) in earlier or (writes and Touch(memory, False) in earlier)
        for memory, writes in later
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
        if self._blocks:  # only the innermost, since it may not run
            self._blocks[-1].has_barrier = True

    def before(self, reads: Iterable[Hashable] = (), writes: Iterable[Hashable] = ()) -> None:
        touches = {Touch(memory, False) for memory in reads}
        touches |= {Touch(memory, True) for memory in writes}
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
