"""A collective as a kernel, which works on one buffer in place by calling MPI.

Each one also writes the tensor `_turn`. So every schedule has them in program order, and evaluating
one evaluates all before it, even those whose results this rank has dropped.

Ranks compare what they are about to do before they do it, and exiting counts as a collective. So
ranks that disagree end the job with a message, where MPI would hang or give wrong data.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import time
import traceback
import zlib
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

import lazygraph as lg
from lazygraph import lang

from ..ir import dtypes
from ..ir.symbol import wrap
from ..ir.view import View, capacity
from ..tensor.storage import tracing
from ..tensor.untraced import untraced
from .job import MPI, abort, rank, size, world

_MAX_ELEMENTS = 2**31 - 1  # MPI counts in C ints
_PATIENCE = 0.05  # seconds that a rank waits for the others before it sleeps between looks
_DTYPES = sorted(dtypes.ALL, key=str)
_SUMMED = {
    lg.int64: MPI.INT64_T,
    lg.uint64: MPI.UINT64_T,
    lg.float32: MPI.FLOAT,
    lg.float64: MPI.DOUBLE,
}
_MOVED = {1: MPI.UINT8_T, 2: MPI.UINT16_T, 4: MPI.UINT32_T, 8: MPI.UINT64_T}


class Kind(IntEnum):
    ALL_REDUCE = 0
    ALL_GATHER = 1
    BROADCAST = 2
    BARRIER = 3
    EXIT = 4


class _Request(NamedTuple):
    """What every rank must ask for alike."""

    kind: int
    dtype: int = 0  # in `_DTYPES`
    layout: int = 0  # a checksum of the shape
    span: int = 0  # elements, from the first of a rank's part to its last
    room: int = 0  # elements between parts, which is more if a size is a run-time value
    root: int = 0

    def __str__(self) -> str:
        kind = Kind(self.kind)
        if kind in (Kind.BARRIER, Kind.EXIT):
            return "has exited" if kind is Kind.EXIT else "calls barrier"
        source = f" from rank {self.root}" * (kind is Kind.BROADCAST)
        return f"calls {kind.name.lower()} on {self.span} of {_DTYPES[self.dtype]}{source}"


_WORDS = len(_Request._fields)
_SOURCE = """
define void @body(i64 %task, ptr %turn, i64 %function, ptr %data, {request}) {{
  %host = inttoptr i64 %function to ptr
  call void %host(ptr %data, {request})
  ret void
}}""".format(request=", ".join(f"i64 %{name}" for name in _Request._fields))

with untraced():
    _turn = lg.asarray([0], device="cpu")


def _meet(request: _Request) -> None:
    """Wait until every rank has come to this request. MPI's own waiting need not yield the core."""
    own = np.array(request).tobytes()
    everyones = bytearray(len(own) * size())
    arrival, began = world.Iallgather(own, everyones), time.monotonic()
    while not arrival.Test():
        if time.monotonic() - began < _PATIENCE:
            os.sched_yield()
        else:
            time.sleep(0.001)
    if everyones != own * size():
        asked = [_Request(*row) for row in np.frombuffer(everyones, int).reshape(-1, _WORDS)]
        other = next(at for at, theirs in enumerate(asked) if theirs != asked[0])
        detail = ", in another shape" * (str(asked[0]) == str(asked[other]))
        abort(f"ranks disagree: rank 0 {asked[0]}, but rank {other} {asked[other]}{detail}")


def _communicate(address: int, request: _Request) -> None:
    dtype, count, room = _DTYPES[request.dtype], request.span, request.room
    parts = size() if request.kind == Kind.ALL_GATHER else 1
    memory = MPI.buffer.fromaddress(address, parts * room * dtype.itemsize)
    if request.kind == Kind.ALL_REDUCE:
        world.Allreduce(MPI.IN_PLACE, (memory, count, _SUMMED[dtype]))
    elif request.kind == Kind.BROADCAST:
        world.Bcast((memory, count, _MOVED[dtype.itemsize]), request.root)
    else:
        places = [count] * parts, [part * room for part in range(parts)]
        world.Allgatherv(MPI.IN_PLACE, (memory, places, _MOVED[dtype.itemsize]))


def _or_abort(action: Callable[[], Any]) -> None:
    """For where Python would only print an exception and carry on."""
    try:
        action()
    except BaseException:
        abort(f"rank {rank()} failed in a collective:\n{traceback.format_exc()}")


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + _WORDS))
def _host_call(address: int, *words: int) -> None:
    """Runs in the middle of a table, on whichever of the pool's threads takes the task."""

    def action() -> None:
        _meet(request := _Request(*words))
        _communicate(address, request)

    _or_abort(action)


def exchange(kind: Kind, x: lg.Tensor, root: int = 0) -> lg.Tensor:
    """The result of a collective on a copy of `x`. To gather, its first axis counts the ranks."""
    name, whole = kind.name.lower(), x._view.shape
    if capacity(whole) > _MAX_ELEMENTS:
        raise ValueError(f"{name}: shape {x.shape} is past the limit of 2**31 - 1 elements")
    if capacity(whole) == 0:
        return x.copy()
    part = View.of(whole[1:] if kind is Kind.ALL_GATHER else whole)
    request = _Request(
        kind,
        _DTYPES.index(x.dtype),
        zlib.crc32(repr(part.strides).encode()),
        wrap(part.address([extent - 1 for extent in part.shape]) + 1),
        capacity(part.shape),
        root,
    )

    def call(turn: Any, data: Any, request: _Request) -> None:
        function = ctypes.cast(_host_call, ctypes.c_void_p).value
        lang.native(turn, function, data, *request, reads=[data], writes=[turn, data], llvm=_SOURCE)

    call.__name__ = name
    result = x.copy() if x.device is _turn.device else x.to_device("cpu")
    lg.kernel(call)(_turn, result._with(View.of((capacity(whole),))), request)
    return result.to_device(x.device)


def _catch_up(kind: Kind) -> None:
    _turn.realize()
    _meet(_Request(kind))


def barrier() -> None:
    """Run this rank's pending collectives, and wait until every rank has done so."""
    if tracing.trace is not None:
        raise lg.TraceError("barrier: a replay would not wait; call it outside jit")
    _catch_up(Kind.BARRIER)


@atexit.register
def _leave(process: int = os.getpid()) -> None:
    if os.getpid() == process and not MPI.Is_finalized() and size() > 1:
        _or_abort(lambda: _catch_up(Kind.EXIT))
