"""NumPy's everyday functions beyond the standard. Each expression runs on both libraries."""

import numpy as np
import pytest

import lazygraph as lg

GROUPS = {
    "assembling": """
        xp.array([[v[0], 2.0], v[:2]]); xp.array([[1, 2]], xp.int8); xp.copy(x); xp.ravel(x.T)
        xp.atleast_1d(v[0]); xp.atleast_2d(v); xp.vstack([x, v]); xp.hstack([v, 1.0])
        xp.hstack([x, x]); xp.column_stack([x[:, 0], x]); xp.append(x, v); xp.append(x, x, 1)
        xp.array_split(v, 2)[0]; xp.array_split(x, 5, 1)[3]; xp.concatenate([v, v]); xp.transpose(x)
    """,
    "matrices": """
        x.dot(v); xp.dot(2.0, v); xp.dot(x, xp.stack([x.T, -x.T])); xp.inner(x, x); xp.vdot(x, x.T)
        xp.cross(x, v); xp.cross(x.T, x.T[::-1], axis=0); xp.identity(2, int); x.diagonal(1)
        xp.diag(x, 1); xp.diag(odd, 1); xp.diag(n, -2); xp.trace(x, 1)
    """,
    "norms": """
        norm(x); norm(x, axis=1, keepdims=True); norm(v, 1); norm(v, 3); norm(v, xp.inf)
        norm(x, 0, 0); norm(x, 'fro'); norm(x, 1); norm(x, -xp.inf); norm(x, -1, (1, 0), True)
    """,
    "statistics": """
        xp.median(x); xp.median(x, 1, keepdims=True); xp.median(odd); xp.std(x, ddof=1)
        xp.average(x, 0, v[:2] ** 2); xp.average(x, weights=x * x); xp.average(x, 1)
        xp.bincount(n); xp.bincount(n, odd, 7); xp.bincount(n[:0], minlength=2)
    """,
    "comparing": """
        xp.isclose(odd, odd[:, None]); xp.isclose(odd, odd, equal_nan=True)
        xp.allclose(v, v + 1e-9); xp.allclose(v, v + 1e-3)
        xp.isclose(n + 2**24, 2**24, 0); xp.array_equal(x, x); xp.array_equal(v, v[None])
        xp.nan_to_num(odd); xp.nan_to_num(odd, nan=2, posinf=3, neginf=4)
    """,
    "searching": """
        xp.where(x > 0)[1]; xp.argwhere(x > 0); xp.flatnonzero(n); xp.unique(odd)
        xp.stack(xp.unique(odd, True, False, True)[1:]); xp.unique(n, return_inverse=True)[1]
    """,
}


def names(xp):
    data = {
        "x": [[0.5, -2.0, 0.0], [3.0, 1.5, -4.0]],
        "v": [2.0, -1.0, 0.25],
        "odd": [np.nan, np.inf, 1.0, -np.inf, np.nan],
        "n": [3, 0, 1, 3, 3],
    }
    tensors = {name: xp.asarray(np.array(values)) for name, values in data.items()}
    return {"xp": xp, "norm": xp.linalg.norm, **tensors}


@pytest.mark.parametrize("group", GROUPS)
def test_against_numpy(thorough_device, group):
    for source in filter(str.strip, GROUPS[group].replace("\n", ";").split(";")):
        got, expected = (np.asarray(eval(source.strip(), names(xp))) for xp in (lg, np))
        np.testing.assert_allclose(got, expected, rtol=1e-12, strict=True, err_msg=source)


def test_python_floats_keep_their_digits_unless_they_meet_float32():
    doubles = lg.asarray(np.array([0.1, 0.2]))
    assert lg.array_equal(doubles, [0.1, 0.2]) and lg.append(doubles, [0.3]).tolist()[2] == 0.3
    assert lg.isclose(lg.asarray([100_000_001]), 100_000_001.0, rtol=0)
    assert not lg.allclose(1.0, 1.0 + 1e-9, rtol=0, atol=1e-12)
    assert lg.array_equal(lg.asarray([0.1, 0.2]), [0.1, 0.2])


def test_other_spellings_are_numpys():
    ufuncs = {n: f for n in lg.__all__ if isinstance(f := getattr(np, n, None), np.ufunc)}
    for name, ufunc in ufuncs.items():
        assert {getattr(lg, n) for n in ufuncs if ufuncs[n] is ufunc} == {getattr(lg, name)}
    assert ufuncs.keys() >= {"arctan2", "power", "mod", "absolute"}


def test_writes_and_copies(device):
    x = lg.zeros((2, 3))
    copies = lg.array(x), lg.copy(x)
    lg.ravel(x).fill(1)
    lg.fill_diagonal(x, [5.25, 6])
    assert x.tolist() == [[5.25, 1, 1], [1, 6, 1]]
    assert not any(copy.any() for copy in copies)
    assert (round(x[0, 0]), round(x[0, 0], 1), x.itemsize) == (5, 5.2, 4)


def test_a_list_of_tensors_stays_lazy():
    swap = lg.jit(lambda x: lg.array([x[1], x[0]]))
    assert [swap(lg.asarray([n, 0])).tolist() for n in (1, 2)] == [[0, 1], [0, 2]]
