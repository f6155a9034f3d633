"""From LLVM IR to functions in this process, by way of the disk cache."""

from __future__ import annotations

from typing import Any

import llvmlite

from ..codegen.llvm.machine import PIPELINE, Machine, link
from .cache import on_disk


def load_native(machine: Machine, source: str, *symbols: str) -> Any:
    """Maps the symbols to addresses, which are valid for as long as the result is kept."""
    key = f"{llvmlite.__version__} {PIPELINE} {machine} {source}"
    return link(on_disk(key, lambda: machine.compile(source)), *symbols)
