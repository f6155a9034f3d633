import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lazygraph as lg
from lazygraph.runtime.cache import Recent, on_disk


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_importing_opens_no_device():
    loaded = python("import sys, lazygraph; print(*sys.modules)")
    assert "lazygraph" in loaded and not {"llvmlite", "pyopencl", "networkx"} & set(loaded)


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


def test_python_threads_compute_at_once(device):
    def count(start):
        x = lg.full(1000, start)
        for _ in range(30):
            x += 1
            x.realize()
        return x.sum().item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count, range(8))) == [(n + 30) * 1000 for n in range(8)]


def test_a_forked_child_computes_on_the_cpu():
    code = """
import os, lazygraph as lg
x = lg.ones(100_000).realize()
if os.fork() == 0:
    x += 1
    print(x.sum().item(), flush=True)
    os._exit(0)
os.wait()
print(x.sum().item())
"""
    assert python(code, LAZYGRAPH_THREADS="2", LAZYGRAPH_DEVICE="cpu") == ["200000.0", "100000.0"]


def test_too_large_an_allocation_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="4,398,046,511,104 bytes"):
        lg.zeros(2**40).realize()
    assert lg.ones(3).sum().item() == 3


def test_a_damaged_cache_entry_is_made_again(tmp_path):
    with lg.configure(cache=str(tmp_path)):
        assert on_disk("key", lambda: b"first") == on_disk("key", lambda: b"second") == b"first"
        (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
        entry.write_bytes(entry.read_bytes()[:-1])
        assert on_disk("key", lambda: b"third") == b"third"
    with lg.configure(cache=str(entry)):  # a file, under which nothing can be written
        assert on_disk("key", lambda: b"fourth") == b"fourth"


def test_a_second_process_compiles_nothing(tmp_path):
    code = "import lazygraph as lg; {}; print((lg.arange(9) * 2).sum().item())"
    broken = "from lazygraph.codegen.llvm.machine import Machine; Machine.compile = None"
    for setup in ("pass", broken):
        assert python(
            code.format(setup), LAZYGRAPH_CACHE=str(tmp_path), LAZYGRAPH_DEVICE="cpu"
        ) == ["72"]


def test_memory_caches_drop_the_least_recent():
    cache = Recent(2)
    assert [cache.get(key, lambda n=n: n) for n, key in enumerate("abacab")] == [0, 1, 0, 3, 0, 5]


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
