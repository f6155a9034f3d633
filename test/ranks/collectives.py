"""Every rank can make every rank's data, so NumPy says what each collective must give."""

import sys
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazygraph as lg
from lazygraph import distributed
from lazygraph.distributed import all_gather, all_reduce, broadcast
from lazygraph.testing import scrambled

RANK, SIZE = distributed.rank(), distributed.size()


def data(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    everyones = np.random.default_rng(seed).integers(0, 100, (SIZE, *shape)).astype(dtype)
    return everyones, lg.asarray(everyones[RANK, ...])


def same(found, expected):
    assert found.device is lg.get_device()
    assert_array_equal(found.numpy(), expected, strict=True)


def check_values():
    everyones, x = data(3, 5)
    same(all_reduce(x), everyones.sum(0))
    same(all_reduce(x.T[1:]), everyones.sum(0).T[1:])
    same(all_reduce(x[0, 0]), everyones[:, 0, 0].sum())
    same(all_reduce(x[:0]), everyones[0, :0])
    assert_allclose(all_reduce(x, "mean").numpy(), everyones.mean(0), rtol=1e-6)
    same(all_gather(x[:0], 1), np.concatenate(everyones[:, :0], 1))
    same(all_gather(x), np.concatenate(everyones))
    same(all_gather(x, axis=-1), np.concatenate(everyones, -1))
    same(broadcast(x, SIZE - 1), everyones[-1])
    same(x, everyones[RANK])
    for at in range(SIZE):
        everyones[at, 0, at] = np.nan
    same(all_reduce(everyones[RANK], "max"), everyones.max(0))


def check_dtypes():
    everyones, x = data(7, dtype=np.int8)
    same(all_reduce(x), everyones.sum(0))
    same(all_gather(x > 50), everyones.ravel() > 50)
    everyones, x = data(7, dtype=lg.bfloat16)
    same(all_reduce(x), everyones.astype(np.float32).sum(0).astype(lg.bfloat16))
    same(broadcast(x), everyones[0])


def check_program_order():
    everyones, x = data(4)
    before = all_reduce(x)
    x += 1
    x[:2] = all_reduce(x)[2:]
    x.realize()
    same(before, everyones.sum(0))
    same(x, np.concatenate([everyones.sum(0)[2:] + SIZE, everyones[RANK, 2:] + 1]))


def check_jit_with_run_time_sizes():
    step = lg.jit(lambda x: (all_reduce(x), all_gather(x, 1), all_gather(x, 2), broadcast(x)))
    for length in (6, 0, 4):
        everyones, x = data(2, 6, 3, seed=length)
        found, parts = step(x[:, : lg.variable("n", 0, 6).bind(length)]), everyones[:, :, :length]
        expected = parts.sum(0), np.concatenate(parts, 1), np.concatenate(parts, 2), parts[0]
        for pair in zip(found, expected):
            same(*pair)
    assert step.captures == 1


def check_any_order_of_kernels():
    """The collectives are all alike, so MPI would pair the wrong ones without complaint."""
    everyones, x = data(5, 4)
    for seed in range(4):
        with scrambled(seed + RANK, poison=True):
            step = lg.jit(lambda x: [all_reduce(row) for row in x])
            for rows in (step(x), step(x)):
                assert_array_equal([row.numpy() for row in rows], everyones.sum(0))


def check_any_order_of_evaluation():
    everyones, x = data(5, 4)
    step = lg.jit(lambda x: all_reduce(x[0]) if RANK else (all_reduce(x[0]), None)[1])
    for _ in range(2):
        rows = dict(enumerate(map(all_reduce, x)))
        del rows[RANK]
        last = step(x) if RANK % 2 else None
        for at in sorted(rows, reverse=RANK == 0):
            same(rows[at], everyones.sum(0)[at])
        last = last if RANK % 2 else step(x)
        if RANK:
            same(last, everyones.sum(0)[0])


def check_gradients():
    """The loss of the whole job is the sum of the ranks' own."""
    (everyones, x), (weights, w) = data(4), data(3, 4 * SIZE, seed=1)

    def loss(x):
        terms = w[0, :4] * all_reduce(x * x), w[1] * all_gather(x), w[2, :4] * broadcast(x, 1)
        return sum(term.sum() for term in terms)

    total = weights.sum(0)
    expected = 2 * everyones[RANK] * total[0, :4] + total[1].reshape(SIZE, 4)[RANK]
    expected += total[2, :4] * (RANK == 1)
    step = lg.jit(lg.grad(loss))
    for found in (step(x), step(x)):
        same(found, expected)
    same(lg.grad(lambda x: lg.grad(loss)(x).sum())(x), 2 * total[0, :4])


def check_checkpoint_does_not_communicate_again():
    everyones, x = data(4)
    distributed.barrier()
    inner = lg.checkpoint(lambda x: all_reduce(x) ** 2)
    gradient = lg.grad(lg.checkpoint(lambda x: inner(x).sum()))(x)
    assert [kernel.name for kernel in lg.plan(gradient).kernels].count("all_reduce") == 2
    same(gradient, 2 * SIZE * everyones.sum(0))


def check_one_rank_may_look_inside_grad():
    everyones, x = data(4)
    pending = all_reduce(x)

    def loss(x):
        total = all_reduce(x + pending)
        for _ in range(2 * (RANK == 0)):
            same(total, everyones.sum(0) * (1 + SIZE))
        return (all_reduce(total) * x).sum()

    same(lg.grad(loss)(x), everyones.sum(0) * (2 + SIZE) * SIZE)


def check_buckets():
    (matrices, a), (vectors, b) = data(3, 4), data(4, seed=1)
    grads = {"a": a.T, "more": [b, None, b.astype(lg.float16), b[0]]}
    for limit, count in [(0, 4), (48, 3), (1000, 2)]:
        distributed.barrier()
        means = distributed.average_gradients(grads, limit)
        b, nothing, half, scalar = means["more"]
        plan = lg.plan(means["a"], b, half, scalar)
        assert [kernel.name for kernel in plan.kernels].count("all_reduce") == count
        assert nothing is None and half.dtype == lg.float16
    plan.run()
    assert_allclose(means["a"].numpy(), matrices.mean(0).T, rtol=1e-6)
    assert_allclose([scalar.item(), *b.numpy()], vectors.mean(0)[[0, 0, 1, 2, 3]], rtol=1e-6)
    assert_allclose(half.numpy(), vectors.mean(0), rtol=1e-3)


def check_the_plan():
    distributed.barrier()
    _, x = data(4)
    results = all_reduce(x), broadcast(x)
    plan = lg.plan(*results)
    first, second = ([k.name for k in plan.kernels].index(n) for n in ("all_reduce", "broadcast"))
    assert "WAW" in plan.graph.edges[first, second]["kinds"]
    if x.device.name == "cpu":
        for accesses in (plan.kernels[first].reads, plan.kernels[first].writes):
            assert any(access.overlaps(results[0]) for access in accesses)
            assert not any(access.overlaps(x) for access in accesses)


def check_a_fault_reaches_every_result_that_depends_on_it():
    everyones, x = data(4)
    good, bad = lg.asarray([0]), lg.asarray([9 * (RANK == 1)])

    def program(at):
        picked = x[at]
        from_one = broadcast(picked, 1)
        # The last has come to its root within the same table.
        spoilt = all_reduce(picked), all_gather(picked) + 1, from_one, broadcast(from_one, 0)
        return spoilt, broadcast(picked, 0), all_reduce(x)

    step = lg.jit(program)
    for run in (program, step, step):
        spoilt, from_zero, unrelated = run(bad)
        same(unrelated, everyones.sum(0))
        same(from_zero, everyones[0, :1])
        for result in spoilt:
            with pytest.raises(IndexError, match="out of range" if RANK == 1 else "on rank 1"):
                result.numpy()
        distributed.barrier()
        same(run(good)[0][0], everyones.sum(0)[:1])


def check_a_fault_in_a_collective_that_ran_early_for_a_look_inside_grad():
    _, x = data(4)

    def loss(x):
        total = all_reduce(x[lg.asarray([9 * (RANK == 1)])])
        if RANK == 0:
            with pytest.raises(IndexError, match="on rank 1"):
                total.numpy()
        return total.sum()

    with scrambled(RANK):
        value, _ = lg.value_and_grad(loss)(x)
        with pytest.raises(IndexError):
            value.item()
        distributed.barrier()


def check_a_fault_stays_in_a_result_whose_buffer_was_filled_beforehand():
    picked = data(4)[1][lg.asarray([9 * (RANK == 1)])]
    gathered = all_gather(picked)
    lg.jit(lambda: picked + 1)()  # which evaluates the store of this rank's part, and no more
    for _ in range(2):
        with pytest.raises(IndexError):
            gathered.numpy()


def check_a_fault_from_an_earlier_run_that_only_one_rank_reads():
    everyones, x = data(4)
    power = lg.asarray([2]) ** lg.asarray([-1 if RANK == 1 else 1])
    with pytest.raises(ValueError) if RANK == 1 else nullcontext():
        power.realize()
    total = all_reduce(power)
    with pytest.raises(ValueError, match="negative power"):
        total.numpy() if RANK == 1 else distributed.barrier()
    if RANK == 1:
        distributed.barrier()
    same(all_reduce(x), everyones.sum(0))


def check_errors():
    _, x = data(4)
    with pytest.raises(ValueError, match="op must be"):
        all_reduce(x, "median")
    with pytest.raises(ValueError, match=f"from 0 to {SIZE - 1}, got {SIZE}"):
        broadcast(x, SIZE)
    with pytest.raises(np.exceptions.AxisError, match="all_gather"):
        all_gather(x, axis=1)
    with pytest.raises(ValueError, match="past the limit"):
        all_reduce(lg.zeros(2**31))
    with pytest.raises(lg.TraceError, match="barrier"):
        lg.jit(distributed.barrier)()
    with pytest.raises(lg.TraceError, match="vmap cannot map a collective"):
        lg.vmap(all_reduce)(x)


with lg.configure(device=sys.argv[1]):
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    total = all_reduce(RANK + 1)  # which the other ranks leave for their exit
    if RANK == 0:
        print(total.item())
