"""The CPU's threads. They enter native code once, and never return to Python."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
from contextlib import suppress
from functools import cache

import numpy as np

from ..codegen.llvm.machine import Machine
from ..ir.integers import round_up
from .native import load_native
from .pool_code import FIELD_WORDS, FIELDS, pool_source
from .quotas import default_threads
from .table import TASKS

_MAX_THREADS = 1024
_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)  # which takes ints and bytes fastest
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")


class Pool:
    def __init__(self, threads: int) -> None:
        if not 1 <= threads <= _MAX_THREADS:
            raise ValueError(
                f"the number of threads must be from 1 to {_MAX_THREADS}, not {threads}"
            )
        machine = Machine.host()
        library = load_native(machine, pool_source(machine.triple), "run", "serve")
        self._run = _RUN(library["run"])
        state = np.zeros((len(FIELDS) + threads, FIELD_WORDS), np.int64)
        self._fields, self._address = dict(zip(FIELDS, state)), state.ctypes.data
        self._fields["threads"][0] = self._threads = threads
        self._scratch_bytes, self._core = -1, -1
        # The workers outlive the interpreter's shutdown, and so must their code and their state.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, state)))

        self._libc = ctypes.PyDLL(None)
        self._libc.pthread_mutex_init(self._fields["mutex"].ctypes, None)
        self._libc.pthread_cond_init(self._fields["condition"].ctypes, None)
        serve = ctypes.CFUNCTYPE(None, ctypes.c_int64)(library["serve"])
        self._workers = [
            threading.Thread(target=serve, args=(self._address,), name="lazygraph", daemon=True)
            for _ in range(threads - 1)
        ]
        for worker in self._workers:
            worker.start()

    def run(self, table: np.ndarray, rows: int, errors: np.ndarray | None, scratch: int) -> None:
        if scratch > self._scratch_bytes:
            self._grow_scratch(scratch)
        share = rows > 1 or table.item(TASKS) > 1
        if share and _HAS_AFFINITY and (core := self._libc.sched_getcpu()) != self._core:
            self._keep_workers_off(core)
        self._run(
            self._address,
            table.tobytes(),  # quicker than asking for its address
            rows,
            0 if errors is None else errors.ctypes.data,
            share,
        )

    def _grow_scratch(self, nbytes: int) -> None:
        self._fields["scratch_bytes"][0] = self._scratch_bytes = round_up(nbytes, mmap.PAGESIZE)
        self._scratch = np.zeros(self._scratch_bytes * self._threads + mmap.PAGESIZE, np.uint8)
        self._fields["scratch"][0] = round_up(self._scratch.ctypes.data, mmap.PAGESIZE)

    def _keep_workers_off(self, core: int) -> None:
        """Linux likes to wake a thread on the waker's core, and can leave it there for seconds."""
        self._core, allowed = core, os.sched_getaffinity(0)
        for worker in self._workers:
            with suppress(OSError):
                os.sched_setaffinity(worker.native_id or 0, allowed - {core} or allowed)


@cache
def pool(threads: int) -> Pool:
    return Pool(threads or default_threads())


os.register_at_fork(after_in_child=pool.cache_clear)
