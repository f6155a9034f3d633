"""What lazygraph's own Python costs, on tensors so small that nothing else does."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import lazygraph as lg
from lazygraph import lang

OPERATIONS = 10


def microseconds(function, *arguments, calls=200, batches=51):
    """The median batch's mean. Each result is dropped, and that is timed too."""
    function(*arguments)
    times = []
    for _ in range(batches):
        began = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        lg.get_device().synchronize()
        times.append((time.perf_counter() - began) / calls * 1e6)
    return statistics.median(times)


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
    code = "import time; t = time.perf_counter(); import lazygraph; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as folder:  # for the bytecode that pip would have written
        settings = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code]
        runs = [float(subprocess.check_output(command, env=settings)) for _ in range(6)]
    return statistics.median(runs[1:])


def overheads():
    x, y, state = (lg.full(16, value).realize() for value in (1.0, 2.0, 0.0))
    weights = [lg.full(16, n).realize() for n in range(300)]
    position, cache = lg.variable("position", 0, 63), lg.zeros((64, 16)).realize()
    for name, function, arguments in [
        ("x * 3", lambda x: x * 3, [x]),
        ("a recurrent step", lambda x: state.assign(state * 0.5 + x) * 2, [x]),
        ("a write at a run-time position", cache.__setitem__, [position.bind(3), x]),
        ("a sum of 300 captured tensors", lambda x: sum(weights, x), [x]),
    ]:
        yield f"replay of {name}", microseconds(lg.jit(function), *arguments)
    yield "recording an operation", microseconds(ten_operations, x, y, calls=20) / OPERATIONS
    evaluated = microseconds(lambda: ten_operations(x, y).realize(), calls=20)
    yield f"recording and evaluating {OPERATIONS} operations", evaluated
    for pure in (False, True):
        called = microseconds(scanned, lg.kernel(decay_scan, pure=pure), cache, calls=20)
        yield f"calling and evaluating a kernel, {pure=}", called
    yield "reading a scalar", microseconds(x[0].realize().item)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    with lg.configure(device=parser.parse_args().device):
        for name, taken in overheads():
            print(f"{name:44} {taken:7.1f} µs")
    print(f"{'import lazygraph':44} {import_seconds():7.2f} s")


if __name__ == "__main__":
    main()
