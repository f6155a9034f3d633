"""What lazygraph's own Python costs, on tensors so small that nothing else does.

A shared host runs Python far more slowly for seconds on end. So the cases take turns for many
rounds, and each has its median and its quickest tenth.
"""

import argparse
import compileall
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from measuring import heading, rounded, row, seconds

import lazygraph as lg
from lazygraph import lang

OPERATIONS, ROUNDS = 10, 600


class Case(NamedTuple):
    run: Callable
    calls: int  # in a batch
    target: int | None = None  # in µs
    operations: int = 1  # that a call counts for

    def microseconds(self):
        """A batch's mean. Each result is dropped, and that is timed too."""

        def batch(run=self.run):
            for _ in range(self.calls):
                run()
            lg.get_device().synchronize()

        self.run()
        return seconds(batch) / self.calls / self.operations * 1e6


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
    return [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(11)]


def cases():
    x, y, state = (lg.full(16, value).realize() for value in (1.0, 2.0, 0.0))
    weights = [lg.full(16, n).realize() for n in range(300)]
    position, cache = lg.variable("position", 0, 63), lg.zeros((64, 16)).realize()
    for name, function, arguments, target in [
        ("`x * 3`", lambda x: x * 3, [x], 10),
        ("a recurrent step", lambda x: state.assign(state * 0.5 + x) * 2, [x], 10),
        ("a write at a run-time position", cache.__setitem__, [position.bind(3), x], 10),
        ("a sum of 300 captured tensors", lambda x: sum(weights, x), [x], None),
    ]:
        yield f"replay of {name}", Case(partial(lg.jit(function), *arguments), 200, target)
    yield "recording an operation", Case(partial(ten_operations, x, y), 20, 8, OPERATIONS)
    evaluated = Case(lambda: ten_operations(x, y).realize(), 20, 200)
    yield f"recording and evaluating {OPERATIONS} operations, with a cached plan", evaluated
    for pure in (False, True):
        called = Case(partial(scanned, lg.kernel(decay_scan, pure=pure), cache), 20)
        yield f"calling and evaluating a custom kernel, with `{pure=}`", called
    yield "reading a scalar", Case(x[0].realize().item, 200)


def report(name, times, target, unit):
    tenth, median = statistics.quantiles(times, n=10)[0], statistics.median(times)
    against = (f"{target} {unit}", f"{target / median:.2f}") if target else ("", "")
    row(name, f"{rounded(median)} {unit}", f"{rounded(tenth)} {unit}", *against)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    with lg.configure(device=parser.parse_args().device):
        named = dict(cases())
        rounds = [[case.microseconds() for case in named.values()] for _ in range(ROUNDS)]
    heading("Case", "Median", "Quickest tenth", "Target", "Ratio")
    for (name, case), times in zip(named.items(), zip(*rounds)):
        report(name, times, case.target, "µs")
    report("`import lazygraph`", import_seconds(), 0.4, "s")


if __name__ == "__main__":
    main()
