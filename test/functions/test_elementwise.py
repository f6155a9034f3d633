"""Every elementwise function and cast against NumPy, and the rules for types."""

import math
import operator
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest
from gradients import check_gradient
from oracle import assert_same, open_device

import lazygraph as lg
from lazygraph.ir import dtypes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ALL, FLOATS = sorted(dtypes.ALL, key=str), sorted(dtypes.FLOATS, key=str)
EVERYWHERE = pytest.mark.parametrize("where", ["cpu", "opencl", "baseline", "avx2"])

UNARY = """abs ceil floor trunc square isnan isinf isfinite logical_not negative sign round
    bitwise_invert""".split()  # noqa: SIM905
BINARY = """add subtract multiply floor_divide remainder maximum minimum equal not_equal less
    less_equal greater greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or
    bitwise_xor bitwise_left_shift bitwise_right_shift""".split()  # noqa: SIM905
# The most that a float32 or float64 result may be off, in units in the last place: OpenCL's limits.
ULPS = {"exp": 3, "expm1": 3, "log": 3, "log1p": 3, "sin": 4, "cos": 4, "tanh": 5, "erf": 16}
ULPS |= {"exp2": 3, "log2": 3, "log10": 3}
COMPOSED = {"tan": 8, "atan": 6, "asin": 8, "acos": 8, "sinh": 8, "cosh": 8, "asinh": 6}
COMPOSED |= {"acosh": 6, "atanh": 6}


def specials(dtype):
    if dtype == lg.bool:
        return np.array([False, True])
    if dtype in dtypes.INTEGERS:
        least, greatest = dtypes.limits(dtype)
        bits = 8 * dtype.itemsize
        numbers = [0, 1, 2, 3, 7, bits - 1, bits, 100, greatest // 3, greatest - 1, greatest]
        return np.array(numbers + [-1, -2, -7, least + 1, least] * (least < 0), dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 1000]
    sizes = [float(size) for size in (*sizes, info.max, math.inf)]
    return np.array([*sizes, *(-size for size in sizes), math.nan]).astype(dtype)


def pairs(first, second=None):
    a, b = np.meshgrid(specials(first), specials(first if second is None else second))
    return a.ravel(), b.ravel()


def in_few_kernels(cases, arrays, device):
    """`{name: function(*tensors)}` on the host, with a kernel for each dtype of result."""
    groups, probes = defaultdict(list), [lg.asarray(array, device=device) for array in arrays]
    for name, function in cases.items():
        groups[function(*probes).dtype].append(name)
    results = {}
    for names in groups.values():
        rows = [lg.asarray(np.tile(array, (len(names), 1)), device=device) for array in arrays]
        number = lg.asarray(np.indices(rows[0].shape, np.int8)[0], device=device)
        chosen = cases[names[0]](*rows)
        for at, name in enumerate(names[1:], 1):
            chosen = lg.where(number == at, cases[name](*rows), chosen)
        results |= zip(names, chosen.numpy())
    return results


def numpy_result(name, *arrays):
    """Half types are computed in float32 and rounded once."""
    dtype = arrays[0].dtype
    result = getattr(np, name)(*(array.astype(dtypes.accumulator(dtype)) for array in arrays))
    return result.astype(dtype) if result.dtype.kind == "f" else result


@EVERYWHERE
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_exact_functions(where, dtype):
    a, b = pairs(dtype)
    cases, expected = {}, {}
    for name in UNARY + BINARY + ["divide", "sqrt", "reciprocal"] * (dtype in dtypes.FLOATS):
        count, function = 1 + (name in [*BINARY, "divide"]), getattr(lg, name)
        try:
            expected[name] = numpy_result(name, *(a, b)[:count])
        except TypeError:
            with pytest.raises(TypeError, match=name):
                function(*map(lg.asarray, (a, b)[:count]))
        else:
            cases[name] = lambda *x, function=function, count=count: function(*x[:count])
    for name, got in in_few_kernels(cases, (a, b), open_device(where)).items():
        if name in ("maximum", "minimum"):  # NumPy's choice between two zeros varies by processor
            got = np.where((a == 0) & (b == 0) & (got == 0), expected[name], got)
        assert_same(got, expected[name], note=name)


@EVERYWHERE
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_transcendental_functions(where, dtype):
    check_accuracy(ULPS, dtype, open_device(where))


@pytest.mark.parametrize("dtype", [lg.float32, lg.float64, lg.bfloat16], ids=str)
def test_composed_functions(device, dtype):
    check_accuracy(COMPOSED, dtype, device)


def check_accuracy(limits, dtype, device):
    random = np.random.default_rng(0)
    wide = random.choice([-1, 1], 4000) * 2 ** random.uniform(-40, 40, 4000)
    edges = np.linspace((-105, -750), (90, 715), 2000).ravel()  # exp underflows and overflows
    zeros = random.integers(0, 1 << 22, 1000) * np.pi / 2  # of sin and cos
    x = np.concatenate(
        [specials(dtype).astype(float), wide, random.normal(0, 2, 4000), edges, zeros]
    )
    x = x.astype(dtype)
    cases = {name: getattr(lg, name) for name in limits}
    for name, got in in_few_kernels(cases, [x], device).items():
        exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype(float))
        assert_same(got, exact.astype(dtype), 1 if dtype in dtypes.HALVES else limits[name], name)


@pytest.mark.parametrize("dtype", [lg.float32, lg.float64, lg.float16], ids=str)
def test_real_functions_of_two_operands(device, dtype):
    limits = {"atan2": 6, "hypot": 2, "copysign": 0, "logaddexp": 6, "nextafter": 0}
    a, b = pairs(dtype)
    got = in_few_kernels({name: getattr(lg, name) for name in limits}, (a, b), device)
    zeros = (a == 0) & (
        b == 0
    )  # where the standard gives the second, and NumPy's float16 the first
    assert_same(got.pop("nextafter"), np.where(zeros, b, np.nextafter(a, b)))
    for name, result in got.items():
        exact = getattr(np, name)(a.astype(float), b.astype(float)).astype(dtype)
        cancels = (name == "logaddexp") & (abs(exact) < 0.5) & (np.maximum(a, b) < 0)
        assert_same(result[~cancels], exact[~cancels], limits[name], name)
        assert np.allclose(result[cancels], exact[cancels], 0, 2 * np.finfo(dtype).eps)
    assert_same(lg.signbit(a), np.signbit(a))


@pytest.mark.parametrize("where", ["cpu", "baseline"])
@pytest.mark.parametrize("dtype", [lg.float32, lg.float64], ids=str)
def test_atan2_is_good_to_two_places_on_the_cpu(where, dtype):
    y, x = np.random.default_rng(0).standard_normal((2, 20_000)).astype(dtype)
    got = lg.atan2(lg.asarray(y, device=open_device(where)), x)
    assert_same(got, np.array([*map(math.atan2, y, x)], dtype), ulps=2)


def test_logarithms_of_exact_powers_are_exact_on_the_cpu():
    powers = np.arange(-149, 128, dtype=np.float32)
    assert_same(lg.log2(lg.asarray(2**powers, device="cpu")), powers)
    assert_same(lg.log10(lg.asarray(10 ** powers[149:160], device="cpu")), powers[149:160])


def test_round_to_decimals(device):
    reals = np.array([0.125, -2.675, 1250, -1350, 1e-9, np.inf, np.nan], np.float32)
    for decimals in (2, -2):
        assert_same(lg.round(reals, decimals), np.round(reals, decimals))
    whole = np.array([5, 15, 25, -15, -25, 114, 116, -1], np.int8)
    for decimals in (1, -1, -3):
        assert_same(lg.asarray(whole).round(decimals), np.round(whole, decimals))


@pytest.mark.parametrize("dtype", [lg.int8, lg.uint16, lg.int64, lg.float32, lg.float64], ids=str)
def test_pow(device, dtype):
    a, b = pairs(dtype)
    if dtype in dtypes.FLOATS:
        assert_same(lg.pow(a, b), (a.astype(float) ** b.astype(float)).astype(dtype), ulps=16)
    else:
        assert_same(lg.pow(a[b >= 0], b[b >= 0]), a[b >= 0] ** b[b >= 0])


@pytest.mark.parametrize("where", ["cpu", "baseline"])
def test_pow_is_good_to_the_last_place_on_the_cpu(where):
    random = np.random.default_rng(0)
    bases = random.integers(1, 0x7F800000, 20_000, np.int32).view(np.float32)
    bases[::2] = random.uniform(0.9, 1.1, 10_000)
    exponents = (random.uniform(-155, 135, 20_000) / np.log2(bases, dtype=float)).astype(np.float32)
    bases[:100], exponents[:100] = np.arange(100) // 5 - 9, np.arange(100) % 5 + 1
    got = lg.pow(lg.asarray(bases, device=open_device(where)), exponents).numpy()
    with np.errstate(over="ignore"):
        expected = (bases.astype(float) ** exponents).astype(np.float32)
    assert_same(got, expected, ulps=1)
    assert_same(got[:100], expected[:100])


def test_negative_integer_powers(device):
    power = lg.jit(lambda exponents: 2**exponents + 1)
    assert power(lg.asarray([0, 3])).tolist() == [2, 9]
    for result in (power(lg.asarray([3, -1])), 2 ** (lg.asarray([3, 0]) - 1)):
        with pytest.raises(ValueError, match="pow: integers cannot be raised to a negative power"):
            result.tolist()
    assert lg.reciprocal([1, -1, 3, -2]).tolist() == [1, -1, 0, 0]


@pytest.mark.parametrize("exponent", [2, 0.5, -1, 0, 1])
def test_common_powers_are_exact(exponent):
    x = specials(lg.float32)
    assert_same(lg.asarray(x) ** exponent, x**exponent)


def test_remainders_are_exact(device):
    random = np.random.default_rng(0)
    b = np.ldexp(random.standard_normal(8192), random.integers(-140, 80, 8192)).astype("f")
    a = b * np.round(np.ldexp(random.standard_normal(8192), np.arange(8192) // 200)).astype("f")
    a[::2] = np.nextafter(a[::2], a[1::2])  # a quotient that is nearly whole
    assert_same(lg.asarray(a) % b, a % b)


def test_floor_divide_of_large_quotients(device):
    a, b = np.random.default_rng(1).uniform([[1e6], [0.5]], [[2e7], [2]], (2, 999)).astype("f")
    assert_same(lg.floor_divide(a, b), a // b)


@EVERYWHERE
@pytest.mark.parametrize("wanted", ALL, ids=str)
def test_casts(where, wanted):
    arrays = []
    for given in ALL:
        x = specials(given)
        if given in dtypes.FLOATS and wanted in dtypes.INTEGERS:  # out of range is undefined
            least, greatest = dtypes.limits(wanted)
            x = np.append(x, np.array([greatest * 0.75, least * 0.75]).astype(given))
            x = x[(x.astype(float) > least - 1) & (x.astype(float) < greatest)]
        arrays.append(np.resize(x, 37))
    cases = {at: lambda *x, at=at: x[at].astype(wanted) for at in range(len(ALL))}
    for at, got in in_few_kernels(cases, arrays, open_device(where)).items():
        assert_same(got, arrays[at].astype(wanted), note=ALL[at])


@EVERYWHERE
@pytest.mark.parametrize("half", [lg.float16, lg.bfloat16], ids=str)
def test_every_half_value_and_every_tie(where, half):
    device, every = open_device(where), np.arange(1 << 16, dtype=np.uint16).view(half)
    assert_same(lg.asarray(every, device=device).astype(lg.float32), every.astype(np.float32))
    for wide in (np.float32, np.float64):
        ties = ((every[:-1].astype(float) + every[1:].astype(float)) / 2).astype(wide)
        x = np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
        assert_same(lg.asarray(x, device=device).astype(half), dtypes.as_array(x, half))


@pytest.mark.parametrize("dtype", [lg.int32, lg.uint32, lg.int64, lg.uint64], ids=str)
def test_large_integers_round_once_to_bfloat16(device, dtype):
    least, greatest = dtypes.limits(dtype)
    ties = [sign * odd << n for sign in (1, -1) for odd in (257, 259, 511) for n in range(56)]
    near = [tie + step for tie in ties for step in (-1, 0, 1)]
    x = np.array([n for n in near if least <= n <= greatest], dtype)
    assert_same(lg.astype(x, lg.bfloat16), dtypes.as_array(x, lg.bfloat16))


def test_host_values_round_once_to_bfloat16():
    """Through float32, each would first become a tie, and then go to the even side."""
    cases = {1 + 2**-8 + 2**-40: 1 + 2**-7, 2**-134 + 2**-170: 2**-133, 257 * 2**54 + 1: 258 << 54}
    for given, nearest in cases.items():
        for tensor in (lg.asarray([-given], lg.bfloat16), lg.full(1, -given, lg.bfloat16)):
            assert tensor.item() == -nearest


def test_a_fused_cast_still_rounds(device):
    x = np.float32([1.0001, 70000, 1e-9, 257.5])
    for dtype in (lg.float16, lg.bfloat16):
        assert_same(lg.asarray(x).astype(dtype).astype(lg.float32), x.astype(dtype).astype("f"))


def test_nothing_is_simplified_against_ieee(device):
    x = specials(lg.float32)
    cases = {"x*0": lambda x: x * 0, "x-x": lambda x: x - x, "x+0": lambda x: x + 0}
    cases |= {"x/x": lambda x: x / x, "0-x": lambda x: 0 - x, "x/3": lambda x: x / 3}
    for name, got in in_few_kernels(cases, [x], device).items():
        assert_same(got, cases[name](x), note=name)


def test_integer_division_by_constants(device):
    x = specials(lg.int32)
    cases = {(op, n): lambda x, op=op, n=n: op(x, n)
             for op in (operator.floordiv, operator.mod) for n in (0, -1, 2, -2, 7)}  # fmt: skip
    for name, got in in_few_kernels(cases, [x], device).items():
        assert_same(got, cases[name](x), note=name)


@pytest.mark.parametrize("op", [operator.lt, operator.ge, operator.eq])
def test_comparisons_of_mixed_types_are_numpys(op):
    for kinds in ["Qq", "bQ", "qf", "fi", "Ie", "bB"]:
        a, b = pairs(*map(np.dtype, kinds))
        assert_same(op(lg.asarray(a), lg.asarray(b)), op(a, b), note=kinds)
    near = np.array([2**24, 2**24 + 1, 2**63 - 1, -(2**63), 0, 1])
    for number in (2.0**24, 1e-60, -1e-60, 1 + 1e-9, math.nan, 0.5, 2**63, -(2**63) - 1, 2**80):
        assert_same(op(lg.asarray(near), number), op(near, number), note=number)
    for x in map(specials, (lg.uint8, lg.uint64)):
        for number in (-1, 3, 256, 2**64 - 1):
            assert_same(op(lg.asarray(x), number), op(x, number), note=number)
        for number in (-1, 256):
            bound = lg.variable("n", -5, 300).bind(number)
            assert_same(op(lg.asarray(x), bound), op(x, number), note=number)


def test_promotion_is_numpys_but_for_float64():
    for a in set(ALL) - {lg.bfloat16}:
        for b in [*(set(ALL) - {lg.bfloat16}), True, 1, 1.0]:
            expected = np.result_type(a, b)
            if expected == np.float64 and lg.float64 not in {a, b}:
                if {a, b} <= dtypes.INTEGERS:
                    continue
                expected = lg.float32
            other = lg.zeros(1, b) if isinstance(b, np.dtype) else b
            assert (lg.zeros(1, a) * other).dtype == lg.result_type(a, b) == expected, (a, b)


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda: lg.arange(3) / 2, lg.float32),
        (lambda: lg.asarray([1.5, 2]), lg.float32),
        (lambda: lg.asarray([1, 2]), lg.int64),
        (lambda: lg.asarray(np.zeros(2)), lg.float64),
        (lambda: lg.asarray([np.zeros(2)]), lg.float64),
        (lambda: lg.asarray(np.int8(1)), lg.int64),
        (lambda: lg.asarray(np.float64(1)), lg.float32),
        (lambda: lg.zeros(2, lg.float16) * np.float64(2), lg.float16),
        (lambda: lg.zeros(2, lg.int8) + np.int64(2), lg.int8),
        (lambda: lg.zeros(2, lg.bfloat16) + 2**70, lg.bfloat16),
        (lambda: lg.zeros(2, lg.bfloat16) + lg.zeros(2, lg.float16), lg.float32),
        (lambda: lg.sqrt(lg.arange(3)), lg.float32),
        (lambda: lg.arange(3).mean(), lg.float32),
        (lambda: lg.where([True], 1, 2.0), lg.float32),
        (lambda: lg.full(2, True), lg.bool),
        (lambda: np.ones(2, np.float16) + lg.zeros(2, lg.int8), lg.float16),
    ],
)
def test_default_types(build, dtype):
    assert build().dtype == dtype


def test_clip():
    x, small = specials(lg.float32), specials(lg.uint8)
    assert_same(lg.clip(x, -1, 2.5), np.clip(x, -1, 2.5))
    assert_same(lg.clip(x, 3, 1), np.clip(x, 3, 1))
    assert_same(lg.clip(small, -1, 300), small)
    assert_same(lg.asarray(small).clip(max=7), np.minimum(small, 7))


def test_logical_functions_take_lists():
    assert lg.logical_and([1, 1, 0], [2.0, 0.0, 1.0]).tolist() == [True, False, False]
    assert lg.logical_or([0, 0], [0, 3]).tolist() == [False, True]


def test_python_protocols():
    x = lg.asarray([7, -7])
    assert [part.tolist() for part in divmod(x, 2)] == [[3, -4], [1, 1]]
    assert (7 in x[None], 8 in x[None]) == (True, False)
    assert f"{x[0] / 4:.3f}" == "1.750"


def test_gradients_of_composed_functions(device):
    names = "asin acos atan tan sinh cosh asinh atanh".split()  # noqa: SIM905
    binary = lg.atan2, lg.hypot, lg.logaddexp, lg.copysign, lg.nextafter

    def everything(x, y):
        terms = [getattr(lg, name)(x) for name in names] + [f(x + 2, y) for f in binary]
        terms += [lg.acosh(x + 2), lg.log2(x + 2), lg.log10(x + 2), lg.asinh(x * 1e30 + 1e32)]
        return sum(term * weight for weight, term in enumerate(terms, 1))

    check_gradient(everything, np.array([-0.7, 0, 0.4]), np.array([-1.5, 2, 0.3]))
