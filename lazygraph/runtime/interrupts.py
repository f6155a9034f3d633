"""Ctrl-C gives one KeyboardInterrupt, and never in the middle of a run or of its bookkeeping."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at 5 µs a replay
import _thread
import sys
import threading
import time
from typing import Any


class Uninterrupted:
    """Holds back Ctrl-C until the block ends."""

    __slots__ = ("_handler", "_held")

    def __enter__(self) -> None:
        self._held: tuple[Any, ...] = ()
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler) and threading.get_ident() == threading.main_thread().ident:
            _signal.signal(_signal.SIGINT, self._hold)
        else:
            self._handler = None

    def _hold(self, *arguments: Any) -> None:
        self._held = arguments

    def __exit__(self, *error: object) -> None:
        if self._handler:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held:
                self._handler(*self._held)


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
