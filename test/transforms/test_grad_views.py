"""Gradients through views and in-place writes."""

import random

import numpy as np
import pytest
from gradients import check_gradient, check_second_order, normal
from numpy.lib.stride_tricks import as_strided

import lazygraph as lg
from lazygraph.ir.view import View


def strided(x, shape, strides, offset):
    return x._with(View.strided(shape, strides, offset))


def check_view(size, shape, strides, offset):
    """Each element's gradient is the sum over the places where the view shows it."""
    weights = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    places = as_strided(np.arange(size)[offset:], shape, [8 * step for step in strides])
    expected = np.bincount(places.ravel(), weights.ravel(), size)
    gradient = lg.grad(lambda x: (strided(x, shape, strides, offset) * weights).sum())
    return gradient(lg.zeros(size)), expected


def test_any_strides(device):
    rng = random.Random(0)
    for _ in range(25 if device == "cpu" else 3):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))]
        strides = [rng.choice([0, 1, 1, 2, 3, 4, 7, 12, -1, -2, -5]) for _ in shape]
        spans = [(size - 1) * step for size, step in zip(shape, strides)]
        offset = rng.randint(0, 5) - sum(span for span in spans if span < 0)
        size = offset + sum(span for span in spans if span > 0) + rng.randint(1, 6)
        found, expected = check_view(size, shape, strides, offset)
        assert found.tolist() == expected.tolist(), (size, shape, strides, offset)


@pytest.mark.parametrize(
    ("shape", "strides", "kernels"),
    [
        ((2, 10, 10, 3, 3), (144, 12, 1, 12, 1), 1),
        ((2, 5, 5, 3, 3), (144, 24, 2, 12, 1), 1),
        ((2, 8, 8, 3, 3), (144, 12, 1, 24, 2), 1),
        ((2, 8, 8, 5, 5), (144, 12, 1, 12, 1), 27),
    ],
)
def test_windows(thorough_device, shape, strides, kernels):
    found, expected = check_view(288, shape, strides, 0)
    assert sum(kernel.name != "transfer" for kernel in lg.plan(found).kernels) == kernels
    assert found.tolist() == expected.tolist()


def test_views(thorough_device):
    def views(x):
        rows = lg.broadcast_to(x[:, None, 1], (3, 2))
        return x.T, x[::-1, 1::2], rows, x.reshape(2, 6)[1], x.T.reshape(-1), x[2, 3]

    check_gradient(views, normal(3, 4))


def test_writes(thorough_device):
    def writes(x, y):
        z = lg.exp(x)
        before = z * x
        z[1:] = z[:-1] * y
        row = z[0]
        row *= row
        z.T[::2] += x[:, 0]
        x[0] = 5  # an argument
        y *= y
        return z, before, x * y

    check_gradient(writes, normal(3, 4), normal(4))


def test_second_order_through_writes(device):
    def recurrence(x):
        h = lg.ones(4, x.dtype)
        for t in range(1, 4):
            h[t] = lg.sin(h[t - 1] * x[t]) + h[t]
        return h

    check_second_order(recurrence, normal(4))


def test_many_slices_are_added_in_place(thorough_device):
    check_gradient(lambda x: lg.stack([row * row for row in x], axis=1), normal(20, 2))


def test_disjoint_writes_are_not_zeroed():
    x = lg.ones((40, 8)).realize()
    gradient = lg.grad(lambda x: (lg.stack(list(x), axis=1) ** 2).sum())(x)
    assert len(lg.plan(gradient).kernels) <= 2 * 40 + 2
    assert (gradient.numpy() == 2).all()


def test_run_time_offsets_and_sizes(thorough_device):
    def loss(x, at, count):
        y = x * x
        y[at : at + 2] = x[:2] * 3
        return (y[:count].T * lg.arange(count)).sum()

    gradient, x = lg.jit(lg.grad(loss)), lg.asarray(normal(6, 2))
    for at, count in [(1, 5), (3, 4), (0, 6)]:
        bound = lg.variable("at", 0, 4).bind(at), lg.variable("count", 1, 6).bind(count)
        weights = np.where(np.arange(6) < count, np.arange(6), 0)[:, None]
        expected = 2 * x.numpy() * weights
        expected[at : at + 2] = 0
        expected[:2] += 3 * weights[at : at + 2]
        np.testing.assert_allclose(gradient(x, *bound).numpy(), expected)
    assert gradient.captures == 1


def test_writes_through_indices(thorough_device):
    def writes(x, y):
        z = x * x
        z[[2, 0, 2]] = y  # the last row wins
        z[:, lg.asarray([1, 0])] = z
        z[z > 1] = 0
        return z, lg.scatter_add(x, [1, 1, -1], y * y), x[[0, 0, -1], [1, 1, 0]]

    check_gradient(writes, normal(3, 2), normal(3, 2, seed=1))
