"""The device's own times for a large product, attention and the gated delta rule, in bfloat16."""

import argparse

import lazygraph as lg
from lazygraph.nn.functional import gated_delta_rule, scaled_dot_product_attention

RUNS = 10


def seconds(function, *shapes):
    inputs = [lg.random.uniform(shape, -1, 1, lg.bfloat16).realize() for shape in shapes]
    step = lg.jit(function)
    step(*inputs)
    with lg.profile() as profile:
        for _ in range(RUNS):
            step(*inputs)
    return profile.seconds / RUNS


def attention(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def delta_rule(q, k, v, g, beta):
    return gated_delta_rule(q, k, v, -abs(g), abs(beta), normalize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="opencl")
    with lg.configure(device=parser.parse_args().device):
        print(lg.get_device().description)
        took = seconds(lambda a, b: a @ b.T, *[(4096, 4096)] * 2)
        print(f"matmul 4096³: {2 * 4096**3 / took / 1e12:.0f} Tflop/s")
        took = seconds(attention, *[(4, 16, 4096, 128)] * 3)
        print(f"causal attention 4x16x4096x128: {took * 1e6:.0f} µs")
        took = seconds(delta_rule, *[(1, 3072, 16, 128)] * 3, *[(1, 3072, 16)] * 2)
        print(f"gated delta rule, 3072 tokens, 16 heads of 128: {took * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
