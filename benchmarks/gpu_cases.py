"""The cases of tensor_cases.py on an NVIDIA GPU, beside eager PyTorch with TF32 off.

The calls queue up behind a long product, so their time is the device's and not Python's.
"""

import argparse
import statistics
from functools import partial

import pyopencl as cl
import torch
from measuring import heading, in_turns, rounded, row, seconds
from tensor_cases import CASES, Case, check, contender, draw

import lazygraph as lg

CALLS = 20
LONG = 8192, 8192  # the square of this matrix takes some 25 ms
ARGSORT = Case(
    [(1 << 20,)], lambda xp, x: xp.argsort(x), {"torch": lambda xp, x: x.argsort(stable=True)}
)


def in_queue(run, wait_for_delay, finish):
    for _ in range(CALLS):
        run()
    wait_for_delay()
    return seconds(finish) / CALLS


def our_seconds(run):
    device, matrix = lg.get_device(), lg.ones(LONG).realize()
    (matrix @ matrix).realize()
    return in_queue(run, cl.enqueue_marker(device.queue).wait, device.synchronize)


def torch_seconds(run):
    stream, matrix = torch.cuda.current_stream(), torch.ones(LONG)
    torch.matmul(matrix, matrix)
    return in_queue(run, stream.record_event().synchronize, stream.synchronize)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the cases' names")
    names = parser.parse_args().names
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False
    timers, ratios = {"lazygraph": our_seconds, "PyTorch": torch_seconds}, []
    heading("Case, in µs", *timers, "Ratio")
    for name, case in (CASES | {"stable argsort 2²⁰": ARGSORT}).items():
        if any(part in name for part in names):
            runs = {who: contender(who, case, draw(case)) for who in timers}
            check(name, runs | {"PyTorch": runs["PyTorch"]().cpu})
            turns = {who: partial(timers[who], runs[who]) for who in timers}
            ours, theirs = in_turns(turns, rounds=5, measure=lambda turn: turn()).values()
            ratios.append(theirs / ours)
            row(name, rounded(ours * 1e6), rounded(theirs * 1e6), f"{ratios[-1]:.2f}")
    print(f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}.")


if __name__ == "__main__":
    with lg.configure(device="opencl"):
        main()
