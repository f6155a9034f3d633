"""The rules of program order: views, raw stores, custom kernels, host data and bad indices."""

import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from targets import add_into, add_one

import lazygraph as lg
from lazygraph import lang

pytestmark = pytest.mark.usefixtures("device")
plain_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "jit"])


def ints(*values):
    return lg.asarray(values, lg.int32)


def column(*values):
    return ints(*values)[:, None]


@plain_and_jit
@pytest.mark.parametrize(
    "view",
    [
        "x[1:]", "x.T", "x[0]", "x[0, 1, ...]", "x.reshape(-1)", "x[:, ::2].reshape(-1)",
        "x.T.reshape(-1)", "x[:, :3].reshape(-1)", "x[[0, 1]]", "x[0, 1]", "x.copy()",
    ],
)  # fmt: skip
def test_a_write_goes_through_where_numpy_gives_a_view(wrap, view):
    def program(x):
        y = eval(view)
        y += 100

    expected, call = np.arange(8, dtype=np.int32).reshape(2, 4), wrap(program)
    x = lg.asarray(expected)
    for _ in range(2):
        call(x), program(expected)
    assert x.tolist() == expected.tolist()


def test_a_computed_tensor_counts_as_c_ordered():
    y = lg.arange(6).reshape(2, 3).T + 0
    y.reshape(-1)[1] = -1
    assert y.tolist() == [[0, -1], [1, 4], [2, 5]]


def test_equal_expressions_have_their_own_storage():
    x = ints(1, 2)
    a, b = x + 1, x + 1
    a[0] = 9
    assert (a.tolist(), b.tolist(), (x + 1).tolist()) == ([9, 3], [2, 3], [2, 3])


@pytest.mark.parametrize(
    "statement",
    [
        "x[[2, 0, 2], 1] = [7, 8, 9]",
        "x[T([-1, 0, -1])] = x * 2",
        "x[:, T([3, 1])] += 100",
        "x[T([0, 1])[:, None], T([1, 2])] = 0",
        "x[x % 2 == 0] = x[x % 2 == 1]",
        "x[T([True, False, True])] = x[1]",
        "x[:, x[0] > 1] *= -1",
        "x[x > 99] = 1",
        "x[[]] = 1",
    ],
)
def test_scatter_and_masks(statement):
    expected = np.arange(12, dtype=np.int32).reshape(3, 4)
    x = lg.asarray(expected)
    before = x + 0
    exec(statement, {"x": x, "T": lg.asarray})
    exec(statement, {"x": expected, "T": np.asarray})
    assert x.tolist() == expected.tolist()
    assert before.numpy().ravel().tolist() == list(range(12))


def test_what_cannot_be_written():
    with pytest.raises(ValueError, match="broadcast"):
        lg.broadcast_to(ints(1), (2,))[...] = 0
    with pytest.raises(ValueError, match="packed"):
        lg.pack(lg.ones((2, 2)))[0] = 0
    x = ints(1, 2)
    with pytest.raises(TypeError, match="in place"):
        x += 0.5
    with pytest.raises(ValueError, match="in place"):
        x += column(1, 2)
    assert x.tolist() == [1, 2]


# Raw stores


def test_a_tensor_of_an_after_shares_storage():
    a, b = ints(1), ints(2)
    shared = lg.Tensor(a.uop.after(b.uop.store(ints(7).uop)))
    shared += 10
    assert (a.tolist(), b.tolist()) == ([11], [7])


@plain_and_jit
def test_raw_stores_go_left_to_right_with_the_values_that_were_taken(wrap):
    @wrap
    def program(a, b):
        lg.Tensor(a.uop.after(a.uop.store(b.uop), b.uop.store(a.uop), a[:1].uop.store(b[1:].uop)))

    for _ in range(2):
        program(a := ints(1, 2), b := ints(3, 4))
        assert (a.tolist(), b.tolist()) == ([4, 4], [1, 2])


def test_a_raw_store_happens_when_a_tensor_is_made_and_once():
    a, b, source = ints(1), ints(2), ints(5)
    store = b.uop.store(source.uop)
    source += 100
    assert b.tolist() == [2]
    lg.Tensor(a.uop.after(store))
    assert b.tolist() == [5]
    b += 1
    lg.Tensor(a.uop.after(store))
    assert b.tolist() == [6]


@pytest.mark.parametrize("stale", ["carrier", "target"])
@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "replay"])
def test_a_replaced_state_raises_and_nothing_is_stored(stale, wrap):
    tensors = {"carrier": ints(1), "target": ints(2), "other": ints(3)}
    write = wrap(lambda x: x.assign(x * 1))
    write(ints(0))
    stores = [tensors[name].uop.store(ints(9).uop) for name in ("other", "target")]
    after = tensors["carrier"].uop.after(*stores)
    write(tensors[stale])
    with pytest.raises(lg.StaleError):
        lg.Tensor(after)
    assert [x.item() for x in tensors.values()] == [1, 2, 3]


def test_a_replay_that_only_orders_a_tensor_does_not_replace_its_state():
    a, b = ints(1), ints(2)
    step = lg.jit(lambda x: lg.Tensor(a.uop.after(b.uop.store(x.uop))))
    step(ints(3))
    place = a.uop
    step(ints(4))
    assert (lg.Tensor(place).item(), b.item()) == (1, 4)


def test_raw_misuse():
    x = ints(1, 2)
    with pytest.raises(TypeError, match="UOp"):
        x.uop.store(x)
    with pytest.raises(TypeError, match="STORE"):
        lg.Tensor(x.uop.store(x.uop))
    with pytest.raises(ValueError, match="broadcast"):
        lg.Tensor(x.uop.after(x.uop.store(ints(5, 6).uop), x.uop.store(ints(1, 2, 3).uop)))
    assert x.tolist() == [1, 2]


# Custom kernels


@lg.kernel
def exchange(a, b):
    at = lang.tile(a.shape[0], 64)
    a[at], b[at] = b[at], a[at]


def test_a_kernel_leaves_what_a_lazy_argument_came_from():
    x = column(1, 2)
    lazy = x * 2
    twin = x * 2
    add_one(lazy)
    assert (lazy.tolist(), twin.tolist(), x.tolist()) == ([[3], [5]], [[2], [4]], [[1], [2]])


def test_both_outputs_of_a_kernel_are_written_once():
    a, b = ints(1), ints(2)
    exchange(a, b)
    assert (a.item(), b.item()) == (2, 1)


@plain_and_jit
def test_written_arguments_raise_just_when_they_overlap(wrap):
    x, call = lg.arange(8, dtype=lg.int32), wrap(exchange)
    call(x[1:3], x[5:7])
    call(x[5:7], x[3:5])
    with pytest.raises(ValueError, match="overlap"):
        call(x[1:3], x[2:4])
    with pytest.raises(ValueError, match="overlap"):
        call(x[3:5], x[3:5])
    call(x[::2], x[1::2])
    assert x.tolist() == [5, 0, 1, 6, 3, 2, 7, 4]


def test_a_kernel_keeps_no_argument_alive():
    x = column(1)
    add_into(column(2), x)
    reference = weakref.ref(x)
    del x
    assert reference() is None


# The host


def test_host_arrays_are_snapshots_both_ways():
    host = np.array([1, 2], np.int32)
    x = lg.asarray(host)
    host[0] = 9
    first = x.numpy()
    x += 1
    second = x.numpy()
    second[...] = 0
    assert (first.tolist(), x.tolist(), host.tolist()) == ([1, 2], [2, 3], [9, 2])


def test_transfers_are_in_program_order(device):
    x = lg.asarray([1, 2], lg.int32, "cpu")
    there = x.to_device(device) + 0
    x += 10
    back = there.to_device("cpu") + 0
    there += 100
    assert (there.tolist(), x.tolist(), back.tolist()) == ([101, 102], [11, 12], [1, 2])


def test_a_result_with_a_run_time_inner_size_downloads():
    n = lg.variable("n", 0, 70).bind(2)
    assert (lg.ones((1030, 70))[:, :n] + 1).tolist() == [[2, 2]] * 1030


def test_a_write_that_ctrl_c_interrupts_happens_once(device, monkeypatch):
    x, run = ints(1).realize(), lg.get_device(device).run

    def interrupted(*arguments):
        failed = run(*arguments)
        signal.raise_signal(signal.SIGINT)
        return failed

    x += 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lg.get_device(device), "run", interrupted)
        x.realize()
    assert x.item() == 2


def test_threads_share_a_jitted_function():
    step = lg.jit(lambda x: x.assign(x + 1))

    def count(start):
        x = ints(start)
        for _ in range(50):
            step(x)
            x += 1
        return x.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [100, 101, 102, 103]


# Indices out of range


@pytest.mark.parametrize(
    "table",
    [
        lambda: lg.ones((4, 2)),
        lambda: lg.broadcast_to(lg.ones(2).realize(), (4, 2)),
        lambda: lg.ones((1, 2)).realize(),
    ],
    ids=["constant", "broadcast", "one row"],
)
def test_an_index_is_checked_even_if_every_row_is_the_same(table):
    assert table()[lg.asarray([0, -1, 0])].sum(0).tolist() == [3, 3]
    with pytest.raises(IndexError, match="out of range"):
        table()[lg.asarray([0, 4, 0])].sum(0).numpy()


@plain_and_jit
@pytest.mark.parametrize("bad", [3, -4, 2**40])
def test_a_bad_gather_spoils_only_what_depends_on_it(wrap, bad):
    table, pick = ints(1, 2, 3), wrap(lambda table, at: (table[at], table + 1))
    assert pick(table, lg.asarray([-1]))[0].tolist() == [3]
    picked, other = pick(table, lg.asarray([bad]))
    derived = picked * 2
    for spoilt in (derived, picked, picked):
        with pytest.raises(IndexError):
            spoilt.numpy()
    assert (other.tolist(), table.tolist()) == ([2, 3, 4], [1, 2, 3])
    assert pick(table, lg.asarray([0]))[0].tolist() == [1]


@pytest.mark.parametrize("evaluated", [False, True])
@pytest.mark.parametrize("bad", [2, -3])
def test_a_bad_scatter_stays_inside_its_view(evaluated, bad):
    x = lg.zeros(6, lg.int32)
    if evaluated:
        x.realize()
    x[2:4][lg.asarray([bad])] = 7
    with pytest.raises(IndexError):
        x.numpy()
    assert x.tolist() == [0] * 6


def test_state_is_usable_once_its_error_has_been_raised():
    cache = lg.zeros(4, lg.int32)

    @lg.jit
    def step(at):
        cache[at] = 1
        return cache.sum()

    assert step(lg.asarray([0])).item() == 1
    with pytest.raises(IndexError):
        step(lg.asarray([4])).item()
    assert step(lg.asarray([1])).item() == 2


def test_a_new_value_that_is_filled_by_writes_stays_spoilt():
    picked = ints(1, 2)[lg.asarray([5])]
    filled = lg.empty(2, lg.int32)
    filled[:1] = filled[1:] = picked
    for spoilt in (filled, picked, filled):
        with pytest.raises(IndexError):
            spoilt.numpy()


def test_a_partial_write_does_not_clear_an_error():
    x = ints(1, 2)[lg.asarray([0, 5])]
    with pytest.raises(IndexError):
        x.realize()
    at = lg.variable("at", 0, 1).bind(0)
    x[at : at + 1] = 0
    with pytest.raises(IndexError):
        x.numpy()
    assert x.assign(3).tolist() == [3, 3]


@plain_and_jit
def test_a_run_time_slice_that_does_not_fit(wrap):
    x, at = lg.zeros(4, lg.int32), lg.variable("at", 0, 9)

    @wrap
    def write(at):
        x[at : at + 2] = 1

    write(at.bind(2))
    with pytest.raises(IndexError):
        write(at.bind(3))
    assert x.tolist() == [0, 0, 1, 1]


def test_run_time_integers_act_as_their_values():
    n = lg.variable("n", -4, 4).bind(-2)
    assert (1 / n, n / 4, n**2, int(abs(n)), int(n + np.int64(1))) == (-0.5, -0.5, 4, 2, -1)
    assert n < -1.5 and n == -2.0
    assert ints(1, 2, 3)[n].item() == 2
    with pytest.raises(IndexError):
        ints(1)[n]
