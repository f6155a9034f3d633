"""Seeded random programs with views and writes. NumPy runs the same statements as the oracle."""

import random

import numpy as np
import pytest
from gradients import differences, normal

import lazygraph as lg

SIDE = 3


def sliced(rng, name, length):
    """A view of a square, as a vector of some length."""
    start, line = rng.randint(0, SIDE - length), rng.randrange(SIDE)
    view = rng.choice([name, f"{name}.T", f"{name}[::-1]", f"{name}[:, ::-1]"])
    if length == 2 and rng.random() < 0.3:
        return f"{view}[{line}, ::2]"
    return f"{view}[{line}, {start}:{start + length}]"


def statement(rng, names):
    a, b, c = (rng.choice(names) for _ in range(3))
    length, new = rng.randint(1, SIDE), f"t{len(names)}"
    target, left, right = (sliced(rng, name, length) for name in (a, b, c))
    rows = [rng.randrange(SIDE) for _ in range(SIDE)]
    values = [
        f"xp.sin({a}) * {b}",
        f"xp.tanh({a} @ {b}.T)",
        f"{a}.T",
        f"{a}[::-1]",
        f"{a}.copy()",
        f"{a}[{rows}] - {b}.mean(0)",
        f"xp.concat([{a}[1:], {b}[:1] * {c}[2]])",
        f"xp.cumsum({a}, axis=1) / 2",
        f"later(lambda: xp.cos({a} * {b}) + {c})",
        "xp.ones((3, 3), dtype=x.dtype)",
    ]
    writes = [
        f"{target} = {left}.copy()",
        f"{target} += xp.sin({left}) * {right}",
        f"{target} *= xp.cos({left})",
        f"{target} = 0.5",
        f"{a}[...] = xp.tanh({b}.T + {a})",
        f"{a}[{rows}] = xp.sin({b})",
        f"{a}[1:] = {b}[:-1].copy()",
        f"look({a})",
    ]
    if rng.random() < 0.55:
        return rng.choice(writes)
    names.append(new)
    return f"{new} = {rng.choice(values)}"


def program(seed, length=10):
    rng, names = random.Random(seed), ["x", "y"]
    lines = [statement(rng, names) for _ in range(length)]
    total = " + ".join(f"xp.sin({name} + {n})" for n, name in enumerate(names))
    lines.append(f"return (({total}) * xp.arange(9).reshape(3, 3)).sum()")
    return "def function(x, y):\n    " + "\n    ".join(lines)


def compiled(source, xp, later=lambda f: f(), look=lambda x: None):
    scope = {"xp": xp, "later": later, "look": look}
    exec(source, scope)
    return scope["function"]


def check(seed):
    source, mode = program(seed), seed % 4
    batch = [normal(2, SIDE, SIDE, seed=seed + n) for n in range(2)]
    eager = compiled(source, np)
    expected = np.array([differences(eager, list(pair)) for pair in zip(*batch)])
    look = lg.Tensor.numpy if mode == 0 else lg.realize
    function = compiled(source, lg, lambda f: lg.checkpoint(f)(), look)
    tensors = [lg.asarray(x) for x in batch]
    if mode == 2:
        found = lg.vmap(lg.grad(function, (0, 1)))(*tensors)
    elif mode == 3:
        found = lg.grad(lambda x, y: lg.vmap(function)(x, y).sum(), (0, 1))(*tensors)
    else:
        gradient = lg.jit(lg.grad(function, (0, 1))) if mode else lg.grad(function, (0, 1))
        found = [lg.stack(x) for x in zip(*(gradient(*pair) for pair in zip(*tensors)))]
    lg.realize(*found, *tensors)
    np.testing.assert_allclose(np.stack(found, 1), expected, atol=1e-5, rtol=1e-5, err_msg=source)
    for pair in zip(*batch):
        eager(*pair)
    np.testing.assert_allclose(tensors, batch, atol=1e-12, err_msg=source)  # written just once


@pytest.mark.parametrize("seed", range(4))
def test_programs(thorough_device, seed):
    check(seed)
