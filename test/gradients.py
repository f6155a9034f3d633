"""Finite differences in float64, as the oracle of gradients."""

import numpy as np

import lazygraph as lg


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def weighed(result):
    """A scalar that depends on each element of one or more results in its own way."""
    parts = result if isinstance(result, tuple | list) else [result]
    return sum((x * normal(*map(int, x.shape), seed=9 + n)).sum() for n, x in enumerate(parts))


def differences(function, arrays, step=1e-6):
    """The gradient of a scalar function of NumPy arrays, an element at a time."""
    gradients = [np.zeros(array.shape) for array in arrays]
    for number, gradient in enumerate(gradients):
        for at in np.ndindex(gradient.shape):
            for sign in (1, -1):
                moved = [array.copy() for array in arrays]
                moved[number][at] += sign * step
                gradient[at] += sign * float(function(*moved)) / (2 * step)
    return gradients


def check_gradient(function, *arrays, tolerance=1e-6, wrap=lg.jit):
    def scalar(*tensors):
        return weighed(function(*tensors))

    compiled = wrap(scalar)
    with lg.configure(device="cpu"):  # whose kernels are the quickest to compile
        expected = differences(lambda *moved: compiled(*map(lg.asarray, moved)), arrays)
    found = lg.grad(scalar, range(len(arrays)))(*map(lg.asarray, arrays))
    lg.realize(*found)
    for gradient, wanted in zip(found, expected):
        assert (gradient.shape, gradient.dtype) == (wanted.shape, lg.float64)
        np.testing.assert_allclose(gradient.numpy(), wanted, rtol=tolerance, atol=tolerance)


def check_second_order(function, *arrays, tolerance=1e-6):
    """The result is squared, so that the cotangents vary too."""

    def scalar(*tensors):
        return weighed(function(*tensors)) ** 2

    check_gradient(lg.grad(scalar, range(len(arrays))), *arrays, tolerance=tolerance)
