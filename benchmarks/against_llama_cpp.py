"""Prefill and decode on the CPU beside llama.cpp: the same GGUF file, threads and run.

The engines take turns, and each figure is a median. llama.cpp runs with flash attention on and off,
and the better counts. Loops that only read memory take turns with decoding, and give its ceiling.
Needs the `llm` and `bench` extras, and about 15 GB of disk.
"""

import argparse
import itertools
import random
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import bandwidth
import gguf_writer
import llama_cpp
import numpy as np
from measuring import heading, in_turns, rounded, row, seconds, turn, wait_until_idle

import lazygraph as lg
from lazygraph import llm
from lazygraph.cli import DEFAULT_MODEL
from lazygraph.llm import bench
from lazygraph.llm.config import Config
from lazygraph.runtime.quotas import default_threads

QWEN35, SMOL = "Qwen3.5-0.8B", "SmolLM2-135M"
TURNS = 12  # of decoding, for each repeat. Each has four tokens, and times the last two.
USUAL = ("prefill", 512), ("decode", 1)  # the cases that every model has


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
    """A name, and its settings."""
    key_heads, width = draw.randint(1, 6), 64 * draw.randint(8, 28)
    heads, inner = key_heads * draw.randint(1, 5), 32 * draw.randint(width // 16, width // 8)
    sizes = width, inner, draw.randint(8, 24), heads, key_heads, draw.choice([64, 96, 128])
    kind, vocabulary = draw.choice(["llama", "qwen3"]), draw.randint(30_000, 160_000)
    return f"{kind.title()}, {sizes[2]} layers of {width:,}", shape(kind, *sizes, vocabulary)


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
    yield Case(QWEN35, "Q8_0", "decode", 1, 1.8)
    yield Case(QWEN35, "Q8_0", "prefill", 33, 1.3)
    yield Case(QWEN35, "Q8_0", "prefill", 3072, 4.5)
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

    def reach(self, prompt):
        self.tokens = self.model.generate(prompt, ignore_eos=True)
        next(self.tokens)

    def prefill(self, prompt):
        self.model.reset()
        self.reach(prompt)

    def decode(self):
        next(self.tokens)

    def state_traffic(self, position):
        """The bytes that a step must move: a cache is read, and a recurrent state written too."""
        seen = position / self.model.max_context
        return sum(
            tensor.nbytes * (seen if getattr(layer, "is_positional", False) else 2)
            for layer in self.model.state
            for tensor in layer
        )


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

    def reach(self, prompt):
        """Like `prefill`, but it goes on from a prefix that has been read already."""
        held = self.llama.n_tokens
        if held < len(prompt) and self.llama.input_ids[:held].tolist() == prompt[:held]:
            self.feed(prompt[held:])
        else:
            self.prefill(prompt)

    def prefill(self, prompt):
        self.llama.reset()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.llama.ctx), True)
        self.feed(prompt)

    def decode(self):
        self.feed([int(self.logits.argmax())])


def take_turns(timers, rounds):
    """An array of seconds for each. Only those of one round can be compared on a shared host."""
    taken = np.array([[timer() for timer in timers] for _ in range(rounds)])
    return list(taken.T)


def beside(case, tokens, ours, peers):
    """Both rates and their ratio, from the times of so many tokens."""
    peer = min(peers, key=lambda times: np.median(times / ours))
    rates = (rounded(tokens / np.median(times)) for times in (ours, peer))
    return [*rates, f"{np.median(peer / ours):.2f}", case.target]


def time_prefill(case, engines, prompt, repeats):
    timers = [partial(seconds, engine.prefill, prompt) for engine in engines]
    ours, *peers = take_turns(timers, repeats)
    return beside(case, len(prompt), ours, peers)


def reading_turn(read):
    wait_until_idle()
    return seconds(read)


def time_decode(case, engines, prompt, repeats, readers, nbytes):
    """Also what memory gave meanwhile, and the share of it that `nbytes` a token make."""
    for engine in engines:
        engine.reach(prompt)
    first, second = (partial(reading_turn, read) for read in bandwidth.fastest(readers, 2))
    # Our first token after a pause was computed ahead, so it is the second that wakes the threads.
    own, *others = (partial(turn, engine.decode, 0, untimed=2) for engine in engines)
    before, ours, after, *peers = take_turns([first, own, second, *others], TURNS * repeats)
    reading = min(before, after, key=lambda times: np.median(times / ours)) / bandwidth.NBYTES
    memory = f"{1e-9 / np.median(reading):.1f}", f"{np.median(nbytes * reading / ours):.0%}"
    return [*beside(case, 1, ours, peers), *memory]


def warm_up(ours, peers, prompt):
    """Check that the engines agree, and compile all that will be timed."""
    mine = ours.model.logits(prompt[:16])[-1]
    for peer in peers:
        peer.prefill(prompt[:16])
        if not (difference := np.linalg.norm(mine - peer.logits) / np.linalg.norm(mine)) < 0.5:
            raise SystemExit(f"the engines' logits differ by {difference:.3f}")
    ours.prefill(prompt[: ours.model.default_chunk + 1])
    ours.decode()


def compare(path, group, readers, options):
    """The cases of one file, each with its figures."""
    longest = max(case.tokens for case in group)
    decoded = 4 * TURNS * options.repeats
    ours = Ours(path, context := longest + decoded + 1)
    peers = [Peer(path, context, options.threads, flash) for flash in (False, True)]
    tokens = np.random.default_rng(0).integers(ours.model.vocabulary, size=max(longest, 16))
    warm_up(ours, peers, tokens.tolist())

    for case in group:
        arguments = case, [ours, *peers], tokens[: case.tokens].tolist(), options.repeats
        if case.phase == "prefill":
            figures = time_prefill(*arguments)
        else:
            moved = path.stat().st_size + ours.state_traffic(case.tokens + decoded / 2)
            figures = time_decode(*arguments, readers, moved)
        print(case, *figures, sep=" | ", file=sys.stderr)  # the tables wait for the last one
        yield case, figures


def tabulate(results):
    beside, memory = ("llama.cpp", "Ratio", "Target"), ("GB/s", "Of bandwidth")
    heading("Model", "Weights", "Prefill of 512", *beside, "Decode", *beside, *memory)
    found = {case[:4]: figures for case, figures in results.items()}
    for file in dict.fromkeys(case[:2] for case in results):
        prefill, decode = (found.get((*file, *usual), [""] * 4) for usual in USUAL)
        row(*file, *prefill, *decode)
    heading(f"{QWEN35} in Q8_0", "lazygraph", *beside)
    for case, figures in results.items():
        if (case.phase, case.tokens) not in USUAL:
            joint = "of" if case.phase == "prefill" else "at position"
            row(f"{case.phase} {joint} {case.tokens:,}", *figures[:4])


def crowded(path, options):
    ours = Ours(path, 4096)
    ours.prefill([1])

    def decode(threads):
        with lg.configure(threads=threads):
            ours.decode()

    runs = {n: partial(decode, n * options.threads) for n in (1, 2)}
    usual, doubled = in_turns(runs, TURNS).values()
    share = f"{usual / doubled:.2f}"
    row("decode with twice the threads, as a share of its rate", share, "", "", 0.5)
    time.sleep(0.1)
    idle = seconds(time.sleep, 1, clock=time.process_time)
    row("processor time in an idle second", f"{idle * 1e3:.1f} ms", "", "", 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the rows that match it")
    parser.add_argument("--folder", help="keep the model files here, for later runs")
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="of three shapes")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    SHAPES.update(drawn_shape(draw) for _ in range(3))
    wanted = [case for case in cases([*SHAPES][1:]) if re.search(options.pattern, str(case))]

    print(f"\n{options.threads} threads of {lg.get_device('cpu').description}, seed {options.seed}")
    with tempfile.TemporaryDirectory() as temporary, lg.configure(threads=options.threads):
        folder, readers, results = options.folder or temporary, bandwidth.readers(), {}
        for key, group in itertools.groupby(wanted, lambda case: case[:2]):
            results.update(compare(file_of(folder, *key), list(group), readers, options))
        tabulate(results)
        if re.search(options.pattern, "crowded"):
            crowded(file_of(folder, QWEN35, "Q8_0"), options)


if __name__ == "__main__":
    main()
