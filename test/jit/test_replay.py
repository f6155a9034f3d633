"""Replays that other systems have got wrong: on each kind of tensor, small and large."""

import numpy as np
import pytest
from conftest import as_default
from targets import MAKERS

import lazygraph as lg
from lazygraph import nn
from lazygraph.settings import settings
from lazygraph.testing import check_orders

pytestmark = pytest.mark.parametrize("make", MAKERS)


@pytest.fixture(autouse=True, params=["cpu", "opencl", "cpu, not waiting"])
def device(request, monkeypatch):
    """With one thread, a replay that is not waited for stands still until something needs it."""
    name, *is_lagging = request.param.split(",")
    if is_lagging:
        monkeypatch.setattr(lg, "jit", lg.jit(wait=False))
        monkeypatch.setattr(settings, "threads", 1)
    yield from as_default(name)


class Scale(nn.Module):
    def __init__(self, w):
        self.w = w

    @lg.jit
    def forward(self, x):
        return x * self.w


def test_a_result_outlives_later_calls(make):
    f = lg.jit(lambda x: x * 3)
    a, b, c = f(make([1])), f(make([5])), f(make([7]))
    make.check(b - a, [12])
    make.check(c - b, [6])
    assert f.captures == 1


def test_sliding_window(make):
    push, w = lg.jit(lambda w, n: lg.concat([w[1:], n])), make([1, 2, 3])
    for n in range(4, 8):
        w = push(w, make([n]))
        make.check(w, [n - 2, n - 1, n])
    assert push.captures == 1


def test_python_values_are_part_of_the_key(make):
    f, x = lg.jit(lambda x, k: x * k), make([1])
    for k in (2, 3, 4, 2):
        make.check(f(x, k), [k])
    for k, dtype in [(1, lg.int64), (1.0, lg.float32), (True, lg.bool)] * 2:
        result = f(x > 0, k)
        assert result.dtype == dtype
        make.check(result, [1])
    assert f.captures == 6


def test_new_weights(make):
    net, x = Scale(make([2])), make([5])
    make.check(net(x), [10])
    net.w[:] = 3
    make.check(net(x), [15])
    assert net.forward.captures == 1
    net.w = make([4])
    make.check(net(x), [20])


def test_each_view_has_its_own_sum(make):
    f, w = lg.jit(lambda x: x.sum(0, lg.int32)), make(list(range(1, 9)))
    views = [w[0:2], w[2:4], w[::4], lg.broadcast_to(w[3], (2, make.width)), w]
    for view, total in zip(views * 2, [3, 7, 6, 8, 36] * 2):
        make.check(f(view), total)


@pytest.mark.parametrize("base", [object, nn.Module])
def test_rebinding_state_advances_or_raises(make, base):
    class Counter(base):
        @lg.jit
        def step(self):
            self.h = self.h + 1

    counter = Counter()
    counter.h = make([0])
    counter.step()
    make.check(counter.h, [1])
    with pytest.raises(lg.TraceError, match="assign"):
        counter.step()


def test_two_instances_nesting_and_containers(make):
    two, three = Scale(make([2])), Scale(make([3]))

    @lg.jit
    def both(tree):
        x = tree["a"][0][1]
        return {"sum": [two(x) + three(x)]}

    for value in (1, 2):
        make.check(two(make([value])), [2 * value])
        make.check(three(make([value])), [3 * value])
        make.check(both({"a": [(None, make([value]))]})["sum"][0], [5 * value])
    assert both.captures == 1


def test_a_lazy_reader_keeps_what_a_replay_overwrites(make):
    state, argument = make([1]), make([10])

    @lg.jit
    def step(x):
        state.assign(state + 1)
        x += 1

    seen = []
    for _ in range(3):
        seen.append(state + argument)
        step(argument)
    for tensor, value in zip([*seen, state + argument], [11, 13, 15, 17]):
        make.check(tensor, [value])


def test_state_that_only_replays_have_met_for_a_while_is_still_guarded(make):
    state = make([0])
    step = lg.jit(lambda: state.assign(state + 1))
    seen, places = [], []
    for look in (lambda: seen.append(state * 1), lambda: places.append(state.uop)) * 2:
        for _ in range(3):
            step()
        look()
    step()
    for tensor, value in zip([*seen, state], [3, 9, 13]):
        make.check(tensor, [value])
    with pytest.raises(lg.StaleError):
        lg.Tensor(places[-1].after(places[-1].store(places[0])))


def test_a_refilled_host_array(make):
    total, host = make([0]), make.array([0])
    add = lg.jit(lambda chunk: total.assign(total * 10 + chunk))
    pending = []
    for digit in range(1, 7):
        host[...] = digit
        add(host if digit % 2 else lg.asarray(host))
        pending.append(lg.asarray(host))
    make.check(total, [123456])
    for digit, upload in enumerate(pending, 1):
        make.check(upload, [digit])


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "jit"])
def test_the_host_array_is_never_written(make, wrap):
    host, add = make.array([1]), wrap(lambda x, y: x.assign(x + y))
    for _ in range(3):
        make.check(add(lg.asarray(host), make([5])), [6])
        assert (host == 1).all()


def test_replay_changes_no_bit(make):
    def build():
        state = make([1, 2], np.float32) / 3

        @lg.jit
        def step(x):
            state.assign(state * 0.7 + x)
            return state / 7

        return [step(make([n, n + 1], np.float32)).realize() for n in range(3)]

    assert check_orders(build, orders=4)[2][0, 0] == pytest.approx((0.343 / 3 + 0.7 + 2) / 7)


def test_memory_that_queued_work_reads_is_not_reused_early(make):
    triple, results = lg.jit(lambda x: x * 3), []
    with lg.configure(poison=True):
        for value in range(1, 7):
            x = make([value]).realize()
            results.append(triple(x) if value % 2 else (x * 3).realize())
            del x
    for value, result in enumerate(results, 1):
        make.check(result, [3 * value])
