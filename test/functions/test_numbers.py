"""Values and sizes that compilers get wrong, however a tensor came to be, plain and under jit."""

import re

import numpy as np
import pytest
from oracle import assert_same
from targets import MAKERS

import lazygraph as lg


def awkward(x, divisor, dividend, at):
    """`x` is [inf, 7, nan]. A gather by multiplying with a mask would make every element NaN."""
    reals = x[1:].max(0, keepdims=True), x[at], x[:2] * 0
    return lg.concat(reals), lg.concat([dividend // divisor, dividend % divisor])


def check_awkward(make):
    for function in (awkward, jitted := lg.jit(awkward), jitted):
        x = make([np.inf, 7, np.nan], np.float32)
        reals, integers = function(x, make([2, -2, 0]), make([-7, 7, 7]), lg.asarray([1]))
        assert_same(reals, make.array([np.nan, 7, np.nan, 0], np.float32))
        make.check(integers, [-4, -4, 0, 1, -1, 0])


def test_nan_infinity_and_division(device):
    check_awkward(MAKERS[0].values[0])


@pytest.mark.parametrize("make", MAKERS[1:])
def test_they_are_the_same_from_any_tensor(thorough_device, make):
    check_awkward(make)


@pytest.mark.parametrize("is_variable", [False, True])
def test_indices_have_64_bits_only_where_bounds_need_them(device, is_variable):
    def wide_values(size):
        """A CPU's scalar indices are as wide as its pointers, so there only vectors count."""
        x = lg.empty(size, lg.int8)
        x = x[: lg.variable("n", 0, size).bind(3)] if is_variable else x
        (kernel,) = lg.plan(x + 1).kernels
        return re.findall(r"\blong v\d+ = v\d+ \+|add nsw <\d+ x i64>", kernel.source)

    assert not wide_values(2**30 - 1)
    assert wide_values(2**32 + 1)
