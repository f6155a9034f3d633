"""What can happen to a process: forks, threads, Ctrl-C, quotas, and a cache in a bad state."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from conftest import open_opencl

import lazygraph as lg
from lazygraph.codegen.llvm.machine import Machine
from lazygraph.runtime import cache, quotas
from lazygraph.runtime.cache import Recent, on_disk
from lazygraph.runtime.cpu import CPU
from lazygraph.runtime.native import load_native
from lazygraph.tensor.core import evaluate

ANSWER = "define i64 @answer() {\n  ret i64 42\n}"


def python(code, **environment):
    """The words that a new process prints. It may not complain."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.split()


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_importing_opens_no_device():
    loaded = python("import sys, lazygraph; print(*sys.modules)")
    assert "lazygraph" in loaded and not {"llvmlite", "pyopencl", "networkx"} & set(loaded)


def test_evaluating_imports_no_graph_library():
    code = "import sys, lazygraph as lg; x = lg.ones((9, 9)); (x @ x @ x).sum().item()"
    assert "networkx" not in python(f"{code}; print(*sys.modules)")


# Forks and threads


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


def test_a_fork_and_the_exit_may_come_while_a_replay_runs():
    code = """
import os, lazygraph as lg
x = lg.zeros(1 << 24, lg.int8)
step = lg.jit(lambda: x.assign(x + 1), wait=False)
step(), step()
if os.fork() == 0:
    step()
    print(x.min().item(), flush=True)
    os._exit(0)
os.wait()
print(x.min().item())
w = lg.ones((2000, 2000)).realize()
slow = lg.jit(lambda: w @ w @ w, wait=False)
slow(), slow()
"""
    assert python(code, LAZYGRAPH_THREADS="2", LAZYGRAPH_DEVICE="cpu") == ["3", "2"]


def test_opencl_raises_in_a_forked_child_and_goes_on_in_the_parent():
    open_opencl()
    code = """
import os, signal, sys, lazygraph as lg
def in_child(*uses):
    if os.fork() == 0:
        signal.alarm(100)
        for use in uses:
            try:
                use()
            except lg.DeviceError as error:
                print("fork" in str(error))
        print(lg.best_device(), lg.arange(4).sum().item())
        sys.exit()
    print(os.wait()[1], flush=True)

def fresh():
    return lg.asarray([1.0], device="opencl").realize()

lg.best_device()  # this starts the driver, and may open none of its devices
in_child(fresh)
x, step = fresh(), lg.jit(lambda x: x.assign(x + 1))
large = lg.empty(1 << 23, device="opencl")
for _ in range(20):  # so that work is still queued at the fork
    step(large), step(x)
in_child(fresh, x.item, lambda: step(x), lambda: (x * 3).realize())
print(x.item())
"""
    child = ["cpu", "6", "0"]
    assert python(code, LAZYGRAPH_DEVICE="cpu") == ["True", *child, *["True"] * 4, *child, "21.0"]


def test_python_threads_compute_at_once(device):
    def count(start):
        x = lg.full(1000, start)
        for _ in range(30):
            x += 1
            x.realize()
        return x.sum().item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count, range(8))) == [(n + 30) * 1000 for n in range(8)]


def test_threads_that_open_a_device_together_get_the_same_one(device):
    code = """
from concurrent.futures import ThreadPoolExecutor
import lazygraph as lg
print(len(set(ThreadPoolExecutor(4).map(lambda _: lg.get_device(), range(4)))))
"""
    assert python(code, LAZYGRAPH_DEVICE=device) == ["1"]


# Ctrl-C


def test_other_signals_may_raise_or_read_while_a_replay_runs():
    code = """
import random, signal, sys, lazygraph as lg
sys.unraisablehook = lambda _: None  # Python drops what a handler raises inside a finalizer
lg.runtime.interrupts._SIGNALS = ()  # so that the alarm stands for any that is not held back
x, spreads = lg.zeros(1 << 16, lg.int32).realize(), set()

@lg.jit(wait=False)
def step():
    x.assign((x[::-1] + 1).contiguous()[::-1])

def handle(*_):
    global is_due
    is_due = False
    if turn % 2:
        raise TimeoutError
    spreads.add(x.numpy().std())

step(), step()
signal.signal(signal.SIGALRM, handle)
for turn in range(3000):
    try:
        is_due = True
        signal.setitimer(signal.ITIMER_REAL, random.Random(turn).uniform(2e-5, 2e-4))
        while is_due:
            step()
    except TimeoutError:
        spreads.add(x.numpy().std())
print(*spreads)
"""
    assert python(code, LAZYGRAPH_THREADS="2", LAZYGRAPH_DEVICE="cpu") == ["0.0"]


def test_a_time_limit_anywhere_tears_no_allocation_and_leaves_the_handlers_in_place():
    code = """
import itertools, signal, sys, numpy as np, lazygraph as lg
sys.unraisablehook = lambda _: None  # Python drops what a handler raises inside a finalizer

def expire(*_):
    raise TimeoutError

signal.signal(signal.SIGALRM, expire)
kept = []
for place in itertools.count():
    events = itertools.count()
    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(events) == place:
            signal.raise_signal(signal.SIGALRM)
    kept = [*kept[-4::2], *(lg.asarray(np.full(place + n + 1, n)) for n in range(4))]
    try:
        sys.setprofile(interrupt)
        lg.asarray(np.full(9000 + place, -1))
        sys.setprofile(None)
        if next(events) <= place:
            break
    except TimeoutError:
        sys.setprofile(None)
    assert all((x.numpy() >= 0).all() for x in kept)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGALRM) is expire
del kept
lg.asarray(np.zeros(1))
print(place > 50, sum(slab.free.used for slab in lg.get_device().slabs) < 1 << 20)
"""
    assert python(code, LAZYGRAPH_DEVICE="cpu") == ["True", "True"]


def test_ctrl_c_anywhere_in_a_jitted_loop_comes_once_and_tears_nothing(device):
    """Python runs a handler when a function starts or a builtin returns. This tries each place."""
    code = """
import itertools, signal, sys, time, numpy as np, lazygraph as lg
first, second = lg.zeros(4, lg.int32).realize(), lg.zeros(4, lg.int32).realize()

@lg.jit
def step(token):
    first.assign(first + token)
    second.assign(second + (token * 2).contiguous())
    return second - 2 * first

def turn():
    assert not step(np.ones(4, np.int32)).numpy().any()

for place in itertools.count():
    turn()
    events = itertools.count()
    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(events) == place:
            signal.raise_signal(signal.SIGINT)
    try:
        sys.setprofile(interrupt)
        turn()
        sys.setprofile(None)
        if next(events) <= place:
            break
        for _ in range(3000):
            time.sleep(0.01)
        sys.exit(f"lost at {place}")
    except KeyboardInterrupt:
        sys.setprofile(None)
print(place > 100, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    assert python(code, LAZYGRAPH_DEVICE=device) == ["True", "True"]


# Quotas


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="there is no affinity mask")
def test_threads_follow_the_affinity_mask_and_too_many_still_finish():
    code = """
import os, threading, lazygraph as lg
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
x, step = lg.zeros(1 << 18).realize(), lg.jit(lambda x: x.assign(x + 1))
print(threading.active_count())
with lg.configure(threads=32):
    for _ in range(200):
        step(x)
print(threading.active_count(), *set(x.tolist()))
"""
    assert python(code, LAZYGRAPH_DEVICE="cpu", LAZYGRAPH_THREADS="") == ["1", "32", "200.0"]


@pytest.mark.parametrize(
    ("membership", "contents", "is_limited"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "1000"}, True),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, False),
        ("0::/a/b", {"a/cpu.max": "2 1", "a/b/cpu.max": "5 1", "a/b/memory.max": "1000"}, True),
        ("0::/a", {"b/cpu.max": "2 1", "b/memory.max": "1000"}, False),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, False),
        (
            "2:memory:/docker/a\n1:cpu,cpuacct:/docker/a\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "200000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
            },
            True,
        ),
    ],
)
def test_cgroups_limit_cores_and_memory(tmp_path, monkeypatch, membership, contents, is_limited):
    for name, text in (contents | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(quotas, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(quotas, "GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert quotas.default_threads() == (2 if is_limited else 64)
    assert quotas.memory() == 1000 if is_limited else quotas.memory() > 1 << 28


def test_too_large_an_allocation_is_a_memory_error(device):
    state = lg.ones(3).realize()
    state += 1
    with pytest.raises(MemoryError, match=rf"4,398,046,511,104 bytes on {device}, which has \d"):
        lg.realize(state, lg.zeros(2**40))
    assert state.sum().item() == 6


# Caches and pools


def test_a_damaged_cache_entry_is_made_again(tmp_path):
    with lg.configure(cache=str(tmp_path)):
        assert on_disk("key", lambda: b"first") == on_disk("key", lambda: b"second") == b"first"
        (entry,) = files(tmp_path)
        for length in (-1, 10, 0):
            entry.write_bytes(entry.read_bytes()[:length])
            assert on_disk("key", lambda length=length: b"%d" % length) == b"%d" % length
    with lg.configure(cache=str(entry)):  # a file, under which nothing can be written
        assert on_disk("key", lambda: b"fourth") == b"fourth"


def test_a_read_only_cache_is_still_read(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    with lg.configure(cache=str(tmp_path)):
        on_disk("old", lambda: b"first")
        for name in ("utime", "mkdir", "open", "replace"):  # permissions do not bind root
            monkeypatch.setattr(os, name, refuse)
        found = [on_disk(key, lambda: b"second") for key in ("old", "new")]
        monkeypatch.undo()
    assert found == [b"first", b"second"] and len(files(tmp_path)) == 1


def test_code_for_another_processor_is_not_used(tmp_path):
    host = Machine.host()
    with lg.configure(cache=str(tmp_path)):
        for machine in (host, replace(host, features=host.features[:-1]), host):
            load_native(machine, ANSWER, "answer")
    assert len(files(tmp_path)) == 2


def test_processes_share_a_cache(tmp_path):
    code = "import lazygraph as lg; {}; print((lg.arange(9) * 2).sum().item())"
    broken = "import lazygraph.runtime.cpu as c; c.Machine.compile = c.CPU.emitter = None"

    def run(setup):
        return python(code.format(setup), LAZYGRAPH_CACHE=str(tmp_path), LAZYGRAPH_DEVICE="cpu")

    with ThreadPoolExecutor(2) as together:
        assert [*together.map(run, ["pass"] * 2), run(broken)] == [["72"]] * 3


def test_another_compiler_or_processor_lowers_again(tmp_path, monkeypatch):
    program = lg.plan(lg.arange(64, device="cpu")).kernels[0]._step.program
    host = Machine.host()
    with lg.configure(cache=str(tmp_path)):
        assert CPU(host).lower(program) == CPU(host).lower(program)
        assert len(files(tmp_path)) == 1
        CPU(replace(host, features=host.features[:-1])).lower(program)
        monkeypatch.setattr("lazygraph.runtime.cpu.COMPILER", "the next release")
        CPU(host).lower(program)
    assert len(files(tmp_path)) == 3


def test_a_gpus_binaries_are_cached_and_checked(tmp_path):
    """PoCL keeps its own, so here it poses as a GPU."""
    real, stamps = open_opencl(), []
    for is_damaged in (False, True, False):
        gpu = type(real)("gpu", real.device)
        gpu.is_gpu = True
        with lg.configure(cache=str(tmp_path)):
            assert lg.arange(3, device=gpu).tolist() == [0, 1, 2]
        (entry,) = files(tmp_path)
        stamps.append(entry.stat().st_ino)
        if is_damaged:
            entry.write_bytes(entry.read_bytes()[:100])
    assert stamps[0] == stamps[1] and entry.stat().st_size > 100


def test_the_disk_cache_keeps_what_was_used_last(tmp_path, monkeypatch):
    def used(key, nbytes=1):
        """Whether the key was there. Every key shares a folder, and every use is a second later."""
        for path in files(tmp_path):
            os.utime(path, (0, path.stat().st_mtime - 1))
        made = []
        on_disk(key, lambda: made.append(key) or bytes(nbytes))
        return not made

    digest = cache.hashlib.sha256
    keys = [key for key in map(str, range(2000)) if digest(key.encode()).digest()[0] == 0]
    monkeypatch.setattr(cache, "_MAX_FILES", 2)
    with lg.configure(cache=str(tmp_path)):
        assert [used(keys[n]) for n in (0, 1, 0, 2, 0, 1)] == [0, 0, 1, 0, 1, 0]
        used(keys[3], cache._MAX_BYTES)
        assert len(files(tmp_path)) == 1


def test_memory_caches_drop_the_least_recent():
    recent = Recent(2)
    assert [recent.get(key, lambda n=n: n) for n, key in enumerate("abacab")] == [0, 1, 0, 3, 0, 5]


def test_code_is_released_once_no_cache_holds_it(device, monkeypatch):
    monkeypatch.setattr(evaluate, "plans", Recent(2 * evaluate._PLAN_WEIGHT))
    monkeypatch.setattr(opened := lg.get_device(), "_kernels", Recent(1))
    x, code = lg.asarray([100]).realize(), []
    for divisor in (3, 5, 7):
        program = lg.plan(quotient := x // divisor).kernels[0]._step.program
        assert quotient.item() == 100 // divisor
        code.append(weakref.ref(opened.kernel(program).handle))
    if device == "opencl":
        opened._replays.clear()  # where it has persistent kernels, it remembers the last tables
    gc.collect()
    assert [reference() is None for reference in code] == [True, True, False]


def test_freed_device_memory_is_reused_and_little_is_kept(device, monkeypatch):
    monkeypatch.setattr("lazygraph.runtime.device._SPARE_BYTES", 0)
    real = lg.get_device()
    fresh = type(real)() if device == "cpu" else type(real)("fresh", real.device)
    kept, large = fresh.allocate(1), fresh.allocate(300 << 20)
    assert len(fresh.slabs) == 2
    del large
    assert len({fresh.allocate(size).address for size in range(1000, 1_000_000, 1000)}) == 1
    assert fresh.slabs == [kept.slab]
