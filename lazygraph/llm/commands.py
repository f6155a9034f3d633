"""What `lazygraph generate`, `chat` and `bench` do. Replies go to standard output, and no more."""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from rich.console import Console
from rich.table import Table

from . import bench as measuring
from . import loading, prompts
from .chat import Chat
from .model import Model
from .sampling import Sampler
from .text import until


def _load(options: Namespace, status: Console) -> Model:
    Sampler(options.device, **_sampling(options))  # a bad option need not wait for the model
    status.print(f"Loading {options.model} on {options.device.description}")
    return loading.load(
        options.model,
        options.device,
        options.max_context,
        options.exact,
        options.quantize,
        options.tensor_parallel,
    )


def _sampling(options: Namespace) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p", "min_p", "seed")
    return {name: getattr(options, name) for name in names}


def _show(pieces: Iterable[str]) -> None:
    try:
        for text in pieces:
            print(text, end="", flush=True)
    finally:
        print(flush=True)


def generate(options: Namespace, status: Console) -> None:
    text = prompts.single(options)
    began = time.perf_counter()
    model = _load(options, status)
    tokenizer, loaded = model.tokenizer, time.perf_counter()
    if tokenizer.chat_template is None and options.system is None:
        prompt = tokenizer.encode(text)
    else:
        prompt = tokenizer.encode_chat(Chat(model, options.system).with_message(text))

    times: list[float] = []

    def timed() -> Iterator[int]:
        for token in model.generate(prompt, options.max_tokens, **_sampling(options)):
            times.append(time.perf_counter())
            yield token

    pieces = until(tokenizer.stream(timed()), options.stop)
    with status.status(f"Compiling, and reading {len(prompt)} tokens"):
        opening = list(islice(pieces, 1))
    _show(chain(opening, pieces))
    first = (times[0] if times else time.perf_counter()) - loaded
    # The second token waits for the decode step to be compiled.
    rate = f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
    status.print(
        f"Loaded in {loaded - began:.1f} s; compiled and read {len(prompt)} prompt tokens "
        f"in {first:.1f} s; wrote {len(times)} tokens{rate}"
    )


def chat(options: Namespace, status: Console) -> None:
    conversation = Chat(_load(options, status), options.system)
    if conversation.model.tokenizer.chat_template is None:
        raise ValueError(f"{options.model} has no chat template; use lazygraph generate")
    messages, opening = conversation.messages, len(conversation.messages)
    settings = {"max_tokens": options.max_tokens, "stop": options.stop, **_sampling(options)}
    for line in prompts.lines(options, status):
        if (command := line.strip()) in ("/exit", "/quit"):
            break
        if command in ("/undo", "/reset"):
            del messages[max(opening, len(messages) - 2 if command == "/undo" else 0) :]
        elif command:
            try:
                message = prompts.checked(line.removesuffix("\n"), options)
                _show(conversation.reply(message, **settings))
            except (KeyboardInterrupt, ValueError) as error:
                if not sys.stdin.isatty():  # nobody is there to try something else
                    raise
                status.print(str(error) or "Stopped.")


def bench(options: Namespace, status: Console) -> None:
    name = options.model or measuring.RANDOM_MODEL
    work = measuring.Workload(options.prompt_tokens, options.decode_tokens, options.chunk_size)
    with status.status("Measuring"):
        result = measuring.measure(
            name, options.device, work, options.max_context, options.exact, options.quantize
        )
    if options.json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        Console(markup=False, highlight=False).print(_table(result))
    if not result.resumed_agrees:
        raise ValueError("a resumed prompt gave another token than a full recompute")
    if (found := result.tokens[: len(options.expect_tokens)]) != options.expect_tokens:
        raise ValueError(f"expected the tokens {options.expect_tokens}, got {found}")


def _table(result: measuring.Result) -> Table:
    table = Table(show_header=False, box=None)
    for row in [
        ("model", result.model),
        ("device", result.device),
        ("load", f"{result.load_seconds:.2f} s"),
        ("warm-up", f"{result.warmup_seconds:.2f} s"),
        ("weights", f"{result.weight_bytes / 1e6:,.1f} MB"),
        (f"state for {result.max_context}", f"{result.state_bytes / 1e6:,.1f} MB"),
        (f"prefill {result.prompt_tokens}", f"{result.prefill_tokens_per_second:,.1f} tokens/s"),
        (f"decode {result.decode_tokens}", f"{result.decode_tokens_per_second:,.1f} tokens/s"),
        ("bandwidth", f"{result.bandwidth_share:.0%} of {result.read_gb_per_second:,.1f} GB/s"),
        ("first tokens", " ".join(map(str, result.tokens[:8]))),
        ("resumed prompts", "agree" if result.resumed_agrees else "differ"),
    ]:
        table.add_row(*row)
    return table
