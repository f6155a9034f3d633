"""Kernels in the tile language, compiled for each back end and run by the checking interpreter."""

import math

import numpy as np
import pytest
from oracle import assert_same, open_device, small_integers
from test_manual import snippets

import lazygraph as lg
from lazygraph import lang


def runner(where):
    def run(kernel, *arguments):
        """What the array arguments hold after the call. Those given stay as they are."""
        device = None if where == "interpreter" else open_device(where)
        place = np.copy if device is None else lambda array: lg.asarray(array, device=device)
        placed = [place(x) if isinstance(x, np.ndarray) else x for x in arguments]
        if device is None:
            lang.interpret(kernel, *placed)
        else:
            kernel(*placed)
        return [np.asarray(x) for x in placed if isinstance(x, np.ndarray | lg.Tensor)]

    return run


@pytest.fixture(params=["cpu", "opencl", "interpreter"])
def run(request):
    return runner(request.param)


@pytest.fixture(params=["cpu", "avx2", "opencl", "fragments", "interpreter"])
def run_in_every_layout(request):
    return runner(request.param)


def blank(*shape, dtype=np.float32):
    return np.full(shape, 99, dtype)


def bound(value, greatest, least=0):
    return lg.variable("n", least, greatest).bind(value)


@lg.kernel
def decay_scan(out, state, x, decay):
    rows = lang.tile(x.shape[0], 64)
    s = lang.carry(state[rows])
    for t in lang.range(x.shape[1]):
        s.set(s * decay[rows, t] + x[rows, t])
        out[rows, t] = s
    state[rows] = s


def stepwise(state, x, decay):
    out = np.empty_like(x)
    for t in range(x.shape[1]):
        out[:, t] = state = state * decay[:, t] + x[:, t]
    return out, state


def test_decay_scan(run):
    state, x = small_integers(0, 70), small_integers(1, (70, 9))
    decay = np.float32(0.5) ** (small_integers(2, (70, 9)) % 2)
    got = run(decay_scan, blank(70, 9), state, x, decay)
    for ours, expected in zip(got, stepwise(state, x, decay)):
        assert_same(ours, expected)


@pytest.mark.parametrize("length", [0, 1, 5, 9])
def test_strided_lazy_and_broadcast_arguments_of_run_time_length(device, length):
    n, state, x = bound(length, 9), small_integers(0, 140), small_integers(1, (9, 70))
    out, states = lg.zeros((70, 20)), lg.asarray(state)
    half = lg.broadcast_to(0.5, (70, n))
    decay_scan(out[::-1, 2 : 2 + n], states[1::2], (lg.asarray(x) + 1)[:n].T, half)
    expected = np.zeros((70, 20), np.float32)
    expected[::-1, 2 : 2 + length], state[1::2] = stepwise(
        state[1::2], (x + 1)[:length].T, np.full((70, 9), 0.5, np.float32)
    )
    assert_same(out, expected)
    assert_same(states, state)


@lg.kernel
def reverse(out, x):
    i = lang.tile(x.shape[0], 16)
    out[i] = x[x.shape[0] - 1 - i]


def test_an_argument_that_is_only_read_sees_the_data_from_before(device):
    x = lg.arange(100).realize()
    reverse(x, x)
    assert x.tolist() == list(range(99, -1, -1))


def test_task_grids_and_index_arithmetic(run):
    @lg.kernel
    def fill(out, shift):
        a, b, c = lang.task(3), lang.tile(5, 2), lang.tile(70, 32)
        moved = c - shift
        out[a, b, c] = a * 1000 + moved // 4 * b - moved % 3 + lang.maximum(b, 2) + c // (b - 2)

    a, b, c = np.ogrid[:3, :5, :70]
    quotient = np.where(b == 2, 0, c // np.where(b == 2, 1, b - 2))
    expected = a * 1000 + (c - 9) // 4 * b - (c - 9) % 3 + np.maximum(b, 2) + quotient
    assert_same(run(fill, blank(3, 5, 70, dtype=int), bound(9, 20))[0], expected)


def test_an_index_keeps_its_axes_when_it_simplifies(run):
    @lg.kernel
    def count(out, x):
        i = lang.span(8)
        out[0], out[1] = lang.sum(x[i // 8]), lang.sum(i - i < 1)

    assert run(count, blank(2), np.float32([3]))[0].tolist() == [24, 8]


@pytest.mark.parametrize("stop", [-2, 3, 4, 11])
def test_loops_count_as_pythons_do(run, stop):
    @lg.kernel
    def digits(out, stop):
        for at, bounds in enumerate([(stop,), (3, stop, 3), (stop, 0, -2), (5, 5), (2, 1)]):
            seen = lang.carry(0)
            for i in lang.range(*bounds):
                for j in lang.range(i % 3):
                    seen *= 3
                    seen += i + j
            out[at] = seen

    expected = []
    for bounds in [(stop,), (3, stop, 3), (stop, 0, -2), (5, 5), (2, 1)]:
        expected.append(0)
        for i in range(*bounds):
            for j in range(i % 3):
                expected[-1] = expected[-1] * 3 + i + j
    assert run(digits, blank(5, dtype=int), bound(stop, 11, -2))[0].tolist() == expected


def test_loop_bounds_that_are_loaded(run):
    @lg.kernel
    def segment_sums(out, x, ends):
        segment, total = lang.task(out.shape[0]), lang.carry(0.0)
        for i in lang.tiles(ends[segment], ends[segment + 1], block=32):
            total += lang.sum(x[i])
        out[segment] = total

    x, ends = small_integers(0, 300), np.int32([0, 1, 1, 34, 20, 300])
    expected = [x[start:stop].sum() for start, stop in zip(ends, ends[1:])]  # noqa: RUF007
    assert run(segment_sums, blank(5), x, ends)[0].tolist() == expected


def test_a_value_read_from_a_carry_does_not_change_with_it(run):
    @lg.kernel
    def fibonacci(out):
        i = lang.span(200)
        a, b = lang.carry(i), lang.carry(1, i)
        for _ in lang.range(10):
            following = a + b
            a.set(b)
            b.set(following)
        out[i] = a

    assert_same(run(fibonacci, blank(200, dtype=int))[0], 34 * np.arange(200) + 55)


def test_a_carry_that_is_read_in_two_layouts_is_updated_once(run_in_every_layout):
    @lg.kernel
    def twice(wide, tall):
        i, j, k = lang.span(4), lang.span(64), lang.span(2)
        level = lang.carry(i * 1.0)
        for t in lang.range(3):
            level += 1
            wide[t, i, j] = level + j
            tall[t, k, i] = level + k

    wide, tall = run_in_every_layout(twice, blank(3, 4, 64), blank(3, 2, 4))
    level = np.float32(np.arange(1, 4)[:, None] + np.arange(4))
    assert_same(wide, level[..., None] + np.arange(64, dtype="f"))
    assert_same(tall, level[:, None] + np.arange(2, dtype="f")[:, None])


def test_conditions(run):
    @lg.kernel
    def scale_some(x, flags):
        row, i = lang.task(x.shape[0]), lang.span(x.shape[1])
        factor = lang.carry(1.0)
        with lang.when(flags[row]):
            factor.set(lang.max(x[row, i]))
            with lang.when(row > 1):
                factor *= 2
        with lang.when(factor != 1):
            x[row, i] *= factor

    x = np.arange(4 * 150, dtype=np.float32).reshape(4, 150)
    got = run(scale_some, x, np.array([True, False, True, False]))[0]
    assert_same(got, x * np.float32([[149], [1], [898], [1]]))


def test_masks(run):
    @lg.kernel
    def shift(out, x, keep):
        i = lang.tile(x.shape[0], 32)
        out.store(i + 1, value=x.load(i - 2, mask=i >= 2) + 1, mask=keep[i])

    x, keep = small_integers(0, 75), np.int8(np.arange(75) % 3 * 2)
    keep[-1] = 0
    expected = blank(75)
    expected[1:] = np.where(keep, np.concatenate([[0, 0], x[:-2]]) + 1, 99)[:-1]
    assert_same(run(shift, blank(75), x, keep)[0], expected)


@lg.kernel
def permute(out, x, source, target):
    i, j = lang.tile(source.shape[0], 8), lang.span(x.shape[1])
    out[target[i], j] = x[source[i], j]


def test_computed_indices(run):
    random, x = np.random.default_rng(0), small_integers(0, (21, 5))
    source, target = random.integers(0, 21, 19).astype(np.uint8), random.permutation(21)[:19]
    expected = blank(21, 5)
    expected[target] = x[source]
    assert_same(run(permute, blank(21, 5), x, source, target)[0], expected)


@pytest.mark.parametrize(
    "bad", [np.int64(3), np.int64(-1), np.int64(-(2**63)), np.int64(2**62), np.uint64(2**64 - 1)]
)
def test_a_computed_index_out_of_range_raises(run, bad):
    good, wrong = np.array([0, 1], bad.dtype), np.array([0, bad], bad.dtype)
    for indices in [(wrong, good), (good, wrong)]:
        with pytest.raises(IndexError, match="out of range"):
            run(permute, blank(3, 5), blank(3, 5), *indices)


def test_a_store_out_of_range_touches_nothing_else(device):
    @lg.kernel
    def overrun(out):
        out[lang.span(6) - 1] = 1

    whole, other = lg.zeros(8).realize(), lg.ones(3)
    overrun(whole[2:6])
    with pytest.raises(IndexError, match="overrun"):
        whole.numpy()
    assert whole[:2].tolist() == whole[6:].tolist() == [0, 0]
    assert other.tolist() == [1, 1, 1]


def test_an_index_that_counts_below_zero_does_not_wrap(run):
    @lg.kernel
    def previous(out, x, count):
        out[0] = x[-1]
        for t in lang.range(count):
            out[1] = x[t - 1]

    assert run(previous, blank(2), np.float32([1, 2]), 0)[0].tolist() == [2, 99]
    for count in (1, 2):
        with pytest.raises(IndexError):
            run(previous, blank(2), np.float32([1, 2]), count)


def test_a_task_sees_its_own_stores_in_order(run_in_every_layout):
    @lg.kernel
    def shuffle(x, y):
        row, i = lang.task(2), lang.span(299)
        before = x[row, i]
        for _ in lang.range(2):
            x[row, i + 1] = x[row, i] + 1
        x[row, i] = x[row, 298 - i]
        y[row, i] = before + x[row, 0]

    x = np.arange(600, dtype=np.float32).reshape(2, 300)
    got, before = run_in_every_layout(shuffle, x, blank(2, 299)), x[:, :-1].copy()
    for _ in range(2):
        x[:, 1:] = x[:, :-1] + 1
    x[:, :-1] = x[:, -2::-1].copy()
    assert_same(got[0], x)
    assert_same(got[1], before + x[:, :1])


@pytest.mark.parametrize("shape", [(5, 3), (37, 130)])
def test_reductions_into_several_outputs(run_in_every_layout, shape):
    @lg.kernel
    def statistics(rows, columns, whole, x):
        i, j = lang.span(x.shape[0]), lang.span(x.shape[1])
        tile = x[i, j] - 10
        rows[i], columns[j] = lang.max(tile, j), lang.sum(tile - lang.min(tile, j), i)
        whole[0], whole[1], whole[2] = lang.sum(tile), lang.sum(tile > -10), lang.sum(2, j)

    x = small_integers(0, shape, np.float16)
    rows, columns, whole, _ = run_in_every_layout(statistics, *map(blank, (*shape, 3)), x)
    tile = np.float32(x) - 10
    assert_same(rows, tile.max(1))
    assert_same(columns, (tile - tile.min(1, keepdims=True)).sum(0))
    assert whole.tolist() == [tile.sum(), (x > 0).sum(), 2 * shape[1]]


@pytest.mark.parametrize("dtype", [lg.float32, lg.bfloat16], ids=str)
def test_one_product_feeds_the_next(run_in_every_layout, dtype):
    @lg.kernel
    def linear_attention(out, q, k, v, length):
        rows, d, e = lang.tile(q.shape[0], 32), lang.span(q.shape[1]), lang.span(v.shape[1])
        total = lang.carry(0.0, rows, e)
        for keys in lang.tiles(length, block=16):
            scores = lang.where(keys <= rows, lang.dot(q[rows, d], k[keys, d]), 0)
            scores -= lang.max(scores, keys) % 2
            total.set(lang.dot(scores.astype(v.dtype), v[keys, e], total))
        out[rows, e] = total

    q, k, v = (small_integers(n, shape) for n, shape in enumerate([(45, 24), (48, 24), (48, 20)]))
    k[37:] = v[37:] = np.nan
    arguments = *(x.astype(dtype) for x in (q, k, v)), bound(37, 48)
    scores = np.tril(q @ k[:37].T)
    for start in range(0, 37, 16):
        scores[:, start : start + 16] -= scores[:, start : start + 16].max(1, keepdims=True) % 2
    got = run_in_every_layout(linear_attention, blank(45, 20), *arguments)[0]
    assert_same(got + 0, scores @ v[:37] + 0)


@pytest.mark.parametrize("dtype", [lg.float32, lg.float16], ids=str)
def test_a_tile_times_its_own_transpose(run_in_every_layout, dtype):
    @lg.kernel
    def gram(out, x):
        i, d = lang.tile(x.shape[0], 16), lang.span(x.shape[1])
        j, tile = lang.twin(i), x[i, d] + 1
        out[i, j] = lang.dot(tile, lang.take(tile, i, j))

    x, chunk = small_integers(0, (37, 20)), np.arange(37) // 16
    expected = np.where(chunk[:, None] == chunk, (x + 1) @ (x + 1).T, blank(37, 37))
    assert_same(run_in_every_layout(gram, blank(37, 37), x.astype(dtype))[0] + 0, expected + 0)


def test_a_tile_goes_by_a_twin_of_its_axis(run_in_every_layout):
    """It may stay in its registers, but not if it is also paired with itself or stored turned."""

    @lg.kernel
    def renames(same, turned, pairs, x):
        i, j = map(lang.span, x.shape)
        k, m, n = (lang.twin(j) for _ in range(3))
        same[i, k] = lang.take(x[i, j] + 1, j, k)
        turned[m, i] = lang.take(x[i, j] + 2, j, m)
        row = x[0, j] + 3
        pairs[j, n] = row - 2 * lang.take(row, j, n)

    x = small_integers(0, (12, 44))
    got = run_in_every_layout(renames, blank(12, 44), blank(44, 12), blank(44, 44), x)
    for ours, expected in zip(got, [x + 1, x.T + 2, x[0, :, None] - 2 * x[0] - 3]):
        assert_same(ours, expected)


def test_take_shifts_picks_and_gathers(run_in_every_layout):
    @lg.kernel
    def takes(out, x, picks):
        i, j = lang.span(x.shape[0]), lang.tile(x.shape[1], 32)
        tile = x[i, j] + 10
        out[0, i, j] = lang.take(tile, j, j + 3)
        out[1, i, j] = lang.take(tile, i, picks[j])
        out[2, i, j] = lang.take(tile, i, 4 - i)
        for t in lang.range(5):
            out[3, t, j] = lang.take(tile, i, t)

    x, j = small_integers(0, (5, 45)), np.arange(45)
    picks, tile = j % 7 - 1, x + 10
    got = run_in_every_layout(takes, blank(4, 5, 45), x, picks)[0]
    assert_same(got[0], np.roll(tile, -3, 1) * ((j % 32 < 29) & (j < 42)))
    assert_same(got[1], np.broadcast_to(tile[picks % 5, j] * (picks % 5 == picks), (5, 45)))
    assert_same(got[2:], [tile[::-1], tile])


@pytest.mark.parametrize(("dtype", "rows", "size"), [("int64", 2, 256), ("float16", 5, 44)])
def test_take_flips_bits_of_the_position(run_in_every_layout, dtype, rows, size):
    """Partners are in one thread, in one warp, in two, and some past the end."""
    flips = 1, 6, 37, 129

    @lg.kernel
    def exchanges(out, x):
        i, j = map(lang.span, x.shape)
        for n, bits in enumerate(flips):
            out[n, i, j] = lang.take(x[i, j] + n, j, j ^ bits)

    x = (np.arange(rows * size).reshape(rows, size) * (1 - 2**40 * (dtype == "int64"))).astype(
        dtype
    )
    got = run_in_every_layout(exchanges, blank(4, rows, size, dtype=dtype), x)[0]
    for n, bits in enumerate(flips):
        assert_same(got[n], np.pad(x + n, [(0, 0), (0, 256)])[:, np.arange(size) ^ bits])


@pytest.mark.parametrize(("length", "block"), [(1, 4), (150, 64), (300, 300)])
def test_scans(run_in_every_layout, length, block):
    @lg.kernel
    def scans(out, x):
        i, before = lang.span(x.shape[0]), lang.carry(0.0)
        for j in lang.tiles(x.shape[1], block=block):
            tile = x[i, j]
            out[0, i, j] = lang.cumsum(tile, j)
            out[1, i, j] = lang.cummax(tile - 9, j)
            out[2, i, j] = lang.cummin(tile + 9, i)
            out[3, i, j] = before + lang.cumsum(1, j)
            before += lang.sum(1.0, j)

    x = small_integers(0, (3, length))
    x[1, length // 2] = np.nan
    got = run_in_every_layout(scans, blank(4, 3, length), x)[0]
    chunks = np.split(x, range(block, length, block), axis=1)
    assert_same(got[0], np.hstack([part.cumsum(1) for part in chunks]))
    assert_same(got[1], np.hstack([np.maximum.accumulate(part - 9, 1) for part in chunks]))
    assert_same(got[2], np.minimum.accumulate(x + 9, 0))
    assert (got[3] == np.arange(1, length + 1)).all()


def test_casts_and_functions(run):
    @lg.kernel
    def mixed(out, bits, x):
        i = lang.span(x.shape[0])
        out[i] = lang.fma(lang.floor(x[i] / 2), np.float64(3), lang.sqrt(abs(x[i]))) + i / 2
        bits[i] = x[i].astype(lg.bfloat16).bitcast(lg.uint16) >> 1

    x = np.float32([-9, 0, 4, 25])
    out, bits, _ = run(mixed, blank(4), blank(4, dtype=np.uint16), x)
    assert out.tolist() == [-12, 0.5, 9, 42.5]
    assert_same(bits, x.astype(lg.bfloat16).view(np.uint16) >> 1)


def test_empty_arguments_run_no_task(run):
    assert run(reverse, blank(0), blank(0))[0].shape == (0,)


def test_negative_counts_run_no_task(run):
    @lg.kernel
    def mark(out, n):
        out[lang.task(n - 3), lang.task(n - 3)] = 1

    assert_same(run(mark, blank(2, 2), bound(1, 5))[0], blank(2, 2))


# Misuse


def rebinds_a_number(x):
    total = 0.0
    for t in lang.range(x.shape[0]):
        total = total + x[t]
        x[t] = total


def rebinds_a_carry(x):
    total = lang.carry(0.0)
    for t in lang.range(1):
        total = total + x[t]
    x[0] = total


def counts_in_python(x):
    count = 0
    for _ in lang.range(4):
        x[count] = 1
        count = count + 1


def leaks_a_tile(x):
    for t in lang.range(4):
        last = x[t]
    x[0] = last


def leaks_a_carry(x):
    with lang.when(x[0] > 0):
        inner = lang.carry(1.0)
    x[0] = inner


def breaks(x):
    for t in lang.range(4):
        x[t] = 0
        break


def tasks_in_a_loop(x):
    for _ in lang.range(4):
        x[lang.task(4)] = 0


def rebinds_an_item(x):
    totals = {"rows": [x[0]]}
    for t in lang.range(4):
        totals["rows"][0] = totals["rows"][0] + x[t]
        x[t] = totals["rows"][0]


def rebinds_under_a_condition(x):
    t, value = lang.task(4), 1.0
    with lang.when(t > 1):
        value = 2.0
    x[t] = value


def enumerates(x):
    for count, t in enumerate(lang.range(4)):
        x[t] = count


def rebinds_its_output(x):
    x = x[lang.span(4)] * 2


def sums_across_tasks(x):
    x[0] += lang.sum(x[lang.tile(4, 2)])


def forgets_a_task(x):
    i, _ = lang.tile(4, 2), lang.task(3)
    for _ in lang.range(2):
        x[i] += 1


MISUSES = [
    (rebinds_an_item, r"totals\['rows'\]\[0\] is rebound in a lang loop"),
    (rebinds_under_a_condition, "value is rebound in a lang condition"),
    (enumerates, "enumerate and zip"),
    (rebinds_its_output, "it stores nothing"),
    (sums_across_tasks, "sums_across_tasks: several tasks store to the same elements of x"),
    (forgets_a_task, "forgets_a_task: several tasks"),
    (lambda x: x * 2, "got Reference; index it"),
    (lambda x: x[0] * lg.ones(()), "as a tensor argument"),
    (lambda x: lg.exp(x[0]), "only with lang's functions"),
    (lambda x: lg.ones(4)[lang.span(4)], "index only the kernel's tensor arguments"),
    (lambda x: np.ones(4)[lang.span(4)], "NumPy's arrays in lang.interpret"),
    (lambda x: range(lang.task(4)), "cannot be a Python int"),
    (lambda x: math.exp(x[0]), "not math's"),
    (lambda x: x[lang.span(4)][:, None], "a tile cannot be indexed"),
    (lambda x: x[0] @ x[0], "use lang.dot"),
    (rebinds_a_number, "total is rebound"),
    (rebinds_a_carry, "total is rebound"),
    (counts_in_python, "count is rebound"),
    (leaks_a_tile, "outside the loop"),
    (leaks_a_carry, "outside the loop or condition"),
    (breaks, "break and return"),
    (tasks_in_a_loop, "outside loops"),
    (lambda x: bool(x[0] > 0), "lang.where or lang.when"),
    (lambda x: x[0, 0], "x has 1 dimensions"),
    (lambda x: x[1:], "an integer or a tile for each"),
    (lambda x: x[x[0]], "must be an integer, got float32"),
    (lambda x: x[0.5], "must be an integer, got float32"),
    (lambda x: list(x), "cannot be iterated"),
    (lambda x: x + x[0], "index it to load a tile"),
    (lambda x: x.store(0, value=x), "index it to load a tile"),
    (lambda x: x.store(0, value="1"), "got str"),
    (lambda x: x.store(0, value=x[lang.span(4)]), "reduce it first"),
    (lambda x: lang.tile(4, 0), "tile: a tile must have 1 to"),
    (lambda x: lang.span(2**30), "span: a tile must have 1 to"),
    (lambda x: next(lang.range(lang.span(4))), "range: a bound must be a single number"),
    (lambda x: next(lang.range(0, 4, 0)), "step cannot be zero"),
    (lambda x: lang.when(lang.span(4) > 1).__enter__(), "when: the condition has axes"),
    (lambda x: lang.carry(0).set(x[0]), "a carry of int64 cannot hold float32"),
    (lambda x: lang.carry(0).set(lang.span(4)), "not created with"),
    (lambda x: lang.sum(x[0], lang.span(4) + 1), "expected an axis"),
    (lambda x: lang.dot(x[lang.span(4)], x[lang.span(4)]), "dot: expected two tiles of two axes"),
    (lambda x: lang.take(x[0], lang.span(4), 0), "take: the tile does not have this axis"),
    (lambda x: x[0].bitcast(lg.int8), "bitcast: float32 and int8"),
    (lambda x: lang.carry(0.0, lang.span(4096), lang.span(4096)), "a tile of 16777216 positions"),
    (lambda x: x[0], "returns nothing"),
]


@pytest.mark.parametrize(("body", "message"), MISUSES, ids=[message for _, message in MISUSES])
def test_misuse_is_explained(body, message):
    x = lg.ones(4)
    with pytest.raises(lg.KernelError, match=message):
        lg.kernel(body)(x)
    assert x.tolist() == [1, 1, 1, 1]


def test_a_name_may_be_reused_as_a_temporary(run):
    @lg.kernel
    def reuse(x):
        value, t = x[0], 3
        x[t] = value
        for t in lang.range(3):
            value = x[t]
            value = value * 2
            x[t] = value
        with lang.when(x[0] > 0):
            value = x[3] * 5
            x[3] = value

    assert run(reuse, np.float32([1, 2, 3, 4]))[0].tolist() == [2, 4, 6, 5]


def test_conveniences(run):
    shown = []

    @lg.kernel
    def assorted(out, x):
        i = lang.span(len(x))
        total = lang.carry(x[i])
        old = total.copy()
        total += x.size
        shifted = x.load(i - 1, mask=i > 0, other=-7)
        rows = [total - old, shifted, lang.sigmoid(old), lang.rsqrt(old), lang.log2(lang.abs(-old))]
        for row, value in enumerate(rows):
            out[row, i] = value
        shown.extend(map(repr, (x, i, total, old > 0)))

    x = np.float32([1, 4, 9])
    expected = [[3, 3, 3], [-7, 1, 4], 1 / (1 + np.exp(-x)), x**-0.5, np.log2(x)]
    np.testing.assert_allclose(run(assorted, blank(5, 3), x)[0], expected, rtol=1e-6)
    assert shown == [
        "Reference(x, shape=(3,), dtype=float32)",
        "Index(traced, axes=[3], dtype=int64)",
        "Carry(traced, axes=[3], dtype=float32)",
        "Tile(traced, axes=[3], dtype=bool)",
    ]


def test_tiles_too_large_for_a_group_are_refused():
    @lg.kernel
    def hoard(out):
        i, j = lang.span(1024), lang.span(1024)
        out[i, j] = lang.carry(i + j)

    with pytest.raises(lg.DeviceError, match="use smaller tiles"):
        runner("opencl")(hoard, blank(1024, 1024))


def test_the_language_needs_a_kernel():
    with pytest.raises(lg.KernelError, match="only inside"):
        lang.task(4)


def test_the_manuals_examples_run(device):
    names = {}
    exec(snippets("docs/kernels.md"), names)
    x, out = small_integers(0, (16, 5)), lg.empty((16, 16))
    names["gram"](out, lg.asarray(x))
    np.testing.assert_allclose(out, np.tanh(x) @ np.tanh(x).T, atol=1e-5)


def test_a_pure_kernel_is_traced_once_for_each_kind_of_call():
    traced = []

    @lg.kernel(pure=True)
    def scale(out, x, factor):
        traced.append(factor)
        i = lang.tile(x.shape[0], 8)
        out[i] = x[i] * factor

    def scaled(x, factor):
        scale(out := lg.empty(x.shape), x, factor)
        return out.numpy().tobytes()

    host = np.arange(1, 9, dtype=np.float32)
    x = lg.asarray(host)
    for _ in range(2):
        for part in (slice(4), slice(4, 8), slice(None, None, 2)):
            for factor in (0.0, -0.0, 3.0):
                assert scaled(x[part], factor) == (host[part] * np.float32(factor)).tobytes()
        for value in (2, 5):
            assert scaled(x, bound(value, 9)) == (host * value).tobytes()
    assert len(traced) == 11


def test_arithmetic_on_positions_wraps_as_int64_does(device):
    def hashes(i):
        mixed, wide = (i ^ 5) * 6364136223846793005, i * 2**57
        wrapped = mixed % 1000, mixed // 7, (mixed < 0) * 1, (wide + 2**62) % 3
        return *wrapped, (wide < 2**61 - wide) * 1, (wide < -(2**62) - 1) * 1  # differences wrap

    @lg.kernel
    def fill(out):
        i = lang.tile(out.shape[1], 32)
        for row, value in enumerate(hashes(i)):
            out[row, i] = value

    fill(out := lg.empty((6, 60), lg.int64))
    assert out.tolist() == np.stack(hashes(np.arange(60))).tolist()


def test_purity_is_not_promised_for_other_kernels_of_the_same_function():
    def fill(out):
        out[0] = values[-1]

    values, out, plain = [1], lg.zeros(1), lg.kernel(fill)
    lg.kernel(fill, pure=True)(out)
    values.append(2)
    plain(out)
    assert out.item() == 2


@lg.kernel
def multiply_in_place(x, mirrored, w):
    rows, depth = lang.span(x.shape[0]), lang.span(x.shape[1])
    columns = lang.twin(depth)
    x[rows, columns] = lang.dot(x[rows, depth], w[depth, columns])
    total = lang.carry(lang.dot(x[rows, depth], w[depth, columns]))
    total += x[x.shape[0] - 1 - rows, columns]
    mirrored[rows, columns] = total


def test_what_follows_a_product_waits_for_all_of_it_where_it_must():
    """A CPU finishes a product's first columns, and runs what follows on them, before its last."""
    x, w = small_integers(0, (13, 128)), small_integers(1, (128, 128))
    got, mirrored = lg.asarray(x, device="cpu"), lg.empty(x.shape, device="cpu")
    multiply_in_place(got, mirrored, lg.asarray(w, device="cpu"))
    assert_same(got, x @ w)
    assert_same(mirrored, x @ w @ w + (x @ w)[::-1])


@lg.kernel
def mark_if_any(out, count):
    positions = lang.span(count)
    lang.carry(0.0, positions)  # which is never read
    out[positions // 64] = 5.0


def test_an_axis_counts_even_where_no_address_or_value_varies_along_it(run):
    for count, first in [(3, 5), (0, 99), (bound(3, 8), 5), (bound(0, 8), 99)]:
        assert run(mark_if_any, blank(2), count)[0].tolist() == [first, 99]


@lg.kernel
def products_of_kept_tiles(out, a, b):
    rows, columns = map(lang.span, out.shape[1:])
    for number, size in enumerate((32, 17)):
        depth = lang.span(size)
        left, right = a[depth, rows] + 1, b[depth, columns] + 1
        product = lang.dot(left.astype(lg.bfloat16), right.astype(lg.bfloat16))
        out[number, rows, columns] = product + lang.sum(left) + lang.sum(right)


def test_a_product_on_fragments_adds_nothing_from_past_the_end_of_its_depth():
    """The first product leaves its operands in the local memory that the second takes over."""
    a, b = small_integers(0, (32, 25)), small_integers(1, (32, 25))
    got, _, _ = runner("fragments")(products_of_kept_tiles, blank(2, 25, 25), a, b)
    for product, size in zip(got, (32, 17)):
        left, right = a[:size].T + 1, b[:size] + 1
        assert_same(product, left @ right + left.sum() + right.sum())


@lg.kernel
def products_with_gathered_rows(out, x, table, picks):
    task = lang.task(out.shape[0])
    rows, depth, columns = map(lang.span, (*x.shape, table.shape[1]))
    out[task, rows, columns] = lang.dot(x[rows, depth], table[picks[task, depth], columns])


def test_tasks_share_no_copy_of_an_operand_that_each_gathers_for_itself():
    """No byte is out of the table's range, so the load has no mask, and its address no counter."""
    x, table = small_integers(0, (16, 64)), small_integers(1, (256, 48))
    picks = np.random.default_rng(2).integers(0, 256, (8, 64), np.uint8)
    got, *_ = runner("cpu")(products_with_gathered_rows, blank(8, 16, 48), x, table, picks)
    assert_same(got, x @ table[picks])


def test_a_name_that_only_another_branch_reads_may_be_rebound():
    @lg.kernel
    def double(out, x, skips_first):
        i = lang.task(4)
        value = x[i]
        if skips_first:
            with lang.when(i > 0):
                value = value * 2
                out[i] = value
        else:
            out[i] = value

    double(out := lg.zeros(4), lg.ones(4), True)
    assert out.tolist() == [0, 2, 2, 2]
