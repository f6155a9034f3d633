"""Run each operator of `nn`, and a sort, once at awkward sizes, for Oclgrind to watch.

oclgrind --data-races --local-mem-size 231424 python benchmarks/races.py [portable | hopper]
"""

import sys
from dataclasses import replace

import numpy as np

import lazygraph as lg
from lazygraph.lang.target import HOPPER_TILES
from lazygraph.nn import functional
from lazygraph.runtime import opencl

DIM = 24
opencl._FIRST_SLAB = 2 << 20  # Oclgrind keeps some thirty bytes for each byte of it
device = lg.get_device("opencl")
if sys.argv[1:] == ["hopper"]:  # its layouts and barriers, with the instructions emulated
    target = replace(device.target, tiles=HOPPER_TILES, mma=True, warpgroups=True, shuffles=True)
    device = type(device)("hopper", device.device, target)
precision = "bf16" if device.target.mma else "f32"
random = np.random.default_rng(0)


def draw(*shape):
    return lg.asarray(random.uniform(0.1, 0.3, shape), lg.float32, device).realize()


def attention():
    q, k, v = draw(1, 2, 19, DIM), draw(1, 1, 150, DIM), draw(1, 1, 150, DIM)
    options = {"enable_gqa": True, "is_causal": True, "offset": 131, "precision": precision}
    return functional.scaled_dot_product_attention(q, k, v, draw(19, 150) > 0.15, **options)


def cached_attention():
    q, k = (functional.rms_norm(draw(1, heads, 1, 64)) for heads in (2, 1))
    cache = draw(1, 1, 96, 64), draw(1, 1, 96, 64)
    return functional.cached_attention(q, k, draw(1, 1, 1, 64), cache, 70, precision=precision)


def delta_rule(*channels, time=65):
    q, k, v = draw(1, time, 1, DIM), draw(1, time, 1, DIM), draw(1, time, 1, 40)
    gates, lengths = (-draw(1, time, 1, *channels), draw(1, time, 1)), lg.full(1, time, int, device)
    options = {"lengths": lengths, "normalize": True, "precision": precision}
    return functional.gated_delta_rule(q, k, v, *gates, draw(1, 1, DIM, 40), **options)


def frame_rule():
    tokens, dim = (1, 2, 70), 40
    features = functional.FrameFeatures(
        draw(*tokens), draw(1, dim), draw(*tokens[1:], dim), draw(*tokens[1:], dim)
    )
    inputs = [*(draw(*tokens, 1, dim) for _ in "qkv"), draw(1, 2, 1), draw(*tokens, 1)]
    state = draw(1, 1, dim, dim), draw(1, 1, dim)
    return functional.frame_delta_rule(*inputs, state, features=[features] * 2, precision=precision)


def convolution():
    lengths = lg.asarray([2, 9], device=device)
    return functional.causal_conv1d(
        draw(2, 9, 40), draw(40, 4), None, draw(2, 3, 40), lengths=lengths
    )


OPERATORS = {
    "attention": attention,
    "cached attention": cached_attention,
    "delta rule, a few steps": lambda: delta_rule(time=3),
    "delta rule": delta_rule,
    "delta rule by channel": lambda: delta_rule(DIM),
    "frame-wise delta rule": frame_rule,
    "causal convolution": convolution,
    "sort": lambda: lg.sort(draw(2500)),
}
for name, operator in OPERATORS.items():
    assert np.isfinite(operator().numpy()).all(), name
    print(name, flush=True)
