"""Where an OpenCL kernel says that an index was out of range.

Each run that can fail gets a word for each of its rows, which no later run touches. So the words
can stay on the device until the host has a use for them: a copy after every run would hold up the
next for longer than a short kernel takes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from .staging import Staging
from .status import Later

_LEAST_WORDS = 1 << 16


@dataclass
class _Batch:
    """The words of some consecutive runs, which go to the host together."""

    start: int
    stop: int
    copy: Later[np.ndarray] | None = None


class ErrorWords:
    def __init__(self, queue: Any, staging: Staging, most_rows: int) -> None:
        self._queue, self._staging, self._size = queue, staging, max(most_rows, _LEAST_WORDS)
        self.memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4 * self._size)
        self._batch = _Batch(self._size, self._size)  # so that the first run clears them

    def make_room(self, rows: int) -> int:
        """Gives the first word of the next run."""
        if self._batch.stop + rows > self._size:
            self.send()
            cl.enqueue_fill_buffer(self._queue, self.memory, np.int32(0), 0, 4 * self._size)
            self._batch = _Batch(0, 0)
        return self._batch.stop

    def take(self, rows: int) -> Later[list[int]]:
        """Once that run is queued. Gives its rows that fail."""
        first = self._batch.stop
        if self._batch.copy:
            self._batch = _Batch(first, first)
        self._batch.stop += rows
        return _FailedRows(self, self._batch, first - self._batch.start, rows)

    def send(self) -> None:
        """Start to copy the words of every run so far."""
        batch = self._batch
        if batch.stop > batch.start and not batch.copy:
            place = self.memory, 4 * batch.start, 4 * (batch.stop - batch.start)
            batch.copy = self._staging.read(self._queue, *place, np.copy)


@dataclass
class _FailedRows(Later[list[int]]):
    words: ErrorWords
    batch: _Batch
    first: int  # of the batch's words
    rows: int

    @property
    def is_ready(self) -> bool:
        return self.batch.copy is not None and self.batch.copy.is_ready

    def result(self) -> list[int]:
        if not self.batch.copy:
            self.words.send()
        assert self.batch.copy
        words = self.batch.copy.result().view(np.int32)
        return words[self.first : self.first + self.rows].nonzero()[0].tolist()
