"""Profiles, the list of devices, threads, loading code, and shared memory."""

import json
import sys
from itertools import pairwise

import numpy as np
import pytest
from test_process import python

import lazygraph as lg
from lazygraph.cli import main


def test_profile_sees_inside_a_replay(device):
    a, b = lg.ones((64, 32)).realize(), lg.ones((32, 48)).realize()
    product = lg.jit(lambda a: a @ b)
    product(a)
    with lg.profile() as profile:
        results = [product(a) for _ in range(3)]
    (kernel,) = profile.kernels
    assert (kernel.name, kernel.calls, kernel.flops) == ("matmul", 3, 3 * 2 * 64 * 32 * 48)
    assert kernel.nbytes == 3 * 4 * (64 * 32 + 32 * 48 + 64 * 48)
    assert kernel.seconds > 0 and "Gflop/s" in str(profile)
    assert (results[-1].numpy() == 32).all()


def test_a_trace_has_each_run_in_order_on_its_devices_track(device, tmp_path):
    x = lg.ones(64, device="cpu").realize()
    with lg.profile() as profile:
        for _ in range(2):
            lg.exp((-(x + 1).to_device(device)).contiguous()).realize()
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    runs = [event for event in events if event["ph"] == "X"]
    expected = {
        "cpu": ["add_neg cpu", "exp cpu"],
        "opencl": ["add cpu", "neg opencl", "exp opencl"],
    }
    assert [f"{run['name']} {tracks[run['tid']]}" for run in runs] == expected[device] * 2
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(runs))
    assert sum(run["dur"] for run in runs) == pytest.approx(profile.seconds * 1e6, abs=0.1)
    assert runs[-1]["args"]["bytes"] == 2 * 64 * 4


def test_the_devices_command_lists_what_opens(device, capsys):
    assert main(["devices"]) == 0
    assert "".join(lg.get_device().description.split()) in "".join(capsys.readouterr().out.split())


def test_the_devices_command_says_how_to_get_a_driver(monkeypatch, capsys):
    monkeypatch.setattr("lazygraph.runtime.opencl.find_devices", list)
    assert main(["devices"]) == 0
    text = capsys.readouterr().out
    assert "No OpenCL driver was found" in text and "pocl-opencl-icd" in text


def test_bits_do_not_depend_on_the_number_of_threads():
    data = np.random.default_rng(0).standard_normal((300, 700), np.float32)
    results = []
    for threads in (1, 2, 5):
        with lg.configure(threads=threads):
            x = lg.asarray(data)
            results.append(((x @ x.T).sum(0) + x.sum()).numpy().tobytes())
    assert len(set(results)) == 1


def test_a_long_replay_gives_the_same_bits_launched_or_persistent(device):
    """Only some GPUs have the persistent form; elsewhere this checks the replay against NumPy."""
    weights = np.random.default_rng(0).standard_normal((12, 256, 256), np.float32) / 24
    results, wanted = [], np.ones(256)
    for persistent in (False, True):
        w, h = lg.asarray(weights), lg.ones(256)

        @lg.jit
        def step(w, h):
            for layer in range(12):
                h.assign(lg.tanh(w[layer] @ h + 0.5))

        with lg.configure(persistent=persistent):
            for _ in range(20):
                step(w, h)
        results.append(h.numpy())
    for matrix in [*weights] * 20:
        wanted = np.tanh(matrix @ wanted + 0.5)
    assert results[0].tobytes() == results[1].tobytes()
    np.testing.assert_allclose(results[0], wanted, atol=1e-5)


def test_a_long_replay_blames_only_the_result_whose_index_was_out_of_range(device):
    """On some GPUs it is persistent from the third call."""
    successors = lg.asarray([1, 2, 0])

    @lg.jit
    def follow(a, b):
        for _ in range(6):
            a, b = successors[a].contiguous(), successors[b].contiguous()
        return a, b

    results = [follow(lg.asarray([1]), lg.asarray([at])) for at in (0, 0, 0, 0, 5, 2)]
    with pytest.raises(IndexError):
        results[4][1].item()
    assert [a.item() for a, _ in results] == [1] * 6
    assert [results[call][1].item() for call in (3, 5)] == [0, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_code_loads_in_a_fragmented_address_space():
    """The only free pages near the top are single ones, gigabytes apart."""
    code = """
import ctypes, mmap
from lazygraph.codegen.llvm.machine import Machine, link
image = Machine.host().compile('''
@table = private constant [2 x i64] [i64 7, i64 9]
define i64 @pick(i64 %at) {
  %place = getelementptr i64, ptr @table, i64 %at
  %value = load volatile i64, ptr %place
  ret i64 %value
}''')
libc, page, apart, held = ctypes.CDLL(None), ctypes.c_size_t(mmap.PAGESIZE), 5 << 30, []
libc.mmap.restype = ctypes.c_void_p
for _ in range(10):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = libc.mmap(None, ctypes.c_size_t(4 * apart), 0, flags, -1, ctypes.c_long(0))
    held += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(2000)]
    for hole in (1, 2, 3):
        libc.munmap(ctypes.c_void_p(start + hole * apart), page)
    library = link(image, "pick")
    print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library["pick"])(1))
"""
    assert python(code) == ["9"] * 10


def test_memory_is_shared_only_on_request():
    host = np.arange(6, dtype=np.float32).reshape(2, 3)
    shared = lg.asarray(host, device="cpu", copy=False)
    before = shared + 0
    shared[1] *= 2
    read = shared.numpy()
    assert host.tolist() == [[0, 1, 2], [6, 8, 10]] and before.sum().item() == 15
    host[0] = 7
    assert shared.sum().item() == 45 and read.sum() == 27
    for unfit in (host.T, [1.0], np.broadcast_to(host, (1, 2, 3))):
        with pytest.raises(ValueError, match="copy=False needs"):
            lg.asarray(unfit, device="cpu", copy=False)
