"""Stepping outside the function that `jit` is tracing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .storage import tracing


@contextmanager
def untraced() -> Iterator[None]:
    """What the block does is not replayed. It must not use the trace's tensors."""
    trace, tracing.trace = tracing.trace, None
    try:
        yield
    finally:
        tracing.trace = trace
