"""The host runs ahead of the device. These tests stop the device, to see that it does.

The CPU is given one thread, and so has no worker: a replay stands still until it is waited for.
"""

import gc
import sys
import threading
import traceback
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from conftest import open_opencl

import lazygraph as lg
from lazygraph.runtime import error_words, faults, pool
from lazygraph.runtime.cpu import CPU
from lazygraph.tensor.core.evaluate import plans

jit = lg.jit(wait=False)
on_the_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def one_thread(device):
    with lg.configure(threads=1):
        yield


@contextmanager
def stopped_queue():
    """The block must not wait for the last thing that it queues, nor on OpenCL for any."""
    if lg.get_device().name == "cpu":
        yield
        assert pool._unfinished, "the host waited for the device"
        return
    import pyopencl as cl

    queue, ended = lg.get_device().queue, threading.Event()
    host, stuck_at = threading.get_ident(), []
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])

    def open_gate():
        # In short waits, so that time for which the process was suspended does not count.
        if not any(ended.wait(0.1) for _ in range(600)):
            stuck_at.extend(traceback.format_stack(sys._current_frames()[host]))
        gate.set_status(cl.command_execution_status.COMPLETE)

    (keeper := threading.Thread(target=open_gate)).start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()
    assert not stuck_at, "the host waited for the device:\n" + "".join(stuck_at)


def follower():
    """A step from each position to the next, of which 3 leads out of range."""
    successors = lg.asarray([1, 2, 0, 9])
    follow = jit(lambda at: successors[at])
    assert follow(lg.asarray([0])).item() == 1
    return follow


def test_a_read_does_not_wait_for_what_was_queued_after_its_work():
    follow = follower()
    first = follow(lg.asarray([0]))
    with stopped_queue():
        second = follow(first)
        third = follow(second)
        assert first.item() == 1
    assert (second.item(), third.item()) == (2, 0)


def test_a_late_fault_reaches_what_depends_on_it_and_nothing_else():
    follow = follower()
    with stopped_queue():
        last_good = follow(lg.asarray([3]))
        spoilt = follow(follow(follow(last_good)))  # through results that are dropped at once
        unrelated = follow(lg.asarray([1]))
    assert unrelated.item() == 2 and last_good.item() == 9
    with pytest.raises(IndexError):
        spoilt.item()


@pytest.mark.parametrize("device", ["opencl"], indirect=True)
def test_faults_that_nobody_asks_about_are_neither_lost_nor_passed_on(monkeypatch):
    """Error words are used again, and the log of runs is cut short."""
    monkeypatch.setattr(faults, "_MOST_LOGGED", 8)
    monkeypatch.setattr(error_words, "_LEAST_WORDS", 1)
    usual = open_opencl()
    fresh = type(usual)("few words", usual.device)
    successors, good, bad = (lg.asarray(x, device=fresh) for x in ([1, 2, 0], [1], [4]))
    follow = jit(lambda at: successors[at])
    results = [follow(good if n % 11 else bad) for n in range(1, 100)]
    assert len(faults.log) <= 8
    for n, result in enumerate(results, 1):
        with nullcontext() if n % 11 else pytest.raises(IndexError):
            assert result.item() == 2


def test_queued_readers_of_a_skipped_write_raise_even_after_the_error_was_raised():
    cache = lg.zeros(4).realize()

    @jit
    def write(at):
        cache[at] = 1.0

    total = jit(lambda: cache.sum())
    write(lg.asarray([0]))
    assert total().item() == 1
    with stopped_queue():
        write(lg.asarray([7]))
        totals = [total(), total()]
    for result in totals:
        with pytest.raises(IndexError):
            result.item()
    assert total().item() == 1


def test_a_result_that_set_out_early_is_read_as_it_was_written_since():
    follow, bump = follower(), jit(lambda x: x.assign(x + 10))
    for _ in range(2):
        eager, replayed = follow(lg.asarray([0])), follow(lg.asarray([1]))
        eager += 10
        bump(replayed)
        assert (eager.item(), replayed.item()) == (11, 12)


def test_more_copies_than_there_are_slots_for():
    follow = follower()
    early = follow(lg.asarray([1]))
    arrays = [np.full(70_000 if n % 50 == 0 else 3, n) for n in range(200)]
    tensors = [lg.asarray(array).realize() for array in arrays]
    assert early.item() == 2
    assert all(np.array_equal(tensor.numpy(), array) for tensor, array in zip(tensors, arrays))


def doubler(size):
    """Its result passes through a temporary, which is free again once the call returns."""
    double = jit(lambda x: (x + x).contiguous()[::-1].copy())
    double(lg.arange(size))
    return double


def test_an_upload_is_not_overwritten_by_the_run_that_freed_its_memory():
    double, x = doubler(1000), lg.arange(1000).realize()
    for _ in range(3):
        result = double(x)
        uploads = [lg.asarray(np.full(1000, n)) for n in range(4)]
        assert result.tolist() == list(range(1998, -1, -2))
        assert [set(upload.tolist()) for upload in uploads] == [{n} for n in range(4)]


@on_the_cpu
def test_a_run_outlives_its_function_and_its_memory():
    cpu = CPU()
    small = lg.empty(1, device=cpu).realize()
    large = lg.empty(1 << 29, lg.uint8, cpu).realize()  # on a slab of its own
    large[-1] = 7
    last, total = jit(lambda x: x[-1] * 3), None
    for _ in range(2):
        total = last(large)
    del large, last
    cpu._kernels.clear()
    plans.clear()
    gc.collect()
    cpu.allocate(1 << 23)  # which hands back what was freed
    cpu.drop_empty_slabs(0)
    assert cpu.slabs == [small._storage.state.buffer.slab] and pool._unfinished
    assert total.item() == 21


@on_the_cpu
def test_memory_that_the_host_shares_is_written_before_a_call_returns():
    bump, array = jit(lambda x: x.assign(x + 1)), np.zeros(4, np.float32)
    borrowed, own = lg.asarray(array, copy=False), lg.zeros(4)
    for _ in range(3):
        bump(borrowed)
        bump(own)
    assert array.tolist() == [3] * 4
    lent = np.from_dlpack(own)
    assert lent.tolist() == [3] * 4
    bump(own)
    assert lent.tolist() == [4] * 4


@on_the_cpu
def test_a_result_is_complete_before_it_goes_to_another_device():
    double = doubler(1000)
    moved = double(lg.arange(1, 1001)).to_device(open_opencl())
    assert moved.tolist() == list(range(2000, 0, -2))


@on_the_cpu
def test_a_run_is_over_before_another_pool_starts_one():
    state = lg.zeros(100_000, lg.int32)
    advance = jit(lambda: state.assign(state * 2 + 1))
    for threads in (1, 1, 2, 1, 3, 2, 2, 1):
        with lg.configure(threads=threads):
            advance()
    assert set(state.tolist()) == {255}
