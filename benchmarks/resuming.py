"""What a prompt costs when the model has read most of it, and what sampling adds to a token."""

import argparse
import statistics
from functools import partial

import numpy as np
from measuring import heading, milliseconds, row, seconds, turn

import lazygraph as lg
from lazygraph.llm import bench
from lazygraph.llm.sampling import Sampler, choose

EDITED = 20


def resuming(model, length, repeats):
    rng = np.random.default_rng(0)

    def first_token(prompt):
        return seconds(lambda: next(model.generate(prompt, 1, ignore_eos=True)))

    def edited(prompt):
        return prompt[:-EDITED] + rng.integers(model.vocabulary, size=EDITED).tolist()

    def cases(prompt):
        model.reset()
        return {
            "full prefill": first_token(prompt),
            "the same prompt again": first_token(prompt),
            f"its last {EDITED} tokens edited": first_token(edited(prompt)),
            "and edited again": first_token(edited(prompt)),
        }

    prompt = rng.integers(model.vocabulary, size=length).tolist()
    cases(prompt[:100])  # compiles everything
    runs = [cases(prompt) for _ in range(repeats)]
    heading("To the first token of", "ms", "Share")
    for name in runs[0]:
        taken = statistics.median(run[name] for run in runs)
        share = statistics.median(run[name] / run["full prefill"] for run in runs)
        row(name, milliseconds(taken), f"{share:.1%}")


def sampling(device, vocabulary):
    logits = 3 * np.random.default_rng(0).standard_normal(vocabulary, np.float32)
    logits, step = lg.asarray(logits, device=device), lg.jit(choose)
    heading(f"Choosing from {vocabulary:,} random logits", "ms")
    for name, options in [
        ("greedy", {}),
        ("temperature", {"temperature": 1}),
        ("with top-k 40", {"temperature": 1, "top_k": 40}),
        ("with top-p 0.9", {"temperature": 1, "top_p": 0.9}),
        ("with both", {"temperature": 1, "top_k": 40, "top_p": 0.9}),
    ]:
        draw = Sampler(device, **options).draw(0)
        read = partial(lambda draw: step(logits, draw).item(), draw)
        row(name, milliseconds(turn(read, least=0.2)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=bench.RANDOM_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize")
    parser.add_argument("--prompt-tokens", type=int, default=3000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    length = options.prompt_tokens
    model = bench.load(options.model, options.device, max(length, 4096), False, options.quantize)
    resuming(model, length, options.repeats)
    sampling(model.device, model.vocabulary)


if __name__ == "__main__":
    main()
