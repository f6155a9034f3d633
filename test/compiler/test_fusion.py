"""What plain tensor code becomes: how many kernels, how many waits, and how much memory."""

import networkx as nx
import numpy as np
import pytest
from oracle import open_device

import lazygraph as lg
from lazygraph import lang
from lazygraph.llm import bench, loading
from lazygraph.llm.config import Config
from lazygraph.nn.functional import causal_conv1d, conv2d, rms_norm, sigmoid, silu, softmax
from lazygraph.runtime.cache import Recent
from lazygraph.schedule import inline
from lazygraph.tensor.core import evaluate
from lazygraph.testing import random_program


def draw(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def logistic(x):
    return 1 / (1 + np.exp(-x))


def normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 2.0**-23)


def convolved(state, new, weight, bias):
    window = np.concatenate([state, new], 1)
    total = bias + sum(window[:, tap : tap + new.shape[1]] * weight[:, tap] for tap in range(4))
    return total * logistic(total)


def conv_silu(state, new, weight, bias):
    return silu(causal_conv1d(lg.concat([state, new], axis=1), weight, bias)[:, 3:])


def layer_norm(x, weight):
    centred = x - x.mean(-1, keepdims=True)
    return centred / (centred * centred).mean(-1, keepdims=True) ** 0.5 * weight


def spread(x, post, r, comb):
    return x[:, None] * post[..., None] + (r[:, :, None] * comb[..., None]).sum(1)


CASES = {
    "conv": ([(2, 3, 40), (2, 9, 40), (40, 4), (40,)], conv_silu, convolved),
    "conv, channels first": (
        [(2, 40, 3), (2, 40, 9), (40, 4), (40,)],
        lambda state, new, *rest: conv_silu(state.mT, new.mT, *rest).mT.copy(),
        lambda state, new, *rest: convolved(state.mT, new.mT, *rest).mT,
    ),
    "collapse": ([(9, 4, 40), (9, 4)], *[lambda x, w: 0.5 * (x * w[..., None]).sum(1)] * 2),
    "gated collapse": (
        [(9, 4, 40), (9, 4, 40)],
        lambda x, gate: 0.5 * (x * sigmoid(gate)).sum(1),
        lambda x, gate: 0.5 * (x * logistic(gate)).sum(1),
    ),
    "spread": ([(9, 40), (9, 4), (9, 4, 40), (9, 4, 4)], spread, spread),
    "spread, plain residual": (
        [(9, 40), (9, 4), (9, 4, 40)],
        *[lambda x, post, r: x[:, None] * post[..., None] + r] * 2,
    ),
    "softmax": ([(9, 300)], softmax, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    "rms norm and gate": (
        [(9, 300), (9, 300)],
        lambda x, g: rms_norm(x) * silu(g),
        lambda x, g: normed(x) * g * logistic(g),
    ),
    "layer norm": ([(9, 300), (300,)], layer_norm, layer_norm),
    "matmul, bias, activation and residual": (
        [(9, 40), (40, 70), (70,), (9, 70)],
        lambda x, w, b, r: r + sigmoid(x @ w + b),
        lambda x, w, b, r: r + logistic(x @ w + b),
    ),
    "gated products": (
        [(9, 40), (40, 70), (40, 70)],
        lambda x, a, b: sigmoid(x @ a) * (x @ b),
        lambda x, a, b: logistic(x @ a) * (x @ b),
    ),
    "norm before a product with a vector": (
        [(1, 200), (200,), (300, 200)],
        lambda x, scale, w: rms_norm(x, weight=scale) @ w.T,
        lambda x, scale, w: normed(x) * scale @ w.T,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_kernel(device, name):
    shapes, lazy, eager = CASES[name]
    arrays = draw(*shapes)
    result = lazy(*(lg.asarray(array).realize() for array in arrays))
    assert len(lg.plan(result).kernels) == 1
    wanted = eager(*(array.astype(float) for array in arrays))
    assert np.linalg.norm(result.numpy() - wanted) < 1e-6 * np.linalg.norm(wanted)


def test_a_gather_of_few_elements_computes_only_those(device):
    (array,), labels = draw((9, 3000)), np.arange(9)[:, None] * 70
    x = lg.asarray(array).realize()
    shifted = x - x.max(1, keepdims=True)
    loss = (lg.log(lg.exp(shifted).sum(1)) - lg.take_along_axis(shifted, labels)[:, 0]).mean()
    assert lg.plan(loss).peak_bytes < array.nbytes // 8
    wanted = np.log(np.exp(array).sum(1)) - np.take_along_axis(array, labels, 1)[:, 0]
    np.testing.assert_allclose(loss.item(), wanted.mean(), rtol=1e-6)


def test_a_long_reduction_with_a_ragged_end_stores_no_operand(device):
    (array,) = draw(40_003)
    x = lg.asarray(array).realize()
    total = lg.exp(x).sum()
    assert lg.plan(total, x.std(), x.argmax()).peak_bytes < array.nbytes // 8
    np.testing.assert_allclose(total.item(), np.exp(array).sum(dtype=float), rtol=1e-6)


def test_a_small_lazy_argument_is_computed_in_a_custom_kernels_loads(device):
    @lg.kernel
    def difference(out, a, b):
        rows, columns = lang.tile(out.shape[0], 4), lang.span(out.shape[1])
        out[rows, columns] = a[rows, columns] - b[columns, rows]

    x, y = draw((5, 6), (6, 6))
    joined, out = (
        lg.concat([lg.asarray(x).realize(), lg.asarray(y).realize() * 2]),
        lg.empty((5, 6)),
    )
    difference(out, joined[6:], joined[2:8, 1:])
    del joined
    assert [kernel.name for kernel in lg.plan(out).kernels] == ["difference"]
    wanted = np.concatenate([x, y * 2])
    np.testing.assert_array_equal(out.numpy(), wanted[6:] - wanted[2:8, 1:].T)


def test_a_prologue_is_not_moved_past_a_write_to_its_input(device):
    x, w = draw((1, 200), (200, 200))
    held, weight = lg.asarray(x).realize(), lg.asarray(w).realize()
    held += rms_norm(held) @ weight.T
    np.testing.assert_allclose(held.numpy(), x + normed(x) @ w.T, atol=1e-4)


@pytest.mark.parametrize("where", ["cpu", "fragments"])
@pytest.mark.parametrize("kind", ["full_attention", "linear_attention"])
def test_a_decode_step_waits_at_most_six_times_a_layer(where, kind):
    device = open_device(where)

    def phases(layers):
        small = {"intermediate_size": 512, "vocab_size": 64, "layer_types": [kind] * layers}
        config = Config(bench.QWEN35_SHAPE | small | {"num_hidden_layers": layers})
        decoder = loading.assemble(config, bench.random_weights(config), device, exact=False)
        state = decoder.initial_state(4096, lg.float16)
        tensors = [tensor for layer in state for tensor in layer]
        lg.realize(*tensors)
        out = decoder(lg.asarray([1], device=device), lg.variable("at", 0, 4095).bind(5), state)
        return nx.dag_longest_path_length(lg.plan(out, *tensors).graph)

    assert phases(3) - phases(2) <= 6


def test_the_parts_of_a_split_product_fuse_with_their_use(device):
    x, w = draw((3, 40), (192, 40))
    a, b, c = lg.split(lg.asarray(x).realize() @ lg.asarray(w).realize().T, 3, -1)
    out, (first, second, third) = silu(a) * b + c, np.split(x @ w.T, 3, -1)
    assert len(lg.plan(out).kernels) == 1
    np.testing.assert_allclose(out.numpy(), first * logistic(first) * second + third, atol=1e-4)


def test_independent_large_temporaries_are_not_all_held_at_once():
    x = lg.ones(1 << 22).realize()
    results = [(x * n).contiguous()[:4] + 1 for n in range(50)]
    assert lg.plan(*results).peak_bytes < 3 * x.nbytes


def test_random_programs_with_everything_possible_inlined(device, monkeypatch):
    joined, join = [], inline._join
    monkeypatch.setattr(inline, "_MIN_MOVED", 0)
    monkeypatch.setattr(inline, "_join", lambda *steps: joined.append(join(*steps)))
    monkeypatch.setattr(evaluate, "plans", Recent(10_000))
    for seed in range(150 if device == "cpu" else 12):
        random_program(seed).check()
    assert joined


def test_a_mean_of_losses_reads_each_row_in_one_kernel(device):
    (x,) = draw((6, 50))

    def loss(xp, x):
        shifted = x - x.max(-1, keepdims=True)
        chosen = shifted[xp.arange(6), xp.arange(6) * 9]
        return (xp.log(xp.exp(shifted).sum(-1)) - chosen).mean()

    out = loss(lg, lg.asarray(x).realize())
    assert len(lg.plan(out).kernels) == 2
    np.testing.assert_allclose(out.item(), loss(np, x), rtol=1e-6)


def test_a_count_that_is_longer_than_its_axis_is_still_checked():
    with pytest.raises(IndexError):
        lg.ones((3, 4)).realize()[lg.arange(4), lg.arange(4)].numpy()


def test_an_outer_product_is_never_stored_however_many_parts_of_it_are_read():
    host = draw((40, 64), (9, 64))

    def shifted_sum(xp, x, taps):
        outer = xp.exp(x)[:, None] * taps
        return sum(outer[tap : tap + 32, tap] for tap in range(9))

    got = shifted_sum(lg, *map(lg.asarray, host))
    assert lg.plan(got).peak_bytes < 3 * host[0].nbytes
    np.testing.assert_allclose(got, shifted_sum(np, *host), 1e-4, 1e-4)


def test_what_derives_from_a_sum_down_columns_lies_as_that_does():
    """A depthwise convolution is such a sum, and its gradient reads its result beside its input."""
    x, filters = (lg.asarray(x, device="cpu") for x in draw((2, 64, 16, 16), (64, 1, 3, 3)))
    gradient = lg.grad(lambda w: (conv2d(x, w, padding=1, groups=64) ** 2).sum())(filters)
    sums = [kernel for kernel in lg.plan(gradient).kernels if "sum" in kernel.name]
    assert sums and not any("masked.gather" in kernel.source for kernel in sums)


def test_kernels_stay_small_along_a_chain_of_outer_products():
    """Each step reads the one before at several places, so inlining them all is exponential."""

    def chain(xp, x):
        for _ in range(9):
            outer = x[:, None] * x[None, :]
            x = xp.diagonal(outer) + outer[3]
        return x

    host = np.arange(64)
    got = chain(lg, lg.asarray(host))
    assert max(kernel.program.count("\n") for kernel in lg.plan(got).kernels) < 200
    np.testing.assert_array_equal(got, chain(np, host))
