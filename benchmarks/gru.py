"""Decode with a 12-layer GRU in plain tensor code, beside PyTorch inside a CUDA graph.

The width is 1,024, the weights are bfloat16, and each step's output is the next one's input.
"""

import statistics
import time

import torch

import lazygraph as lg
from lazygraph.nn.functional import sigmoid

LAYERS, WIDTH, STEPS, REPEATS = 12, 1024, 500, 5


def plain_step(x, hidden, weights, split, sigmoid, tanh):
    """For either library."""
    for h, (w_ih, w_hh, b_ih, b_hh) in zip(hidden, weights):
        (reset_x, update_x, new_x), (reset_h, update_h, new_h) = (
            split(given @ w.T + b, 3, -1) for given, w, b in ((x, w_ih, b_ih), (h, w_hh, b_hh))
        )
        new = tanh(new_x + sigmoid(reset_x + reset_h) * new_h)
        h[...] = new + sigmoid(update_x + update_h) * (h - new)
        x = h
    return x


def ours(gru):
    def placed(tensor):
        return lg.asarray(tensor.float().cpu().numpy().astype(lg.bfloat16), device="opencl")

    weights = [list(map(placed, layer)) for layer in gru.all_weights]
    x, *hidden = (lg.ones((1, WIDTH), lg.bfloat16, "opencl").realize() for _ in range(LAYERS + 1))

    @lg.jit
    def step():
        x[...] = plain_step(x, hidden, weights, lg.split, sigmoid, lg.tanh)

    return step, lambda: x.numpy().astype("float32")


def theirs(gru, form):
    state = torch.ones(LAYERS + 1, 1, WIDTH, dtype=torch.bfloat16, device="cuda")
    x, hidden = state[0], state[1:]

    def step():
        if form == "nn.GRU":
            hidden.copy_(gru(x[None], hidden)[1])
        elif form == "fused cells":
            for given, h, weights in zip(state, hidden, gru.all_weights):
                h.copy_(torch.gru_cell(given, h, *weights))
        else:
            plain_step(x, hidden, gru.all_weights, torch.chunk, torch.sigmoid, torch.tanh)
        x.copy_(hidden[-1])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    state.fill_(1)
    return graph.replay, lambda: x.float().cpu().numpy()


def seconds(step, read):
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    read()
    return (time.perf_counter() - began) / STEPS


@torch.no_grad()
def main():
    torch.manual_seed(0)
    gru = torch.nn.GRU(WIDTH, WIDTH, LAYERS, device="cuda", dtype=torch.bfloat16)
    engines = {"lazygraph": ours(gru)}
    engines |= {form: theirs(gru, form) for form in ("nn.GRU", "fused cells", "plain code")}
    first = {}
    for name, (step, read) in engines.items():
        for _ in range(5):
            step()
        first[name] = read()
    for name, engine in engines.items():
        took = statistics.median(seconds(*engine) for _ in range(REPEATS))
        difference = abs(first[name] - first["nn.GRU"]).max()
        print(f"{name}: {took * 1e6:.0f} µs a step; after five, {difference:.1e} from nn.GRU")


if __name__ == "__main__":
    main()
