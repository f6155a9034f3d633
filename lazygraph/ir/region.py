"""The bytes of a buffer that an access may touch, over the whole range of every variable."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .integers import Int, least, terms
from .view import View, capacity, counters

# Deciding overlap is NP-complete. Past this many candidate solutions we assume that there is one.
_EFFORT = 10_000
_ORIGIN = 1 << 56  # any address will do, if no region can reach down to zero from it


class Region(NamedTuple):
    """Every `start + sum(k * step)` with `0 <= k < count`, for each `(step, count)` in `runs`."""

    start: int
    runs: tuple[tuple[int, int], ...]

    @staticmethod
    def whole(nbytes: int) -> Region:
        return Region(0, ((1, nbytes),))

    @staticmethod
    def at(address: Int, itemsize: int) -> Region:
        """The elements that `address` can name, taking its atoms to vary independently."""
        spans = [(abs(s) * itemsize, a.greatest - a.least + 1) for a, s in terms(address).items()]
        runs = [(1, itemsize)]
        for step, count in sorted(spans):
            inner_step, inner_count = runs[-1]
            if step % inner_step == 0 and step <= inner_step * inner_count:
                runs[-1] = (inner_step, inner_count + step // inner_step * (count - 1))
            elif count > 1:
                runs.append((step, count))
        return Region(least(address) * itemsize, tuple(runs))

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(view: View, itemsize: int) -> Region:
        if capacity(view.shape) == 0:
            return Region.whole(0)
        return Region.at(view.address(counters(view.shape)), itemsize)

    @property
    def stop(self) -> int:
        last = self.start
        for step, count in self.runs:
            last += step * (count - 1)
        return last + 1

    @property
    def nbytes(self) -> int:
        return min(capacity(tuple(count for _, count in self.runs)), self.stop - self.start)

    def shifted(self, by: int) -> Region:
        return Region(self.start + by, self.runs)

    def within(self, limit: Region) -> Region:
        """A region that holds all that this one has in common with the limit, and little else."""
        start, stop = max(self.start, limit.start), min(self.stop, limit.stop)
        for candidate in (self, limit):
            if (start, stop) == (candidate.start, candidate.stop):
                return candidate
        return Region(start, ((1, max(stop - start, 0)),))

    def covers(self, other: Region) -> bool:
        """True only if it does; it may also be False for a gapped region that does."""
        inside = self.start <= other.start and other.stop <= self.stop
        return self == other or (inside and len(self.runs) == 1)

    def overlaps(self, other: Region) -> bool:
        if max(self.start, other.start) >= min(self.stop, other.stop):
            return False
        if len(self.runs) == len(other.runs) == 1:
            return True
        return np.may_share_memory(np.asarray(self), np.asarray(other), _EFFORT)  # type: ignore

    @property
    def __array_interface__(self) -> dict[str, object]:
        """Pose as an array, never read, so that NumPy's solver can compare two regions."""
        steps, counts = zip(*self.runs)
        address = (_ORIGIN + self.start, True)
        return {"data": address, "shape": counts, "strides": steps, "typestr": "|u1", "version": 3}
