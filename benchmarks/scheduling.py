"""How scheduling grows with the size of a program, and what a replay costs in memory.

python benchmarks/scheduling.py [replay | chain | butterfly | cache_writes] [--device D]
"""

import argparse
import gc
import resource
import time

from measuring import heading, row

import lazygraph as lg
from lazygraph.tensor.core.evaluate import plans


def chain(count):
    x = lg.ones(16)
    for _ in range(count):
        x = x + 1
    return [x]


def butterfly(count):
    a, b = lg.ones(16), lg.zeros(16)
    for _ in range(count // 2):
        a, b = a + b, a - b
    return [a, b]


def cache_writes(count):
    """Each write goes to a slice of its own, and has a reader of the state before it."""
    cache, total = lg.zeros((count // 4 + 1, 16)).realize(), lg.zeros(16)
    for at in range(count // 4):
        total = total + cache[at] * 2
        cache[at + 1] = total
    return [cache, total]


def seconds_to_plan(build, count):
    tensors = build(count)
    plans.clear()
    gc.collect()
    began = time.perf_counter()
    plan = lg.plan(*tensors)
    return time.perf_counter() - began, len(plan.graph)


def scheduling(builds):
    heading("Planning, in s", "10,000 operations", "100,000", "Its kernels", "Ratio")
    for build in builds:
        seconds_to_plan(build, 1000)  # imports, and the tile programs
        # A machine's speed drifts, so the large run is timed between small ones.
        counts = [*[10_000] * 5, 100_000, *[10_000] * 5]
        runs = [seconds_to_plan(build, count) for count in counts]
        large, kernels = runs.pop(5)
        small = sum(seconds for seconds, _ in runs) / len(runs)
        row(build.__name__, f"{small:.2f}", f"{large:.2f}", f"{kernels:,}", f"{large / small:.1f}")


def replay():
    x, state = lg.ones(16).realize(), lg.zeros(16).realize()
    step = lg.jit(lambda x: state.assign(state * 0.5 + x) * 2)
    step(x)
    heading("Recurrent steps", "Bytes on the device", "Python objects", "Peak resident KiB")
    for calls in (0, 100_000):
        for _ in range(calls):
            step(x)
        gc.collect()
        used = sum(slab.free.used for slab in lg.get_device().slabs)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        row(*(f"{count:,}" for count in (calls, used, len(gc.get_objects()), peak)))


def main():
    builds = {build.__name__: build for build in (chain, butterfly, cache_writes)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["replay", *builds], help="default: all")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with lg.configure(device=options.device):
        if options.part in (None, "replay"):  # first, while the peak resident size is still low
            replay()
        if options.part != "replay":
            scheduling([builds[options.part]] if options.part else builds.values())


if __name__ == "__main__":
    main()
