"""Layers and operators against plain float64 NumPy."""

from itertools import pairwise
from statistics import NormalDist

import numpy as np
import pytest
from conftest import THOROUGH
from oracle import open_device

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn import functional


def draw(seed, *shapes):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def assert_close(got, wanted, tolerance=1e-5):
    got = np.asarray(got, np.float64)
    assert got.shape == wanted.shape
    assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


def attention(q, k, v, allowed, bias=0):
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.where(allowed, np.exp(q @ k.mT / np.sqrt(q.shape[-1]) + bias), 0)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def delta_rule(q, k, v, g, beta, state):
    """Updates `state`, which should be float64."""
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
    out = np.zeros(v.shape)
    for t in range(v.shape[1]):
        state *= np.exp(g[:, t].astype(float)).reshape(*state.shape[:2], -1, 1)
        error = v[:, t] - np.einsum("bhkv,bhk->bhv", state, k[:, t])
        state += np.einsum("bhk,bhv->bhkv", k[:, t], beta[:, t, :, None] * error)
        out[:, t] = np.einsum("bhkv,bhk->bhv", state, q[:, t]) / np.sqrt(k.shape[-1])
    return out


def delta_net(layer, x):
    w = {key: value.numpy().astype(float) for key, value in layer.state_dict().items()}
    batch, time, _ = x.shape

    def project(name):
        return x @ w[f"in_proj_{name}.weight"].T

    def silu(x):
        return x / (1 + np.exp(-x))

    window = np.pad(project("qkv"), [(0, 0), (3, 0), (0, 0)])
    mixed = silu(
        sum(window[:, tap : tap + time] * w["conv1d.weight"][:, 0, tap] for tap in range(4))
    )
    keys = layer.key_heads * layer.key_dim
    q, k, v = np.split(mixed, [keys, 2 * keys], -1)
    q, k = (a.reshape(batch, time, layer.key_heads, -1) for a in (q, k))
    q, k = (a / np.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
    g = -np.exp(w["A_log"]) * np.logaddexp(0, project("a") + w["dt_bias"])
    state = np.zeros((batch, layer.value_heads, layer.key_dim, layer.value_dim))
    v = v.reshape(batch, time, layer.value_heads, -1)
    out = delta_rule(q, k, v, g, 1 / (1 + np.exp(-project("b"))), state)
    out = out / np.sqrt((out * out).mean(-1, keepdims=True) + 1e-6) * w["norm.weight"]
    out = out.reshape(batch, time, -1) * silu(project("z"))
    return out @ w["out_proj.weight"].T, window[:, -3:], state


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("bf16", 7e-3), ("f16", 1e-3)])
def test_causal_attention_over_a_cache(device, precision, tolerance):
    q, k, v = draw(0, (2, 6, 65, 112), (2, 2, 200, 112), (2, 2, 200, 40))

    @lg.jit
    def attend(q, k, v, time, start):
        return functional.scaled_dot_product_attention(
            q[:, :, :time],
            k[:, :, : start + time],
            v[:, :, : start + time],
            is_causal=True,
            offset=start,
            enable_gqa=True,
            precision=precision,
        )

    for time, start in [(1, 0), (63, 0), (65, 135), (1, 133)]:
        stop = start + time
        unseen = np.arange(200)[:, None] >= stop
        cache = [lg.asarray(np.where(unseen, np.nan, x)) for x in (k, v)]
        got = attend(
            lg.asarray(q),
            *cache,
            lg.variable("t", 1, 65).bind(time),
            lg.variable("s", 0, 199).bind(start),
        )
        wanted = attention(
            q[:, :, :time], k[:, :, :stop], v[:, :, :stop], np.tri(time, stop, start)
        )
        assert_close(got, wanted, tolerance)
    assert attend.captures == 1


def test_cached_attention_stores_each_key_once_and_attends_to_it(device):
    q, k, v = draw(6, (2, 4, 40, 16), (2, 2, 40, 16), (2, 2, 40, 8))
    cache = tuple(lg.full((2, 2, 70, dim), np.nan) for dim in (16, 8))
    attend = lg.jit(lambda q, k, v, start: functional.cached_attention(q, k * 2, v, cache, start))
    got = []
    for start, stop in pairwise([0, 30, *range(31, 41)]):
        parts = (lg.asarray(x[:, :, start:stop]) for x in (q, k, v))
        got.append(attend(*parts, lg.variable("start", 0, 39).bind(start)).numpy())
    assert_close(np.concatenate(got, 2), attention(q, k * 2, v, np.tri(40, dtype=bool)))
    for held, wanted in zip(cache, (k * 2, v)):
        np.testing.assert_array_equal(held[:, :, :40].numpy(), wanted)
        assert np.isnan(held[:, :, 40:].numpy()).all()


@THOROUGH
@pytest.mark.parametrize("dim", [64, 256])
def test_attention_on_warpgroups_inside_and_on_the_diagonal(dim):
    q, k, v = draw(7, (1, 2, 150, dim), *[(1, 1, 333, dim)] * 2)
    tensors = (lg.asarray(x, device=open_device("fragments")) for x in (q, k, v))
    got = functional.scaled_dot_product_attention(
        *tensors, is_causal=True, offset=183, enable_gqa=True, precision="f16"
    )
    assert_close(got, attention(q, k, v, np.tri(150, 333, 183, bool)), 1e-3)


def test_attention_with_a_length_and_an_offset_for_each_row(device):
    q, k, v = draw(5, (3, 2, 2, 16), (3, 2, 70, 16), (3, 2, 70, 16))
    lengths, offsets = np.array([70, 0, 33]), np.array([5, 0, 32])
    real = np.arange(70) < lengths[:, None, None, None]
    cache = [lg.asarray(np.where(real.mT, x, np.nan)) for x in (k, v)]
    got = functional.scaled_dot_product_attention(
        lg.asarray(q),
        *cache,
        is_causal=True,
        lengths=lg.asarray(lengths),
        offset=lg.asarray(offsets),
    )
    seen = np.array([np.tri(2, 70, offset, bool) for offset in offsets])[:, None]
    assert_close(got, attention(q, k, v, real & seen))


def test_masked_attention(device):
    q, k, v, bias = draw(1, (1, 2, 3, 16), (1, 2, 70, 16), (1, 2, 70, 16), (2, 3, 70))
    allowed = bias[0] > 0
    allowed[1] = False
    tensors = list(map(lg.asarray, (q, k, v)))
    assert_close(
        functional.scaled_dot_product_attention(*tensors, lg.asarray(allowed)),
        attention(q, k, v, allowed),
    )
    assert_close(
        functional.scaled_dot_product_attention(*tensors, lg.asarray(bias)),
        attention(q, k, v, True, bias),
    )


@pytest.mark.parametrize("per_channel", [False, True])
def test_delta_rule_with_lengths(device, per_channel):
    heads = (2, 65, 4)
    q, k, v, g, beta, state = draw(
        2,
        (2, 65, 2, 112),
        (2, 65, 2, 112),
        (*heads, 20),
        heads + (112,) * per_channel,
        heads,
        (2, 4, 112, 20),
    )
    inputs = [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -abs(g), 1 / (1 + np.exp(-beta))]
    for lengths in ([65, 1], [0, 63]):
        held = lg.asarray(state)
        got = functional.gated_delta_rule(
            *map(lg.asarray, inputs), held, lengths=lg.asarray(lengths)
        )
        wanted, final = np.zeros(v.shape), state.astype(float)
        for row, length in enumerate(lengths):
            parts = (x[row : row + 1, :length] for x in inputs)
            wanted[row, :length] = delta_rule(*parts, final[row : row + 1])
        assert_close(got, wanted)
        assert_close(held, final)


@pytest.mark.parametrize(
    "case",
    [
        *("random", "fast decay", "no decay", "one token repeated", "growth"),  # the same kernels
        *(pytest.param(case, marks=THOROUGH) for case in ("by channel", "lengths")),
    ],
)
def test_chunked_delta_rule_equals_the_recurrence(case):
    """Chunks run only on matrix fragments, which are emulated where there are none."""
    device = open_device("fragments")
    q, k, v, g, beta, state = draw(
        4, *[(1, 65, 1, 112)] * 2, (1, 65, 2, 20), *[(1, 65, 2)] * 2, (1, 2, 112, 20)
    )
    g = {"fast decay": g * 0 - 3, "no decay": g * 0, "growth": abs(g) / 50}.get(case, -abs(g) / 10)
    g = g[..., None] * abs(k) * 20 if case == "by channel" else g
    q, k, v = (np.repeat(x[:, :1], 65, 1) if case == "one token repeated" else x for x in (q, k, v))
    inputs = [q, k, v, g, 1 / (1 + np.exp(-beta))]
    for length in (1, 63, 65):
        time, held = lg.variable("time", 1, 65).bind(length), lg.asarray(state, device=device)
        tensors = [lg.asarray(x, device=device)[:, :time] for x in inputs]
        lengths = lg.asarray([length], device=device) if case == "lengths" else None
        if lengths is not None:
            tensors = [lg.asarray(x, device=device) for x in inputs]
            for tensor in tensors:
                tensor[:, time:] = np.nan
        got = functional.gated_delta_rule(
            *tensors, held, lengths=lengths, normalize=True, precision="bf16"
        )[:, :length]
        assert "delta_chunk_scan" in [kernel.name for kernel in lg.plan(got).kernels]
        parts, final = [x[:, :length] for x in inputs], state.astype(float)
        parts[:2] = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in parts[:2])
        assert_close(got, delta_rule(*parts, final), 7e-3)
        assert_close(held, final, 7e-3)


@pytest.fixture
def layer(device):
    lg.random.seed(0)
    layer = nn.GatedDeltaNet(32, key_heads=2, value_heads=4, key_dim=16, value_dim=8)
    layer.norm.weight, layer.dt_bias = lg.random.normal(8), lg.random.normal(4) - 2
    return layer


def test_delta_net_chunks_equal_steps(layer):
    (x,) = draw(3, (2, 9, 32))
    wanted = delta_net(layer, x)
    step = lg.jit(layer)
    for cuts in ([], [2, 3, 7], list(range(1, 9))):
        state, outputs = layer.initial_state(2), []
        for part in np.split(x, cuts, axis=1):
            padded = lg.asarray(
                np.pad(part, [(0, 0), (0, 9 - part.shape[1]), (0, 0)], constant_values=np.nan)
            )
            time = lg.variable("time", 1, 9).bind(part.shape[1])
            outputs.append(
                step(lg.asarray(part) if len(cuts) == 8 else padded[:, :time], state).numpy()
            )
        for got, expected in zip([np.concatenate(outputs, 1), *state], wanted):
            assert_close(got, expected)


def test_padding_changes_no_state(layer):
    (x,) = draw(6, (3, 9, 32))
    lengths, state = [9, 2, 5], layer.initial_state(3)
    padded = np.where(np.arange(9)[:, None] < np.array(lengths)[:, None, None], x, np.nan)
    out = layer(lg.asarray(padded), state, lg.asarray(lengths))
    for row, length in enumerate(lengths):
        got = out[row, :length], state.conv[row], state.recurrent[row]
        for part, expected in zip(got, delta_net(layer, x[row : row + 1, :length])):
            assert_close(part, expected[0])


@pytest.mark.parametrize("evaluated", [False, True])
def test_delta_net_with_the_convolution_state_packed_into_the_recurrent_one(layer, evaluated):
    """The write-back reaches the scan kernel only through the recurrent state's AFTER."""
    x = lg.random.normal((1, 6, 32))
    conv, recurrent = layer.initial_state()
    if evaluated:
        lg.realize(x, conv, recurrent, *layer.state_dict().values())
    outputs = []
    for part in (x[:, :3], x[:, 3:]):
        window = lg.concat([conv, layer.in_proj_qkv(part)], axis=1)
        mixed = functional.silu(layer.conv1d(window)[:, 3:])
        q, k, v = lg.split(mixed, [32, 64], axis=-1)
        q, k = (a.reshape(1, 3, 2, 16) for a in (q, k))
        q, k = (a / lg.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
        g = -lg.exp(layer.A_log) * functional.softplus(layer.in_proj_a(part) + layer.dt_bias)
        state = lg.Tensor(recurrent.uop.after(conv.uop.store(window[:, -3:].uop)))
        beta = functional.sigmoid(layer.in_proj_b(part))
        out = layer.norm(functional.gated_delta_rule(q, k, v.reshape(1, 3, 4, 8), g, beta, state))
        outputs.append(
            layer.out_proj(out.reshape(1, 3, 32) * functional.silu(layer.in_proj_z(part)))
        )
    results = [lg.concat(outputs, axis=1).numpy(), conv, recurrent]
    for got, expected in zip(results, delta_net(layer, x.numpy())):
        assert_close(got, expected)


def test_activations(device):
    x = np.linspace(-30, 30, 101)
    wanted = {
        functional.relu: np.maximum(x, 0),
        functional.sigmoid: 1 / (1 + np.exp(-x)),
        functional.softplus: np.logaddexp(0, x),
        functional.softmax: np.exp(x) / np.exp(x).sum(),
        functional.gelu: x * np.array([NormalDist().cdf(v) for v in x]),
    }
    for function, expected in wanted.items():
        assert_close(function(lg.asarray(x, lg.float32)), expected)


def test_lists_may_hold_a_parent_or_a_second_name():
    model, layer = nn.Module(), nn.Linear(2, 2, bias=False)
    model.layer, model.order, layer.parents = layer, [layer], [model]
    model.order.append(model.order)
    assert [*model.eval().state_dict()] == ["layer.weight", "order.0.weight"]
    model.load_state_dict({"layer.weight": np.eye(2, dtype=np.float32)})
    assert layer.weight.tolist() == [[1, 0], [0, 1]] and not layer.training
    del model.layer
    with pytest.raises(ValueError, match="each list the other"):
        model.state_dict()


def test_load_state_dict_changes_all_or_nothing():
    layers = nn.ModuleList([nn.Linear(2, 3), nn.RMSNorm(3)])
    state = {"0.weight": np.ones((3, 2)), "0.bias": np.zeros(3), "1.weight": np.ones(4)}
    before = layers[0].weight.numpy()
    with pytest.raises(ValueError, match=r"1.weight should have shape \(3,\)"):
        layers.load_state_dict(state)
    assert np.array_equal(layers[0].weight.numpy(), before)
    layers.load_state_dict(state | {"1.weight": np.ones(3)})
    assert layers[0](lg.asarray([1.0, 2.0])).tolist() == [3, 3, 3]


def test_random_numbers_are_seeded_and_fresh_under_jit(device):
    sample = lg.jit(lambda: lg.random.normal(100_000, mean=1, std=2))
    lg.random.seed(1)
    first = [sample().numpy() for _ in range(4)]
    lg.random.seed(1)
    assert all(np.array_equal(lg.random.normal(100_000, 1, 2).numpy(), drawn) for drawn in first)
    assert abs(np.corrcoef(first) - np.eye(4)).max() < 0.02
    np.testing.assert_allclose(np.quantile(first, [0.02275, 0.5, 0.84134]), [-3, 1, 3], atol=0.04)
