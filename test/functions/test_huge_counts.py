"""A count that would hang Python, or fill the memory, is refused at once."""

import re
from itertools import count

import pytest

import lazygraph as lg
from lazygraph import lang, nn

HUGE = lg.zeros(2**40, device="cpu")  # which costs nothing until it is evaluated


def convolved(x):
    return nn.functional.conv1d(x[None], lg.ones((1, 1, len(x) // 2))).sum()


@lg.kernel
def by_hand(x):
    lang.native(x, writes=[x], llvm="define void @body(i64 %task, ptr %x) {\n ret void\n}")


# Each is given a float32 tensor of shape (2, 3).
CASES = [
    (lambda x: lg.split(HUGE, 2**40), "split: 1099511627776 sections are past the"),
    (lambda x: lg.split(x, range(2**40)), "split: 1099511627776 cuts are past the"),
    (lambda x: lg.split(x, count()), "split: 1048577 or more cuts are past the limit"),
    (lambda x: lg.array_split(x, 2**40), "array_split: 1099511627776 sections are past the limit"),
    (lambda x: lg.unstack(HUGE), "unstack: 1099511627776 parts are past the limit"),
    (lambda x: lg.stack(HUGE), "stack: 1099511627776 tensors are past the limit"),
    (lambda x: lg.zeros(range(2**40)), "zeros: 1099511627776 sizes are past the limit"),
    (lambda x: lg.diff(HUGE, 2**39), "diff: 549755813888 differences are past the"),
    (lambda x: lg.einsum("", *[x] * 65), "einsum: 65 operands are past the limit of 64"),
    (lambda x: lg.scan(None, x, length=2**60), "steps are past the limit"),
    (lambda x: lg.jit(lg.scan)(None, x, length=2**40), "traced steps are past the"),
    (lambda x: nn.GRU(1, 1, 2**40), "GRU: 1099511627776 layers are past the limit"),
    (lambda x: nn.CausalConv1d(3, 2**40)(x[None]), "taps are past the limit"),
    (lambda x: nn.MaxPool1d(range(2**40))(x), "max_pool1d: 1099511627776 sizes are"),
    (lambda x: lg.grad(convolved)(lg.zeros(2**22)), "overlapping windows are past"),
    (lambda x: lg.arange(0, lg.inf), "arange: there is no counting from 0 to inf"),
    (lambda x: lg.vmap(lambda y: by_hand(y) or y)(HUGE[:, None]), "hand-written calls are past"),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message for _, message in CASES])
def test_refused(call, message):
    with lg.configure(device="cpu"), pytest.raises(ValueError, match=re.escape(message)):
        call(lg.ones((2, 3)))


def test_huge_counts_that_cost_nothing_are_not_refused():
    assert lg.diff(lg.arange(4), 2**40).shape == (0,)
    assert lg.pad(lg.ones(1), 2**30).shape == (2**31 + 1,)
