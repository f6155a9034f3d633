"""`lg.scan` against a Python loop over NumPy arrays."""

import numpy as np
import pytest

import lazygraph as lg

RNG = np.random.default_rng(0)
MODES = pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["eager", "jit"])


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


@MODES
@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrent_layer_over_nested_containers(device, wrap, reverse):
    def layer(weight, hidden, xs):
        def step(carry, x):
            new = lg.tanh(carry["hidden"] @ weight + x[0]) * x[1]
            return {"count": carry["count"] + 1, "hidden": new}, (carry["hidden"], None, new.sum())

        return lg.scan(step, {"hidden": hidden, "count": 0}, xs, reverse=reverse)

    layer = wrap(layer)
    for _ in range(2):  # under jit, the second is a replay
        weight, hidden, xs, gates = floats(8, 8) / 3, floats(8), floats(7, 8), floats(7)
        given = lg.asarray(hidden)
        last, ys = layer(lg.asarray(weight), given, (lg.asarray(xs), lg.asarray(gates)))
        np.testing.assert_array_equal(given, hidden)
        before, sums = np.empty((7, 8)), np.empty(7)
        for t in range(7)[:: -1 if reverse else 1]:
            before[t] = hidden
            hidden = np.tanh(hidden @ weight + xs[t]) * gates[t]
            sums[t] = hidden.sum()
        assert last["count"].item() == 7 and ys[1] is None
        for got, wanted in [(last["hidden"], hidden), (ys[0], before), (ys[2], sums)]:
            np.testing.assert_allclose(got, wanted, atol=1e-5)


@MODES
def test_carries_may_swap_and_be_written_in_place(device, wrap):
    def step(pair, _):
        a, b = pair
        a += b
        return (b, a), b

    first = lg.asarray(1)
    (a, b), ys = wrap(lambda x: lg.scan(step, (x, x), length=6))(first)
    assert (first.item(), a.item(), b.item(), ys.tolist()) == (1, 13, 21, [1, 2, 3, 5, 8, 13])


@MODES
def test_a_steps_writes_to_other_tensors_happen_once_each(device, wrap):
    total, xs = lg.zeros((), lg.int64), lg.arange(5)

    def step(_, x):
        total.assign(total * 10 + x)
        xs[...] = 9  # the scan has the data from before it
        return None, total

    _, ys = wrap(lambda: lg.scan(step, None, xs))()
    assert (ys.tolist(), total.item()) == ([0, 1, 12, 123, 1234], 1234)


@MODES
def test_scans_nest(device, wrap):
    def add(total, x):
        return total + x, total + x

    xs = np.arange(12).reshape(3, 4)
    _, ys = wrap(lambda xs: lg.scan(lambda total, row: lg.scan(add, total, row), 0, xs))(xs)
    np.testing.assert_array_equal(ys, xs.cumsum().reshape(3, 4))


def test_the_step_is_traced_once(device):
    calls = []

    def step(total, x):
        calls.append(1)
        return total + x, total

    _, ys = lg.scan(step, 0, lg.arange(500))
    assert ys.tolist() == [t * (t - 1) // 2 for t in range(500)] and len(calls) == 1


@MODES
def test_a_longer_scan_compiles_no_more_steps(device, wrap):
    def run(length):
        xs = floats(length, 4)
        scan = wrap(lambda xs: lg.scan(lambda c, x: (lg.sin(c) + x, c * x), lg.zeros(4), xs))
        with lg.profile() as profile:
            scan(lg.asarray(xs))[1].realize()
        return len(profile.kernels)

    assert run(40) == run(10) < 10


def test_no_steps(device):
    carry, ys = lg.scan(lambda c, x: (c + 1, x * 0.5), lg.ones(2), lg.zeros((0, 3), lg.int32))
    assert (carry.tolist(), ys.shape, ys.dtype) == ([1, 1], (0, 3), lg.float32)


@pytest.mark.parametrize(
    ("step", "xs", "length", "error", "message"),
    [
        (None, None, None, ValueError, "one length"),
        (None, np.ones(3), 4, ValueError, "one length"),
        (None, None, -1, ValueError, "one length"),
        (None, {"a": 1.0}, None, ValueError, r"xs\['a'\] has no axis"),
        (lambda c, x: c, None, 2, TypeError, "a pair"),
        (lambda c, x: (c / 2, None), None, 2, TypeError, "int64.*float32"),
        (lambda c, x: ((c, c), None), None, 2, TypeError, "structure"),
    ],
)
def test_errors(step, xs, length, error, message):
    with pytest.raises(error, match=message):
        lg.scan(step, 0, xs, length)


def test_a_bad_index_in_several_steps_still_raises(device):
    table = lg.arange(3)
    with pytest.raises(IndexError):
        lg.scan(lambda total, at: (total + table[at], total), 0, lg.arange(5))[0].tolist()
