"""What `lazygraph generate`, `chat` and `bench` do. Replies go to standard output, and no more."""

from __future__ import annotations

import codecs
import dataclasses
import io
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from rich.console import Console
from rich.table import Table

from . import bench as measuring
from . import loading
from .chat import Chat
from .model import Model
from .sampling import Sampler
from .text import until

_MAX_CHARACTERS = 256  # for each token of the context; more is refused without being tokenised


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


def _shared(text: str, options: Namespace) -> str:
    """A launcher gives standard input to the first rank only."""
    if not options.tensor_parallel:
        return text
    from ..distributed import broadcast_object

    return broadcast_object(text)


def _sampling(options: Namespace) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p", "min_p", "seed")
    return {name: getattr(options, name) for name in names}


def _standard_input() -> io.TextIOWrapper:
    """As text with any line ends: UTF-8, unless a byte order mark says UTF-16."""
    raw: Any = sys.stdin.buffer
    is_wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    stream: Any = sys.stdin
    stream.reconfigure(
        encoding="utf-16" if is_wide else "utf-8-sig", errors="surrogateescape", newline=None
    )
    return stream


def _limit(options: Namespace) -> int:
    return _MAX_CHARACTERS * options.max_context


def _checked(text: str, options: Namespace) -> str:
    if len(text) >= _limit(options):
        raise ValueError(f"the prompt is far longer than a context of {options.max_context} tokens")
    if not text.strip():
        raise ValueError("the prompt is empty")
    try:
        text.encode()
    except UnicodeError as error:
        raise ValueError(f"the prompt is not UTF-8, at character {error.args[2]}") from None
    return text


def _show(pieces: Iterable[str]) -> None:
    try:
        for text in pieces:
            print(text, end="", flush=True)
    finally:
        print(flush=True)


def generate(options: Namespace, status: Console) -> None:
    text = options.prompt
    if text is None and sys.stdin.isatty():
        raise ValueError("give a prompt as an argument, or on standard input")
    if text in (None, "-"):
        text = _shared(_standard_input().read(_limit(options) + 1), options).removesuffix("\n")
    _checked(text, options)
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


def _messages(options: Namespace, status: Console) -> Iterator[str]:
    """A line each, until the end of the input."""
    if options.tensor_parallel or not sys.stdin.isatty():
        stream = _standard_input()
        yield from iter(lambda: _shared(stream.readline(_limit(options) + 1), options), "")
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and history)
    status.print("/undo forgets the last turn, /reset all. Ctrl-C stops a reply; Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")


def chat(options: Namespace, status: Console) -> None:
    conversation = Chat(_load(options, status), options.system)
    if conversation.model.tokenizer.chat_template is None:
        raise ValueError(f"{options.model} has no chat template; use lazygraph generate")
    messages, opening = conversation.messages, len(conversation.messages)
    settings = {"max_tokens": options.max_tokens, "stop": options.stop, **_sampling(options)}
    for line in _messages(options, status):
        if (command := line.strip()) in ("/exit", "/quit"):
            break
        if command in ("/undo", "/reset"):
            del messages[max(opening, len(messages) - 2 if command == "/undo" else 0) :]
        elif command:
            try:
                _show(conversation.reply(_checked(line.removesuffix("\n"), options), **settings))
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
