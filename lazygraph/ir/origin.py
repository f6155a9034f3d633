"""The line of the user's program that is running.

Every recorded operation pays for this, so the line's number is worked out only when it is shown.
"""

from __future__ import annotations

import os
import sys
import traceback
from types import CodeType
from typing import NamedTuple

Origin = tuple[CodeType, int]  # and the offset of an instruction in it; a record is slower to make

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MODELS = os.path.join(_PACKAGE, "llm")  # these are programs like any user's
_OURS = frozenset(
    os.path.join(folder, name)
    for folder, _, names in os.walk(_PACKAGE)
    if not folder.startswith(_MODELS) and not folder.endswith("__pycache__")
    for name in names
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def origin(depth: int = 1) -> Origin | None:
    """The innermost instruction outside the library, at least so many calls above this one."""
    try:
        frame = sys._getframe(depth)
        while frame.f_code.co_filename in _OURS:
            frame = frame.f_back  # type: ignore[assignment]
    except (ValueError, AttributeError):  # C code called the library, as `atexit` does
        return None
    return frame.f_code, frame.f_lasti


def caller() -> Line | None:
    """For an error: the innermost line that is neither ours nor NumPy's."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_filename not in _OURS and package != "numpy":
            return Line(frame.f_code.co_filename, number)
    return None


def line_of(place: Origin | None) -> Line | None:
    if place is None:
        return None
    code, offset = place
    number = next(line for start, stop, line in code.co_lines() if start <= offset < stop)
    return Line(code.co_filename, number or code.co_firstlineno)
