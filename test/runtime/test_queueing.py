"""On OpenCL the host runs ahead of the device. These tests stop the queue, to see that it does."""

import sys
import threading
import traceback
from contextlib import contextmanager

import numpy as np
import pytest
from conftest import open_opencl

import lazygraph as lg


@pytest.fixture(autouse=True)
def opencl():
    with lg.configure(device=open_opencl()):
        yield


@contextmanager
def stopped_queue():
    """Nothing that the block queues can run until it ends, so it must not wait for any of it."""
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
    follow = lg.jit(lambda at: successors[at])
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


def test_queued_readers_of_a_skipped_write_raise_even_after_the_error_was_raised():
    cache = lg.zeros(4).realize()

    @lg.jit
    def write(at):
        cache[at] = 1.0

    total = lg.jit(lambda: cache.sum())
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
    follow, bump = follower(), lg.jit(lambda x: x.assign(x + 10))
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
