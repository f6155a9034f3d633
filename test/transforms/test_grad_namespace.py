"""Each public function has a gradient that matches finite differences, or is known to have none."""

import numpy as np
import pytest
from gradients import check_gradient, check_second_order, normal

import lazygraph as lg

ORDER = np.array([[2, 0, 2], [1, 1, 0]])


def unary(names):
    return {n: lambda x, y, n=n: getattr(lg, n)(x) for n in names.split()}


def binary(names):
    return {name: getattr(lg, name) for name in names.split()}


def along(names):
    return {n: lambda x, y, n=n: getattr(lg, n)(x, axis=1) for n in names.split()}


# Each takes two float64 tensors of shape (2, 3), whose magnitudes lie between 0.1 and 0.9. A group
# is checked at once, since it then needs few kernels.
GROUPS = {
    "powers": unary("exp exp2 expm1 log1p square reciprocal negative positive abs real conj erf")
    | {n: lambda x, y, n=n: getattr(lg, n)(abs(x)) for n in ("log", "log2", "log10", "sqrt")},
    "circular": unary("sin cos tan asin acos atan"),
    "hyperbolic": unary("sinh cosh tanh asinh atanh") | {"acosh": lambda x, y: lg.acosh(x + 2)},
    "steps": unary("floor ceil trunc round sign imag"),
    "pairs": binary(
        "add subtract multiply divide remainder floor_divide maximum minimum atan2 hypot "
        "logaddexp copysign nextafter"
    )
    | {
        "pow": lambda x, y: lg.pow(abs(x), y) + x**3 + 2**y,
        "where": lambda x, y: lg.where(x > 0, x, y),
        "clip": lambda x, y: lg.clip(x, y - 0.25, 0.5),
    },
    "reductions": along("sum mean max min prod std var"),
    "running": along("cumsum cumprod cumulative_sum cumulative_prod diff"),
    "products": binary("vecdot outer")
    | {
        "matmul": lambda x, y: (x @ y.T, x[:, None] @ y.T, x[0] @ y[..., None]),
        "tensordot": lambda x, y: lg.tensordot(x, y, ([0], [0])),
        "einsum": lambda x, y: lg.einsum("ii,ij->j", x[:, :2], y),
        "pack": lambda x, y: x @ lg.pack(y).T,
    },
    "views": unary("flip matrix_transpose permute_dims expand_dims diagonal unstack")
    | binary("broadcast_arrays")
    | {
        "reshape": lambda x, y: lg.reshape(x.T, (2, 3)),
        "moveaxis": lambda x, y: lg.moveaxis(y, 0, 1),
        "swapaxes": lambda x, y: lg.swapaxes(y, 0, 1),
        "squeeze": lambda x, y: lg.squeeze(y[:1], 0),
        "broadcast_to": lambda x, y: lg.broadcast_to(y[0], (2, 3)),
        "split": lambda x, y: lg.split(y, [1], 1),
        "meshgrid": lambda x, y: lg.meshgrid(x[0], y[:, 0]),
    },
    "copies": unary("asarray from_dlpack tril triu")
    | {
        "astype": lambda x, y: lg.astype(x, lg.float64),
        "concat": lambda x, y: lg.concat([x, y[:1]]),
        "stack": lambda x, y: lg.stack([x, y], 1),
        "repeat": lambda x, y: lg.repeat(x, 2, 1),
        "tile": lambda x, y: lg.tile(y, (2, 1)),
        "roll": lambda x, y: lg.roll(y, 1, 1),
        "pad": lambda x, y: (lg.pad(x, 1), lg.pad(y[0], 2, "reflect")),
        "full": lambda x, y: lg.full((2, 3), x[0, 1]),
        "full_like": lambda x, y: lg.full_like(x, y[0]),
    },
    "shorthands": unary("copy ravel atleast_1d atleast_2d nan_to_num diag trace")
    | binary("append inner vdot cross")
    | {n: lambda x, y, n=n: getattr(lg, n)([x, y]) for n in ("vstack", "hstack", "column_stack")}
    | {
        "array": lambda x, y: lg.array([[x[0, 0], 1.0], y[0, :2]]),
        "array_split": lambda x, y: lg.array_split(x, 2, 1),
        "dot": lambda x, y: lg.dot(x, y.T),
        "average": lambda x, y: lg.average(x, 1, abs(y[0])) + lg.linalg.norm(y, axis=1),
        "fill_diagonal": lambda x, y: (lg.fill_diagonal(z := x * 2, y[0, 0]), z)[1],
    },
    "picks": {
        "median": lambda x, y: lg.median(x, 1),
        "take": lambda x, y: lg.take(x, [2, 2, 0], 1),
        "take_along_axis": lambda x, y: lg.take_along_axis(y, lg.asarray(ORDER), 1),
        "scatter_add": lambda x, y: lg.scatter_add(x, [1, 1], y),
        "sort": lambda x, y: lg.sort(x, axis=1),
        "top_k": lambda x, y: lg.top_k(y, 2)[0],
        "scan": lambda x, y: lg.scan(lambda h, row: (h * row, h), y[0], x),
    },
    "sets": {
        "unique": lambda x, y: lg.unique(x),
        "bincount": lambda x, y: lg.bincount([1, 0, 1], y[0]),
        "unique_values": lambda x, y: lg.unique_values(x),
        **{
            n: lambda x, y, n=n: getattr(lg, n)(y).values
            for n in ("unique_all", "unique_counts", "unique_inverse")
        },
    },
}

# They give integers or bools, or nothing that depends on a tensor's elements.
WITHOUT_GRADIENT = """
    all any argmax argmin argsort count_nonzero nonzero searchsorted isin signbit
    allclose argwhere array_equal flatnonzero identity isclose
    equal not_equal greater greater_equal less less_equal isfinite isinf isnan
    logical_and logical_not logical_or logical_xor
    bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    arange empty empty_like eye ones ones_like zeros zeros_like
    broadcast_shapes can_cast finfo iinfo isdtype result_type __array_namespace_info__
    autotune best_device configure get_device jit kernel load plan profile realize save variable
    checkpoint custom_gradient grad stop_gradient value_and_grad vmap
"""
# These take their elements through the host, so `grad` refuses them.
REFUSED = {
    "quantize": lambda x: lg.quantize(lg.tile(x, (1, 32)), "q8_0"),
    "linspace": lambda x: lg.linspace(x[0, 0], x[0, 1], 3),
}


def test_every_function_is_listed():
    public = {name: getattr(lg, name) for name in lg.__all__}
    functions = {n for n, x in public.items() if callable(x) and not isinstance(x, type)}
    listed = [*(n for group in GROUPS.values() for n in group), *WITHOUT_GRADIENT.split(), *REFUSED]
    assert len(listed) == len(set(listed))
    assert {public[n] for n in functions} <= {public[n] for n in listed}  # some have two names
    assert set(listed) <= set(public)


def inputs():
    magnitudes = np.array([[0.13, 0.83, 0.37], [0.61, 0.29, 0.47]])
    return magnitudes * np.sign(normal(2, 3)), magnitudes[::-1, ::-1] ** 0.9 * [1, -1, 1]


def together(group):
    def results(x, y):
        found = [case(x, y) for case in GROUPS[group].values()]
        found = [x for one in found for x in (one if isinstance(one, tuple | list) else [one])]
        alike = [x * (1 + n / 7) for n, x in enumerate(found) if x.shape == (2, 3)]
        return [x for x in found if x.shape != (2, 3)] + [sum(alike)] * bool(alike)

    return results


@pytest.mark.parametrize("group", GROUPS)
def test_gradients(device, group):
    check_gradient(together(group), *inputs(), wrap=(lambda f: f) if group == "sets" else lg.jit)


@pytest.mark.parametrize("group", ["powers", "circular", "hyperbolic", "pairs"])
def test_second_order(thorough_device, group):
    check_second_order(together(group), *inputs())


def test_products_are_right_at_zeros(thorough_device):
    x = normal(3, 4)
    x[0, 1] = x[1, 2:] = 0
    check_second_order(lambda x: (x.prod(1), lg.cumprod(x, 1)), x)


def test_functions_that_are_made_of_branches_are_smooth_at_zero(thorough_device):
    def results(x):
        odd = lg.sinh(x) + 2 * lg.asinh(x) + 3 * lg.atanh(x) + 4 * lg.asin(x) + 5 * lg.tan(x)
        return odd + lg.cosh(x) + lg.acos(x) + lg.logaddexp(x[0], x[1]) + x**3 + x**0 + x**1

    check_second_order(results, np.zeros(2))


def test_ties_share_the_gradient(thorough_device):
    x = lg.asarray([1.0, 3.0, 3.0, 0.0])
    gradient = lg.grad(lambda x: x.max() + 10 * lg.minimum(x, 1).sum() + 100 * abs(x[3]))(x)
    assert gradient.tolist() == [5, 0.5, 0.5, 10]


@pytest.mark.parametrize(
    "detour",
    [*REFUSED.values(), np.from_dlpack, np.cbrt, np.linalg.norm, lambda x: [x[0, 0], x[0, 1]]],
)
def test_no_silent_zero_by_way_of_the_host(detour):
    def loss(x, cut):
        return (lg.asarray(detour(cut(x * 2))).sum() * 0 + x).sum()

    with pytest.raises(lg.TraceError, match="no gradient follows"):
        lg.grad(loss)(lg.ones((2, 3)), lambda x: x)
    assert lg.grad(loss)(lg.ones((2, 3)), lg.stop_gradient).sum().item() == 6
