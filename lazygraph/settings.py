"""The few switches that lazygraph has. Each starts from an environment variable."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any


def _count(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)


@dataclass(slots=True)
class Settings:
    device: Any = os.environ.get("LAZYGRAPH_DEVICE") or "cpu"
    cache: str = os.environ.get("LAZYGRAPH_CACHE", "")  # empty: the user's cache folder
    threads: int = _count("LAZYGRAPH_THREADS", 0)  # 0: one for each core that we may use
    local_rank: int = 0  # among this machine's MPI ranks, which take its GPUs in turn
    debug: int = _count("LAZYGRAPH_DEBUG", 0)  # 1: print plans; 2: and each kernel's source
    replay: bool = bool(_count("LAZYGRAPH_REPLAY", 1))
    persistent: bool = True  # on a GPU, let a chain of short kernels become one
    planner: bool = True  # let temporaries share memory
    verify: bool = True  # check each new schedule
    poison: bool = False  # fill memory with 0xFF whenever it changes hands


settings = Settings()


@contextmanager
def configure(**changes: Any) -> Iterator[None]:
    """Change settings, for the whole process, until the block ends."""
    before = replace(settings)
    try:
        for name, value in changes.items():
            setattr(settings, name, value)
        yield
    finally:
        for name in changes.keys() & set(Settings.__slots__):
            setattr(settings, name, getattr(before, name))
