"""The `lazygraph` command."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from rich.console import Console
from rich.table import Table

import lazygraph as lg

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lazygraph", description="Run and measure language models."
    )
    parser.add_argument("--version", action="version", version=lg.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--device", help="cpu, opencl or opencl:N (default: a GPU if there is one)")
    common.add_argument("--exact", action="store_true", help="use float32 products and caches")

    generate = commands.add_parser("generate", parents=[common], help="reply to a prompt")
    generate.add_argument("prompt")
    generate.add_argument(
        "--model", default=DEFAULT_MODEL, help="a folder or a repository (default: %(default)s)"
    )
    generate.add_argument(
        "--max-tokens", type=_positive, default=512, metavar="N", help="default: %(default)s"
    )
    generate.add_argument(
        "--max-context", type=_positive, default=4096, metavar="N", help="default: %(default)s"
    )
    generate.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    generate.set_defaults(run=_generate)

    bench = commands.add_parser("bench", parents=[common], help="measure a model's speed")
    bench.add_argument(
        "--model", help="a folder or a repository (default: random weights of Qwen3.5-0.8B's shape)"
    )
    bench.add_argument(
        "--prompt-tokens", type=_positive, default=512, metavar="N", help="default: %(default)s"
    )
    bench.add_argument(
        "--decode-tokens", type=_positive, default=128, metavar="N", help="default: %(default)s"
    )
    bench.add_argument(
        "--chunk-size", type=_positive, metavar="N", help="tokens in each step of prefill"
    )
    bench.add_argument("--json", action="store_true", help="print the figures as JSON")
    bench.set_defaults(run=_bench)

    devices = commands.add_parser("devices", help="list the devices, and how to get more")
    devices.set_defaults(run=_devices, device="cpu")
    return parser


def _generate(options: argparse.Namespace, status: Console) -> None:
    from . import llm

    if not options.prompt:
        raise ValueError("the prompt is empty")
    began = time.perf_counter()
    status.print(f"Loading {options.model} on {options.device.description}")
    model = llm.load(options.model, options.device, options.max_context, options.exact)
    tokenizer, loaded = model.tokenizer, time.perf_counter()
    if tokenizer.chat_template is None:
        prompt = tokenizer.encode(options.prompt)
    else:
        prompt = tokenizer.encode_chat([{"role": "user", "content": options.prompt}])

    times: list[float] = []

    def timed() -> Iterator[int]:
        for token in model.generate(prompt, options.max_tokens, options.temperature):
            times.append(time.perf_counter())
            yield token

    tokens = timed()
    with status.status(f"Compiling, and reading {len(prompt)} tokens"):
        opening = list(islice(tokens, 2))  # the second compiles the decode step
    for text in tokenizer.stream(chain(opening, tokens)):
        print(text, end="", flush=True)
    print()
    first = (times[0] if times else time.perf_counter()) - loaded
    rate = f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
    status.print(
        f"Loaded in {loaded - began:.1f} s; compiled and read {len(prompt)} prompt tokens "
        f"in {first:.1f} s; wrote {len(times)} tokens{rate}"
    )


def _bench(options: argparse.Namespace, status: Console) -> None:
    from .llm import bench

    name = options.model or bench.RANDOM_MODEL
    with status.status("Measuring"):
        result = bench.measure(
            name,
            options.device,
            options.prompt_tokens,
            options.decode_tokens,
            options.chunk_size,
            exact=options.exact,
        )
    if options.json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
        return
    table = Table(show_header=False, box=None)
    for row in [
        ("model", result.model),
        ("device", result.device),
        ("load", f"{result.load_seconds:.2f} s"),
        ("warm-up", f"{result.warmup_seconds:.2f} s"),
        ("weights", f"{result.weight_bytes / 1e6:,.1f} MB"),
        ("state", f"{result.state_bytes / 1e6:,.1f} MB"),
        (f"prefill {result.prompt_tokens}", f"{result.prefill_tokens_per_second:,.1f} tokens/s"),
        (f"decode {result.decode_tokens}", f"{result.decode_tokens_per_second:,.1f} tokens/s"),
        ("bandwidth", f"{result.bandwidth_share:.0%} of {result.read_gb_per_second:,.1f} GB/s"),
    ]:
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table)


def _devices(options: argparse.Namespace, status: Console) -> None:
    from .explain.devices import survey

    Console().print(survey())


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    status = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        named = options.device or os.environ.get("LAZYGRAPH_DEVICE")
        options.device = lg.get_device(named) if named else lg.best_device()
        options.run(options, status)
    except ModuleNotFoundError as error:
        status.print(f"lazygraph: {error.name} is missing; install lazygraph with its llm extra")
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or the last flush fails too
    except (ValueError, OSError, MemoryError, lg.DeviceError) as error:
        status.print(f"lazygraph: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        return 130
    else:
        return 0
    return 1
