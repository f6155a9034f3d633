"""Jobs of several MPI ranks on this machine. Their programs are in `ranks`."""

import json
import os
import subprocess
import sys

import pytest
from ranks import launch, succeed
from test_manual import snippets


def test_collectives_give_numpys_answers(device):
    count, total = (3, "6") if device == "cpu" else (2, "3")
    assert succeed(count, "-m", "ranks.collectives", device).split() == [total]


def test_two_ranks_train_to_one_ranks_loss_curve():
    assert float(succeed(2, "-m", "ranks.training")) < 1e-4


@pytest.mark.parametrize(
    ("statement", "messages"),
    [
        ("raise KeyError('no such layer')", ["no such layer", "rank 1 raised KeyError"]),
        ("raise SystemExit('no data')", ["no data", "rank 1 has exited"]),
        (
            "x = x[:0]",
            ["rank 0 calls all_reduce on 4 of float32, but rank 1 calls all_reduce on 0"],
        ),
        ("x = x[lg.arange(4) + lg.asarray(9)]", ["IndexError"]),
    ],
)
def test_a_rank_in_trouble_ends_the_job(statement, messages):
    program = f"""
import lazygraph as lg
from lazygraph import distributed
x = lg.asarray([1.0, 2, 3, 4])
if distributed.rank() == 1:
    {statement}
total = distributed.all_reduce(x)
if distributed.rank() == 0:
    total.realize()
"""
    result = launch(2, "-c", program)
    assert result.returncode == 1
    assert all(message in result.stderr for message in messages), result.stderr


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinity masks")
@pytest.mark.parametrize(("count", "options"), [(1, []), (2, ["--bind-to", "none"])])
def test_ranks_divide_the_cores(count, options):
    from lazygraph.runtime.quotas import default_threads

    if default_threads() < count:
        pytest.skip("needs a core for each rank")
    program = """
import json, os
from lazygraph import distributed, settings
from mpi4py import MPI
shares = MPI.COMM_WORLD.gather([settings.settings.threads, list(os.sched_getaffinity(0))])
if shares:
    print(json.dumps(shares))
"""
    printed = succeed(count, "-c", program, options=options, LAZYGRAPH_THREADS="")
    threads, cores = zip(*json.loads(printed))
    assert threads == (default_threads() // count,) * count
    assert sorted(core for share in cores for core in share) == sorted(os.sched_getaffinity(0))


def test_ranks_take_the_gpus_in_turn(monkeypatch):
    from lazygraph.runtime import devices, opencl

    monkeypatch.setattr(opencl, "find_devices", lambda: ["gpu", "gpu", "cpu"])
    monkeypatch.setattr(opencl, "is_gpu", "gpu".__eq__)
    chosen = [devices._own_opencl.__wrapped__(rank) for rank in range(3)]
    assert chosen == ["opencl:0", "opencl:1", "opencl:0"]


def test_only_distributed_needs_mpi():
    program = """
import sys
sys.modules["mpi4py"] = None
import lazygraph.cli, lazygraph.nn
print(lazygraph.arange(4).sum().item())
import lazygraph.distributed
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["6"]
    assert "ImportError: lazygraph.distributed needs lazygraph's mpi extra" in result.stderr


def test_the_manuals_snippets_run():
    succeed(2, "-c", snippets("docs/distributed.md"))
