"""The frame-wise delta rule against float64 NumPy, which never forms a frame's summaries."""

from dataclasses import replace

import numpy as np
import pytest
from oracle import open_device

import lazygraph as lg
from lazygraph.lang.target import GPU_TILES
from lazygraph.nn.frame_delta import FrameFeatures, frame_delta_rule

TOLERANCES = {None: 1e-5, "tf32": 1e-3, "bf16": 7e-3}


def draw(batch, frames, size, heads, dk, dv):
    """Arguments for every variant. The keys are as long as lets a frame erase much, but not all."""
    random = np.random.default_rng(size)
    tokens = (batch, frames, size, heads)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    def uniform(*shape):
        return random.uniform(0.5, 1, shape).astype(np.float32)

    def gates():
        return uniform(batch, frames, heads), uniform(*tokens)

    def features(scale):
        angles = np.repeat(normal(frames, size, dk // 2), 2, -1)
        sin = np.sin(angles) * np.resize(np.float32([-1, 1]), dk)
        return FrameFeatures(uniform(*tokens[:3]), uniform(heads, dk), np.cos(angles), sin, scale)

    return {
        "q": normal(*tokens, dk),
        "k": normal(*tokens, dk) / (size + dk) ** 0.5,
        "v": normal(*tokens, dv),
        **dict(zip(("g", "beta"), gates())),
        "features": (features(1.0), features(4.5 * (1 / size + 1 / dk) ** 0.5)),
        "reverse_gates": gates(),
        "state": (normal(batch, heads, dk, dv), uniform(batch, heads, dk)),
    }


def prepare(x, features):
    """The vectors of the numerator, and those of the denominator."""
    x = x.astype(float)
    if features is None:
        return x, x
    x = np.clip(x * features.inverse_norm[..., None, None] * features.weight, 0, None)
    x *= features.scale
    swapped = x.reshape(-1, 2)[:, ::-1].reshape(x.shape)
    return x * features.cos[:, :, None] + swapped * features.sin[:, :, None], x


def reference(
    q, k, v, g, beta, state=None, features=None, direction="both", reverse_gates=None, output=None
):
    """The outputs, followed by the final states if there are initial ones."""
    queries, keys = map(prepare, (q, k), features or (None, None))

    def attend(q, k, v, initial):
        def after(frame, memory, g, beta):
            kept = memory * g[:, frame, :, None, None]
            error = v[:, frame] - np.einsum("bshk,bhkv->bshv", k[:, frame], kept)
            return kept + np.einsum(
                "bshk,bshv->bhkv", k[:, frame], error * beta[:, frame, ..., None]
            )

        def read(frame, memory):
            out[:, frame] += np.einsum("bshk,bhkv->bshv", q[:, frame], memory)

        out, later = np.zeros(v.shape), np.zeros((len(k), *k.shape[3:], v.shape[4]))
        memory = later + initial
        for frame in range(v.shape[1]) if direction != "reverse" else ():
            memory = after(frame, memory, g, beta)
            read(frame, memory)
        for frame in range(v.shape[1] - 1, 0, -1) if direction != "forward" else ():
            later = after(frame, later, *reverse_gates or (g, beta))
            read(frame - 1, later)
        return out, memory

    if output == "numerator":
        numerator, m = attend(queries[0], keys[0], v, 0 if state is None else state)
        return [numerator] + [m] * (state is not None)
    m, z = (0, 0) if state is None else (state[0], state[1][..., None])
    numerator, m = attend(queries[0], keys[0], v, m)
    total, z = attend(queries[1], keys[1], np.ones((*beta.shape, 1)), z)
    outputs = [numerator, total[..., 0]] if output == "parts" else [numerator / (total + 1e-6)]
    return outputs + [m, z[..., 0]] * (state is not None)


def as_tensors(value, device=None):
    if isinstance(value, dict):
        return {key: as_tensors(item, device) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [as_tensors(item, device) for item in value]
        return FrameFeatures(*items) if isinstance(value, FrameFeatures) else tuple(items)
    return lg.asarray(value, device=device) if isinstance(value, np.ndarray) else value


def error(got, wanted):
    assert got.shape == wanted.shape
    return np.linalg.norm(np.asarray(got, float) - wanted) / np.linalg.norm(wanted)


def worst_error(arguments, precision=None, device=None):
    tensors = as_tensors(arguments, device)
    results = [frame_delta_rule(**tensors, precision=precision), tensors["state"]]
    got = [x for r in results if r is not None for x in (r if isinstance(r, tuple) else [r])]
    return max(error(*pair) for pair in zip(got, reference(**arguments), strict=True))


PLAIN = {"state": None, "reverse_gates": None}


@pytest.mark.parametrize(("size", "precision"), [(1, None), (920, "bf16")])
def test_awkward_sizes(device, size, precision):
    arguments = draw(1, 3, size, 2, 112, 112) | {"reverse_gates": None}
    assert worst_error(arguments, precision) < TOLERANCES[precision]


def test_the_size_of_a_frame_may_be_a_run_time_value(device):
    arguments = draw(1, 3, 920, 2, 112, 112) | {"reverse_gates": None}

    def cut(arguments, size):
        def cut_features(each):
            cos, sin = each.cos[:, :size], each.sin[:, :size]
            return each._replace(inverse_norm=each.inverse_norm[:, :, :size], cos=cos, sin=sin)

        tokens = {name: arguments[name][:, :, :size] for name in ("q", "k", "v", "beta")}
        return arguments | tokens | {"features": tuple(map(cut_features, arguments["features"]))}

    for size in (1, 63, 65, 920):
        got = frame_delta_rule(**cut(as_tensors(arguments), lg.variable("size", 1, 920).bind(size)))
        assert error(got.numpy(), reference(**cut(arguments, size))[0]) < 1e-5


@pytest.mark.parametrize(
    "variant",
    [
        PLAIN,
        {},
        {"direction": "forward", "reverse_gates": None},
        {"direction": "reverse", "state": None},
        {"output": "parts"},
    ],
    ids=["plain", "state and reverse gates", "forward", "reverse", "parts"],
)
def test_variants(device, variant):
    """The values are wider than a block of columns, and the keys are not."""
    assert worst_error(draw(2, 4, 65, 3, 20, 70) | variant) < 1e-5


def test_numerator_of_q_and_k_as_given(device):
    arguments = draw(2, 4, 65, 3, 20, 70) | {"features": None, "output": "numerator"}
    assert worst_error(arguments | {"state": arguments["state"][0]}) < 1e-5


def test_tf32_is_between_float32_and_bf16(device):
    arguments = draw(1, 3, 63, 1, 24, 24) | PLAIN | {"direction": "forward", "output": "numerator"}
    assert 1e-5 < worst_error(arguments, "tf32") < TOLERANCES["tf32"]


def test_tf32_rounds_to_the_nearest_of_ten_bits(device):
    nan = np.int32(0x7FFFFFFF).view(np.float32)
    v = np.float32([1 + 2**-10, 1 + 3 * 2**-12, -1 - 2**-12, 2**100, nan]).reshape(1, 1, 1, 1, 5)
    one = lg.ones((1, 1, 1, 1, 1))
    arguments = one, one, lg.asarray(v), one[0, 0], one[0]
    got = frame_delta_rule(*arguments, direction="forward", output="numerator", precision="tf32")
    np.testing.assert_array_equal(got.numpy().ravel(), [1 + 2**-10, 1 + 2**-10, -1, 2.0**100, nan])


def test_on_matrix_fragments():
    arguments = draw(1, 2, 65, 1, 112, 20) | {"reverse_gates": None}
    assert worst_error(arguments, "bf16", open_device("fragments")) < TOLERANCES["bf16"]


def test_a_stream_of_frames_replays_with_its_state(device):
    arguments = draw(1, 4, 9, 2, 8, 8) | {"features": None, "reverse_gates": None}
    wanted, final = reference(
        **arguments | {"state": arguments["state"][0]}, direction="forward", output="numerator"
    )
    step = lg.jit(lambda *x: frame_delta_rule(*x, direction="forward", output="numerator"))
    state = lg.asarray(arguments["state"][0])
    for frame in range(4):
        inputs = [lg.asarray(arguments[x][:, [frame]]) for x in ("q", "k", "v", "g", "beta")]
        assert error(step(*inputs, state), wanted[:, [frame]]) < 1e-5
    assert error(state, final) < 1e-5
    assert step.captures == 1


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("table", ["portable", "hopper"])
def test_kernels_fit_in_local_memory(table, precision):
    device, room = open_device("fragments"), 227 << 10  # what a group can have on Hopper
    if table == "portable":
        room = 48 << 10
        target = replace(
            device.target, tiles=GPU_TILES, mma=False, shuffles=False, local_bytes=room
        )
        device = type(device)(table, device.device, target)
    out = frame_delta_rule(**as_tensors(draw(1, 2, 920, 2, 112, 112), device), precision=precision)
    programs = [kernel._step.program for kernel in lg.plan(out).kernels if kernel.program]
    assert max(device.lower(program).scratch for program in programs) < room


def test_errors_name_what_is_wrong():
    good = as_tensors(draw(1, 2, 3, 4, 6, 5))
    (m, z), (for_q, for_k), beta = good["state"], good["features"], good["beta"]
    odd = good["q"][..., :5]
    for change, kind, message in [
        ({"direction": "back"}, ValueError, "direction must be one of 'forward', .* got 'back'"),
        ({"output": "sum"}, ValueError, "output must be one of"),
        ({"precision": "f8"}, ValueError, "precision must be one of 'bf16', 'tf32', 'f32'"),
        ({"direction": "reverse"}, ValueError, "only the forward scan has a state"),
        ({"direction": "forward"}, ValueError, "reverse_gates need a reverse scan"),
        ({"q": good["q"][0]}, ValueError, r"must be \[batch, frames, tokens, heads, dim\]"),
        ({"k": odd}, ValueError, r"k should have shape \(1, 2, 3, 4, 6\), not \(1, 2, 3, 4, 5\)"),
        ({"q": odd, "k": odd}, ValueError, "rotate pairs of channels, but q and k have 5"),
        ({"g": 0.5}, TypeError, "g must be a tensor, not float"),
        ({"reverse_gates": (beta, beta)}, ValueError, "the reverse g should have shape"),
        ({"reverse_gates": (beta,)}, TypeError, r"the pair \(g, beta\)"),
        ({"features": for_q}, TypeError, "a pair of FrameFeatures"),
        ({"features": (for_q, for_k._replace(sin=z))}, ValueError, "k's sin should have shape"),
        ({"state": m}, TypeError, r"the pair \(M, z\)"),
        ({"state": (m, m)}, ValueError, "the state z should have shape"),
        ({"state": (m.astype(lg.bfloat16), z)}, TypeError, "M must be float32, not bfloat16"),
    ]:
        with pytest.raises(kind, match=message):
            frame_delta_rule(**good | change)
