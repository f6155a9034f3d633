"""Choose the accesses that a lone thread asks for early, since a processor would not foresee them.

Needs: a tile program and its sweeps. A group of threads has other groups to hide its waits.
"""

from __future__ import annotations

from ...ir import integers
from ...lang.axes import Axis, Counter, at_start, axes_of, values_in, volume
from ...lang.instructions import Dot, Instruction, Load, Loop, Reduce, Scratch, Store
from ...lang.program import Program
from .placement import Sweep

LINE = 64  # bytes
DISTANCE = 2048  # bytes ahead, in a stream
TRIPS = 4  # ahead, in a loop
_CACHED = 12 << 20  # bytes of a result; a larger one is gone from the caches before it is read
_LONG = 8192  # bytes of a tile that is fetched as a stream
_ROWS = 256 << 10  # bytes of a task's, which are fetched while the task before it runs
_SMALL = 2048  # bytes of a tile that is fetched whole


def foreseeable(body: list[Instruction]) -> list[Load | Store]:
    """The accesses to memory whose addresses are known before any value is."""
    return [
        access
        for access in body
        if isinstance(access, Load | Store)
        and not isinstance(access.parameter, Scratch)
        and not any(any(values_in(index)) for index in access.indices())
    ]


def after_product(dot: Dot, epilogue: list[Instruction]) -> list[Load | Store]:
    """Those that have a short piece of each of a product's rows."""
    whole = (a for a in foreseeable(epilogue) if set(axes_of(a.address)) == set(dot.axes))
    return list(whole) if dot.axes[0].extent > 1 else []


def each_trip(loop: Loop) -> list[Load | Store]:
    """The small ones that leap from one trip to the next."""

    def leaps(access: Load | Store) -> bool:
        nbytes = volume(axes_of(access.address)) * access.dtype.itemsize
        return nbytes <= _SMALL and abs(_leap(access, loop.counter)) >= max(2 * nbytes, LINE)

    return list(filter(leaps, foreseeable(loop.body)))


def _leap(access: Load | Store, counter: Counter) -> int:
    """The bytes by which an access moves when the counter steps, or zero if that varies."""
    return (integers.stride(at_start(access.address), counter) or 0) * access.dtype.itemsize


def fastest_counter(program: Program) -> Counter | None:
    """The one that tells a task from the next, which the same worker usually runs."""
    return next((counter for counter in reversed(program.grid) if counter.stop != 1), None)


def streams(
    program: Program, sweeps: dict[Instruction, Sweep]
) -> dict[Instruction, dict[Load, int]]:
    """The loads of large tiles that each sweep asks for early, with how many bytes ahead.

    A sweep with several needs no help to keep the memory busy, and products see to their own. But
    a task's last pass over rows that it has cached leaves the memory idle, so that one fetches the
    next task's.
    """
    large = {root: _large_loads(root, sweep) for root, sweep in sweeps.items()}
    found = {root: dict(loads) if len(loads) == 1 else {} for root, loads in large.items()}
    if (counter := fastest_counter(program)) is None:
        return found
    for parameter in program.parameters:
        passes = [(r, load) for r in large for load in large[r] if load.parameter is parameter]
        if len({root for root, _ in passes}) < 2:
            continue
        last, load = passes[0]  # since sweeps are listed last first
        if 0 < (leap := _leap(load, counter)) <= _ROWS:
            for root, each in passes:
                found[root].pop(each, None)
            found[last] = large[last] | {load: leap}
    return found


def _large_loads(root: Instruction, sweep: Sweep) -> dict[Load, int]:
    if isinstance(root, Dot):
        return {}
    most = max((volume(load.axes) for load in sweep.loads), default=0)
    once = (load for load in sweep.loads if volume(load.axes) == most)  # the rest are cached
    return {load: distance for load in once if (distance := _distance(load, root))}


def uncached(program: Program, sweeps: dict[Instruction, Sweep]) -> set[Store]:
    """The stores that write more than the caches would keep, to memory that is not also read."""
    read = {load.parameter for sweep in sweeps.values() for load in sweep.loads}

    def nbytes(store: Store) -> int:
        trips = integers.product(loop.counter.stop for loop in sweeps[store].loops)
        return integers.least(program.tasks * trips) * volume(store.axes) * store.dtype.itemsize

    stores = (root for root in sweeps if isinstance(root, Store) and root.parameter not in read)
    return {store for store in stores if nbytes(store) >= _CACHED}


def _distance(load: Load, root: Instruction) -> int:
    """To what will be read about `DISTANCE` bytes later, if the tile is made of long runs."""
    terms, size = integers.terms(at_start(load.address)), load.dtype.itemsize
    steps = sorted(
        (n * size, a.extent) for a, n in terms.items() if isinstance(a, Axis) and a.extent > 1
    )
    # The axes that follow on from each other make one run of bytes. The next one counts the runs.
    run = 0 if isinstance(load.parameter, Scratch) else size
    while steps and steps[0][0] == run:
        run *= steps.pop(0)[1]
    if steps and run >= 2 * LINE and isinstance(root, Reduce):
        step, rows = steps[0]
        if (integers.stride(load.address, root.over[0]) or 0) * size == step:
            return step * rows  # it goes down the columns, so the next tile is all that comes later
    if run >= _LONG:
        return DISTANCE
    if steps and run >= 2 * LINE and run * steps[0][1] >= _LONG:
        return integers.ceil_div(DISTANCE, run) * steps[0][0]
    return 0
