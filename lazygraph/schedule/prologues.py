"""Let large kernels each recompute a small one that they wait for, such as a norm before products.

Needs: steps. Leaves: fewer of them. A wait for every worker costs more than the small kernel does.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict

from ..lang.program import Dot, Once, walk
from ..lang.prologue import with_prologue
from .steps import Step, Steps, accesses_of

_MAX_RESULT = 8 << 10  # bytes, since each worker keeps its own
_MAX_MOVED = 32 << 10
_MIN_MOVED = 16 << 10  # by a kernel that takes a prologue, besides the prologue's result


def _moved(step: Step) -> int:
    return sum(access.region.nbytes for access in step.accesses)


def inline_prologues(made: Steps) -> None:
    readers: dict[int, dict[int, None]] = defaultdict(dict)
    writers: dict[int, list[int]] = defaultdict(list)
    for number, step in enumerate(made.steps):
        for slot, _ in step.pointers:
            readers[slot][number] = None
        for access in step.accesses:
            writers[access.slot] += [number] * access.writes
    awaited = {earlier for step in made.steps for earlier in step.after}

    remaining = []
    for number, step in enumerate(made.steps):
        result = step.pointers[0][0]
        users = [made.steps[other] for other in readers[result] if other != number]
        last = next(reversed(readers[result]))
        undisturbed = all(
            bisect_right(writers[slot], number) == bisect_right(writers[slot], last)
            for slot, _ in step.pointers
        )
        if (
            users
            and undisturbed
            and number not in awaited
            and _is_small(step, made)
            and all(_can_take(user, result, made) for user in users)
        ):
            for user in users:
                _join(user, step, made)
        else:
            remaining.append(number)
    made.keep(remaining)


def _is_plain(step: Step) -> bool:
    """A fused graph kernel with no prologue yet."""
    return (
        step.program is not None
        and not step.is_custom
        and not isinstance(step.program.body[0], Once)
    )


def _is_small(step: Step, made: Steps) -> bool:
    result = made.slots[step.pointers[0][0]]
    return (
        _is_plain(step)
        and not (step.after or (step.program and step.program.can_fail))
        and step.node in made.slot_of  # a whole value, and not a write to part of one
        and result.is_temporary
        and result.nbytes <= _MAX_RESULT
        and _moved(step) <= _MAX_MOVED
    )


def _can_take(step: Step, slot: int, made: Steps) -> bool:
    if step.program is None or not _is_plain(step):
        return False
    # A group's `dot` needs local memory itself, and copies to it from global memory only.
    stages = made.slots[slot].device.target.threads > 1 and any(
        isinstance(instruction, Dot) for instruction, _ in walk(step.program.body)
    )
    whole = [pointer for pointer in step.pointers if pointer[0] == slot] == [(slot, 0)]
    return whole and not stages and _moved(step) - made.slots[slot].nbytes >= _MIN_MOVED


def _join(step: Step, prologue: Step, made: Steps) -> None:
    passed = prologue.pointers[0]
    parameter, nbytes = step.pointers.index(passed), made.slots[passed[0]].nbytes
    step.program, places = with_prologue(step.program, parameter, prologue.program, nbytes)
    step.pointers = [p for p in step.pointers + prologue.pointers if p != passed]
    step.scalars = [(step.scalars + prologue.scalars)[place] for place in places]
    step.states = step.states - {prologue.node} | prologue.states
    step.accesses = accesses_of(step, made)
