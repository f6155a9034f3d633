"""Prefill and decode on the CPU beside llama.cpp: the same BF16 weights, threads and run.

The engines take turns, and each rate is a median. llama.cpp runs with flash attention on and off,
and the better counts. Needs the `llm` and `bench` extras.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import gguf_writer
import llama_cpp
import numpy as np
from rich.console import Console
from rich.table import Table

import lazygraph as lg
from lazygraph.cli import DEFAULT_MODEL
from lazygraph.llm import bench, loading
from lazygraph.llm.config import Config
from lazygraph.runtime.quotas import default_threads


class Peer:
    def __init__(self, path, threads, context, flash):
        self.llama = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )

    def feed(self, tokens):
        """The logits after the last token."""
        self.llama.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.llama.n_vocab(),))

    def reset(self):
        self.llama.reset()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.llama.ctx), True)

    def time_generation(self, prompt, count):
        self.reset()
        began = time.perf_counter()
        token = int(self.feed(prompt).argmax())
        first = time.perf_counter()
        for _ in range(count):
            token = int(self.feed([token]).argmax())
        return first - began, time.perf_counter() - first


def source(name):
    if name == bench.RANDOM_MODEL:
        config = Config(bench.QWEN35_SHAPE)
        return config, bench.random_weights(config)
    config, weights, *_ = loading.read(name)
    return config, ((key, weight.read()) for key, weight in weights.items())


def compare(name, options, path):
    gguf_writer.write(path, *source(name))
    context = max(options.prompt_tokens, options.decode_tokens + 2) + 64
    model = bench.load(name, "cpu", context)
    peers = [Peer(path, options.threads, context, flash) for flash in (False, True)]
    prompt = (
        np.random.default_rng(0).integers(model.vocabulary, size=options.prompt_tokens).tolist()
    )

    ours, theirs = model.logits(prompt[:16])[-1], peers[0].feed(prompt[:16])
    difference = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    if not difference < 0.05:
        raise SystemExit(
            f"{name}: the engines' logits differ by {difference:.3f}, so the weights do"
        )

    engines = [lambda tokens, count: bench.time_generation(model, tokens, count, None)]
    engines += [peer.time_generation for peer in peers]
    cases = [
        (f"prefill {len(prompt)}", prompt, 0, 0, len(prompt)),
        (
            f"decode {options.decode_tokens}",
            prompt[:1],
            options.decode_tokens,
            1,
            options.decode_tokens,
        ),
    ]
    for label, tokens, count, part, amount in cases:
        engines[0](tokens, min(count, 1))  # compile
        runs = [[engine(tokens, count)[part] for engine in engines] for _ in range(options.repeats)]
        rate, *others = (amount / statistics.median(times) for times in zip(*runs))
        yield name, label, f"{rate:,.1f}", f"{max(others):,.1f}", f"{rate / max(others):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL, bench.RANDOM_MODEL])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--decode-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    title = f"tokens a second, {options.threads} threads of {lg.get_device('cpu').description}"
    table = Table("model", "case", "lazygraph", "llama.cpp", "ratio", title=title, box=None)
    with tempfile.TemporaryDirectory() as folder, lg.configure(threads=options.threads):
        for number, name in enumerate(options.models):
            for row in compare(name, options, Path(folder, f"{number}.gguf")):
                table.add_row(*row)
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
