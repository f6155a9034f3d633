"""The gradients of attention, the gated delta rule and scans."""

import numpy as np
import pytest
from gradients import check_gradient, check_second_order, normal
from oracle import open_device

import lazygraph as lg
from lazygraph.nn.functional import gated_delta_rule
from lazygraph.nn.functional import scaled_dot_product_attention as attention


def test_attention_with_every_option(thorough_device):
    def function(q, k, v, bias):
        lengths, offset = lg.asarray([4, 2]), lg.asarray([1, -1])  # one query sees nothing
        options = {"is_causal": True, "enable_gqa": True, "scale": 0.7}
        return attention(q, k, value=v, attn_mask=bias, lengths=lengths, offset=offset, **options)

    arrays = normal(2, 2, 3, 2), normal(2, 1, 4, 2), normal(2, 1, 4, 3), normal(2, 3, 4)
    check_gradient(function, *arrays)
    check_second_order(function, *arrays)


@pytest.mark.parametrize(
    ("name", "causal", "precision", "tolerance"),
    [
        ("cpu", True, None, 2e-5),
        ("cpu", False, None, 2e-5),
        ("cpu", True, "bf16", 5e-2),
        ("opencl", True, None, 2e-5),
        ("opencl", True, "bf16", 5e-2),
    ],
)
def test_attention_over_many_blocks(name, causal, precision, tolerance):
    torch = pytest.importorskip("torch")
    q, k, v, g = (normal(1, heads, 203, 32, seed=n) for n, heads in enumerate([4, 2, 2, 4]))
    mask = None if causal else normal(203, 203) > -0.5
    given = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    torch.nn.functional.scaled_dot_product_attention(
        *given, None if causal else torch.tensor(mask), is_causal=causal, enable_gqa=True
    ).backward(torch.tensor(g))

    def loss(*inputs):
        out = attention(*inputs, mask, is_causal=causal, enable_gqa=True, precision=precision)
        return (out * g.astype(np.float32)).sum()

    found = lg.grad(loss, (0, 1, 2))(
        *(lg.asarray(x, lg.float32, open_device(name)) for x in (q, k, v))
    )
    lg.realize(*found)
    for gradient, x in zip(found, given):
        np.testing.assert_allclose(gradient.numpy(), x.grad.numpy(), atol=tolerance)


def test_attention_ignores_what_lies_past_the_lengths(thorough_device):
    q, cache = lg.asarray(normal(1, 1, 2, 2)), lg.asarray(normal(1, 1, 4, 2))
    cache[:, :, 3:] = lg.nan
    lengths = lg.asarray([3])
    found = lg.grad(lambda q, k: attention(q, k, k, lengths=lengths).sum(), (0, 1))(q, cache)
    assert np.isfinite(found[0].numpy()).all()
    assert found[1][0, 0, 3].tolist() == [0, 0]


def test_attention_keeps_no_scores():
    q = lg.ones((1, 1, 4096, 16)).realize()
    gradient = lg.grad(lambda q: attention(q, q, q, is_causal=True).sum())(q)
    assert lg.plan(gradient).peak_bytes < 10 * q.nbytes


def delta_inputs(batch, time, size, width, decay_shape):
    keys = (normal(batch, time, 1, size, seed=seed) / size**0.5 for seed in (0, 1))
    g, beta = -abs(normal(batch, time, *decay_shape)), abs(normal(batch, time, 2, seed=1)) / 3
    return *keys, normal(batch, time, 2, width), g, beta, normal(batch, 2, size, width)


@pytest.mark.parametrize("decay_shape", [(2,), (2, 2)])
def test_delta_rule(thorough_device, decay_shape):
    def function(*inputs):
        options = {"lengths": lg.asarray([3, 2]), "normalize": True} if decay_shape[1:] else {}
        return gated_delta_rule(*inputs, **options), inputs[-1]

    check_gradient(function, *delta_inputs(2, 3, 2, 3, decay_shape))
    check_second_order(function, *delta_inputs(2, 3, 2, 3, decay_shape))


def test_delta_rule_over_many_tokens(device):
    torch = pytest.importorskip("torch")
    size = 80 if device == "cpu" else 16  # more than one task's share of the state
    arrays, g = delta_inputs(1, 300, size, size, (2,))[:5], normal(1, 300, 2, size, seed=5)
    given = q, k, v, log_decay, beta = [torch.tensor(x, requires_grad=True) for x in arrays]
    state, loss = torch.zeros(1, 2, size, size, dtype=torch.float64), 0
    for t in range(300):
        state = state * log_decay[:, t, :, None, None].exp()
        error = (v[:, t, :, None] - k[:, t, :, None] @ state) * beta[:, t, :, None, None]
        state = state + k[:, t, :, :, None] * error
        loss += ((q[:, t, :, None] @ state)[:, :, 0] * torch.tensor(g[:, t])).sum()
    loss.backward()

    gradient = lg.grad(lambda x: (gated_delta_rule(*x, scale=1) * g.astype(np.float32)).sum())
    for found, x in zip(gradient([x.astype(np.float32) for x in arrays]), given):
        expected = x.grad.numpy()
        np.testing.assert_allclose(found.numpy(), expected, atol=2e-5 * abs(expected).max())


def recurrent(h, xs, w, reverse=False):
    def step(h, x):
        h = lg.tanh(h @ w + x)
        return h, h * x

    return lg.scan(step, h, xs, reverse=reverse)


def test_scan(thorough_device):
    arrays = normal(1, 2), normal(7, 1, 2), normal(2, 2)
    check_gradient(lambda *inputs: recurrent(*inputs, reverse=True), *arrays)
    check_second_order(recurrent, *arrays)


def test_a_longer_scan_needs_no_more_kernels_compiled():
    def programs(length):
        inputs = [lg.ones(shape).realize() for shape in [(4, 8), (length, 4, 8), (8, 8)]]
        gradients = lg.grad(lambda x: (recurrent(*x)[1] ** 2).sum())(inputs)
        return [kernel.program for kernel in lg.plan(*gradients).kernels]

    short, long = programs(20), programs(100)
    assert len(set(long)) == len(set(short))
    assert len(long) <= 10 * 100
