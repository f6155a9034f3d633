"""What `grad` means: arguments, modules, state, evaluation, and gradients that are stated."""

from dataclasses import dataclass

import numpy as np
import pytest
from gradients import check_gradient, check_second_order, normal

import lazygraph as lg
from lazygraph import lang, nn, optim


def vector(*values):
    return lg.asarray(values, lg.float32)


def test_containers_argnums_and_aux():
    @dataclass
    class Pair:
        left: lg.Tensor
        right: object = None

    def loss(tree, scale, unused, *, power):
        return (tree["a"] ** power * tree["b"][0].left).sum() * scale, {"note": scale + 1}

    tree = {"a": vector(1, 2), "b": [Pair(vector(3, 4))]}
    both = lg.value_and_grad(loss, (0, -2, 2), has_aux=True)
    (value, aux), (by_tree, by_scale, unused) = both(tree, 2.0, np.ones(3), power=2)
    assert (value.item(), aux["note"].item(), by_scale.item()) == (38, 3, 19)
    assert by_tree["a"].tolist() == [12, 32]
    assert (by_tree["b"][0].left.tolist(), by_tree["b"][0].right) == ([2, 8], None)
    assert (unused.tolist(), unused.dtype) == ([0, 0, 0], lg.float64)
    gradient, aux = lg.grad(loss, 1, has_aux=True)(tree, 2.0, "anything", power=2)
    assert (gradient.item(), aux["note"].item()) == (19, 3)


def test_other_names_of_an_argument_are_constants():
    x = vector(1, 2).realize()
    earlier = x * x
    assert lg.grad(lambda a, b: (a * a * b * x * earlier).sum())(x, x).tolist() == [2, 64]


def test_levels_are_not_confused():
    def outer(x):
        return x * lg.grad(lambda y: x + y)(x)

    assert lg.grad(outer)(3.0).item() == 1
    assert lg.grad(lg.grad(lg.grad(lambda x: x**4)))(2.0).item() == 48


def test_gradients_have_storage_of_their_own():
    first, second = lg.grad(lambda a, b: (a + b).sum(), (0, 1))(vector(1, 2), vector(3, 4))
    first += 1
    assert (first.tolist(), second.tolist()) == ([2, 2], [1, 1])


class Tied(nn.Module):
    def __init__(self):
        self.first = nn.Module()
        self.first.weight = self.weight = vector(1, 2)
        self.unused = vector(7)
        self.register_buffer("calls", lg.zeros(()))

    def forward(self, x):
        self.calls += 1
        return (x * self.weight * self.first.weight).sum() * self.calls


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit])
def test_a_module_is_trained_and_its_buffer_written_once(device, wrap):
    model, x = Tied(), vector(1, 3)

    @wrap
    def step(x):
        loss, gradients = lg.value_and_grad(lambda model: model(x))(model)
        for key, weight in model.named_parameters():
            weight -= gradients[key] / 8
        return loss, gradients

    weight = np.array([1.0, 2.0])
    for calls in (1, 2, 3):
        loss, gradients = step(x)
        assert list(gradients) == ["weight", "unused"]
        assert loss.item() == (weight**2 * [1, 3]).sum() * calls
        expected = 2 * weight * [1, 3] * calls
        assert gradients["weight"].tolist() == expected.tolist()
        weight -= expected / 8
        assert (model.weight.tolist(), model.calls.item()) == (weight.tolist(), calls)


def test_what_was_made_of_parameters_before_is_constant():
    model = Tied()
    target = model.weight * model.weight  # still lazy, and the very node that the loss would make
    gradients = lg.grad(lambda m: (m.weight * m.weight * target).sum())(model)
    assert gradients["weight"].tolist() == [2, 16]


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit])
def test_a_cache_is_written_once_and_differentiated_through(device, wrap):
    cache = lg.ones(4).realize()

    def loss(x):
        old = (cache * x[0]).sum()
        cache[1:3] += x * x
        return old + (cache * cache).sum()

    gradient, expected = wrap(lg.grad(loss)), np.ones(4)
    for _ in range(3):
        before = expected.sum()
        expected[1:3] += [1, 4]
        assert (
            gradient(vector(1, 2)).tolist() == (4 * expected[1:3] * [1, 2] + [before, 0]).tolist()
        )
        assert cache.tolist() == expected.tolist()


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit])
def test_writes_to_arguments_reach_the_caller(wrap):
    def loss(x):
        x *= x
        return x.sum()

    x, gradient = vector(1, 2, 3), wrap(lg.grad(loss))
    assert gradient(x[1:]).tolist() == [4, 6]
    assert gradient(x[1:]).tolist() == [8, 18]
    assert x.tolist() == [1, 16, 81]


def test_a_write_that_another_name_would_see_is_refused():
    def loss(a, b):
        a += 1
        return (a * b).sum()

    x = vector(1, 2)
    for argnums in (0, 1, (0, 1)):
        with pytest.raises(lg.TraceError, match="pass a copy"):
            lg.grad(loss, argnums)(x, x)


@pytest.mark.parametrize("wrap", [lambda f: f, lg.checkpoint])
def test_random_numbers_are_drawn_once(wrap):
    lg.random.seed(1)
    first, second = lg.random.uniform(4).tolist(), lg.random.uniform(4).tolist()
    lg.random.seed(1)
    noisy = wrap(lambda x: x * lg.random.uniform(4))
    assert lg.grad(lambda x: noisy(x).sum())(lg.ones(4)).tolist() == first
    assert lg.random.uniform(4).tolist() == second


def test_batch_norm_and_dropout_train_alike_when_checkpointed_and_replayed():
    def train(wrap, capture):
        lg.random.seed(0)
        model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.5))
        opt = optim.SGD(model, lr=0.1)

        @capture
        def step(x):
            opt.step(lg.grad(lambda model: (wrap(model)(x) ** 2).mean())(model))

        for seed in range(3):
            step(lg.asarray(normal(8, 3, seed=seed), lg.float32))
        assert model[1].num_batches_tracked.item() == 3
        return np.concatenate([x.numpy().ravel() for x in model.state_dict().values()])

    plain = train(lambda f: f, lambda f: f)
    np.testing.assert_allclose(train(lg.checkpoint, lg.jit), plain, atol=1e-5)


def test_evaluating_does_not_cut_the_gradient():
    count, seen = lg.zeros(2).realize(), []

    def loss(x):
        y = (x * x).realize()
        while y.sum().item() < 100:
            count[0] += 1
            y[1:] *= x[1:]
            seen.append((y.tolist(), count.tolist()))
        assert "128" in repr(y)
        return y.sum()

    assert lg.grad(loss)(vector(1, 2)).tolist() == [2, 7 * 2**6]
    assert seen == [([1, 2**n], [n - 2, 0]) for n in range(3, 8)]
    assert count.tolist() == [5, 0]


def test_jit_inside_and_outside():
    cube = lg.jit(lambda x: (x**3).sum())
    assert cube(vector(1, 2)).item() == 9
    second = lg.jit(lg.grad(lambda x: lg.jit(lg.grad(cube))(x).sum()))
    for x in (1, 2, 3):
        np.testing.assert_allclose(second(vector(x, -x)).numpy(), [6 * x, -6 * x], rtol=1e-6)
    assert second.captures == 1


def test_stop_gradient():
    def loss(x):
        return (x * lg.stop_gradient({"y": x * x})["y"]).sum()

    assert lg.grad(loss)(vector(2, 3)).tolist() == [4, 9]
    assert lg.grad(lambda x: lg.grad(loss)(x).sum())(vector(2, 3)).tolist() == [0, 0]


def test_an_update_is_one_kernel_for_each_state():
    """The gradient of the first weight reads the second, which is written first."""
    weights = [lg.ones((64, 64)).realize() for _ in range(2)]
    states, x = [lg.zeros_like(w).realize() for w in weights], lg.ones((64, 64)).realize()
    gradients = lg.grad(lambda w: (lg.tanh(x @ w[0]) @ w[1]).sum())(weights)
    for state, weight, gradient in reversed([*zip(states, weights, gradients)]):
        state.assign(0.5 * state + gradient * gradient)
        weight -= gradient / (state + 1)
    del gradients, gradient
    names = [kernel.name for kernel in lg.plan(*weights).kernels]
    assert sum(name.endswith("_store") for name in names) == 4, names


def test_an_unused_branch_gives_no_nan(device):
    def loss(x):
        safe = lg.where(x > 0, lg.sqrt(x) + lg.log(x) + 1 / x, 0)
        return (safe + 1 / (1 + lg.exp(-200 * x - 200))).sum()

    assert lg.grad(loss)(vector(-2, 0, 1)).tolist() == [0, 0, 0.5]
    # The cotangent of exp is zero at this minimum, and its derivative is not.
    assert lg.grad(lg.grad(lambda x: (lg.exp(x) - 1) ** 2))(0.0).item() == 2


def test_halves_and_devices(device):
    x = vector(1, 2).astype(lg.bfloat16)
    gradient = lg.grad(lambda x: (x.to_device("cpu").astype(lg.float32) ** 2).sum())(x)
    assert (gradient.tolist(), gradient.dtype, gradient.device) == ([2, 4], x.dtype, x.device)


@lg.kernel
def cube(out, x):
    at = lang.tile(x.shape[0], 8)
    out[at] = x[at] * x[at] * x[at]


def plain_cube(x):
    out = lg.empty_like(x)
    cube(out, x)
    return out


@lg.custom_gradient(lambda g, out, x: g * 3 * x * x)
def cubed(x):
    return plain_cube(x)


def test_a_kernel_with_a_gradient(thorough_device):
    check_second_order(lambda x: cubed(lg.sin(x)[1:]), normal(4))


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit])
def test_a_kernel_that_writes_in_place(wrap):
    into = lg.custom_gradient(lambda g, _, out, x: (None, g * 3 * x * x))(
        lambda out, x: cube(out, x) or out
    )
    state = lg.ones(4).realize()

    def loss(x):
        state[2:] *= x
        into(state[:2], state[2:])
        return state.sum()

    gradient = wrap(lg.grad(loss))
    assert gradient(vector(1, 2)).tolist() == [4, 13]
    assert gradient(vector(1, 2)).tolist() == [4, 98]
    assert state.tolist() == [1, 64, 1, 4]


def test_a_rule_for_several_results(thorough_device):
    def gradient(cotangents, results, pair, scale):
        return {
            "b": cotangents[0] * pair["a"],
            "a": cotangents[0] * pair["b"] + cotangents[1],
        }, None

    @lg.custom_gradient(gradient)
    def both(pair, scale):
        return lg.stop_gradient((pair["a"] * pair["b"], pair["a"] * scale))

    check_gradient(lambda a, b: both({"a": a, "b": b}, 1), normal(2), normal(2, seed=1))
    check_gradient(lambda a: both({"a": a, "b": a}, 1)[1], normal(2))


def test_a_kernel_off_the_path_needs_no_gradient():
    def loss(x):
        return (x * plain_cube(vector(1, 2)) + (plain_cube(x) > 0)).sum()

    for wrap in (lambda f: f, lg.checkpoint):
        assert lg.grad(wrap(loss))(vector(5, 5)).tolist() == [1, 8]


def hiding(x):
    return lg.custom_gradient(lambda g, out, y: g)(lambda y: y * x)(x).sum()


def with_rule(rule):
    return lambda x: lg.custom_gradient(rule)(lambda a, b=1: a * b)(x, x).sum()


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda x: x, TypeError, r"real scalar, got float32\[2\]"),
        (lambda x: x.argmax(), TypeError, "real scalar, got int64"),
        (lambda x: (x.sum(), x), TypeError, "has_aux"),
        (lambda x: plain_cube(x).sum(), NotImplementedError, r"kernel cube \(.*test_grad.py"),
        (lambda x: (x.view(lg.int32) + 1).view(lg.float32).sum(), NotImplementedError, "bits"),
        (lambda x: lg.plan(x), lg.TraceError, "plan what they return"),
        (lambda x: hiding(x * 2), TypeError, "not among its arguments"),
        (with_rule(lambda g, *_: g), TypeError, "covers 1 of the positional"),
        (with_rule(lambda g, *_: (g, g[:1])), ValueError, r"shapes \[\(2,\)\], got \[\(1,\)\]"),
    ],
)
def test_what_cannot_be_done_raises(loss, error, message):
    with pytest.raises(error, match=message):
        lg.grad(loss)(vector(1, 2))
    assert (vector(1, 2) * 2).realize().tolist() == [2, 4]


def test_bad_arguments():
    with pytest.raises(TypeError, match="only reals have gradients"):
        lg.grad(lg.sum)(lg.arange(3))
    with pytest.raises(TypeError, match="there are 1 positional"):
        lg.grad(lg.sum, 1)(vector(1))
    with pytest.raises(ValueError, match="repeated"):
        lg.grad(lg.sum, (0, -1))(vector(1))
    with pytest.raises(TypeError, match="got a module"):
        lg.stop_gradient([Tied()])
    packed = nn.Module()
    packed.weight = lg.pack(lg.ones((2, 2)))
    with pytest.raises(TypeError, match="weight is packed"):
        lg.grad(lambda m: m.weight.sum())(packed)
    with pytest.raises(TypeError, match="got str"):
        lg.grad(lg.sum)({"name": "x"})


def test_checkpoint_changes_no_derivative(thorough_device):
    def block(x, w):
        y = lg.tanh(x @ w)
        y[0] *= cubed(y[1])
        return lg.checkpoint(lg.sin)(y) * lg.stop_gradient(lg.ones_like(y)), x[0]

    def twice(x, w):
        y, row = lg.checkpoint(lambda x: block(x, w))(x)
        return y * row

    check_second_order(twice, normal(2, 2), normal(2, 2, seed=1))


def test_checkpoint_lowers_peak_memory():
    def block(x, w):
        for _ in range(8):
            x = lg.tanh(x @ w) * (lg.random.uniform(x.shape) > 0.1)
        return x

    def peak(wrap):
        def loss(w, x):
            for _ in range(8):
                x = wrap(block)(x, w)
            return x.sum()

        w, x = lg.ones((32, 32)).realize(), lg.ones((1 << 15, 32)).realize()
        return lg.plan(lg.grad(loss)(w, x)).peak_bytes / x.nbytes

    assert peak(lambda f: f) >= 64
    assert peak(lg.checkpoint) <= 36
