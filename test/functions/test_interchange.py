"""Tensors among other libraries: NumPy's functions, DLPack, pickles, the Array API and einops."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from oracle import assert_same, small_integers

import lazygraph as lg
from lazygraph import optim

X = small_integers(0, (2, 3, 4))


@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "prod",
        "mean",
        "var",
        "std",
        "max",
        "min",
        "argmax",
        "any",
        "all",
        "cumsum",
    ],
)
def test_numpys_functions_call_our_methods(name):
    function, x = getattr(np, name), np.array([[1, 3], [4, 2]], np.float32)
    got = function(lg.asarray(x), axis=1)
    assert isinstance(got, lg.Tensor)
    assert_same(got, function(x, axis=1))


def test_ufuncs_stay_lazy_where_they_can():
    x = lg.asarray(X)
    for got, expected in [
        (np.abs(x), abs(X)),
        (X - 2 * x, X - 2 * X),
        (X[0, 0] @ x[0, 0], X[0, 0] @ X[0, 0]),
    ]:
        assert isinstance(got, lg.Tensor)
        assert_same(got, expected)
    assert (np.float64(2) * x).dtype == lg.float32
    assert (np.float64(0.1) >= lg.asarray(0.1)).item()  # as for a Python float
    total = np.ones_like(X)
    total += x
    assert_same(total, X + 1)
    assert_same(np.cbrt(x), np.cbrt(X))
    assert_same(np.sum(x, 0, out=total[0]), X.sum(0))
    with pytest.raises(TypeError, match="add: NumPy cannot write to a tensor"):
        np.add.at(x, [0], 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_dlpack_shares_both_ways(dtype):
    x = lg.asarray(X, dtype, "cpu")
    before, theirs = x + 1, torch.from_dlpack(x[1].T)
    assert theirs.dtype == getattr(torch, dtype) and theirs.tolist() == X[1].T.tolist()
    theirs[0, 2] = 9
    assert x[1, 2, 0].item() == 9 and before.tolist() == (X + 1).tolist()
    x.assign(5).realize()
    assert (theirs == 5).all()

    source = theirs.contiguous()
    ours, copied = lg.from_dlpack(source), lg.from_dlpack(source, copy=True)
    ours.assign(7).realize()
    assert ours.dtype == x.dtype and (source == 7).all() and (copied.numpy() == 5).all()
    assert lg.from_dlpack(source.T).shape == (3, 4)


def test_exported_memory_outlives_the_tensor():
    array = np.from_dlpack(lg.full(1000, 3.0, device="cpu"))
    gc.collect()
    lg.realize(*[lg.full(1000, 4.0 + n, device="cpu") for n in range(20)])
    assert (array == 3).all()


def test_dlpack_copies_on_request(device):
    x = lg.asarray(X)
    np.from_dlpack(x, device="cpu", copy=True)[...] = 0
    assert_same(x, X)
    assert min(np.from_dlpack(x[::-1], device="cpu").strides) > 0  # which PyTorch needs
    assert_same(lg.from_dlpack(X, device=device), X)
    with pytest.raises(BufferError):
        np.from_dlpack(lg.pack(x[0]), device="cpu", copy=False)
    if device != "cpu":
        with pytest.raises(BufferError, match="to_device"):
            np.from_dlpack(x)


def test_pickles(device):
    weight = lg.asarray(small_integers(0, (2, 32)))
    for x in (weight.astype(lg.bfloat16)[:, ::2], lg.pack(weight), lg.quantize(weight, "q8_0")):
        saved = pickle.dumps(x)
        back = pickle.loads(saved)
        assert b"lazygraph." not in saved  # only public names
        assert (type(back), back.device, back.nbytes) == (type(x), x.device, x.nbytes)
        assert_same(back, x)


def test_what_holds_a_device_is_pickled_and_copied_without_the_devices_memory(device):
    optimizer = optim.SGD([lg.ones(2)], lr=0.5)
    saved = pickle.dumps(optimizer)
    assert len(saved) < 2000 and b"lazygraph.runtime" not in saved
    for twin in (pickle.loads(saved), copy.deepcopy(optimizer)):
        assert twin.device is optimizer.device
        twin.step([lg.ones(2)])
        assert (twin.params[0].tolist(), optimizer.params[0].tolist()) == ([0.5, 0.5], [1, 1])


def test_repr():
    assert (
        repr(lg.asarray([1.5, 2], lg.bfloat16, "cpu"))
        == "Tensor([1.5, 2. ], dtype=bfloat16, device='cpu')"
    )
    assert "..., 1997, 1998, 1999], shape=(2000,), dtype=int64" in repr(lg.arange(2000))
    assert "[], shape=(0, 3)" in repr(lg.zeros((0, 3)))
    shown = []
    lg.jit(lambda x: shown.append(repr(x)))(lg.zeros(2))
    assert shown[0].startswith("Tensor(traced, shape=(2,), dtype=float32")


def test_the_namespace_describes_itself(device):
    x, info = lg.zeros(1), lg.__array_namespace_info__()
    assert x.__array_namespace__(api_version="2024.12") is lg
    assert x.device is info.default_device() and x.device in info.devices()
    assert info.dtypes(kind="real floating") == {"float32": lg.float32, "float64": lg.float64}
    assert lg.finfo(lg.bfloat16).eps == 2**-7 and lg.iinfo(lg.int8).min == -128
    assert lg.can_cast(x, lg.float64) and not lg.can_cast(lg.int64, lg.float32)
    assert lg.isdtype(lg.bfloat16, ("bool", "real floating")) and not lg.isdtype(lg.bool, "numeric")


def test_grids():
    assert_same(lg.linspace(0, 1, 7, endpoint=False), np.linspace(0, 1, 7, False, dtype=np.float32))
    for indexing in ("xy", "ij"):
        vectors = X[0, 0], X[0, :, 0], X[:, 0, 0]
        got = lg.meshgrid(*vectors, indexing=indexing)
        assert_same([x.numpy() for x in got], np.meshgrid(*vectors, indexing=indexing))


def test_einops():
    einops, api = pytest.importorskip("einops"), pytest.importorskip("einops.array_api")
    x = lg.asarray(X)
    for name, arguments, sizes in [
        ("rearrange", ["b t (h d) -> h (b t) d"], {"h": 2}),
        ("reduce", ["b t (d 2) -> t d", "max"], {}),
        ("repeat", ["b t d -> b (t r) d"], {"r": 2}),
    ]:
        got = getattr(api, name)(x, *arguments, **sizes)
        assert_same(got, getattr(einops, name)(X, *arguments, **sizes))
    packed, parts = api.pack([x, x[:, 0]], "b * d")
    assert packed.shape == (2, 4, 4)
    assert_same(api.unpack(packed, parts, "b * d")[1], X[:, 0])
