"""Reductions against NumPy."""

import numpy as np
import pytest
from oracle import assert_same, open_device, small_integers

import lazygraph as lg
from lazygraph.ir import dtypes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAMES = ["sum", "prod", "max", "min", "any", "all", "argmax", "argmin"]


@pytest.mark.parametrize("dtype", sorted(dtypes.ALL, key=str), ids=str)
def test_every_type(dtype):
    x = np.float32([[1, 2, -1, 1, 2, 1, 1], [0, -3, 3, 3, -3, 1, 0]]).astype(int).astype(dtype)
    for name in NAMES:
        expected = getattr(np, name)(x.astype(dtypes.accumulator(dtype)), axis=1)
        expected = expected.astype(dtype) if expected.dtype.kind == "f" else expected
        assert_same(getattr(lg, name)(x, axis=1), expected, note=name)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), ()])
def test_axes(device, axis):
    x = small_integers(0, (5, 33, 70), np.int32)
    for keepdims in (False, True):
        assert_same(lg.sum(x, axis, keepdims=keepdims), x.sum(axis, keepdims=keepdims))
    assert_same(lg.asarray(x).T[::-2].max(axis), x.T[::-2].max(axis))


@pytest.mark.parametrize("where", ["cpu", "baseline", "opencl", "fragments"])
@pytest.mark.parametrize("length", [3, 1031])
def test_nan_wins_and_padding_does_not(where, length):
    x = -1 - np.arange(4 * length, dtype=np.float32).reshape(4, length) % 5
    x[1, -1] = x[2, 1] = x[2, 2] = np.nan
    x[3] = -np.inf
    for name in ("max", "argmax", "argmin"):
        got = getattr(lg.asarray(x, device=open_device(where)), name)(1)
        assert_same(got, getattr(x, name)(1), note=name)


@pytest.mark.parametrize("where", ["cpu", "avx2"])
def test_a_few_channels_are_folded_for_many_pixels_at_once(where):
    x = small_integers(0, (37, 50, 3))
    x[3, 4, 1], x[5, 6, 0] = np.nan, np.inf
    y = lg.asarray(x, device=open_device(where))
    assert_same(y * (y * y).sum(2, keepdims=True), x * (x * x).sum(2, keepdims=True))
    assert_same(y.max(2) - y.prod(2), x.max(2) - x.prod(2))
    assert_same(lg.concat([y[..., :1], -y], 2).min(2), np.concat([x[..., :1], -x], 2).min(2))


@pytest.mark.parametrize("where", ["cpu", "avx2"])
@pytest.mark.parametrize("shape", [(9, 133, 21), (70, 133, 21), (64, 256, 128)])
def test_results_that_lie_across_what_is_folded(where, shape):
    x = small_integers(0, shape)
    assert_same(lg.asarray(x, device=open_device(where)).mT.sum(0), x.mT.sum(0))


def test_sums_start_from_positive_zero():
    for length in (1, 2):
        assert_same(lg.full(length, -0.0).sum(), np.full(length, -0.0, np.float32).sum())


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16], ids=str)
def test_half_types_accumulate_in_float32(device, dtype):
    assert lg.full(3000, 30, dtype).mean().item() == 30
    assert lg.asarray(np.ones(4096, dtype)).sum().item() == 4096


def test_long_reductions(device):
    x = small_integers(0, 2**20 + 77, np.int8)
    x[[700_001, 900_000]] = 9
    assert (lg.sum(x).item(), lg.argmax(x).item()) == (x.sum(), 700_001)
    assert lg.full(2**25, 1.0).sum().item() == 2**25  # one running float32 total stops at 2**24


def test_moments(device):
    x = np.random.default_rng(0).normal(1000, 1, (6, 50)).astype(np.float32)
    tensor, exact = lg.asarray(x), x.astype(float)
    np.testing.assert_allclose(tensor.mean(0), exact.mean(0), rtol=1e-6)
    np.testing.assert_allclose(tensor.std(1, ddof=1), exact.std(1, ddof=1), rtol=1e-5)
    assert_same(tensor.mean(dtype=lg.float64), exact.mean(), ulps=4)
    assert_same(lg.asarray([1.0, 3.0]).var(ddof=2), np.float32(np.inf))


def test_a_dtype_argument_wraps_as_numpys_does():
    x = np.int8([100, 100, 100])
    assert_same(lg.sum(x, dtype=lg.int8), x.sum(dtype=np.int8))
    assert_same(lg.prod(x, dtype=lg.float32), np.float32(1e6))


def test_empty_axes(device):
    x = np.zeros((2, 0), np.float32)
    for name in ("sum", "prod", "any", "all", "mean"):
        assert_same(getattr(lg, name)(x, 1), getattr(np, name)(x, 1), note=name)
    assert lg.max(x, 0).shape == (0,)


def test_a_reduction_of_nothing_is_a_copy():
    x = lg.ones((1, 2))
    for result in (x.sum(()), x.max(0)):
        result[...] = 5
    assert x.tolist() == [[1, 1]]


@pytest.mark.parametrize("shape", [(1031, 1100), (2, 9001, 70), (21, 5000)])
def test_down_large_columns(device, shape):
    array = np.random.default_rng(0).integers(-1000, 1000, shape, np.int32)
    assert_same(lg.asarray(array).sum(-2, dtype=lg.int32), array.sum(-2, np.int32))
