"""The CPU's threads. They enter native code once, and never return to Python."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from ..codegen.llvm.machine import Machine
from ..ir.integers import round_up
from .native import load_native
from .pool_code import FIELD_WORDS, FIELDS, pool_source
from .quotas import default_threads
from .status import Later, Status, Written
from .table import TASKS

_MAX_THREADS = 1024
_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)  # which takes ints and bytes fastest
_OF_STATE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")


class Unfinished(Later[list[int]]):
    """A run that its caller leaves to the workers. Whoever waits for it works too.

    A signal handler may raise after any call here, or come back in to read a tensor.
    """

    def __init__(self, finish: Callable[[], None], errors: np.ndarray, written: Written) -> None:
        self._finish, self._errors, self.written = finish, errors, written
        self._lock = threading.RLock()  # there is scratch for only one caller

    def begin(self, start: Callable[[], None], needs: Any) -> None:
        with self._lock:
            while _unfinished:
                finish()
            _unfinished[self] = needs  # not a call, so no handler runs before the next line
            start()

    @property
    def is_ready(self) -> bool:
        return self not in _unfinished

    def wait(self) -> None:
        with self._lock:
            if self in _unfinished:
                self._finish()
                _unfinished.pop(self, None)
                self.written = ()  # it may refer back to this

    def result(self) -> list[int]:
        self.wait()
        return self._errors.nonzero()[0].tolist()


# At most one, of any pool, since every run waits for the last. With it is all that it needs alive.
_unfinished: dict[Unfinished, Any] = {}


def finish(status: Status | None = None) -> None:
    """End the unfinished run. Given a buffer's status, only if the run writes that buffer."""
    for run in [*_unfinished]:
        if status is None or status in run.written:
            run.wait()


class Pool:
    def __init__(self, threads: int) -> None:
        if not 1 <= threads <= _MAX_THREADS:
            raise ValueError(
                f"the number of threads must be from 1 to {_MAX_THREADS}, not {threads}"
            )
        machine = Machine.host()
        library = load_native(machine, pool_source(machine.triple), "run", "finish", "serve")
        self._run, self._finish = _RUN(library["run"]), _OF_STATE(library["finish"])
        state = np.zeros((len(FIELDS) + threads, FIELD_WORDS), np.int64)
        self._fields, self._address = dict(zip(FIELDS, state)), state.ctypes.data
        self._fields["threads"][0] = self._threads = threads
        self._scratch_bytes, self._core = -1, -1
        # The workers outlive the interpreter's shutdown, and so must all that they use.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, state, _unfinished)))

        self._libc = ctypes.PyDLL(None)
        self._libc.pthread_mutex_init(self._fields["mutex"].ctypes, None)
        self._libc.pthread_cond_init(self._fields["condition"].ctypes, None)
        serve = _OF_STATE(library["serve"])
        self._workers = [
            threading.Thread(target=serve, args=(self._address,), name="lazygraph", daemon=True)
            for _ in range(threads - 1)
        ]
        for worker in self._workers:
            worker.start()

    def run(self, table: np.ndarray, rows: int, errors: np.ndarray | None, scratch: int) -> None:
        if _unfinished:
            finish()
        if scratch > self._scratch_bytes:
            self._grow_scratch(scratch)
        if rows > 1 or table.item(TASKS) > 1:
            self._keep_workers_away()
        self._run(
            self._address,
            table.tobytes(),  # quicker than asking for its address
            rows,
            0 if errors is None else errors.ctypes.data,
            False,
        )

    def start(
        self, table: np.ndarray, rows: int, scratch: int, written: Written, needs: Any
    ) -> Unfinished:
        """Return while the workers run a table. `needs` is kept alive until they are done."""
        if scratch > self._scratch_bytes:
            self._grow_scratch(scratch)
        self._keep_workers_away()
        # All is made ready first, since the workers idle from the end of one run to the next.
        words, errors = table.tobytes(), np.zeros(rows, np.int32)
        start = partial(self._run, self._address, words, rows, errors.ctypes.data, True)
        run = Unfinished(partial(self._finish, self._address), errors, written)
        run.begin(start, (needs, words, self._scratch))
        return run

    def _grow_scratch(self, nbytes: int) -> None:
        finish()
        self._fields["scratch_bytes"][0] = self._scratch_bytes = round_up(nbytes, mmap.PAGESIZE)
        self._scratch = np.zeros(self._scratch_bytes * self._threads + mmap.PAGESIZE, np.uint8)
        self._fields["scratch"][0] = round_up(self._scratch.ctypes.data, mmap.PAGESIZE)

    def _keep_workers_away(self) -> None:
        """Linux likes to wake a thread on the waker's core, and can leave it there for seconds."""
        if _HAS_AFFINITY and (core := self._libc.sched_getcpu()) != self._core:
            self._core, allowed = core, os.sched_getaffinity(0)
            for worker in self._workers:
                with suppress(OSError):
                    os.sched_setaffinity(worker.native_id or 0, allowed - {core} or allowed)


@cache
def pool(threads: int) -> Pool:
    return Pool(threads or default_threads())


os.register_at_fork(after_in_child=pool.cache_clear)
