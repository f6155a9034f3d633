"""Time ordinary float32 tensor code beside NumPy, PyTorch, torch.compile and JAX, in turns.

Each case's ratio is to its fastest peer. Needs glibc, a C++ compiler and the `bench` extra.
"""

import os

# These would hold NumPy to an older processor's kernels, and it reads them when it is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import ctypes
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from measuring import heading, in_turns, milliseconds, row, summary

import lazygraph as lg
from lazygraph import nn

PEERS = ("NumPy", "PyTorch", "torch.compile", "JAX")
LEAST_SECONDS = 50e-6  # below this a peer's time is that of its Python


class Case(NamedTuple):
    inputs: list  # the shapes of normal float32 arrays, or functions of a generator
    formula: Callable  # of an array namespace and the inputs
    idioms: Mapping[str, Callable] = MappingProxyType({})  # by namespace: a better way to say it
    counts: bool = True  # towards the mean


def below(stop, *shape):
    return lambda random: random.integers(0, stop, shape, np.int32)


def weights(*shape):
    return lambda random: random.standard_normal(shape, np.float32) / shape[0] ** 0.5


def matmul(xp, a, b):
    return a @ b


def softmax(xp, x):
    grown = xp.exp(x - x.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


def gated_norm(xp, x, gate):
    return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (gate / (1 + xp.exp(-gate)))


def layer_norm(xp, x, scale, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * scale + shift


def attention(xp, q, k, v):
    at = xp.arange(q.shape[2])
    return softmax(xp, xp.where(at <= at[:, None], q @ k.mT / q.shape[3] ** 0.5, -xp.inf)) @ v


def convolution(xp, x, filters):
    padded = xp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = xp.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return xp.maximum(xp.einsum("nchwij,ocij->nohw", windows, filters, optimize=True), 0)


def recurrence(xp, h, w):
    for _ in range(20):
        h = xp.tanh(h @ w)
    return h


def cross_entropy(xp, logits, labels):
    shifted = logits - logits.max(-1, keepdims=True)
    chosen = xp.take_along_axis(shifted, labels[:, None], axis=1)[:, 0]
    return (xp.log(xp.exp(shifted).sum(-1)) - chosen).mean()


def nearest(xp, points, centres):
    return ((centres * centres).sum(1) - 2 * points @ centres.T).argmin(1)


def stencil(xp, x):
    return (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4


def layers(xp):
    return nn.functional if xp is lg else xp.nn.functional


def fused_attention(xp, q, k, v):
    return layers(xp).scaled_dot_product_attention(q, k, v, is_causal=True)


def fused_convolution(xp, x, filters):
    return layers(xp).relu(layers(xp).conv2d(x, filters, padding=1))


def jax_convolution(xp, x, filters):
    from jax import lax

    return xp.maximum(lax.conv(x, filters, (1, 1), "SAME"), 0)


def torch_gated_norm(xp, x, gate):
    return layers(xp).rms_norm(x, x.shape[-1:], eps=1e-6) * layers(xp).silu(gate)


CASES = {
    "matmul 1024³": Case([(1024, 1024)] * 2, matmul),
    "softmax 4096 × 1024": Case([(4096, 1024)], softmax, {"torch": lambda xp, x: x.softmax(-1)}),
    "`rmsnorm(x) * silu(g)`, 4096 × 1024": Case(
        [(4096, 1024)] * 2, gated_norm, {"torch": torch_gated_norm}
    ),
    "causal attention 8 × 1024 × 64": Case(
        [(1, 8, 1024, 64)] * 3, attention, {"torch": fused_attention, "lazygraph": fused_attention}
    ),
    "conv 3 × 3 + relu, 8 × 64 × 56 × 56": Case(
        [(8, 64, 56, 56), (64, 64, 3, 3)],
        convolution,
        {"torch": fused_convolution, "lazygraph": fused_convolution, "jax.numpy": jax_convolution},
    ),
    "20 steps of `tanh(h @ w)`, width 64": Case([(16, 64), weights(64, 64)], recurrence),
    "matmul 256³": Case([(256, 256)] * 2, matmul),
    "odd matmul 333 × 777 × 555": Case([(333, 777), (777, 555)], matmul),
    "skinny matmul 8 × 2048 × 2048, `x @ w.T`": Case(
        [(8, 2048), (2048, 2048)], lambda xp, x, w: x @ w.T
    ),
    "tall matmul 20000 × 128 × 10": Case([(20000, 128), (128, 10)], matmul),
    "Gram matrix `x.T @ x`, 20000 × 100": Case([(20000, 100)], lambda xp, x: x.T @ x),
    "matrix 4096 × 4096 times vector": Case([(4096, 4096), (4096,)], matmul),
    "batched `q @ k.mT`, 96 × 128 × 64": Case([(96, 128, 64)] * 2, lambda xp, q, k: q @ k.mT),
    "transpose 2000 × 3000": Case(
        [(2000, 3000)], lambda xp, x: x.T.copy(), {"torch": lambda xp, x: x.T.contiguous()}
    ),
    "`a + a.T`, 1024 × 1024": Case([(1024, 1024)], lambda xp, a: a + a.T),
    "images to channels first, 16 × 224 × 224 × 3": Case(
        [(16, 224, 224, 3)],
        lambda xp, x: x.transpose(0, 3, 1, 2).copy(),
        {"torch": lambda xp, x: x.permute(0, 3, 1, 2).contiguous()},
    ),
    "column sums 4096 × 1024": Case([(4096, 1024)], lambda xp, x: x.sum(0)),
    "standardise columns 100000 × 20": Case(
        [(100_000, 20)],
        lambda xp, x: (x - x.mean(0)) / x.std(0),
        {"torch": lambda xp, x: (x - x.mean(0)) / x.std(0, correction=0)},
    ),
    "sum of squares 2²²": Case(
        [(1 << 22,)], lambda xp, x: (x * x).sum(), {"numpy": lambda xp, x: x @ x}
    ),
    "cumsum along rows 4096 × 1024": Case([(4096, 1024)], lambda xp, x: x.cumsum(1)),
    "gather 4096 rows of 768": Case(
        [(30_000, 768), below(30_000, 4096)],
        lambda xp, table, at: xp.take(table, at, axis=0),
        {"torch": lambda xp, table, at: table.index_select(0, at)},
    ),
    "layer norm 512 × 768": Case(
        [(512, 768), (768,), (768,)],
        layer_norm,
        {"torch": lambda xp, x, *affine: layers(xp).layer_norm(x, x.shape[-1:], *affine)},
    ),
    "cross entropy 512 × 10000": Case(
        [(512, 10_000), below(10_000, 512)],
        cross_entropy,
        {"torch": lambda xp, logits, labels: layers(xp).cross_entropy(logits, labels.long())},
    ),
    "nearest of 100 centres, 10000 × 32": Case([(10_000, 32), (100, 32)], nearest),
    "five-point stencil 1000 × 1000": Case([(1000, 1000)], stencil),
    "`sin(x) * abs(y) ** 1.7`, 100000": Case(
        [(100_000,)] * 2, lambda xp, x, y: xp.sin(x) * abs(y) ** 1.7
    ),
    "sort 2²⁰": Case(
        [(1 << 20,)], lambda xp, x: xp.sort(x), {"torch": lambda xp, x: x.sort().values}, False
    ),
}


def contender(who, case, arrays):
    """A call that returns when its result is ready. The inputs are in the library's own memory."""

    def written_for(xp):
        function = case.idioms.get(xp.__name__, case.formula)
        return lambda *inputs: function(xp, *inputs)

    if who == "lazygraph":
        return partial(lg.jit(written_for(lg)), *(lg.asarray(x).realize() for x in arrays))
    if who == "NumPy":
        return partial(written_for(np), *arrays)
    if who == "JAX":
        import jax

        jitted, inputs = jax.jit(written_for(jax.numpy)), list(map(jax.numpy.array, arrays))
        return lambda: jitted(*inputs).block_until_ready()
    import torch

    function = written_for(torch)
    if who == "torch.compile":
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False, fullgraph=True)
    return partial(function, *map(torch.tensor, arrays))


def check(name, runs):
    ours = np.asarray(runs["lazygraph"](), np.float64)
    for who, run in runs.items():
        theirs = np.asarray(run(), np.float64)
        assert ours.shape == theirs.shape, f"{name}: {who} has shape {theirs.shape}"
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        assert error < 1e-4, f"{name}: {who} differs by {error:.1e}"


def keep_freed_memory():
    """Else, in some runs and not others, a peer's time goes on faulting in each result's pages."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # from glibc's malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)
    mallopt(arena_max, 1)


def draw(case):
    random = np.random.default_rng(0)
    return [
        x(random) if callable(x) else random.standard_normal(x, np.float32) for x in case.inputs
    ]


def measure(name, case, peers, rounds):
    arrays = draw(case)
    runs = {who: contender(who, case, arrays) for who in ("lazygraph", *peers)}
    check(name, runs)
    return in_turns(runs, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the cases' names")
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    keep_freed_memory()
    heading("Case, in ms", "lazygraph", *options.peers, "Ratio")
    ratios = []
    for name, case in CASES.items():
        if any(part in name for part in options.names):
            ours, *theirs = measure(name, case, options.peers, options.rounds).values()
            ratios += [min(theirs) / ours] * case.counts
            note = " (too short)" * (min(theirs) < LEAST_SECONDS)
            row(name, *map(milliseconds, (ours, *theirs)), f"{min(theirs) / ours:.2f}{note}")
    summary(ratios, mean=1.5, least=0.9)


if __name__ == "__main__":
    main()
