"""Quantised weights, against the gguf package's decoding and rounding."""

import numpy as np
import pytest
from oracle import OLDER_CPUS, assert_same, open_device, small_integers

import lazygraph as lg
from lazygraph import nn
from lazygraph.codegen.llvm.machine import Machine
from lazygraph.ir.quantization import FORMATS
from lazygraph.runtime.cpu import CPU

gguf = pytest.importorskip("gguf")


def random_weight(format, shape, device=None):
    """Any bytes at all, but for scales of a modest size. With it come its values."""
    kind, random = gguf.GGMLQuantizationType[format.upper()], np.random.default_rng(0)
    block, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // block, nbytes), np.uint8)
    for factor in filter(None, [FORMATS[format].scale, FORMATS[format].minimum]):
        if format == "mxfp4":
            blocks[..., 0] = random.choice([0, 1, 2, 124, 125, 126], blocks.shape[:-1])
        else:
            halves = random.uniform(-1, 1, (*blocks.shape[:-1], 1)).astype(np.float16)
            blocks[..., factor.start : factor.start + 2] = halves.view(np.uint8)
    blocks = blocks.reshape(*shape[:-1], -1)
    weight = lg.QuantizedTensor.from_blocks(blocks, format, device)
    assert (weight.shape, weight.format, weight.nbytes) == (shape, format, blocks.nbytes)
    assert_same(weight.to_blocks(), blocks)
    return weight, gguf.quants.dequantize(blocks, kind)


def error(got, expected):
    return np.linalg.norm(got.numpy() - expected) / np.linalg.norm(expected)


def activations(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_decodes_as_gguf_does(device, format):
    weight, expected = random_weight(format, (70, 512))
    assert_same(weight, expected)
    x = activations(512)
    assert error(x @ weight.T, x @ expected.T) < 1e-6


@pytest.mark.parametrize("format", ["q8_0", "q4_k"])
def test_it_reads_like_any_tensor(device, format):
    weight, expected = random_weight(format, (70, 512))
    assert_same(weight[[69, 0, -2]], expected[[69, 0, -2]])
    assert_same(weight.T[3:300:7, 1:], expected.T[3:300:7, 1:])
    assert isinstance(weight.T, lg.QuantizedTensor) and type(weight + 1) is lg.Tensor
    assert weight.to_device("cpu").format == format
    assert_same(weight.to_device("cpu"), expected)
    with pytest.raises(ValueError, match="cannot be written"):
        weight[0] = 0


@pytest.mark.parametrize("where", ["cpu", "opencl", "fragments"])
@pytest.mark.parametrize(("precision", "bound"), [(None, 1e-6), ("bf16", 4e-3), ("int8", 8e-3)])
def test_a_linear_layer_holds_one_and_makes_no_copy(where, precision, bound):
    device, x = open_device(where), activations(19, 512)
    layer = nn.Linear(512, 200, bias=False, device=device, precision=precision)
    layer.weight, expected = random_weight("q4_k", (200, 512), device)
    out = layer(lg.asarray(x, device=device))
    assert lg.plan(out).peak_bytes < expected.size
    assert error(out, x @ expected.T) < bound


def rounded(x):
    """To 8 bits, in blocks of 32."""
    blocks = x.reshape(*x.shape[:-1], -1, 32)
    scale = np.maximum(abs(blocks).max(-1, keepdims=True), 1e-30) / 127
    return (np.round(blocks / scale) * scale).reshape(x.shape)


ON_OLDER_CPUS = [(cpu, format) for cpu in OLDER_CPUS for format in ("q8_0", "q5_1", "iq4_nl")]


@pytest.mark.parametrize(("where", "format"), [*(("cpu", f) for f in FORMATS), *ON_OLDER_CPUS])
def test_int8_multiplies_inputs_rounded_in_blocks(where, format):
    device, x = open_device(where), activations(15, 512)
    x[3, 64:96] = 0
    weight, expected = random_weight(format, (70, 512), device)
    for rows in (x, x[0]):
        out = lg.matmul(lg.asarray(rows, device=device), weight.T, precision="int8")
        assert error(out, rounded(rows) @ expected.T) < 2e-6


PRODUCERS = {
    "a product": lambda xp, a, b: xp.maximum(a @ b, 0),
    "a transposed product": lambda xp, a, b: (b.T @ b[:, :7]).T,
    "rows of heads": lambda xp, a, b: (
        (heads := b[:7].reshape(7, 3, 32)) - heads.max(-1, keepdims=True)
    ).reshape(7, 96),
    "rows of part of a block": lambda xp, a, b: (
        (heads := b[:7].reshape(7, 4, 24)) - heads.max(-1, keepdims=True)
    ).reshape(7, 96),
    "column sums": lambda xp, a, b: b.sum(0),
    "row sums": lambda xp, a, b: b.T.copy().reshape(96, 2, -1).sum(-1).T,
    "a broadcast": lambda xp, a, b: xp.broadcast_to(a[:, :1], (7, 96)),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_inputs_are_rounded_by_whatever_kernel_makes_them(producer):
    weight, expected = random_weight("q4_1", (40, 96), "cpu")
    a, b = small_integers(0, (7, 10)), small_integers(1, (10, 96)) * 37 + activations(96).round()
    x = PRODUCERS[producer](lg, *(lg.asarray(array, device="cpu") for array in (a, b)))
    out = lg.matmul(x, weight.T, precision="int8")
    assert error(out, rounded(PRODUCERS[producer](np, a, b)) @ expected.T) < 1e-3


def test_int8_takes_any_view_of_a_weight_and_any_number_of_rows():
    (weight, expected), x = random_weight("q6_k", (70, 512), "cpu"), activations(14, 512)
    for rows, columns in [(slice(3, 50), slice(32, 288)), (slice(5, 6), slice(7, 71))]:
        part = lg.asarray(x[:, columns], device="cpu")
        out = lg.matmul(part, weight[rows, columns].T, precision="int8")
        assert error(out, rounded(x[:, columns]) @ expected[rows, columns].T) < 2e-6
    product = lg.jit(lambda x, count: lg.matmul(x[:count], weight.T, precision="int8"))
    x[12, 100], x[13, 0] = np.inf, np.nan
    for count in (1, 6, 11, 14):
        out = product(lg.asarray(x, device="cpu"), lg.variable("count", 1, 14).bind(count))
        assert error(out[: min(count, 12)], rounded(x[:12][:count]) @ expected.T) < 2e-6
    assert not np.isfinite(out.numpy()[12:]).any()


@pytest.mark.parametrize(
    ("feature", "instruction"), [("neon", "tbl1"), ("dotprod", "sdot"), ("i8mm", "usdot")]
)
def test_arm64_code_compiles(feature, instruction):
    device = CPU(Machine("aarch64-unknown-linux-gnu", "generic", ("neon", feature)))
    weight = lg.QuantizedTensor.from_blocks(np.zeros((40, 36), np.uint8), "iq4_nl", device)
    (kernel,) = lg.plan(lg.matmul(lg.empty(64, device=device), weight.T, precision="int8")).kernels[
        -1:
    ]
    assert instruction in kernel.source
    assert device.machine.compile(kernel.source)[:4] == b"\x7fELF"


def test_it_is_an_argument_of_jit(device):
    product, x = lg.jit(lambda x, weight: x @ weight.T), activations(512)
    for format in ("q8_0", "q4_0", "q8_0"):
        weight, expected = random_weight(format, (70, 512))
        assert error(product(x, weight), x @ expected.T) < 1e-6
    assert product.captures == 2


@pytest.mark.parametrize("format", ["bf16", "q6_k"])
@pytest.mark.parametrize("precision", [None, "int8"])
def test_only_the_chosen_experts_are_read(device, format, precision):
    if format == "bf16":
        expected = small_integers(0, (5, 70, 256))
        stack = lg.pack(lg.asarray(expected, lg.bfloat16)).realize()
    else:
        stack, expected = random_weight(format, (5, 70, 256))
    x, ids = activations(3, 1, 256), np.array([[4, 0], [1, 1], [-1, 2]])
    out = lg.matmul(lg.asarray(x)[..., None, :], stack[lg.asarray(ids)].mT, precision=precision)
    assert lg.plan(out).peak_bytes < expected[0].size
    assert error(out, x[..., None, :] @ expected[ids].mT) < (8e-3 if precision else 1e-6)
    with pytest.raises(IndexError):
        chosen = stack[lg.asarray(ids + 1)]
        lg.matmul(lg.asarray(x)[..., None, :], chosen.mT, precision=precision).numpy()


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantize_gives_the_bytes_of_llama_cpp(device, format):
    weight = activations(2, 40, 96)
    weight[0, 0] = 0
    weight[0, 1, :32] = np.arange(32) - 15.5  # a tie for the largest
    weight[0, 2, :32] = [127, *np.arange(31) - 15.5]  # and halves to round
    expected = gguf.quants.quantize(weight, gguf.GGMLQuantizationType[format.upper()])
    assert_same(lg.quantize(weight, format).to_blocks(), expected)


def test_bad_input_is_named():
    from_blocks = lg.QuantizedTensor.from_blocks
    with pytest.raises(ValueError, match=r"one of q4_0.*got 'q9'"):
        from_blocks(np.zeros((1, 34), np.uint8), "q9")
    with pytest.raises(ValueError, match=r"34 bytes each, got shape \(2, 35\)"):
        from_blocks(np.zeros((2, 35), np.uint8), "q8_0")
    with pytest.raises(TypeError, match="uint8, got float64"):
        from_blocks(np.zeros((1, 34)), "q8_0")
    with pytest.raises(ValueError, match="whole blocks of 32"):
        lg.quantize(lg.ones((4, 33)), "q8_0")
    with pytest.raises(ValueError, match="NaN"):
        lg.quantize(lg.full((4, 32), np.nan), "q8_0")
    with pytest.raises(ValueError, match="view"):
        lg.quantize(lg.ones((4, 32)), "q8_0")[1:].to_blocks()
