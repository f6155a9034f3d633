"""Keep Ctrl-C and its like out of runs and their bookkeeping, and lose no KeyboardInterrupt."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at 5 µs a replay
import _thread
import sys
import threading
import time
from contextlib import ExitStack
from typing import Any

# Their handlers usually raise: for Ctrl-C, a time limit, or a request to stop.
_SIGNALS = _signal.SIGINT, _signal.SIGALRM, _signal.SIGTERM


class Uninterrupted:
    """Holds back `_SIGNALS` until the block ends."""

    __slots__ = ("_handlers", "_held")

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._held: dict[int, Any] = {}  # the frame that each came in
        if threading.get_ident() != threading.main_thread().ident:
            return
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)
        except BaseException:  # from one that was not held yet
            self.__exit__()
            raise

    def _hold(self, number: int, frame: Any) -> None:
        self._held[number] = frame

    def __exit__(self, *error: object) -> None:
        try:
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
        except BaseException:  # from one that was let go already
            self.__exit__()
            raise
        if self._held:
            with ExitStack() as due:  # which runs them all, whichever raise
                for number, frame in self._held.items():
                    due.callback(self._handlers[number], number, frame)


def _after_finalizer(unraisable: Any, otherwise: Any = sys.unraisablehook) -> None:
    """Python drops what `__del__` raises, and a tight loop spends a share of its time in ours."""
    error, module = unraisable.exc_value, getattr(unraisable.object, "__module__", "")
    is_ours = str(module).startswith("lazygraph.") and not sys.is_finalizing()
    if is_ours and isinstance(error, KeyboardInterrupt):
        # From this thread it would arrive inside this hook, and be dropped again.
        _thread.start_new_thread(_interrupt_soon, ())
    elif not (is_ours and _is_unfinished(error)):
        otherwise(unraisable)


def _is_unfinished(error: BaseException) -> bool:
    """Whether a finalizer met an empty slot, as it does if Ctrl-C came during `__init__`."""
    return isinstance(error, AttributeError) and error.name in getattr(error.obj, "__slots__", ())


def _interrupt_soon() -> None:
    time.sleep(0.001)
    _thread.interrupt_main()


sys.unraisablehook = _after_finalizer
