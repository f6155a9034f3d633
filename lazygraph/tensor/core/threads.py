"""Make several tensors at once, where the work is NumPy's and so lets go of Python's lock."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...runtime import quotas
from .storage import tracing

T = TypeVar("T")
U = TypeVar("U")


def in_threads(function: Callable[[T], U], items: Iterable[T], most: int) -> list[U]:
    if tracing.is_active:  # the graph is then locked, and other threads would wait for ever
        return list(map(function, items))
    with ThreadPoolExecutor(min(quotas.threads(), most)) as threads:
        return list(threads.map(function, items))
