"""`vmap` against a Python loop."""

import numpy as np
import pytest
from gradients import check_gradient, check_second_order, normal
from test_grad import Tied, cubed, plain_cube

import lazygraph as lg
from lazygraph import lang, nn
from lazygraph.nn import functional


def check_loop(function, arrays, axes):
    """Results, and what becomes of the arguments."""
    size = next(x.shape[axis] for x, axis in zip(arrays, axes) if axis is not None)
    looped, mapped = ([lg.asarray(x) for x in arrays] for _ in range(2))
    rows = [
        function(*(x if a is None else lg.moveaxis(x, a, 0)[n, ...] for x, a in zip(looped, axes)))
        for n in range(size)
    ]
    found = lg.vmap(function, axes)(*mapped)
    lg.realize(*found, *mapped)
    for result, parts in zip(found, zip(*rows), strict=True):
        assert result.dtype == parts[0].dtype
        np.testing.assert_allclose(result.numpy(), np.stack([x.numpy() for x in parts]), atol=1e-12)
    for result, expected in zip(mapped, looped):
        np.testing.assert_allclose(result.numpy(), expected.numpy(), atol=1e-12)


@pytest.mark.parametrize("axes", [(0, 0, 0), (2, None, None), (None, 1, None), (None, None, 1)])
def test_every_primitive(thorough_device, axes):
    def function(x, w, at):
        joined = lg.concat([x[::-1, 1:], w.T], axis=1).contiguous().to_device("cpu")
        scaled = x * w.sum() + x.max(0) / x[1, 1]
        return scaled @ w, joined, x[at], x[at, at + 1], x.copy().view(lg.int32), lg.ones(2)

    def batch(array, axis):
        return array[0] if axis is None else np.moveaxis(array, 0, axis)

    arrays = normal(3, 2, 4), normal(3, 4, 2), np.array([[0, 1], [1, 1], [-2, 0]])
    check_loop(function, list(map(batch, arrays, axes)), axes)


def test_writes(thorough_device):
    def function(x, y, shared):
        local = lg.arange(4.0, dtype=x.dtype).contiguous()
        before = local * x
        local[0] = 7
        local[1:] += x[:-1]
        x[::2] = shared[:2] * y
        y += 1
        waiting = lg.Tensor(local.uop.after(x.uop.store((x * 2).uop)))
        return before, waiting, x * local

    check_loop(function, [normal(4, 3), normal(3), normal(4)], (1, 0, None))


def test_kernels(device):
    def function(x, at):
        z = x.copy()
        z[at] = lg.cumsum(x[:2], 0)
        return plain_cube(x[:, 1]), z, lg.sort(x, axis=0), lg.scatter_add(x, at, x[1:])

    check_loop(function, [normal(2, 3, 2), np.array([[0, 2], [1, 1]])], (0, 0))


def test_attention_and_scan(thorough_device):
    def function(q, k):
        last, _ = lg.scan(lambda h, x: (lg.tanh(h + x), None), q[0, 0, 0], q[0, 0])
        return functional.scaled_dot_product_attention(q, k, k, is_causal=True), last

    check_loop(function, [normal(2, 1, 2, 3, 4), normal(1, 2, 3, 4)], (0, None))


@lg.kernel
def doubled(out, x):
    llvm = """
        define void @body(i64 %task, ptr %out, ptr %x) {
          %value = load double, ptr %x
          %twice = fadd double %value, %value
          store double %twice, ptr %out
          ret void
        }"""
    opencl = "void body(long task, global double *out, global double *x) { *out = 2 * *x; }"
    lang.native(out, x, reads=[x], writes=[out], llvm=llvm, opencl=opencl)


def test_quantised_weights(thorough_device):
    weight = lg.quantize(normal(32, 64).astype(np.float32), "q8_0")
    x = lg.asarray(normal(3, 2, 64), lg.float32)

    def product(x):
        return lg.matmul(x, weight.T, precision="int8")

    np.testing.assert_allclose(lg.vmap(product)(x).numpy(), product(x).numpy(), atol=1e-4)
    gradient = lg.grad(lambda x: lg.vmap(product)(x).sum())(x)  # straight through the rounding
    np.testing.assert_allclose(gradient[1, 1].numpy(), weight.numpy().sum(0), atol=1e-4)


def test_hand_written_kernels(device):
    def function(x):
        out = lg.ones_like(x)
        doubled(out[1:], x)
        return (out,)

    check_loop(function, [normal(3, 2)], (0,))


def test_axes_follow_containers():
    def function(tree, scale, *, shift):
        return {"sum": tree["a"] * scale + tree["b"][0] + shift, "same": tree["b"][0]}

    a, b, shift = normal(2, 3), normal(2), normal(3)
    mapped = lg.vmap(function, ({"b": None, "a": -1}, 0), {"sum": 1, "same": None})
    result = mapped({"a": lg.asarray(a), "b": [lg.asarray(b)]}, 2, shift=shift)
    np.testing.assert_allclose(result["sum"].numpy(), a * 2 + b[:, None] + shift)
    assert result["same"].tolist() == b.tolist()


def test_nested_and_under_jit():
    outer = lg.jit(lg.vmap(lg.vmap(lg.jit(lambda a, b: a * b), (None, 0)), (0, None)))
    for count in (3, 2, 0):
        a, b = normal(4, seed=count), normal(3)
        rows = lg.asarray(a)[: lg.variable("rows", 0, 4).bind(count)]
        np.testing.assert_allclose(outer(rows, lg.asarray(b)).numpy(), np.outer(a[:count], b))
    assert outer.captures == 1
    assert lg.vmap(plain_cube)(lg.ones((0, 2))).shape == (0, 2)


def test_gradients_for_each_example(thorough_device):
    model, x = nn.Linear(2, 1), normal(3, 2).astype(np.float32)
    gradients = lg.jit(lg.vmap(lg.grad(lambda m, x: m(x).sum() ** 2), (None, 0)))(model, x)
    twice = 2 * model(lg.asarray(x)).numpy()
    np.testing.assert_allclose(gradients["bias"].numpy(), twice, rtol=1e-5)
    np.testing.assert_allclose(gradients["weight"].numpy()[:, 0], twice * x, rtol=1e-5)


def test_a_stack_of_modules():
    model = nn.Module()
    model.weight = lg.asarray([[1.0, 2.0], [3.0, 4.0]])
    ensemble = lg.vmap(lambda m, x: m.weight @ x, (0, None))
    assert ensemble(model, lg.asarray([1.0, 10.0])).tolist() == [21, 43]
    gradients = lg.grad(lambda m: (ensemble(m, lg.ones(2)) ** 2).sum())(model)
    assert gradients["weight"].tolist() == [[6, 6], [14, 14]]


def test_stated_gradients_survive():
    def function(x, w):
        y = lg.checkpoint(lambda x: cubed(x * w) + cubed(w))(x)
        y[0] *= w[1]
        return y

    check_second_order(lg.vmap(function, (0, None)), normal(2, 2) / 2, normal(2) / 2)
    check_gradient(lg.vmap(lg.grad(lambda x: cubed(x).sum())), normal(2, 2))
    stopped = lg.vmap(lambda x: x * lg.stop_gradient(x))
    assert lg.grad(lambda x: stopped(x).sum())(lg.asarray([2.0, 3.0])).tolist() == [2, 3]


def test_each_example_draws_its_own_numbers():
    lg.random.seed(2)
    expected, after = lg.random.uniform((2, 3, 4)).tolist(), lg.random.uniform(2).tolist()
    lg.random.seed(2)
    noisy = lg.checkpoint(lambda x: x * lg.random.uniform(4))
    found = lg.grad(lambda x: lg.vmap(lg.vmap(noisy))(x).sum())(lg.ones((2, 3, 4)))
    assert (found.tolist(), lg.random.uniform(2).tolist()) == (expected, after)


def test_what_cannot_be_done_raises():
    x, model, kept = lg.ones((3, 2)).realize(), Tied(), []
    with pytest.raises(lg.TraceError, match="every example would write"):
        lg.vmap(model)(x)
    with pytest.raises(lg.TraceError, match=r"test_vmap.py:\d+ reads a tensor"):
        lg.vmap(lambda row: row if row.sum() > 0 else -row)(x)
    with pytest.raises(lg.TraceError, match="keeps a tensor"):
        lg.vmap(lambda row: kept.append(row * 2))(x)
    with pytest.raises(lg.TraceError, match="pass a copy"):
        lg.vmap(lambda a, b: a.assign(b + 1))(x, x)
    with pytest.raises(ValueError, match=r"one size, got \[3, 2\]"):
        lg.vmap(lg.add, (0, 1))(x, x)
    with pytest.raises(ValueError, match="one size, got none"):
        lg.vmap(lg.exp, None)(x)
    with pytest.raises(ValueError, match=r"in_axes has \(0, 0\) for a tuple of 1"):
        lg.vmap(lg.exp, (0, 0))(x)
    with pytest.raises(ValueError, match="out_axes is None"):
        lg.vmap(lg.exp, 0, None)(x)
    with pytest.raises(np.exceptions.AxisError, match="vmap"):
        lg.vmap(lg.exp, 2)(x)
    assert (model.calls.item(), x.sum().item()) == (0, 6)
    assert lg.vmap(lambda row: row * (model.weight.sum().item()))(x).sum().item() == 18
