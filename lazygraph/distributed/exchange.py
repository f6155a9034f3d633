"""A collective as a kernel, which works on one buffer in place by calling MPI.

Each one also advances the counter `_turn`. So every schedule has them in program order, and
evaluating one evaluates all before it, even those whose results this rank has dropped.

Ranks compare what they are about to do before they do it, and exiting counts as a collective. So
ranks that disagree end the job with a message, where MPI would hang or give wrong data. They
also say whether an index out of range has spoilt their data, since that spoils everyone's result.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import struct
import time
import traceback
import zlib
from enum import IntEnum
from typing import Any, NamedTuple, cast

import numpy as np

import lazygraph as lg
from lazygraph import lang

from ..ir import dtypes, integers
from ..ir.symbol import wrap
from ..ir.view import View, capacity
from ..lang.builder import builder
from ..lang.program import Native
from ..runtime.faults import Message, Relay
from ..tensor.core.evaluate import evaluate
from ..tensor.core.storage import tracing
from ..tensor.tracing.recording import Rule
from ..tensor.tracing.untraced import untraced
from .job import MPI, abort, rank, size, world

_MAX_ELEMENTS = 2**31 - 1  # MPI counts in C ints
_SPIN, _LONGEST_NAP = 0.003, 0.001  # seconds, of a rank that waits for others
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


class _Arrival(NamedTuple):
    """What a rank tells the others when it comes to a collective."""

    turn: int
    request: _Request
    is_spoilt: bool


class _Result(NamedTuple):
    data: bytes
    fault: Message | None


_WORDS = len(_Request._fields)
_HEADER = struct.Struct(f"<{2 + _WORDS}q")  # of an `_Arrival`
_SOURCE = """
define void @body(i64 %task, i64 %function, ptr %turn, ptr %data, i64 %nbytes, {request}) {{
  %host = inttoptr i64 %function to ptr
  call void %host(ptr %turn, ptr %data, i64 %nbytes, {request})
  ret void
}}""".format(request=", ".join(f"i64 %{name}" for name in _Request._fields))

_done = np.zeros(1, np.int64)  # the memory of `_turn`: how many collectives have had their turn
with untraced():
    _turn = lg.asarray(_done, device="cpu", copy=False)
# A read on the host inside `grad` runs a copy of the graph, counter and all, perhaps on one rank
# only. These are the results of the collectives that have so run ahead of their turn.
_early: dict[int, _Result] = {}


def _meet(turn: int, request: _Request, fault: Message | None = None) -> Message | None:
    """Wait until every rank has come to this request. Gives the first of their faults."""
    own = _HEADER.pack(turn, *request, bool(fault))
    everyones = bytearray(len(own) * size())
    _wait_for(world.Iallgather(own, everyones))
    if everyones == own * size() and not fault:
        return None
    rows = _HEADER.iter_unpack(everyones)
    arrivals = [_Arrival(row[0], _Request(*row[1:-1]), row[-1]) for row in rows]
    _check_agreement(arrivals)
    source = next(number for number, arrival in enumerate(arrivals) if arrival.is_spoilt)
    text, error = world.bcast(fault and (str(fault), fault.error), source)
    return fault or Message.of(f"on rank {source}, {text}", error)


def _wait_for(arrival: Any) -> None:
    """MPI's own waiting would never sleep."""
    began = time.monotonic()
    while not arrival.Test():
        if (waited := time.monotonic() - began) > _SPIN:
            time.sleep(min(waited / 16, _LONGEST_NAP))


def _check_agreement(arrivals: list[_Arrival]) -> None:
    first = arrivals[0]
    for number, other in enumerate(arrivals):
        if (other.turn, other.request) != (first.turn, first.request):
            deed = str(other.request)
            if deed == str(first.request):
                deed += ", in another shape" if other.turn == first.turn else ", out of turn"
            abort(f"ranks disagree: rank 0 {first.request}, but rank {number} {deed}")


def _communicate(memory: Any, request: _Request) -> None:
    dtype, span = _DTYPES[request.dtype], request.span
    if request.kind == Kind.ALL_REDUCE:
        world.Allreduce(MPI.IN_PLACE, (memory, span, _SUMMED[dtype]))
    elif request.kind == Kind.BROADCAST:
        world.Bcast((memory, span, _MOVED[dtype.itemsize]), request.root)
    else:
        places = [span] * size(), [part * request.room for part in range(size())]
        world.Allgatherv(MPI.IN_PLACE, (memory, places, _MOVED[dtype.itemsize]))


def _take_turn(
    counter: Any, memory: Any, request: _Request, fault: Message | None
) -> Message | None:
    """Exchange the data in `memory`, and its fault, for the result and the result's fault."""
    turn, counter[0] = counter[0], counter[0] + 1
    if turn in _early:
        memory[:], fault = _early[turn] if turn >= _done[0] else _early.pop(turn)
        return fault
    fault = _meet(turn, request, fault)
    _communicate(memory, request)
    if turn >= _done[0]:
        _early[turn] = _Result(bytes(memory), fault)
    return fault


def _fail() -> None:
    """For an exception that Python would only print, and carry on."""
    abort(f"rank {rank()} failed in a collective:\n{traceback.format_exc()}")


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), *[ctypes.c_int64] * (2 + _WORDS))
def _host_call(counter: Any, address: int, nbytes: int, *words: int) -> None:
    """Runs in the middle of a table, on whichever of the pool's threads takes the task."""
    try:
        relay, memory = Relay.current, MPI.buffer.fromaddress(address, nbytes)
        relay.finish(_take_turn(counter, memory, _Request(*words), relay.outgoing()))
    except BaseException:
        _fail()


def exchange(kind: Kind, x: lg.Tensor, root: int = 0) -> lg.Tensor:
    """Overwrite and return `x`, a whole buffer on the CPU. To gather, axis 0 counts the ranks."""
    name, whole, record = kind.name.lower(), x._view.shape, tracing.recording
    if record and record.batches:
        raise lg.TraceError(f"{name}: vmap cannot map a collective; call it on the whole batch")
    if capacity(whole) > _MAX_ELEMENTS:
        raise ValueError(f"{name}: shape {x.shape} is past the limit of 2**31 - 1 elements")
    part = View.of(whole[1:] if kind is Kind.ALL_GATHER else whole)
    last = part.address([extent - 1 for extent in part.shape]) if capacity(whole) else -1
    request = _Request(
        kind,
        _DTYPES.index(x.dtype),
        zlib.crc32(repr(part.strides).encode()),
        wrap(integers.maximum(last + 1, 0)),
        capacity(part.shape),
        root,
    )

    def call(turn: Any, data: Any, request: _Request) -> None:
        function = ctypes.cast(_host_call, ctypes.c_void_p).value
        words = capacity(whole) * x.dtype.itemsize, *request
        lang.native(function, turn, data, *words, reads=[data], writes=[turn, data], llvm=_SOURCE)
        cast(Native, builder().native).is_collective = True

    call.__name__ = name
    lg.kernel(call)(_turn, x._with(View.of((capacity(whole),))), request)
    if record:
        # Without a rule, the next collective would seem to depend on this one's data.
        record.add(Rule(name, (_turn._value(),)))
        record.unrepeatable.add(x._value())
    return x


def _catch_up(kind: Kind) -> None:
    evaluate([_turn._storage.use().state])
    _meet(_done.item(), _Request(kind))
    # This raises the fault of a result that was never read. Before the meeting it would have kept
    # this rank away, while those that had read theirs waited.
    _turn.realize()


def barrier() -> None:
    """Run this rank's pending collectives, and wait until every rank has done so."""
    if tracing.trace or tracing.recording:
        raise lg.TraceError("barrier: it waits at once, so call it outside jit, grad and vmap")
    _catch_up(Kind.BARRIER)


@atexit.register
def _leave(process: int = os.getpid()) -> None:
    if os.getpid() == process and not MPI.Is_finalized() and size() > 1:
        try:
            _catch_up(Kind.EXIT)
        except BaseException:
            _fail()
