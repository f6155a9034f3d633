"""What lazygraph's own Python costs, on tensors so small that nothing else does."""

import argparse
import compileall
import statistics
import subprocess
import sys
from pathlib import Path

from measuring import heading, rounded, row, seconds

import lazygraph as lg
from lazygraph import lang

OPERATIONS = 10


def microseconds(function, *arguments, calls=200, batches=51):
    """The median batch's mean. Each result is dropped, and that is timed too."""

    def batch():
        for _ in range(calls):
            function(*arguments)
        lg.get_device().synchronize()

    function(*arguments)
    return statistics.median(seconds(batch) for _ in range(batches)) / calls * 1e6


def ten_operations(x, y):
    a = lg.tanh(x * y + 1)
    b = lg.exp(-a) / 2
    return (a - b) * y + x * 3


def decay_scan(out, x):
    rows = lang.tile(x.shape[0], 64)
    total = lang.carry(0.0, rows)
    for t in lang.range(x.shape[1]):
        total.set(total / 2 + x[rows, t])
        out[rows, t] = total


def scanned(kernel, x):
    kernel(out := lg.empty_like(x), x)
    return out.realize()


def import_seconds():
    compileall.compile_dir(Path(lg.__file__).parent, quiet=1)  # as installing it does
    code = "import time; t = time.perf_counter(); import lazygraph; print(time.perf_counter() - t)"
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(5))
    return statistics.median(map(float, runs))


def overheads():
    """Each case's name, its microseconds, and its target if it has one."""
    x, y, state = (lg.full(16, value).realize() for value in (1.0, 2.0, 0.0))
    weights = [lg.full(16, n).realize() for n in range(300)]
    position, cache = lg.variable("position", 0, 63), lg.zeros((64, 16)).realize()
    for name, function, arguments, target in [
        ("`x * 3`", lambda x: x * 3, [x], 10),
        ("a recurrent step", lambda x: state.assign(state * 0.5 + x) * 2, [x], 10),
        ("a write at a run-time position", cache.__setitem__, [position.bind(3), x], 10),
        ("a sum of 300 captured tensors", lambda x: sum(weights, x), [x], None),
    ]:
        yield f"replay of {name}", microseconds(lg.jit(function), *arguments), target
    yield "recording an operation", microseconds(ten_operations, x, y, calls=20) / OPERATIONS, 8
    evaluated = microseconds(lambda: ten_operations(x, y).realize(), calls=20)
    yield f"recording and evaluating {OPERATIONS} operations, with a cached plan", evaluated, 200
    for pure in (False, True):
        called = microseconds(scanned, lg.kernel(decay_scan, pure=pure), cache, calls=20)
        yield f"calling and evaluating a custom kernel, with `{pure=}`", called, None
    yield "reading a scalar", microseconds(x[0].realize().item), None


def report(name, taken, target, unit):
    against = (f"{target} {unit}", f"{target / taken:.2f}") if target else ("", "")
    row(name, f"{rounded(taken)} {unit}", *against)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    with lg.configure(device=parser.parse_args().device):
        heading("Case", "Time", "Target", "Ratio")
        for case in overheads():
            report(*case, "µs")
    report("`import lazygraph`", import_seconds(), 0.4, "s")


if __name__ == "__main__":
    main()
