"""Time sorts, scans, gathers and scatters beside NumPy and PyTorch, in turns. Needs `torch`."""

import argparse

import numpy as np
import torch
from measuring import heading, in_turns, milliseconds, row

import lazygraph as lg

random = np.random.default_rng(0)


def reals(*shape):
    return random.standard_normal(shape, np.float32)


def add_at(x, at, values):
    np.add.at(x := x.copy(), at, values)
    return x


def top_k(x, k):
    return np.sort(np.partition(x, -k)[..., -k:])[..., ::-1]


def cases():
    """By name: the inputs, then our function, NumPy's and PyTorch's."""
    sorts = lg.sort, np.sort, lambda x: x.sort().values
    argsorts = lg.argsort, lambda x: x.argsort(stable=True), lambda x: x.argsort(stable=True)
    gathers = (
        lambda x, at: x[at],
        lambda x, at: x.take(at, 0),
        lambda x, at: x.index_select(0, at),
    )
    adds = lg.scatter_add, add_at, lambda x, at, values: x.index_add(0, at, values)
    tops = lambda x: lg.top_k(x, 50).values, lambda x: top_k(x, 50), lambda x: x.topk(50).values
    last, first = [lambda x: x.cumsum(-1)] * 3, [lambda x: x.cumsum(0)] * 3
    million, tokens = 1 << 20, random.integers(0, 8192, 4096)
    return {
        "`sort`, 2²⁰": ([reals(million)], *sorts),
        "`sort`, 1,024 rows of 1,024": ([reals(1024, 1024)], *sorts),
        "stable `argsort`, 2²⁰": ([reals(million)], *argsorts),
        "stable `argsort`, 1,000": ([reals(1000)], *argsorts),
        "top 50 of 150,000": ([reals(150_000)], *tops),
        "`cumsum`, 2²²": ([reals(4 * million)], *last),
        "`cumsum` along 4,096 rows of 1,024": ([reals(4096, 1024)], *last),
        "`cumsum` down their columns": ([reals(4096, 1024)], *first),
        "gather, 2²⁰ elements": ([reals(million), random.integers(0, million, million)], *gathers),
        "gather, 4,096 rows of 768": ([reals(8192, 768), tokens], *gathers),
        "`scatter_add`, 2²⁰ elements into 1,000": (
            [reals(1000), random.integers(0, 1000, million), reals(million)],
            *adds,
        ),
        "`scatter_add`, 4,096 rows of 768 into 8,192": (
            [reals(8192, 768), tokens, reals(4096, 768)],
            *adds,
        ),
    }


def contenders(arrays, ours, numpys, torchs):
    tensors, theirs = [lg.asarray(x).realize() for x in arrays], list(map(torch.from_numpy, arrays))

    def finished(function):
        result = function(*tensors).realize()
        result.device.synchronize()
        return result

    jitted = lg.jit(ours)
    return {
        "jit": lambda: finished(jitted),
        "lazy": lambda: finished(ours),
        "NumPy": lambda: numpys(*arrays),
        "PyTorch": lambda: torchs(*theirs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    options = parser.parse_args()
    heading("Case, in ms", "Under `jit`", "Lazy", "NumPy", "PyTorch")
    for name, case in cases().items():
        if options.only in name:
            runs, tolerance = contenders(*case), 0.5 if "cumsum" in name else 1e-3
            for run in runs.values():
                np.testing.assert_allclose(run(), runs["NumPy"](), atol=tolerance)
            row(name, *map(milliseconds, in_turns(runs, options.rounds).values()))


if __name__ == "__main__":
    main()
