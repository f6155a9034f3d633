"""Matrix products against NumPy, on operands whose products are exact."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import THOROUGH
from oracle import assert_same, open_device, small_integers

import lazygraph as lg
from lazygraph.codegen.llvm.machine import Machine
from lazygraph.ir import dtypes
from lazygraph.runtime.cpu import CPU

EVERYWHERE = pytest.mark.parametrize("where", ["cpu", "avx2", "baseline", "opencl", "fragments"])


def check(got, a, b):
    wide = float if a.dtype in dtypes.FLOATS else a.dtype
    expected = np.asarray(a.astype(wide) @ b.astype(wide)).astype(got.dtype)
    np.testing.assert_array_equal(got.numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((130,), (130, 67)),
        ((67, 130), (130,)),
        ((5, 1), (1, 3)),
        ((197, 1030), (1030, 65)),
        ((197, 300), (300, 270)),
        ((9, 8199), (8199, 70)),
        ((1, 33, 2112), (2112, 40)),
        ((1100,), (1100, 70)),
        ((2, 1, 9, 17), (3, 17, 5)),
        ((17,), (3, 17, 5)),
    ],
)
def test_shapes(device, left, right):
    a, b = small_integers(0, left), small_integers(1, right)
    check(lg.asarray(a) @ b, a, b)


@pytest.mark.parametrize("shape", [(40, 100), (3, 40, 300)])
def test_tasks_share_a_copied_operand_only_while_it_is_the_same(shape):
    a, product = small_integers(0, (900, 40)), lg.jit(lambda a, b: a @ b)
    for seed in (1, 2):
        b = small_integers(seed, shape)
        check(product(lg.asarray(a, device="cpu"), lg.asarray(b, device="cpu")), a, b)


@pytest.mark.parametrize("where", ["cpu", "avx2"])
@pytest.mark.parametrize(("depth", "columns"), [(9, 40), (9, 171), (1100, 100), (9, 83)])
def test_the_last_columns_and_rows_take_smaller_blocks(where, depth, columns):
    a, b = small_integers(0, (333, depth)), small_integers(1, (depth, columns))
    bias = small_integers(2, columns)
    got = lg.maximum(lg.asarray(a, device=open_device(where)) @ b + bias, 0)
    assert_same(got, np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_gpu_takes_taller_tiles_to_have_one_on_each_processor(order):
    usual = open_device("fragments")
    target = replace(usual.target, tiles=replace(usual.target.tiles, tasks=4), processors=4)
    device = type(usual)("four", usual.device, target)
    a, b = small_integers(0, (90, 150)), small_integers(1, (150, 60))
    left = lg.asarray(a, device=device) if order == "C" else lg.asarray(a.T, device=device).T
    product = left @ b
    assert "48 at a time" in lg.plan(product).kernels[-1].program
    check(product, a, b)


def test_a_matrix_times_its_own_transpose_is_mirrored():
    x = small_integers(0, (1030, 270))
    x[5, 3], x[700, 200] = np.nan, np.inf
    y = lg.asarray(x, device="cpu")
    with np.errstate(invalid="ignore"):
        assert_same(y.T @ y, np.einsum("ki,kj->ij", x, x))
        assert_same(y.T @ y[::-1], np.einsum("ki,kj->ij", x, x[::-1]))


@pytest.mark.parametrize("depth", [9, 1100])
def test_a_transposed_product_meets_a_matrix_that_is_not(depth):
    shapes = (96, depth), (depth, 70), (70, 96)
    a, b, c = (small_integers(seed, shape) for seed, shape in enumerate(shapes))
    assert_same((lg.asarray(a, device="cpu") @ b).T + c, (a @ b).T + c)


@pytest.mark.parametrize("dtype", [lg.bool, lg.int8, lg.uint64, lg.float16, lg.float64], ids=str)
def test_types(device, dtype):
    a, b = (small_integers(0, (9, 5), int) * 9).astype(dtype), small_integers(1, (5, 20), dtype)
    result = lg.matmul(a, b)
    assert result.dtype == dtype
    check(result, a, b)


@pytest.mark.parametrize("where", ["cpu", "avx2", "baseline"])
def test_a_transposed_operand_in_blocks_with_ragged_edges(where):
    a, b = small_integers(0, (9, 1030)), small_integers(1, (70, 1030))
    left, right = (lg.asarray(x, device=open_device(where)) for x in (a, b))
    check(left @ right.T, a, b.T)
    check(right[:37] @ right.T, b[:37], b.T)
    # Stores transpose in the same way, after a product or not.
    check((right @ right.T[:, :48]).T.copy(), b[:48], b.T)
    assert_same((right[:, :70] - 2 * right[:, 70:140].T).numpy(), b[:, :70] - 2 * b[:, 70:140].T)
    assert_same(
        (right.reshape(70, 2, -1).T + right[:, 0]).numpy(), b.reshape(70, 2, -1).T + b[:, 0]
    )


@EVERYWHERE
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_bfloat16_in_every_orientation(where, flips):
    a, b = small_integers(0, (136, 200), lg.bfloat16), small_integers(1, (200, 72), lg.bfloat16)
    left, right = (
        lg.asarray(x.T if flip else x, device=open_device(where)) for x, flip in zip((a, b), flips)
    )
    check((left.T if flips[0] else left) @ (right.T if flips[1] else right), a, b)


@EVERYWHERE
@pytest.mark.parametrize(
    ("dtype", "depth"), [(lg.float32, 33), (lg.bfloat16, 33), (lg.bfloat16, 96)]
)
def test_packed_weights(where, dtype, depth):
    device, weight = open_device(where), small_integers(0, (75, depth), dtype)
    packed, x = lg.pack(lg.asarray(weight, device=device)), small_integers(1, (19, depth), dtype)
    check(lg.asarray(x, device=device) @ packed.T, x, weight.T)
    check(lg.asarray(x[0], device=device) @ packed.T, x[0], weight.T)


def test_a_packed_weight_reads_like_any_tensor(device):
    weight = small_integers(0, (75, 33), lg.bfloat16)
    packed = lg.pack(weight)
    assert_same(packed, weight)
    assert_same(packed[[74, 0, -2]], weight[[74, 0, -2]])
    assert_same(packed.T[1:, ::7].reshape(-1), weight.T[1:, ::7].reshape(-1))


@EVERYWHERE
@pytest.mark.parametrize("dtype", [lg.float32, lg.float16], ids=str)
def test_run_time_sizes_ignore_what_lies_beyond(where, dtype):
    for sizes in [(40, 80, 24), (1, 1, 1), (33, 65, 7), (5, 0, 3), (0, 8, 8)]:
        m, k, n = (lg.variable(*v).bind(s) for *v, s in zip("mkn", (0, 0, 0), (40, 80, 24), sizes))
        a, b = np.full((40, 80), np.nan, dtype), np.full((80, 24), np.nan, dtype)
        left, right = a[: sizes[0], : sizes[1]], b[: sizes[1], : sizes[2]]
        left[...], right[...] = small_integers(0, left.shape), small_integers(1, right.shape)
        x, y = (lg.asarray(array, device=open_device(where)) for array in (a, b))
        check(x[:m, :k] @ y[:k, :n], left, right)


@pytest.mark.parametrize("where", ["cpu", "opencl", "fragments"])
def test_precision_is_lowered_only_when_asked(where):
    a, identity = np.full((20, 16), 1 + 2**-9 + 2**-20, np.float32), np.eye(16, dtype=np.float32)
    x = lg.asarray(a, device=open_device(where))
    for precision, kept in [(None, 1 + 2**-9 + 2**-20), ("f16", 1 + 2**-9), (lg.bfloat16, 1)]:
        assert_same(lg.matmul(x, identity, precision=precision), np.full_like(a, kept))


@EVERYWHERE
def test_infinities_stay_in_their_row_and_column(where):
    a, b = small_integers(0, (9, 18), lg.bfloat16), small_integers(1, (18, 21), lg.bfloat16)
    a[8, 17], b[17, 20] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (a.astype(float)[:, :, None] * b.astype(float)).sum(1)
    got = lg.asarray(a, device=open_device(where)) @ b
    np.testing.assert_array_equal(got.numpy().astype(float), expected)


@pytest.mark.parametrize("dtype", [lg.bfloat16, pytest.param(lg.float32, marks=THOROUGH)], ids=str)
def test_a_warpgroup_stores_its_columns_in_whole_vectors(dtype):
    """The rows of the right operand are shuffled in local memory, differently for each type."""
    a, b, bias = (small_integers(n, shape) for n, shape in enumerate([(40, 200), (64, 200), 64]))
    left, right = (lg.asarray(x, lg.bfloat16, open_device("warpgroups")) for x in (a, b))
    wide = lg.matmul(left.astype(lg.float32), right.T, precision="bf16")
    assert_same((wide + bias).astype(dtype), (a @ b.T + bias).astype(dtype))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(8, 2048, 2048), (1, 4096, 4096), (100, 20011, 100), (4, 10**5, 4)],
)
@pytest.mark.parametrize("dtype", [lg.float32, lg.bfloat16], ids=str)
def test_a_skinny_product_has_work_for_a_whole_gpu(rows, depth, columns, dtype):
    device = open_device("fragments")
    a, b = (lg.empty(shape, dtype, device) for shape in [(rows, depth), (depth, columns)])
    most = max(kernel._step.program.tasks for kernel in lg.plan(a @ b).kernels)
    assert most >= device.target.tiles.tasks


def test_rows_of_doubles_that_start_anywhere_are_copied_one_by_one():
    a = small_integers(0, (5, 39), np.float64)
    x = lg.asarray(a, device=open_device("fragments"))
    check(x[:, 1:37] @ x[:, 2:38].T, a[:, 1:37], a[:, 2:38].T)
    check(x[:, :36:2] @ x[:, :18].T, a[:, :36:2], a[:, :18].T)


def test_no_depth_gives_zeros(device):
    with lg.configure(poison=True):
        assert_same(lg.ones((2, 0)) @ lg.ones((0, 3)), np.zeros((2, 3), np.float32))


def test_arm64_code_compiles():
    device = CPU(Machine("aarch64-unknown-linux-gnu", "generic", ("neon",)))
    x = lg.empty((19, 96), lg.bfloat16, device)
    scores = (x @ lg.pack(lg.empty((75, 96), lg.bfloat16, device)).T).astype(lg.float16)
    weights = lg.exp(scores - scores.max(1, keepdims=True))[lg.arange(5, device=device) // 2]
    kernels = lg.plan(lg.sin(weights[:, ::-3]).astype(lg.float64).argmax(0)).kernels
    assert len(kernels) > 3
    for kernel in kernels:
        image = device.machine.compile(kernel.source)
        assert (image[:4], image[18]) == (b"\x7fELF", 183)  # the machine number of AArch64


@pytest.mark.parametrize("depth", [48, 64])
def test_a_transposed_operand_is_never_gathered(depth):
    """A depth as long as a panel is wide once passed for the panel's columns."""
    q, k = (lg.empty((3, 128, depth), device=open_device("cpu")) for _ in range(2))
    (kernel,) = lg.plan(q @ k.mT).kernels
    assert "gather" not in kernel.source


def test_a_few_rows_prefetch_only_their_own_columns():
    """A count of rows known only at run time once fetched whole rows of the right operand."""
    x, w = (lg.empty(shape, device=open_device("cpu")) for shape in [(4, 32), (32, 100_000)])
    (kernel,) = lg.plan(x[: lg.variable("rows", 1, 4).bind(3)] @ w).kernels
    assert 0 < kernel.source.count("call void @llvm.prefetch") < 100
