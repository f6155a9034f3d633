"""Sorting, top-k, searching and sets, against NumPy."""

from functools import partial

import numpy as np
import pytest
from conftest import THOROUGH
from oracle import assert_same, open_device

import lazygraph as lg
from lazygraph.lang.target import MergeTiles
from lazygraph.tensor import merge_sort


def awkward(shape, dtype):
    """Many ties, and each type's extremes."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = np.array([least, greatest, *rng.integers(least, greatest, 60, dtype)], dtype)
    else:
        pool = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1 + 1e-12, 1, 1e-40])
        pool = np.concatenate([pool, rng.normal(size=60)]).astype(dtype)
    return rng.choice(pool, shape)


def descending_order(x):
    """Stable, which reversing an ascending order is not."""
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint32", "uint64", "int8"])
def test_sorts_are_stable_for_every_kind_of_key(device, dtype):
    x = awkward((3, 1001), dtype)
    assert_same(lg.sort(x), np.sort(x, stable=True))
    assert_same(lg.argsort(x, descending=True), descending_order(x))


@pytest.mark.parametrize(("shape", "axis"), [((130, 2, 3), 0), ((5, 7), None), ((70001,), 0)])
def test_sort_along_any_axis(device, shape, axis):
    x = np.random.default_rng(1).integers(-9000, 9000, shape, np.int32)
    assert_same(lg.argsort(x, axis), np.argsort(x, axis, stable=True))


@pytest.mark.parametrize("size", [5, *(pytest.param(n, marks=THOROUGH) for n in (1025, 9000))])
def test_a_large_gpu_sorts_by_merging(size):
    x = awkward((2, size), "float32")
    order = lg.argsort(lg.asarray(x, device=open_device("fragments")))
    assert_same(order, np.argsort(x, stable=True))


@pytest.mark.parametrize("size", [17, 100, 1300])
def test_runs_of_any_length_are_merged(size):
    """The kernels of a large GPU, with small tiles. The greatest word is also their padding."""
    x, tiles = awkward((3, size), "int32"), MergeTiles(block=16, piece=8, probes=4, together=3)
    x[1], x[2] = np.sort(x[1])[::-1], np.sort(x[2])
    assert_same(merge_sort.sorted_rows(lg.asarray(x, device="cpu"), tiles), np.sort(x))


def test_merging_takes_run_time_shapes_and_batches():
    x, tiles = awkward((3, 4, 40), "int32"), MergeTiles(block=16, piece=8, probes=4, together=3)
    rows, size = lg.variable("rows", 0, 4).bind(3), lg.variable("size", 0, 40).bind(29)
    words, sort = lg.asarray(x, device="cpu"), partial(merge_sort.sorted_rows, tiles=tiles)
    assert_same(sort(words[:, :rows, :size]), np.sort(x[:, :3, :29]))
    assert_same(sort(words[: rows - 1, :rows]), np.sort(x[:2, :3]))
    assert_same(lg.vmap(sort)(words), np.sort(x))


@pytest.mark.parametrize("size", [1, 2, 3, 33, 65, 129, 1 << 12, 1_100_000])
def test_sort_keeps_zeros_in_order_both_ways(size):
    """The sizes end in a block, a pass, a chunk, and two passes over a whole row."""
    x = awkward(size, "float32")
    x[::3] = np.random.default_rng(2).normal(size=len(x[::3]))
    for descending, order in ((False, np.argsort(x, stable=True)), (True, descending_order(x))):
        got, expected = lg.sort(x, descending=descending).numpy(), x[order]
        assert np.array_equal(got, expected, equal_nan=True)
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "uint64"])
def test_integers_sort_descending(dtype):
    x = awkward(300, "int8") > 0 if dtype == "bool" else awkward(300, dtype)
    assert_same(lg.sort(x, descending=True), np.sort(x)[::-1])


@pytest.mark.parametrize("where", ["cpu", "avx2", "baseline"])
def test_a_sort_never_gathers(where):
    x = awkward(300, "int32")
    result = lg.sort(lg.asarray(x, device=open_device(where)).realize())
    assert not any("gather" in kernel.source for kernel in lg.plan(result).kernels)
    assert_same(result, np.sort(x))


def test_sort_of_nothing_and_of_bools():
    assert lg.sort(lg.zeros((2, 0))).shape == (2, 0)
    assert lg.argsort([True, False, True, False]).tolist() == [1, 3, 0, 2]


def test_sort_and_search_with_run_time_sizes(device):
    x, size = awkward((2, 300), "float32"), lg.variable("size", 0, 300)

    @lg.jit
    def run(x, n):
        rows = lg.sort(x[:, :n])
        return rows, lg.searchsorted(rows[0], x[1])

    for n in (300, 121, 7, 0):
        rows, places = run(lg.asarray(x), size.bind(n))
        assert_same(rows, np.sort(x[:, :n], stable=True))
        assert_same(places, np.searchsorted(np.sort(x[0, :n]), x[1]))


@pytest.mark.parametrize(
    ("size", "k", "dtype"), [(5003, 7, "float32"), (64, 8, "float32"), (64, 64, "int64")]
)
def test_top_k_is_the_start_of_a_stable_sort(device, size, k, dtype):
    x = awkward((3, size), dtype)
    values, indices = lg.top_k(x, k)
    assert_same(indices, descending_order(x)[:, :k])
    assert_same(values, np.take_along_axis(x, descending_order(x)[:, :k], -1))
    assert_same(lg.top_k(x.T, k, 0, largest=False).indices, np.argsort(x, stable=True)[:, :k].T)


def test_top_k_checks_k():
    assert lg.top_k(lg.ones((2, 3)), 0).values.shape == (2, 0)
    for k in (-1, 4):
        with pytest.raises(ValueError, match="top_k: k must be from 0 to 3"):
            lg.top_k(lg.ones((2, 3)), k)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(device, side):
    x, wanted = awkward(100, "float64"), awkward((20, 30), "float64")
    order = np.argsort(x)
    assert_same(lg.searchsorted(x, wanted, side, order), np.searchsorted(x, wanted, side, order))
    assert lg.searchsorted(np.array([0.1, 0.2]), 0.1, side).item() == (side == "right")


def test_unique(device):
    x = awkward((20, 30), "float32")
    for got, expected in zip(lg.unique_all(x), np.unique_all(x), strict=True):
        assert np.array_equal(got.numpy(), expected, equal_nan=True)


def test_unique_of_one_element_or_none():
    assert [part.tolist() for part in lg.unique_all(lg.asarray(7))] == [[7], [0], 0, [1]]
    assert [part.shape for part in lg.unique_inverse(lg.ones((0, 2)))] == [(0,), (0, 2)]


def test_isin(device):
    x, members = awkward((20, 30), "float32"), np.array([np.nan, -0.0, 1, -np.inf], np.float32)
    assert_same(lg.isin(x, members), np.isin(x, members))
    assert lg.isin([0, 2], lg.zeros(0, int), invert=True).tolist() == [True, True]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("unique_values", lg.unique_values),
        ("nonzero", lg.nonzero),
        ("index", lambda x: x[x > 0]),
        ("repeat", lambda x: lg.repeat(x, x)),
    ],
)
def test_a_shape_that_depends_on_data_cannot_be_traced(name, function):
    with pytest.raises(lg.TraceError, match=f"{name}: at .*py:.* shape depends on the values"):
        lg.jit(function)(lg.arange(3))
