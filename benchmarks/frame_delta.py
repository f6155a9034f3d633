"""The bidirectional frame-wise delta rule at a video model's shape, kernel by kernel.

python benchmarks/frame_delta.py [--device D] [--precision bf16 | tf32 | f32] [--runs N]
"""

import argparse

import numpy as np

import lazygraph as lg
from lazygraph.nn.frame_delta import FrameFeatures, frame_delta_rule

BATCH, FRAMES, TOKENS, HEADS, DIM = 1, 11, 920, 20, 112


def draw(dtype):
    """q, k and v are views of one projection, as they are in a model."""
    random = np.random.default_rng(0)
    tokens = (BATCH, FRAMES, TOKENS)

    def uniform(*shape):
        return lg.asarray(random.uniform(0.5, 1, shape), lg.float32)

    qkv = lg.asarray(random.standard_normal((*tokens, 3, HEADS, DIM), np.float32)).astype(dtype)
    angles = np.repeat(random.standard_normal((FRAMES, TOKENS, DIM // 2), np.float32), 2, -1)
    signs = np.resize(np.float32([-1, 1]), DIM)
    cos, sin = lg.asarray(np.cos(angles)), lg.asarray(np.sin(angles) * signs)
    features = tuple(
        FrameFeatures(uniform(*tokens), uniform(HEADS, DIM), cos, sin, scale)
        for scale in (1.0, (DIM * TOKENS) ** -0.5)
    )
    lg.realize(qkv)
    gates = uniform(BATCH, FRAMES, HEADS), uniform(*tokens, HEADS)
    return [*(qkv[:, :, :, part] for part in range(3)), *gates], features


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="bf16", choices=["bf16", "tf32", "f32"])
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    with lg.configure(device=options.device):
        inputs, features = draw(lg.bfloat16 if options.precision == "bf16" else lg.float32)

        def rule():
            return frame_delta_rule(*inputs, features=features, precision=options.precision)

        shape = f"B{BATCH} F{FRAMES} S{TOKENS} H{HEADS} D{DIM}"
        for label, run in (("called plainly", rule), ("under jit", lg.jit(rule))):
            run().realize()  # compiles
            with lg.profile() as profile:
                for _ in range(options.runs):
                    run().realize()
            print(profile)
            took = profile.seconds / options.runs * 1e6
            print(f"{shape}, {options.precision}, {label}: {took:,.0f} µs in kernels")


if __name__ == "__main__":
    main()
