"""The `lazygraph` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console

import lazygraph as lg

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _count(parser: Any, flag: str, default: int, meaning: str) -> None:
    described = f"{meaning} (default: %(default)s)"
    parser.add_argument(flag, type=_positive, default=default, metavar="N", help=described)


def _model_options(parser: Any, model: str | None, context: int) -> None:
    shown = model or "random weights of Qwen3.5-0.8B's shape"
    add = parser.add_argument
    add("--model", default=model, help=f"a GGUF file, folder or repository (default: {shown})")
    add("--device", help="cpu, opencl or opencl:N (default: a GPU if there is one)")
    add("--quantize", choices=["q8_0", "q4_0"], help="quantise the weights while loading")
    add("--exact", action="store_true", help="use float32 products and caches")
    _count(parser, "--max-context", context, "tokens that the caches have room for")
    parser.set_defaults(run=_model_command)


def _reply_options(parser: Any) -> None:
    _model_options(parser, DEFAULT_MODEL, 4096)
    _count(parser, "--max-tokens", 512, "of a reply")
    add = parser.add_argument
    add("--tensor-parallel", action="store_true", help="split the model among mpiexec's ranks")
    add("--system", metavar="TEXT", help="a system message")
    add("--stop", action="append", default=[], metavar="TEXT", help="end a reply here; repeatable")
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, default=0, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="keep the likeliest that total P")
    add("--min-p", type=float, default=0.0, metavar="P", help="keep those within P of the best")
    add("--seed", type=int, metavar="N", help="make the draws repeatable")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lazygraph", description="Run and measure language models."
    )
    parser.add_argument("--version", action="version", version=lg.__version__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")

    generate = commands.add_parser("generate", help="reply to a prompt")
    generate.add_argument("prompt", nargs="?", help="default, or -: standard input")
    _reply_options(generate)
    _reply_options(commands.add_parser("chat", help="hold a conversation"))

    bench = commands.add_parser("bench", help="measure a model's speed")
    _model_options(bench, None, 32_768)
    _count(bench, "--prompt-tokens", 512, "to prefill")
    _count(bench, "--decode-tokens", 128, "to decode after them")
    add = bench.add_argument
    add("--chunk-size", type=_positive, metavar="N", help="tokens in each step of prefill")
    wanted = "fail unless the output starts with these"
    add("--expect-tokens", type=int, nargs="+", default=[], metavar="ID", help=wanted)
    add("--json", action="store_true", help="print the figures as JSON")

    devices = commands.add_parser("devices", help="list the devices, and how to get more")
    devices.set_defaults(run=_devices, device="cpu")
    return parser


def _model_command(options: argparse.Namespace, status: Console) -> None:
    from .llm import commands  # which needs the llm extra

    getattr(commands, options.command)(options, status)


def _devices(options: argparse.Namespace, status: Console) -> None:
    from .explain.devices import survey

    Console().print(survey())


def _join_ranks(status: Console) -> Console:
    """Only the first rank writes the reply, and reports progress. Any may report an error."""
    from . import distributed

    if distributed.rank() == 0:
        return status
    _discard_output()
    return Console(quiet=True)


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    status = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        progress = _join_ranks(status) if getattr(options, "tensor_parallel", False) else status
        named = options.device or os.environ.get("LAZYGRAPH_DEVICE")
        options.device = lg.get_device(named) if named else lg.best_device()
        options.run(options, progress)
    except ModuleNotFoundError as error:
        status.print(f"lazygraph: {error.name} is missing; install lazygraph with its llm extra")
    except BrokenPipeError:
        _discard_output()  # or the last flush fails too
    except (ValueError, ImportError, OSError, MemoryError, lg.DeviceError) as error:
        status.print(f"lazygraph: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        return 130
    else:
        return 0
    return 1
