"""Catch an assignment where a kernel needs a carry, which would else be silently wrong.

A body is traced once. So after `total = total + x` in a loop every trip would see the value from
before the loop, and `v = 2` under a condition would hold whether or not the condition did. Tracing
cannot see a Python number being read, so the bytecode says which names are.
"""

from __future__ import annotations

import dis
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..errors import KernelError
from .values import Tile

_NO_NEXT = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE")


class Uses(NamedTuple):
    """Of the local names, in a stretch of code."""

    read: frozenset[str]  # before they are assigned there, if they are
    assigned: frozenset[str]


def _following(code: CodeType, start: int) -> list[dis.Instruction]:
    """The instructions that may run after the one at an offset, and so not the other branch's."""
    steps = list(dis.get_instructions(code))
    if start < 0:
        return steps
    place = {step.offset: number for number, step in enumerate(steps)}
    reached, pending = set(), [max(place[offset] for offset in place if offset <= start)]
    while pending:
        if (number := pending.pop()) not in reached:
            reached.add(number)
            step = steps[number]
            pending += [place[step.argval]] if step.opcode in dis.hasjrel else []
            pending += [] if step.opname.startswith(_NO_NEXT) else [number + 1]
    return [steps[number] for number in sorted(reached)]


@lru_cache(maxsize=1024)
def uses(code: CodeType, start: int = -1, stop: float = math.inf) -> Uses:
    first_use: dict[str, str] = {}
    assigned = set()
    for step in _following(code, start):
        if start < step.offset < stop and ("_FAST" in step.opname or "_DEREF" in step.opname):
            # One instruction may do two things, as STORE_FAST_LOAD_FAST does.
            verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
            for verb, name in zip(verbs, step.argval if len(verbs) > 1 else [step.argval]):
                if "CLEAR" not in step.opname:  # with which a comprehension only sets a name aside
                    first_use.setdefault(name, verb)
                assigned.update([name] if verb == "STORE" else [])
    read = frozenset(name for name, verb in first_use.items() if verb == "LOAD")
    return Uses(read, frozenset(assigned))


@lru_cache(maxsize=1024)
def _end_of_loop(code: CodeType, at: int) -> int:
    """Of the `for` statement whose head is at this offset, or whose head's inline cache is."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    head = [step for step in steps if step.offset <= at][-1]
    if head.opname != "FOR_ITER":
        return at
    if steps[steps.index(head) + 1].opname == "UNPACK_SEQUENCE":
        raise KernelError(
            "enumerate and zip would take one step for all the trips of a lang loop, whose body is "
            "traced only once; compute with the loop's own counter"
        )
    return head.argval


def _held(places: Iterable[tuple[str, Any]], depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Each tile and number among some named values, in their lists and dicts too."""
    for name, value in places:
        if isinstance(value, Tile | int | float):
            yield name, value
        elif depth and isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _held(((f"{name}[{key!r}]", item) for key, item in items), depth - 1)


def _refuse(before: dict[str, Any], frame: FrameType, names: Iterable[str], block: str) -> None:
    for name, now in _held(_values(frame, names)):
        if before.get(name, now) is not now:
            raise KernelError(
                f"{name} is rebound in a lang {block}, whose body is traced only once; "
                f"write {name} = lang.carry(...) before the {block} and {name}.set(...) in it"
            )


def _values(frame: FrameType, names: Iterable[str]) -> list[tuple[str, Any]]:
    local = frame.f_locals
    return [(name, local.get(name)) for name in sorted(names)]


@contextmanager
def in_loop(frame: FrameType) -> Iterator[None]:
    """Around the body of the `for` statement that a frame is at. The next trip reads its names."""
    code, at = frame.f_code, frame.f_lasti
    names = uses(code, at, _end_of_loop(code, at)).read
    before = dict(_held(_values(frame, names)))
    yield
    _refuse(before, frame, names, "loop")


@contextmanager
def in_condition(frame: FrameType) -> Iterator[None]:
    """Around the body of the `with` statement that a frame is at. What follows reads its names."""
    before = dict(_held(frame.f_locals.items()))
    yield
    _refuse(before, frame, uses(frame.f_code, frame.f_lasti).read, "condition")
