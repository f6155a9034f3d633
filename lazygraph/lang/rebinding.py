"""Catch `total = total + x` in a kernel's loop, which would else be silently wrong.

The body of a loop is traced once, so every trip would see the name's value from before the loop.
Tracing cannot see a Python number being read, so the loop's bytecode says which names are.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType

from ..errors import KernelError
from .values import Tile


@contextmanager
def refused(frame: FrameType) -> Iterator[None]:
    """Around the body of the `for` statement that a frame is at."""
    names = _read_then_assigned(frame.f_code, frame.f_lasti)
    before = {name: frame.f_locals.get(name) for name in names}
    yield
    for name, held in before.items():
        if isinstance(held, Tile | int | float) and frame.f_locals.get(name) is not held:
            raise KernelError(
                f"{name} is rebound in a lang loop, whose body is traced only once; "
                f"write {name} = lang.carry(...) before the loop and {name}.set(...) in it"
            )


@lru_cache(maxsize=1024)
def _read_then_assigned(code: CodeType, at: int) -> list[str]:
    """The local names that the loop whose head is at this offset reads before it assigns them."""
    steps = list(dis.get_instructions(code))
    head = [step for step in steps if step.offset <= at][-1]  # `at` may lie in its inline cache
    end = head.argval if head.opname == "FOR_ITER" else at
    first_use: dict[str, str] = {}
    assigned = set()
    for step in steps:
        if at < step.offset < end and ("_FAST" in step.opname or "_DEREF" in step.opname):
            # One instruction may do two things, as STORE_FAST_LOAD_FAST does.
            uses = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
            for use, name in zip(uses, step.argval if len(uses) > 1 else [step.argval]):
                first_use.setdefault(name, use)
                assigned.update([name] if use == "STORE" else [])
    return [name for name, use in first_use.items() if use == "LOAD" and name in assigned]
