"""The device's own times for large products, attention, the delta rule and streaming kernels."""

import argparse
import statistics

import lazygraph as lg
from lazygraph.nn import functional

RUNS = 10
ROWS = 16384, 4096  # 256 MB of float32, which no cache holds


def seconds(function, *shapes, dtype=lg.bfloat16):
    inputs = [lg.random.normal(shape, dtype=dtype).realize() for shape in shapes]
    step, times = lg.jit(function), []
    step(*inputs)
    for _ in range(RUNS):
        with lg.profile() as profile:
            step(*inputs)
        times.append(profile.seconds)
    return statistics.median(times)


def attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def delta_rule_seconds():
    state = lg.zeros((1, 16, 128, 128)).realize()
    g, beta = (lg.random.uniform((1, 3072, 16), *ends).realize() for ends in ((-0.2, 0), (0, 1)))

    def delta_rule(q, k, v):
        return functional.gated_delta_rule(q, k, v, g, beta, state, normalize=True)

    return seconds(delta_rule, *[(1, 3072, 16, 128)] * 3)


def products():
    took = seconds(lambda a, b: a @ b.T, *[(4096, 4096)] * 2)
    print(f"matmul 4096³: {2 * 4096**3 / took / 1e12:.0f} Tflop/s")
    took = seconds(lambda a, b: a @ b.T, *[(4096, 4096)] * 2, dtype=lg.float32)
    print(f"the same in float32: {2 * 4096**3 / took / 1e12:.0f} Tflop/s")
    took = seconds(attention, *[(4, 16, 4096, 128)] * 3)
    print(f"causal attention 4x16x4096x128: {took * 1e6:.0f} µs")
    print(f"gated delta rule, 3072 tokens, 16 heads of 128: {delta_rule_seconds() * 1e6:.0f} µs")


def streams():
    """Bytes read and written a second, beside those of a copy."""
    row = ROWS[1:]
    cases = {
        "copy": (lambda x: x.copy(), ROWS),
        "x * y + 1": (lambda x, y: x * y + 1, ROWS, ROWS),
        "silu(x) * y": (lambda x, y: functional.silu(x) * y, ROWS, ROWS),
        "softmax": (functional.softmax, ROWS),
        "rms_norm": (lambda x, weight: functional.rms_norm(x, weight=weight), ROWS, row),
        "layer_norm": (lambda x, w, b: functional.layer_norm(x, row, w, b), ROWS, row, row),
    }
    for dtype in (lg.float32, lg.bfloat16):
        nbytes, rates = ROWS[0] * ROWS[1] * dtype.itemsize, {}
        for name, (function, *shapes) in cases.items():
            took = seconds(function, *shapes, dtype=dtype)
            rates[name] = (shapes.count(ROWS) + 1) * nbytes / took
            share = rates[name] / rates["copy"]
            print(f"{name}, {dtype}: {rates[name] / 1e9:,.0f} GB/s, {share:.0%} of a copy")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="opencl")
    with lg.configure(device=parser.parse_args().device):
        print(lg.get_device().description)
        products()
        streams()


if __name__ == "__main__":
    main()
