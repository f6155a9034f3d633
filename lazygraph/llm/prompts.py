"""What a user gives the commands to reply to: an argument, a pipe, or lines at a terminal."""

from __future__ import annotations

import codecs
import io
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich.console import Console

from .model import check_context

_MAX_CHARACTERS = 256  # for each token of the context; more is refused without being tokenised


def single(options: Namespace) -> str:
    """The prompt of `generate`."""
    text = options.prompt
    if text is None and sys.stdin.isatty():
        raise ValueError("give a prompt as an argument, or on standard input")
    if text in (None, "-"):
        text = _shared(_standard_input().read(_limit(options) + 1), options).removesuffix("\n")
    return checked(text, options)


def lines(options: Namespace, status: Console) -> Iterator[str]:
    """The messages of `chat`, a line each, until the end of the input."""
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
    check_context(options.max_context)
    return _MAX_CHARACTERS * options.max_context


def checked(text: str, options: Namespace) -> str:
    if len(text) >= _limit(options):
        raise ValueError(f"the prompt is far longer than a context of {options.max_context} tokens")
    if not text.strip():
        raise ValueError("the prompt is empty")
    try:
        text.encode()
    except UnicodeError as error:
        raise ValueError(f"the prompt is not UTF-8, at character {error.args[2]}") from None
    return text


def _shared(text: str, options: Namespace) -> str:
    """A launcher gives standard input to the first rank only."""
    if not options.tensor_parallel:
        return text
    from ..distributed import broadcast_object

    return broadcast_object(text)
