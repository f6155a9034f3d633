"""Mixtures of experts against a loop over the tokens in NumPy."""

import numpy as np
import pytest
from tiny_models import error

import lazygraph as lg
from lazygraph import nn

COUNT, TOKENS = 6, 50


def expected(layer, x, chosen, weights):
    gate, up, down = (weight.numpy().astype(float)[chosen] for weight in layer.parameters())
    gated, lifted = (np.einsum("td,tkid->tki", x, weight) for weight in (gate, up))
    return np.einsum("tki,tkdi,tk->td", gated / (1 + np.exp(-gated)) * lifted, down, weights)


def test_any_choices_of_any_length_fit_one_capture(device):
    random, layer = np.random.default_rng(0), nn.Experts(COUNT, 16, 24)
    x, weights = (random.standard_normal((TOKENS, size), np.float32) for size in (16, 2))
    spread = random.integers(-COUNT, COUNT, (TOKENS, 2))
    step = lg.jit(lambda n, *inputs: layer(*(each[:n] for each in inputs)))
    for chosen in (spread, np.full_like(spread, COUNT - 1), np.broadcast_to([0, 3], spread.shape)):
        for length in (1, 5, TOKENS):
            bound = lg.variable("length", 1, TOKENS).bind(length)
            out = step(bound, *map(lg.asarray, (x, chosen, weights))).numpy()
            assert error(out, expected(layer, x, chosen, weights)[:length]) < 1e-5
    assert step.captures == 1
    with pytest.raises(IndexError):
        step(bound, *map(lg.asarray, (x, spread + 1, weights))).numpy()


def test_a_token_reads_only_its_own_experts(device):
    layer, chosen = nn.Experts(COUNT, 16, 24), np.array([[4, 1]])
    x, weights = np.ones((1, 16), np.float32), np.ones((1, 2), np.float32)
    wanted = expected(layer, x, chosen, weights)
    for weight in layer.parameters():
        weight[[0, 2, 3, 5]] = np.nan
    lg.realize(*layer.parameters())
    out = layer(*map(lg.asarray, (x, chosen, weights)))
    assert lg.plan(out).peak_bytes < 16 * 24 * 4
    assert error(out.numpy(), wanted) < 1e-5
