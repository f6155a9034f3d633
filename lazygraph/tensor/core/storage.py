"""The mutable cell behind a tensor, and how a write makes its next state."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...ir.integers import Int, Variable
from ...ir.uop import Op, UOp, next_serial
from .evaluate import evaluate, readers

if TYPE_CHECKING:
    from ..jit.watching import SwitchUse
    from ..tracing.recording import Recording


class Initial(NamedTuple):
    """A storage as a traced function found it."""

    state: UOp
    version: int


class Trace:
    """What `jit` learns while it runs a function."""

    def __init__(self) -> None:
        self.born: weakref.WeakSet[Storage] = weakref.WeakSet()  # made during the trace
        self.initial: dict[Storage, Initial] = {}  # each older storage that was used
        self.captured: dict[Storage, None] = {}  # those reached other than through an argument
        # What each replay must find of its run-time integers: margins that are not negative, each
        # with its message, and checks that do not raise.
        self.margins: dict[Int, str] = {}
        self.checks: list[Callable[[Mapping[Variable, int]], None]] = []
        self.switches: dict[tuple[int, str], SwitchUse] = {}  # by their owner's id, and name

    @property
    def inputs(self) -> set[UOp]:
        """The states whose data may be different at each replay."""
        return {found.state for found in self.initial.values()}

    def enter(self, storage: Storage) -> None:
        if storage not in self.initial:
            storage.claim()
            self.initial[storage] = Initial(storage.state, storage.version)


class _Tracing(threading.local):
    trace: Trace | None = None
    recording: Recording | None = None  # while `grad` or `vmap` runs

    @property
    def is_active(self) -> bool:
        """Whether a function's graph is wanted whole, so that none of it may be evaluated yet."""
        return self.trace is not None or self.recording is not None


class _Counter:
    count = 0


tracing = _Tracing()
captured_moves = _Counter()  # While this stands still, no captured storage has changed its buffer.
captured_uses = _Counter()  # And while this does, none has been met by anything but a replay.


class Storage:
    """Every view of a tensor shares this, and so sees the state that a write to any has made."""

    __slots__ = ("__weakref__", "is_captured", "serial", "state", "uses", "version")

    def __init__(self, state: UOp) -> None:
        state.holders += 1
        self.state = state
        self.version = 0  # counts writes
        self.uses = 0  # counts reads and writes
        self.serial = next_serial()
        self.is_captured = False
        if tracing.trace is not None:
            tracing.trace.born.add(self)

    def __del__(self) -> None:
        self.state.holders -= 1

    def use(self) -> Storage:
        """Every read and write starts here, so that `jit` sees it."""
        self.uses += 1
        if self.is_captured:
            captured_uses.count += 1
        trace = tracing.trace
        if trace is not None and self not in trace.born:
            trace.enter(self)
            trace.captured[self], self.is_captured = None, True
        return self

    def move_to(self, state: UOp) -> None:
        captured_moves.count += self.is_captured
        state.holders += 1
        self.state.holders -= 1
        self.state = state

    def own(self) -> UOp:
        """The state, made this storage's alone so that it can be written in place."""
        trace = tracing.trace
        # Data that a traced function uploads must be there, unchanged, for every replay.
        constant = trace is not None and self.state.op is Op.BUFFER and self in trace.born
        if self.state.holders > 1 or constant:
            self.move_to(self.state.derive(Op.COPY))
        self.state.unshare()
        return self.state

    def claim(self) -> None:
        """Evaluate, and leave nothing that still needs the data: a replay may then overwrite it."""
        evaluate([self.own()])
        evaluate(readers(self.state, set()))


class Argument:
    """Stands for a storage inside `jit`, to tell uses through an argument from any others."""

    __slots__ = ("__weakref__", "storage", "trace")

    def __init__(self, storage: Storage, trace: Trace) -> None:
        self.storage, self.trace = storage, weakref.ref(trace)

    def use(self) -> Storage:
        active = tracing.trace is not None and tracing.trace is self.trace()
        self.storage.uses += active
        return self.storage if active else self.storage.use()


AnyStorage = Storage | Argument


def apply_effect(
    storages: Sequence[Storage], make: Callable[[], UOp], is_write: bool = True
) -> None:
    """Record an effect on these storages. `make` builds it, once their states are their own."""
    for storage in storages:
        storage.own()
    effect = make()
    for storage in storages:
        storage.move_to(storage.state.derive(Op.AFTER, effect))
        storage.version += is_write
