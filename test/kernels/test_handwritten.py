"""Kernels written in OpenCL C and LLVM IR."""

import numpy as np
import pytest

import lazygraph as lg
from lazygraph import lang
from lazygraph.runtime.persistent import chain
from lazygraph.testing import check_orders

# y[task] += k * x[task], by way of the scratch memory
OPENCL = """
void body(long task, global int *y, long k, global const int *x, local int *shared) {
  if (get_local_id(0) == 3) *shared = k * x[task];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) y[task] += *shared;
}"""
LLVM = """
define void @body(i64 %task, ptr %y, i64 %k, ptr %x, ptr %scratch) {
  %from = getelementptr i32, ptr %x, i64 %task
  %to = getelementptr i32, ptr %y, i64 %task
  %value = load i32, ptr %from
  %factor = trunc i64 %k to i32
  %product = mul i32 %value, %factor
  store volatile i32 %product, ptr %scratch
  %kept = load volatile i32, ptr %scratch
  %old = load i32, ptr %to
  %new = add i32 %old, %kept
  store i32 %new, ptr %to
  ret void
}"""


@lg.kernel
def axpy(x, y, k, changes=None):
    declared = {"reads": [x, y], "writes": [y], "opencl": OPENCL, "llvm": LLVM} | (changes or {})
    lang.native(y, k, x, tasks=y.shape[0], threads=4, scratch=4, **declared)


def integers(count):
    return lg.arange(count, dtype=lg.int32)


def test_it_is_ordered_among_lazy_operations(device):
    def build():
        x, y = integers(8) + 1, integers(8).realize()
        before = y * 2
        axpy(x, y, 3)
        x[...] = 0
        axpy(y[:-1], y[1:], -2)  # reads the data from before the call
        return lg.stack([x, y, before])

    y = np.arange(8) + 3 * np.arange(1, 9)
    y[1:] += -2 * y[:-1]
    np.testing.assert_array_equal(check_orders(build), [[0] * 8, y, np.arange(8) * 2])


def test_the_plan_shows_what_was_declared(device):
    x, y = integers(4).realize(), integers(8).realize()
    axpy(x, y[4:], 1)
    (kernel,) = lg.plan(y).kernels
    (write,) = kernel.writes
    assert write.overlaps(y[7:]) and not write.overlaps(y[:4]) and not write.overlaps(x)
    assert any(read.overlaps(x) for read in kernel.reads) and "body(" in kernel.source
    with lg.profile() as profile:
        y.realize()
    assert profile.kernels[0].nbytes == 3 * 16


def test_it_replays_with_run_time_offsets_sizes_and_integers(device):
    y, wanted, number = integers(16), np.arange(16), lg.variable("number", 0, 8)
    step = lg.jit(lambda x, at, count: axpy(x[:count], y[at : at + count], at + 1))
    for at, count in [(1, 3), (6, 8), (2, 0), (0, 5)]:
        step(integers(8) + at, number.bind(at), lg.variable("count", 0, 8).bind(count))
        wanted[at : at + count] += (at + 1) * (np.arange(count) + at)
    np.testing.assert_array_equal(y, wanted)
    assert step.captures == 1


def test_it_stays_out_of_persistent_kernels(device, monkeypatch):
    tables = []
    monkeypatch.setattr(lg.get_device(device), "run", lambda *run: tables.append(run[:2]))
    x, y = lg.asarray(np.ones(4, np.int32)).realize(), lg.asarray(np.ones(4, np.int32)).realize()
    for _ in range(8):
        axpy(x, y, 1)
    y.realize()
    assert len(tables[-1][0]) == 8 and chain(x.device, *tables[-1], 132) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"opencl": None, "llvm": None}, "axpy: it has no source for this device"),
        ({"opencl": "nonsense", "llvm": "nonsense"}, "(?s)axpy: it does not compile.*:1:"),
        ({"opencl": "void body(long task) {}", "llvm": "define void @body() {ret void}"}, "body"),
        ({"reads": []}, "name just the tensors passed"),
        ({"writes": []}, "one must be written"),
    ],
)
def test_a_bad_kernel_raises_at_the_call_and_writes_nothing(device, changes, message):
    y = integers(3)
    with pytest.raises(lg.KernelError, match=message):
        axpy(integers(3), y, 1, changes)
    assert y.tolist() == [0, 1, 2]


def test_what_cannot_be_passed_or_mixed_in_raises():
    @lg.kernel
    def mixed(x, y):
        y[0] = 1
        axpy.__wrapped__(x, y, 1)

    with pytest.raises(lg.KernelError, match="x must be C-contiguous"):
        axpy(integers(8)[::2], integers(4), 1)
    with pytest.raises(lg.KernelError, match="integers that are known at launch"):
        axpy(integers(4), integers(4), 0.5)
    with pytest.raises(lg.KernelError, match="the whole kernel"):
        mixed(integers(4), integers(4))
    with pytest.raises(lg.KernelError, match="cannot be interpreted"):
        lang.interpret(axpy, np.ones(4, np.int32), np.ones(4, np.int32), 1)
