"""einsum and the products that are written with it, against NumPy."""

import numpy as np
import pytest
from oracle import assert_same, small_integers

import lazygraph as lg

CASES = [
    ("bhqd,bhkd->bqhk", (2, 3, 4, 5), (2, 3, 6, 5)),
    ("...ij, ...jk", (3, 1, 2, 4), (5, 4, 2)),
    ("iji->ji", (3, 2, 3)),
    ("ii", (3, 3)),
    ("Ba,c", (2, 3), (4,)),
    ("ij,ij,i->j", (3, 4), (1, 4), (3,)),
    ("ab,cd,bc,->", (2, 3), (4, 5), (3, 4), ()),
    ("i...,i->...", (0, 2), (0,)),
    ("ij,j->i", (2, 1), (3,)),
]


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_einsum(case):
    operands = [small_integers(seed, shape, np.int32) for seed, shape in enumerate(case[1:])]
    assert_same(lg.einsum(case[0], *operands), np.einsum(case[0], *operands))


def test_einsum_multiplies_the_cheapest_pair_first():
    a, b, c = (lg.ones(shape).realize() for shape in [(512, 2), (2, 512), (512, 2)])
    result = lg.einsum("ij,jk,kl->il", a, b, c)
    assert lg.plan(result).peak_bytes < 512 * 512
    assert_same(result, np.full((512, 2), 1024, np.float32))


def test_a_product_is_one_kernel(device):
    a, b = small_integers(0, (2, 40, 3, 16)), small_integers(1, (2, 50, 3, 16))
    result = lg.einsum("bqhd,bkhd->bhqk", *(lg.asarray(x).realize() for x in (a, b)))
    assert len(lg.plan(result).kernels) == 1
    assert np.array_equal(result, np.einsum("bqhd,bkhd->bhqk", a, b))


def test_einsum_with_a_run_time_size(device):
    x, size = small_integers(0, (2, 9, 4), np.int32), lg.variable("size", 1, 9).bind(5)
    got = lg.einsum("btd,bte->de", *[lg.asarray(x)[:, :size]] * 2)
    assert_same(got, np.einsum("btd,bte->de", *[x[:, :5]] * 2))


@pytest.mark.parametrize(
    "subscripts", ["ij,ij", "ij", "ijk,jk", "ij,jk->ii", "ij,jk->l", "i.,jk", "ii,jk", "...,jk->j"]
)
def test_einsum_refuses_what_numpy_does(subscripts):
    operands = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)
    with pytest.raises(ValueError):
        np.einsum(subscripts, *operands)
    with pytest.raises(ValueError, match=r"^einsum: "):
        lg.einsum(subscripts, *operands)


def test_other_products():
    a, b = small_integers(0, (2, 3, 4), np.int32), small_integers(1, (4, 3, 5), np.int32)
    for axes in (0, 1, ([1, -1], [1, 0])):
        assert_same(lg.tensordot(a, b, axes), np.tensordot(a, b, axes))
    assert_same(lg.vecdot(a, b[0, :, :1], axis=-2), np.vecdot(a, b[0, :, :1], axis=-2))
    assert_same(lg.outer(a, b[0, 0]), np.outer(a, b[0, 0]))
    for offset in (0, 3, -1, 9):
        assert_same(lg.diagonal(a, offset, 2, 0), np.diagonal(a, offset, 2, 0))
    with pytest.raises(ValueError, match=r"tensordot: .* differ along a summed axis"):
        lg.tensordot(a[..., :1], b, 1)
