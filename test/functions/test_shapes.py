"""Creation, views, indexing and joining against NumPy, with fixed and with run-time sizes."""

import numpy as np
import pytest
from oracle import assert_same, open_device

import lazygraph as lg
from lazygraph import nn

X = np.arange(4 * 5 * 6, dtype=np.int32).reshape(4, 5, 6)
S = np.s_

# Each is a function of a namespace and of X in it.
REARRANGEMENTS = {
    "reshape": lambda xp, x: x.reshape(2, -1, 3),
    "reshape by array": lambda xp, x: xp.reshape(x, np.array([6, 20])),
    "reshape of a slice": lambda xp, x: x[:, 1:3].reshape(2, 2, 12),
    "reshape that copies": lambda xp, x: x.T.reshape(8, 15),
    "ravel": lambda xp, x: x[1:].ravel(),
    "ravel that copies": lambda xp, x: x[0, :, 0].ravel(),
    "flatten": lambda xp, x: x.flatten(),
    "transpose": lambda xp, x: x.transpose(1, -1, 0).transpose(None),
    "moveaxis": lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)).mT,
    "squeeze": lambda xp, x: xp.expand_dims(x[:1], (1, -1)).squeeze((0, -1)),
    "flip": lambda xp, x: xp.flip(x, (0, 2)),
    "split": lambda xp, x: xp.split(xp.split(x, np.int64(3), 2)[1], [1, 9], 1)[1],
    "unstack": lambda xp, x: xp.unstack(x, axis=-1)[2],
    "narrower view": lambda xp, x: x[1:, ::2, 1:].view(np.uint8),
    "wider view": lambda xp, x: x[::-1, :, 2:].view(np.int64),
    "concat": lambda xp, x: xp.concat([x[:, :1], x[:, :0], x[:, ::-2].astype(np.int64)], axis=1),
    "concat of many": lambda xp, x: xp.concat([x[..., :n] for n in range(7)], axis=-1),
    "concat of all": lambda xp, x: xp.concat([x.T, x[0]], axis=None),
    "stack": lambda xp, x: xp.stack([x[0], x[2], x[1]], axis=-2),
    "repeat": lambda xp, x: xp.repeat(x, 2, axis=1),
    "repeat each": lambda xp, x: xp.repeat(x, [0, 3, 1, 2], axis=0),
    "triangles": lambda xp, x: xp.tril(x, 1) - xp.triu(x, -2),
    "take": lambda xp, x: xp.take(x, [[1, -1]], axis=1),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_values_and_sharing(device, name):
    x, tensor = X.copy(), lg.asarray(X)
    expected, got = REARRANGEMENTS[name](np, x), REARRANGEMENTS[name](lg, tensor)
    assert_same(got + 0, expected)
    x *= -1
    tensor *= -1
    assert_same(got, expected)


BASIC = [S[1], S[-1, 2, 3], S[..., None, 1], S[3:0:-2, 9:, :], S[:, -9:9:3, ::-1], S[np.int8(2)]]
ADVANCED = [
    S[[3, -4, 3]],
    S[:, [[0], [4]], [1, -1, 2]],
    S[[0, 1], :, [2, 3]],
    S[1, ::2, [5, 0]],
    S[:, 1, [5, 0]],
    S[None, :, [1], None, [2, 3]],
    S[:, [1, 2], ..., [2, 3]],
    S[X % 7 == 0],
    S[:, X[0] % 4 == 1],
    S[np.array([True, False, False, True]), [0, 1]],
    S[True, 1],
    S[False],
    S[[]],
    S[..., np.array(3, np.uint8)],
]


@pytest.mark.parametrize("key", BASIC + ADVANCED, ids=range(len(BASIC + ADVANCED)))
def test_indexing(device, key):
    assert_same(lg.asarray(X)[key], X[key])
    parts = key if isinstance(key, tuple) else (key,)
    on_device = [lg.asarray(p) if isinstance(p, list | np.ndarray) and len(np.ravel(p)) else p
                 for p in parts]  # fmt: skip
    assert_same(lg.asarray(X)[tuple(on_device)], X[key])


def test_a_gather_does_not_mix_elements(device):
    assert lg.asarray([np.inf, 7])[[1]].tolist() == [7]


@pytest.mark.parametrize("bad", [4, -5, 2**62, -(2**63)])
def test_a_gather_out_of_range_raises_and_spoils_nothing_else(device, bad):
    x = lg.asarray(X)
    with pytest.raises(IndexError, match="out of range"):
        x[lg.asarray([0, bad])].numpy()
    assert_same(x, X)


def test_creation(device):
    for arguments in [(5,), (7, -3, -3), (3, 3), (5, 2), (2**40, 2**40 + 3)]:
        assert_same(lg.arange(*arguments), np.arange(*arguments))
    assert_same(lg.arange(0, 1, 0.3), np.arange(0, 1, 0.3).astype(np.float32))
    assert_same(lg.eye(3, 4, k=-1, dtype=int), np.eye(3, 4, k=-1, dtype=int))
    assert_same(lg.full((2, 2), [1, -0.0]), np.float32([[1, -0.0], [1, -0.0]]))
    assert_same(lg.full_like(X[0], 2.5), np.full_like(X[0], 2.5))
    assert_same(lg.asarray(X.astype(">i4")[::-1].T), X[::-1].T)


@pytest.mark.parametrize(("start", "count"), [(0, 5), (2, 3), (4, 1), (5, 0)])
def test_run_time_slices(device, start, count):
    at, n = lg.variable("at", 0, 5).bind(start), lg.variable("n", 0, 5).bind(count)
    got, expected = lg.asarray(X)[:, at : at + n], X[:, start : start + count]
    assert got.shape == expected.shape
    assert_same(got[:, ::-2] * at + n, expected[:, ::-2] * start + count)
    assert_same(got.sum((0, 1)), expected.sum((0, 1)))
    assert_same(lg.concat([got, lg.ones((4, 2, 6), got.dtype)], 1)[:, n], np.ones((4, 6), "i"))
    assert_same(lg.tril(got.swapaxes(0, 1).reshape(n, -1)), np.tril(np.hstack(expected)))
    assert_same(got.flatten(), expected.flatten())
    assert_same(got.reshape(6 * n, 4, copy=True), expected.reshape(6 * count, 4))


def test_sizes_that_are_differences(device):
    start, stop = lg.variable("start", 0, 5).bind(1), lg.variable("stop", 0, 5).bind(4)
    got, expected = lg.asarray(X % 7)[:, start:stop], (X % 7)[:, 1:4]
    assert_same(got.argmax(1), expected.argmax(1))
    assert_same(got.argmax(), expected.argmax())
    assert_same(lg.triu(got), np.triu(expected))
    assert_same(got.mean(), np.float32(expected.mean()))
    assert lg.arange(stop, start).tolist() == []


def test_a_run_time_index_may_be_negative(device):
    for at in (-4, -1, 0, 3):
        assert_same(lg.asarray(X)[lg.variable("at", -9, 9).bind(at)] + 0, X[at])


def test_a_large_run_time_shape_comes_back_to_the_host(device):
    n = lg.variable("n", 0, 70).bind(2)
    assert_same(lg.ones((1030, 70))[:, :n] + 1, np.full((1030, 2), 2, np.float32))


def test_positions_past_32_bits(device):
    assert lg.arange(2**34)[5 :: 2**32].copy().tolist() == [5 + n * 2**32 for n in range(4)]
    at = lg.variable("at", 0, 2**34).bind(2**33)
    assert lg.arange(2**35).reshape(-1, 2)[at].copy().tolist() == [2**34, 2**34 + 1]


def test_offsets_past_31_bits(device):
    try:
        x = lg.empty(2**31 + 64, lg.int8).realize()  # only two of its pages are ever touched
    except MemoryError as error:
        pytest.skip(str(error))
    x[3 :: 2**31] = [5, 7]
    assert (x[2**31 + 3 :][:1] + 1).tolist() == [8]
    assert x[lg.asarray([2**31 + 3, 3])].tolist() == [7, 5]


@pytest.mark.parametrize("where", ["cpu", "avx2"])
@pytest.mark.parametrize(
    ("pixels", "channels", "dtype"), [(64, 3, "f4"), (75, 2, "u1"), (75, 4, "f8")]
)
def test_interleaved_channels(where, pixels, channels, dtype):
    array = np.arange(pixels * channels).reshape(pixels, channels).astype(dtype)
    image = lg.asarray(array, device=open_device(where)).realize()
    planes = image.T.copy().realize()
    assert_same(planes, array.T)
    image[:, 1], array[:, 1] = planes[0], array[:, 0]
    assert_same(image, array)


def test_a_result_too_large_for_the_caches_may_start_anywhere():
    """Only whole lines may be stored past the caches."""
    size, memory = 4 << 20, lg.zeros((4 << 20) + 16, lg.int32, "cpu").realize()
    expected = memory.numpy().copy()
    for start in (3, 16):
        memory[start : start + size] = lg.arange(size, dtype=lg.int32, device="cpu")
        expected[start : start + size] = np.arange(size)
        assert_same(memory, expected)


@pytest.mark.parametrize("dtype", [lg.uint8, lg.float16, lg.float64], ids=str)
def test_transposing_each_width(dtype):
    array = np.random.default_rng(0).integers(0, 256, (70, 37)).astype(dtype)
    assert_same(lg.asarray(array, device="cpu").T.copy(), array.T)


@pytest.mark.parametrize("where", ["cpu", "avx2"])
@pytest.mark.parametrize("shape", [(2, 3000, 3), (2, 301, 5), (2, 7, 301), (3, 12, 9)])
def test_transposing_less_than_a_vector(where, shape):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_same(lg.asarray(array, device=open_device(where)).mT.copy(), array.mT)


@pytest.mark.parametrize("where", ["cpu", "avx2"])
def test_transposing_part_of_a_run_time_square(where):
    array = np.random.default_rng(0).standard_normal((150, 150), np.float32)
    x = lg.asarray(array, device=open_device(where))
    for size in (150, 131, 17, 0):
        part = x[: (n := lg.variable("n", 0, 150).bind(size)), :n]
        assert_same(part - part.T, array[:size, :size] - array[:size, :size].T)


def test_merging_an_inner_run_time_size_gives_numpys_answer_or_says_why_not():
    array, rows = np.arange(32).reshape(2, 4, 4), lg.variable("n", 1, 4)

    @lg.jit
    def merged(x, n):
        return x[:, :n].reshape(2 * n, -1, copy=True), nn.Flatten(0)(x[:, :n])

    for n in (3, 1):
        matrix, flat = merged(array, rows.bind(n))
        assert matrix.tolist() == array[:, :n].reshape(2 * n, -1).tolist()
        assert flat.tolist() == array[:, :n].ravel().tolist()
    with pytest.raises(ValueError, match="no size fits -1 for every run-time size"):
        lg.asarray(array)[0, 0, : rows.bind(2)].reshape(-1, 2)
