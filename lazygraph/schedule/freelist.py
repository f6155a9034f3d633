"""Best-fit allocation within a range of bytes, for the memory planner and for devices' slabs."""

from __future__ import annotations

from bisect import bisect_left, insort

from ..ir.integers import round_up

ALIGNMENT = 128


def padded(nbytes: int) -> int:
    return round_up(max(nbytes, 1), ALIGNMENT)


class FreeList:
    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._by_size: list[tuple[int, int]] = []
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._insert(0, size)

    def _insert(self, start: int, stop: int) -> None:
        insort(self._by_size, (stop - start, start))
        self._stop_of[start], self._start_of[stop] = stop, start

    def _remove(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop], self._by_size[bisect_left(self._by_size, (stop - start, start))]
        return stop

    def take(self, nbytes: int) -> int | None:
        """The offset of a free range of a `padded` size, if there is one."""
        at = bisect_left(self._by_size, (nbytes, 0))
        if at == len(self._by_size):
            return None
        start = self._by_size[at][1]
        stop = self._remove(start)
        if start + nbytes < stop:
            self._insert(start + nbytes, stop)
        self.used += nbytes
        return start

    def give(self, start: int, nbytes: int) -> None:
        self.used -= nbytes
        stop = start + nbytes
        if stop in self._stop_of:
            stop = self._remove(stop)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        self._insert(start, stop)
