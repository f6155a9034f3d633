"""Ranks of one thread each, beside one process with as many threads. They take turns.

mpiexec -n 2 python benchmarks/tensor_parallel.py [MODEL]
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import safetensors.numpy
from measuring import heading, row
from mpi4py import MPI

import lazygraph as lg
from lazygraph import distributed, llm
from lazygraph.llm import bench
from lazygraph.llm.config import Config

PROMPT_TOKENS, DECODE_TOKENS = 128, 16
WORLD = MPI.COMM_WORLD


def write_random(folder):
    (folder / "config.json").write_text(json.dumps(bench.QWEN35_SHAPE))
    weights = dict(bench.random_weights(Config(bench.QWEN35_SHAPE)))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def weight_bytes(model):
    return sum(weight.nbytes for weight in set(model.decoder.state_dict().values()))


def rates(model, threads, cores):
    os.sched_setaffinity(0, cores)
    with lg.configure(threads=threads):
        prompt = list(range(PROMPT_TOKENS))
        prefill, decode = bench.time_generation(model, prompt, DECODE_TOKENS, None)
    return PROMPT_TOKENS / prefill, DECODE_TOKENS / decode


def compare(path, rounds):
    own = {min(os.sched_getaffinity(0))}
    cores = set().union(*WORLD.allgather(own))
    shared = llm.load(path, "cpu", tensor_parallel=True)
    held = WORLD.gather(weight_bytes(shared))
    whole = llm.load(path, "cpu") if distributed.rank() == 0 else None
    together, alone = [], []
    for _ in range(1 + rounds):  # the first compiles
        together.append(rates(shared, 1, own))
        alone.append(whole and rates(whole, distributed.size(), cores))
        everyone = WORLD.Ibarrier()
        while not everyone.Test():
            time.sleep(0.2)  # so long that the idle ranks do not disturb the threads
    if whole is None:
        return
    print("weights held:", *(f"{part / weight_bytes(whole):.1%}" for part in held))
    heading("Tokens a second", "Ranks", "Threads", "Ratio", "Range of ratios")
    for at, name in enumerate([f"prefill {PROMPT_TOKENS}", f"decode the next {DECODE_TOKENS}"]):
        ranks, threads = ([run[at] for run in runs[1:]] for runs in (together, alone))
        ratios = sorted(a / b for a, b in zip(ranks, threads))
        medians = (f"{statistics.median(turns):.1f}" for turns in (ranks, threads))
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        row(name, *medians, f"{statistics.median(ratios):.2f}", spread)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="default: random weights of Qwen3.5-0.8B's shape")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None and distributed.rank() == 0:
            write_random(Path(folder))
        compare(options.model or WORLD.bcast(folder), options.rounds)


if __name__ == "__main__":
    main()
