"""An error comes at the call, has NumPy's type, and names the operation and the cause."""

import re

import numpy as np
import pytest

import lazygraph as lg
from lazygraph.settings import settings

AxisError = np.exceptions.AxisError


def bound(value):
    return lg.variable("n", 0, 3).bind(value)


# Each is given a float32 tensor of shape (2, 3).
CASES = [
    (lambda x: x + x.T, ValueError, "add: shapes (2, 3) and (3, 2) do not broadcast"),
    (lambda x: x & x, TypeError, "bitwise_and: expected integers or bools, got float32"),
    (lambda x: -(x > 0), TypeError, "negative: not defined for bools"),
    (lambda x: x.astype("u8") * x.astype("i1"), TypeError, "multiply: no integer type holds"),
    (lambda x: x.astype("i1") + 300, OverflowError, "add: 300 does not fit in int8"),
    (lambda x: x.astype(int) ** -1, ValueError, "pow: integers cannot be raised to a negative"),
    (lambda x: x.astype(complex), TypeError, "dtype complex128 is not supported"),
    (lambda x: x.astype(None), TypeError, "expected a dtype, got None"),
    (lambda x: lg.asarray(["a"]), TypeError, "asarray: expected bools, integers or real numbers"),
    (lambda x: lg.asarray([[1], [2, 3]]), ValueError, "asarray: setting an array element"),
    (lambda x: lg.asarray([300], lg.int8), OverflowError, "asarray: Python integer 300"),
    (lambda x: lg.full(2, 300, lg.int8), OverflowError, "full: 300 does not fit in int8"),
    (lambda x: lg.empty((2, -1)), ValueError, "empty: a size cannot be negative"),
    (lambda x: lg.zeros((2, 1.5)), TypeError, "zeros: a shape must be made of integers"),
    (lambda x: lg.ones((2**30, 2**30)), ValueError, "ones: shape (1073741824, 1073741824) is past"),
    (lambda x: lg.ones((0, 2**30, 2**30)), ValueError, "is past the limit of 2**48 elements"),
    (lambda x: lg.empty([1] * 10**5), ValueError, "empty: 100000 dimensions are past the limit"),
    (lambda x: x[(None,) * 31], ValueError, "index: 33 dimensions are past the limit of 32"),
    (lambda x: lg.ones(2**48).view(lg.int8), ValueError, "view: shape (1125899906842624,) is past"),
    (lambda x: lg.arange(2.0**50), ValueError, "arange: shape (1125899906842624,) is past"),
    (lambda x: lg.arange(2**64, 2**64 + 2), OverflowError, "do not fit in 64 bits"),
    (lambda x: lg.variable("n", 0, 2**49), ValueError, "must be in order and within ±2**48"),
    (lambda x: bound(1) * 2**62, ValueError, "could be past the limit of ±2**63"),
    (lambda x: lg.eye(-1), ValueError, "eye: a size cannot be negative"),
    (lambda x: lg.arange(0, 3, 0), ValueError, "arange: the step cannot be zero"),
    (lambda x: x.reshape(4, -1), ValueError, "reshape: cannot make shape (2, 3) into (4, -1)"),
    (lambda x: x.reshape(-2, -3), ValueError, "reshape: cannot make shape (2, 3) into (-2, -3)"),
    (lambda x: lg.reshape(x.T, 6, copy=False), ValueError, "reshape: making this view into 6"),
    (lambda x: x[:, : bound(2)].reshape(-1), ValueError, "use flatten or copy=True"),
    (lambda x: x.transpose(0, 0), ValueError, "permute_dims: an axis is repeated"),
    (lambda x: x[0].mT, ValueError, "matrix_transpose: expected a matrix"),
    (lambda x: x.squeeze(0), ValueError, "squeeze: axis 0 of shape (2, 3) does not have size 1"),
    (lambda x: lg.broadcast_to(x, 3), ValueError, "broadcast_to: shape (2, 3) does not broadcast"),
    (lambda x: x.T.view(lg.int8), ValueError, "view: to go from float32 to int8 the last axis"),
    (lambda x: x.view(lg.int64), ValueError, "view: these rows of 3 float32 are not whole int64"),
    (lambda x: lg.concat([x, x.T]), ValueError, "concat: shapes (2, 3) and (3, 2) differ"),
    (lambda x: lg.stack([x, x[0]]), ValueError, "stack: expected tensors of one shape"),
    (lambda x: lg.stack([x, x], 3), AxisError, "stack: axis 3 is out of bounds"),
    (lambda x: lg.split(x, 2, 1), ValueError, "split: 3 does not divide into 2 equal sections"),
    (lambda x: lg.repeat(x, [1, 2], 1), ValueError, "repeat: expected one count or 3"),
    (lambda x: x.sum(2), AxisError, "sum: axis 2 is out of bounds"),
    (lambda x: x.mean(0.5), TypeError, "mean: an axis must be an integer"),
    (lambda x: (x[:0] > 0).max(), ValueError, "max: the axis is empty"),
    (lambda x: x[:, : bound(0)].argmin(1), ValueError, "argmin: the axis is empty"),
    (lambda x: x @ x, ValueError, "matmul: cannot multiply shapes (2, 3) and (2, 3)"),
    (lambda x: lg.matmul(x, x.T, precision="f8"), ValueError, "matmul: precision must be one of"),
    (lambda x: x[2], IndexError, "index 2 is out of range for size 2"),
    (lambda x: x[:, [0, -4]], IndexError, "index -4 is out of range for size 3"),
    (lambda x: x[: bound(3)], IndexError, "does not fit in size 2"),
    (lambda x: x[0, 0, 0], IndexError, "index: got 3 indices for a tensor of shape (2, 3)"),
    (lambda x: x[x], IndexError, "not float32"),
    (lambda x: x[lg.variable("n", 0, 1)], IndexError, "use variable.bind(value)"),
    (lambda x: lg.zeros(2, 3), TypeError, "got 3; give a shape as one tuple"),
    (lambda x: x.view(3, 2), TypeError, "for another shape use reshape"),
    (lambda x: lg.where(x > 0, x), ValueError, "where: expected a value for both cases"),
    (lambda x: lg.linalg.norm(x, 2), ValueError, "norm: expected a number as a vector's ord"),
    (lambda x: lg.average(x, weights=x[0]), ValueError, "average: weights of shape (3,) fit"),
    (lambda x: lg.bincount([-1]), ValueError, "bincount: elements and minlength cannot be"),
    (lambda x: lg.cross(x, x, axis=0), ValueError, "cross: expected vectors of 3, got 2"),
    (lambda x: lg.random.uniform(0, 1, 100), TypeError, "uniform: the shape comes first"),
    (lambda x: lg.random.normal(1, 2, (2, 3)), TypeError, "normal: the shape comes first"),
    (lambda x: lg.random.randint(5, size=3), TypeError, "randint: the shape comes first"),
    (lambda x: lg.random.choice(2, 3, False), ValueError, "choice: cannot draw 3 of 2"),
    (lambda x: lg.percentile, AttributeError, "numpy.percentile can take tensors"),
    (lambda x: lg.linalg.solve, AttributeError, "numpy.linalg.solve can take tensors"),
    (lambda x: lg.softmax, AttributeError, "use lazygraph.nn.functional.softmax"),
    (lambda x: x.item(), ValueError, "item: expected one element, got shape (2, 3)"),
    (lambda x: bool(x), ValueError, "is ambiguous: use any or all"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_message(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call(lg.ones((2, 3)))


def test_configure_acts_without_a_block(monkeypatch):
    monkeypatch.setattr(settings, "debug", 0)
    lg.configure(debug=1)
    with lg.configure(debug=2):
        assert settings.debug == 2
    with pytest.raises(TypeError, match="configure: debgu is not one of"):
        lg.configure(debug=3, debgu=3)
    assert settings.debug == 1


def test_an_index_on_the_device_names_its_line(device):
    def first(x, at):
        rows = x[at]
        return rows * 2

    def second(x, at):  # of the same structure, and so the same plan
        rows = x[at]
        return rows * 2

    x, replayed = lg.ones(3).realize(), lg.jit(second)
    replayed(x, lg.asarray([0]))
    for call, function in [(first, first), (second, second), (replayed, second)]:
        line = function.__code__.co_firstlineno + 1
        with pytest.raises(IndexError, match=rf"from \S*test_errors\.py:{line}$"):
            call(x, lg.asarray([3])).numpy()
