"""Prefill and decode on the CPU beside llama.cpp: the same GGUF file, threads and run.

The engines take turns, and each rate is a median. llama.cpp runs with flash attention on and off,
and the better counts. Needs the `llm` and `bench` extras, and about 15 GB of disk.
"""

import argparse
import itertools
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gguf_writer
import llama_cpp
import numpy as np
from measuring import heading, row, seconds

import lazygraph as lg
from lazygraph import llm
from lazygraph.cli import DEFAULT_MODEL
from lazygraph.llm import bench
from lazygraph.llm.config import Config
from lazygraph.runtime.quotas import default_threads

QWEN35, SMOL = "Qwen3.5-0.8B", "SmolLM2-135M"
STEPS, TURNS = 8, 5  # decoding's turns are short, so each repeat has several


def shape(kind, width, inner, layers, heads, key_heads, head_dim, vocabulary):
    return {
        "model_type": kind,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
    }


def drawn_shape(draw):
    """A name that gives all its sizes, and its settings."""
    key_heads, width = draw.randint(1, 6), 64 * draw.randint(8, 28)
    heads, inner = key_heads * draw.randint(1, 5), 32 * draw.randint(width // 16, width // 8)
    sizes = width, inner, draw.randint(8, 24), heads, key_heads, draw.choice([64, 96, 128])
    arguments = draw.choice(["llama", "qwen3"]), *sizes, draw.randint(30_000, 160_000)
    return "-".join(map(str, arguments)), shape(*arguments)


SHAPES = {
    QWEN35: bench.QWEN35_SHAPE,
    "Qwen3-0.6B": shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151_936),
    "Llama-3.2-1B": shape("llama", 2048, 8192, 16, 32, 8, 64, 128_256),
}


class Case(NamedTuple):
    model: str
    format: str
    phase: str  # "prefill" of so many tokens, or "decode" after them
    tokens: int
    target: float

    def __str__(self):
        after = " at" * (self.phase == "decode")
        return f"{self.model} | {self.format} | {self.phase}{after} {self.tokens}"


def cases(untuned):
    yield Case(QWEN35, "Q8_0", "prefill", 512, 4.5)
    yield Case(QWEN35, "Q8_0", "prefill", 3072, 4.5)
    yield Case(QWEN35, "Q8_0", "decode", 1, 1.8)
    yield Case(QWEN35, "Q8_0", "prefill", 33, 1.3)
    yield Case(QWEN35, "Q8_0", "decode", 8000, 1.3)
    for model, format, prefill, decode in [
        (QWEN35, "Q4_K_M", 3, 2),
        (QWEN35, "BF16", 2.3, 1.45),
        (SMOL, "Q8_0", 3.5, 2),
        *((model, "Q8_0", 1.3, 1.3) for model in untuned),
    ]:
        yield Case(model, format, "prefill", 512, prefill)
        yield Case(model, format, "decode", 1, decode)


def file_of(folder, model, format):
    """It is made unless it is there."""
    path = Path(folder, f"{model}-{format}.gguf")
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if format != "BF16":
        gguf_writer.quantize(file_of(folder, model, "BF16"), partial, format)
    elif model in SHAPES:
        config = Config(SHAPES[model])
        gguf_writer.write(partial, config, bench.random_weights(config))
    else:
        gguf_writer.convert(DEFAULT_MODEL, partial)
    return partial.rename(path)


class Ours:
    def __init__(self, path, context):
        self.model = llm.load(path, "cpu", context)

    def prefill(self, prompt):
        self.model.reset()
        self.tokens = self.model.generate(prompt, ignore_eos=True)
        next(self.tokens)

    def decode(self, count):
        list(itertools.islice(self.tokens, count))


class Peer:
    def __init__(self, path, context, threads, flash):
        self.llama = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )

    def feed(self, tokens):
        self.llama.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        self.logits = np.ctypeslib.as_array(logits, (self.llama.n_vocab(),))

    def prefill(self, prompt):
        self.llama.reset()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.llama.ctx), True)
        self.feed(prompt)

    def decode(self, count):
        for _ in range(count):
            self.feed([int(self.logits.argmax())])


class Reader:
    """Decodes as fast as memory allows: each step is one product with as many bytes as the file."""

    def __init__(self, path):
        matrix = lg.pack(lg.full((path.stat().st_size // 16384, 4096), 0.5)).realize()
        vector = lg.ones(4096).realize()
        self.step = lg.jit(lambda: vector @ matrix.T)

    def prefill(self, prompt):
        self.step()

    def decode(self, count):
        for _ in range(count):
            self.step()


def rates(case, engines, prompt, repeats):
    if case.phase == "prefill":
        count, turns = len(prompt), [(engine.prefill, prompt) for engine in engines]
    else:
        count, turns = STEPS, [(engine.decode, STEPS) for engine in engines]
        repeats *= TURNS
        for engine in engines:
            engine.prefill(prompt)
    runs = [[seconds(*turn) for turn in turns] for _ in range(repeats)]
    return [count / statistics.median(times) for times in zip(*runs)]


def compare(path, group, options):
    """Print the rows of one file."""
    context = max(case.tokens for case in group) + STEPS * TURNS * options.repeats + 64
    ours = Ours(path, context)
    peers = [Peer(path, context, options.threads, flash) for flash in (False, True)]
    prompt = np.random.default_rng(0).integers(ours.model.vocabulary, size=context).tolist()

    peers[0].prefill(prompt[:16])
    mine, theirs = ours.model.logits(prompt[:16])[-1], peers[0].logits
    if not (difference := np.linalg.norm(mine - theirs) / np.linalg.norm(theirs)) < 0.5:
        raise SystemExit(f"{path}: the engines' logits differ by {difference:.3f}")
    ours.prefill(prompt[: ours.model.default_chunk + 1][: context - 2])
    ours.decode(1)  # all is compiled now

    for case in group:
        engines = [ours, *peers, Reader(path)][: 4 if case.phase == "decode" else 3]
        rate, *others = rates(case, engines, prompt[: case.tokens], options.repeats)
        share = f"{rate / others.pop():.0%}" if case.phase == "decode" else ""
        peer = max(others)
        row(case, f"{rate:,.1f}", f"{peer:,.1f}", f"{rate / peer:.2f}", case.target, share)


def crowded(path, options):
    ours = Ours(path, 4096)
    ours.prefill([1])

    def turn(threads):
        with lg.configure(threads=threads):
            ours.decode(1)
            return seconds(ours.decode, STEPS)

    runs = [[turn(n * options.threads) for n in (1, 2)] for _ in range(TURNS * options.repeats)]
    usual, doubled = map(statistics.median, zip(*runs))
    heading("Threads", "lazygraph", "Target")
    row("decode with twice as many, as a share of the usual rate", f"{usual / doubled:.2f}", 0.5)
    time.sleep(0.1)
    idle = seconds(time.sleep, 1, clock=time.process_time)
    row("processor time in an idle second", f"{idle * 1e3:.1f} ms", "none")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the rows that match it")
    parser.add_argument("--folder", help="keep the model files here, for later runs")
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="of three shapes")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    SHAPES.update(drawn_shape(draw) for _ in range(3))
    wanted = [case for case in cases([*SHAPES][1:]) if re.search(options.pattern, str(case))]

    print(f"\n{options.threads} threads of {lg.get_device('cpu').description}, seed {options.seed}")
    heading("Model", "Weights", "Case", "lazygraph", "llama.cpp", "Ratio", "Target", "Of bandwidth")
    with tempfile.TemporaryDirectory() as temporary, lg.configure(threads=options.threads):
        folder = options.folder or temporary
        for key, group in itertools.groupby(wanted, lambda case: case[:2]):
            compare(file_of(folder, *key), list(group), options)
        if re.search(options.pattern, "crowded"):
            crowded(file_of(folder, QWEN35, "Q8_0"), options)


if __name__ == "__main__":
    main()
