"""The few switches that lazygraph has. Each starts from an environment variable."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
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


def configure(**changes: Any) -> AbstractContextManager[Any]:
    """Change settings, for the whole process. In a `with` statement, until its block ends."""
    if unknown := sorted(changes.keys() - Settings.__slots__):
        raise TypeError(f"configure: {unknown[0]} is not one of {', '.join(Settings.__slots__)}")
    undo = ExitStack()
    for name, value in changes.items():
        undo.callback(setattr, settings, name, getattr(settings, name))
        setattr(settings, name, value)
    return undo
