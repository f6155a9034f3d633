"""Writes that lazy systems have got wrong: on each kind of target, plain and under jit."""

import numpy as np
import pytest
from targets import LARGE, MAKERS, add_into, add_one

import lazygraph as lg
from lazygraph import lang

CASES = []


def case(*inputs, gives):
    """The function takes a tensor for each input, and returns one for each value in `gives`."""

    def register(function):
        CASES.append(pytest.param(function, inputs, gives, id=function.__name__))

    return register


@case([1], gives=[[11], [2]])
def reader_made_before_a_write(x):
    y = x + 10
    x *= 2
    return y, x.realize()


@case([1], gives=[[33], [2]])
def dropped_reader_used_after_a_write(x):
    y = x + 10
    x *= 2
    return y * 3, x


@case([5, 6, 7, 8, 9], gives=[[5, 5, 6, 7, 8]])
def shift(x):
    x[1:] = x[:-1]
    return (x,)


@case([[1, 2], [3, 4]], gives=[[[1, 3], [2, 4]]])
def transpose(m):
    m[...] = m.swapaxes(0, 1)
    return (m,)


@case([1, 2, 4], gives=[[15, 12, 15]])
def scatter_then_add_reversed(x):
    x[[0, 1, 2]] = x * 3
    x += x[::-1]
    return (x,)


@case([1], [2], gives=[[2], [1]])
def swap(a, b):
    p, q = a + 0, b + 0
    return a.assign(q), b.assign(p)


@case([0] * 7, gives=[[0, 9, 0, 0, 9, 0, 0]])
def stride(t):
    t[1::3] = 9
    return (t,)


@case([0x04030102], gives=[[3], [2], [0]])
def bytes_read_before_a_write(x):
    y = x.view(lg.uint8) + 1
    x[:] = 0
    return y[:, 0::4], y[:, 1::4], x.realize()


@case([[0, 0], [0, 0]], [[1, 2], [3, 4]], gives=[[7, 10]])
def view_sees_a_product(y, a):
    row, matrix = y[0], a[..., 0]
    y[...] = (matrix @ matrix)[..., None]
    return (row,)


@case([1, 2, 3], [4], [100], gives=[[110], [2, 3, 4], [110]])
def packed_state(conv, new, rec):
    w = lg.concat([conv, new])
    q = w.sum(0, lg.int32, keepdims=True)
    s = lg.Tensor(rec.uop.after(conv.uop.store(w[-3:].uop)))
    add_into(s, q)
    return s, conv, rec


@case([1], [5], gives=[[14], [10]])
def held_buffer(x, y):
    held = x.contiguous().realize()
    add_one(held)
    after = held * 2
    del held
    others = (y * 2).contiguous()
    return after + others, others


@case([1, 2], gives=[[103, 205]])
def kernel_on_a_temporary(x):
    t = (x * 2).contiguous()
    add_one(t)
    return (t + (x * 100).contiguous(),)


@case([1, 2, 3, 4], gives=[[1, 3, 4, 4]])
def kernel_into_a_slice(x):
    add_one(x[1:3])
    return (x,)


def adder(amount):
    @lg.kernel
    def same_name(out):
        columns = lang.tile(out.shape[1], 1024)
        out[0, columns] = out[0, columns] + amount

    return same_name


@case([1], [1], gives=[[3], [4]])
def kernels_that_share_a_name(a, b):
    adder(2)(a)
    adder(3)(b)
    return a, b


@case([1, 2, 3, 4], gives=[[1, 3, 5, 7]])
def kernel_reads_what_it_overwrites(x):
    add_into(x[1:], x[:-1])
    return (x,)


@case([1, 2, 3, 4], gives=[[1, 2, 0, 0], [1, 2, 3, 4]])
def mask(x):
    before = x + 0
    x[x > 2] = 0
    return x, before


def run_plain(function, inputs, make):
    yield function(*map(make, inputs))


def run_jit_on_arguments(function, inputs, make):
    jitted = lg.jit(function)
    yield from [jitted(*map(make, inputs)) for _ in range(2)]
    assert jitted.captures == 1


def run_jit_on_its_own_tensors(function, inputs, make):
    jitted = lg.jit(lambda: function(*map(make, inputs)))
    yield from [jitted() for _ in range(2)]
    assert jitted.captures == 1


@pytest.mark.parametrize("run", [run_plain, run_jit_on_arguments, run_jit_on_its_own_tensors])
@pytest.mark.parametrize(("function", "inputs", "gives"), CASES)
@pytest.mark.parametrize("make", MAKERS)
def test_write(device, make, run, function, inputs, gives):
    for results in run(function, inputs, make):
        lg.realize(*results)
        for result, values in zip(results, gives, strict=True):
            make.check(result, values)


@pytest.mark.parametrize(
    "statement",
    ["x[1:] = x[:-1]", "x[:-1] = x[1:]", "x[::2] = x[: n // 2]", "x += x[::-1]", "m[...] = m.T"],
)
def test_overlap_between_the_elements_of_a_large_tensor(device, statement):
    expected = np.arange(LARGE, dtype=np.int32)
    x = lg.asarray(expected).realize()
    exec(statement, {"x": x, "m": x.reshape(1024, 1024), "n": LARGE})
    exec(statement + ".copy()", {"x": expected, "m": expected.reshape(1024, 1024), "n": LARGE})
    np.testing.assert_array_equal(x.numpy(), expected)
