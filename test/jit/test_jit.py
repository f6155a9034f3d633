"""What `jit` keys on, what it sees, and what it refuses."""

import copy
import gc
import inspect
import warnings
import weakref
from collections import defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import lazygraph as lg
from lazygraph import nn

pytestmark = pytest.mark.usefixtures("device")
factor = 2


def ints(*values):
    return lg.asarray(values, lg.int32)


def test_captures_live_side_by_side():
    f = lg.jit(lambda x, scaled=False: x * 2 if scaled else x + 1)
    square = ints(1, 2, 3, 4).reshape(2, 2)
    for _ in range(3):
        assert f(square).tolist() == [[2, 3], [4, 5]]
        assert f(square.T).tolist() == [[2, 4], [3, 5]]
        assert f(square, scaled=True).tolist() == [[2, 4], [6, 8]]
        assert f(ints(1)).tolist() == [2]
        assert f(lg.asarray([0.5])).tolist() == [1.5]
    assert f.captures == 5


def test_devices_are_part_of_the_key(device):
    f, ones = lg.jit(lambda x: x + 1), lg.jit(lambda: lg.ones(1))
    for name in (device, "cpu", device):
        assert f(lg.asarray([1], lg.int32, name)).device is lg.get_device(name)
        with lg.configure(device=name):
            assert ones().device is lg.get_device(name)


@pytest.mark.parametrize("kind", [float, np.float32])
def test_zeros_of_either_sign_and_nan(kind):
    f, x = lg.jit(lambda x, k: x * k), lg.asarray([1.0])
    assert [np.signbit(f(x, kind(k)).item()) for k in (0.0, -0.0)] == [False, True]
    assert all(np.isnan(f(x, kind("nan")).item()) for _ in range(2))
    assert f.captures == 3


def test_sets_and_slices_are_keyed_by_value():
    f, x, chosen = lg.jit(lambda x, part, chosen: x[part] * len(chosen)), ints(1, 2), {1}
    assert f(x, slice(1), chosen).tolist() == [1]
    chosen.add(2)
    assert f(x, slice(1), chosen).tolist() == [2]
    at = lg.variable("at", 0, 1)
    for value in (0, 1):
        start = at.bind(value)
        assert f(x, slice(start, start + 1), chosen).tolist() == [2 + 2 * value]


def test_storage_shared_between_arguments_and_with_captured_tensors():
    state = ints(1)

    @lg.jit
    def f(a, b):
        a += 10
        return b + state

    for _ in range(2):
        state.assign(1)
        x = ints(2)
        assert f(ints(2), ints(3)).item() == 4
        assert f(x, x).item() == 13
        assert f(state, ints(3)).item() == 14
        assert f(ints(2), state).item() == 22


def test_offsets_and_variables_are_run_time_values():
    f, x = lg.jit(lambda part, n: part[:n].sum() + n), lg.arange(256, dtype=lg.int32)
    n = lg.variable("n", 0, 3)
    for start, count in [(1, 1), (7, 3), (33, 0), (251, 2)]:
        assert f(x[start : start + 3], n.bind(count)).item() == count + sum(
            range(start, start + count)
        )
    assert f.captures == 1


def test_results_with_run_time_sizes():
    f, n = lg.jit(lambda x, n: (x[:n] * 2, x[n:], n + 1)), lg.variable("n", 0, 3)
    results = [f(ints(1, 2, 3), n.bind(count)) for count in (1, 3, 2)]
    found = [(a.tolist(), b.tolist(), int(c)) for a, b, c in results]
    assert found == [([2], [2, 3], 2), ([2, 4, 6], [], 4), ([2, 4], [3], 3)]
    assert f.captures == 1


def test_frequent_capture_warns_once_and_names_the_cause():
    f, x = lg.jit(lambda x, k: x * k), ints(1)
    with pytest.warns(UserWarning, match="a Python value") as caught:
        for k in range(40):
            f(x, k)
    assert [warning.filename for warning in caught] == [__file__]


def test_many_instances_do_not_warn_and_are_not_kept():
    class Layer:
        @lg.jit
        def apply(self, x):
            return x * self.w

    with warnings.catch_warnings(action="error"):
        for value in range(20):
            layer = Layer()
            layer.w = ints(value)
            assert layer.apply(ints(2)).item() == 2 * value
    reference = weakref.ref(layer.w)
    del layer
    gc.collect()
    assert reference() is None


def test_results_are_new_unless_they_are_views_of_state():
    state = ints(0, 0)

    @lg.jit
    def f():
        state.assign(state + 1)
        return state[:1], state.copy(), ints(5), state * 2, state * 2

    results = [f() for _ in range(3)]
    for _, _, constant, first, _ in results[:2]:
        constant += 1
        first[0] = -1
    found = [[x.tolist() for x in result] for result in [*results[:2], f()]]
    assert found == [
        [[4], [1, 1], [6], [-1, 2], [2, 2]],
        [[4], [2, 2], [6], [-1, 4], [4, 4]],
        [[4], [4, 4], [5], [8, 8], [8, 8]],
    ]


def test_random_numbers_stay_fresh():
    def draws(draw):
        lg.random.seed(0)
        return [draw().item() for _ in range(4)]

    jitted = lg.jit(lambda: lg.random.uniform(()))
    assert draws(jitted) == draws(jitted.__wrapped__)
    assert len(set(draws(jitted))) == 4


def test_a_replay_does_not_write_a_twin_of_its_argument():
    step, x = lg.jit(lambda x: x.assign(x * 2)), ints(1)
    for _ in range(2):
        a, b = x + 1, x + 1
        lg.realize(a, b)
        assert (step(a).item(), b.item()) == (4, 2)


def test_closure_and_global_names(monkeypatch):
    bias = ints(1)
    f = lg.jit(lambda x: x * factor + bias)
    assert f(ints(1)).item() == 3
    bias = ints(10)
    assert f(ints(1)).item() == 12
    monkeypatch.setitem(globals(), "factor", 5)
    assert f(ints(1)).item() == 15
    bias += 10
    assert (f(ints(1)).item(), f.captures) == (25, 3)


def test_other_python_state_is_frozen():
    options = {"k": 2}
    f = lg.jit(lambda x: x * options["k"])
    f(ints(1))
    options["k"] = 3
    assert f(ints(1)).item() == 2
    with lg.configure(replay=False):
        assert f(ints(1)).item() == 3


@pytest.mark.parametrize("base", [object, nn.Module])
def test_state_that_the_first_call_creates(base):
    class Total(base):
        total = None

        @lg.jit
        def add(self, x):
            if self.total is None:
                self.total = lg.zeros_like(x)
            self.total += x
            return self.total + 0

    total = Total()
    assert [total.add(ints(n)).item() for n in range(1, 5)] == [1, 3, 6, 10]
    assert total.add.captures == 2


@pytest.mark.parametrize("kept", [lambda x: x, lambda x: x[1:], lambda x: x + 1])
def test_an_escape_raises(kept):
    log = []
    f = lg.jit(lambda x: log.append(kept(x)))
    f(ints(1, 2))
    with pytest.raises(lg.TraceError, match="assign"):
        f(ints(1, 2))


def test_changing_a_container_among_the_arguments_raises():
    def step(state):
        state["h"] = state["h"] + 1

    with pytest.raises(lg.TraceError, match="assign"):
        lg.jit(step)({"h": ints(1)})


@pytest.mark.parametrize("read", [lambda x: x.item(), bool, np.asarray, lambda x: x[x > 0]])
def test_reading_a_traced_value_names_the_line(read):
    captured = ints(1)
    line = read.__code__.co_firstlineno if inspect.isfunction(read) else None
    for function in (lambda x: read(x + 1), lambda x: read(captured)):
        at = line or function.__code__.co_firstlineno
        with pytest.raises(lg.TraceError, match=rf"test_jit\.py:{at}\b"):
            lg.jit(function)(ints(1))


def test_branching_on_a_variable_raises_unless_its_bounds_decide():
    n = lg.variable("n", 1, 9).bind(3)
    assert lg.jit(lambda n: n > 0)(n) is True
    with pytest.raises(lg.TraceError, match="call to call"):
        lg.jit(lambda n: n > 2)(n)


def test_reading_a_constant_bakes_in_nothing_else():
    @lg.jit
    def f(x):
        constant = lg.zeros(1, lg.int32).contiguous()
        before = constant + x
        add = constant[0:1]
        add += 5
        constant[0] = constant[0] + 1
        return before + constant.item()

    assert [f(ints(n)).item() for n in (1, 2)] == [7, 8]


def test_a_node_shared_with_older_code_bakes_in_nothing():
    outer = lg.arange(2, dtype=lg.int32)
    f = lg.jit(lambda x: (lg.arange(2, dtype=lg.int32) + x) * 10 + outer)
    assert [f(ints(n, n)).tolist() for n in (1, 2)] == [[10, 21], [20, 31]]


def test_host_data_of_the_function_is_uploaded_once(device, monkeypatch):
    f, x = lg.jit(lambda x: x + ints(1, 2)), ints(1, 1).realize()
    f(x)
    monkeypatch.setattr(lg.get_device(device), "upload", None)
    assert f(x).tolist() == [2, 3]


def test_containers_keep_their_types():
    @dataclass
    class Record:
        x: lg.Tensor

    Pair = namedtuple("Pair", "first second")

    @lg.jit
    def f(record, table):
        return Pair(Record(record.x + record.extra), table)

    for n in (1, 2):
        record = Record(ints(n))
        record.extra = ints(10 * n)
        result = f(record, defaultdict(list))
        assert (result.first.x.item(), result.second["new"]) == (11 * n, [])
    assert f.captures == 1


def test_a_function_that_raises_has_done_what_it_did_and_can_be_called_again():
    @lg.jit
    def f(x, fails):
        x += 1
        if fails:
            raise KeyError

    x = ints(0)
    for _ in range(2):
        with pytest.raises(KeyError):
            f(x, True)
        f(x, False)
    assert x.item() == 4


def test_replays_leave_memory_flat(device):
    state, x = lg.zeros(64, lg.int32), lg.ones(64, lg.int32)
    step = lg.jit(lambda x: state.assign(state + x) * 2)

    def used(calls):
        for _ in range(calls):
            step(x)
        gc.collect()
        return sum(slab.free.used for slab in lg.get_device(device).slabs), len(gc.get_objects())

    used(100)
    (memory, objects), (later_memory, later_objects) = used(100), used(1000)
    assert later_memory <= memory and later_objects < objects + 100
    assert state.tolist() == [1200] * 64


def test_a_module_that_is_reset_may_create_its_state_again():
    class Memory(nn.Module):
        @lg.jit
        def forward(self, x):
            self.first = x + 0 if self.first is None else self.first
            return self.first + x

    memory = Memory()
    for n in (1, 2, 3):
        memory.first = None
        assert memory(ints(n)).item() == 2 * n


def test_a_deep_copy_has_captures_of_its_own():
    class Counter:
        def __init__(self):
            self.count, self.step = ints(0), lg.jit(self.advance)

        def advance(self):
            self.count += 1

    first = Counter()
    first.step()
    second = copy.deepcopy(first)
    second.step()
    assert (first.count.item(), second.count.item()) == (1, 2)


def test_a_returned_slice_is_where_the_caller_cut_it():
    f, x = lg.jit(lambda part: part[1:]), ints(0, 0, 0, 0, 0, 0).realize()
    for part in [f(x[1:3]), f(x[3:5])]:
        part += 1
    assert not lg.plan(x).graph.edges
    assert x.tolist() == [0, 0, 1, 0, 1, 0]


def test_a_raw_store_from_before_the_call_raises():
    x = ints(1)
    after = x.uop.after(x.uop.store(ints(2).uop))
    with pytest.raises(lg.TraceError, match="inside the function"):
        lg.jit(lambda: lg.Tensor(after))()
    assert x.item() == 1


def test_capturing_a_tensor_settles_a_write_from_it_whose_target_was_written_again_and_dropped():
    @lg.kernel
    def take_first(total, parts, x):
        total[0] += parts[0] + x[0]
        parts[0] = 0

    x, total, parts = lg.asarray([3]), lg.asarray([0]), lg.empty(2, int)
    parts[:1] = x
    take_first(total, parts, x)
    del parts
    assert lg.jit(lambda: x + 1)().item() == 4 and total.item() == 6


class Moody(nn.Module):
    def forward(self, x):
        return x + 1 if self.training else x - 1


def test_each_mode_keeps_its_capture():
    model, bystander, x = nn.Sequential(Moody(), Moody()), Moody(), lg.asarray(0)
    forward = lg.jit(model)
    for _ in range(3):
        for first, second, expected in [(True, True, 2), (False, False, -2), (True, False, 0)]:
            model.train(first)[1].training = second
            bystander.train(not bystander.training)
            assert forward(x).item() == expected
    assert forward.captures == 3


def test_a_replay_leaves_the_mode_that_the_function_would():
    model, x = Moody(), lg.asarray(0)
    train, evaluate = (lg.jit(lambda x, mode=mode: model.train(mode)(x)) for mode in (True, False))
    for _ in range(3):
        for step, expected in [(train, 1), (evaluate, -1), (evaluate, -1), (train, 1)]:
            assert step(x).item() == expected and model.training == (step is train)
    assert (train.captures, evaluate.captures) == (2, 2)


def test_the_first_call_in_each_mode_may_create_state():
    model, made = Moody(), {}

    @lg.jit
    def step(x):
        return made.setdefault(model.training, x * 0).assign(model(made[model.training])) + 0

    found = [step(lg.asarray(0)).item() for mode in [True, False] * 3 if model.train(mode)]
    assert found == [1, -1, 2, -2, 3, -3]


@pytest.mark.parametrize("replay", [True, False])
def test_a_write_to_a_host_argument_is_not_lost_quietly(replay):
    @lg.jit
    def advance(state):
        state += 1

    with lg.configure(replay=replay):
        for _ in range(2):  # a capture, and then a replay
            with pytest.raises(lg.TraceError, match="writes a NumPy array"):
                advance(np.zeros(2))


def test_a_read_inside_numpy_names_the_callers_line():
    with pytest.raises(lg.TraceError, match=r"test_jit\.py:\d+ reads a tensor"):
        lg.jit(lambda x: np.linalg.norm(x))(lg.ones(2))
