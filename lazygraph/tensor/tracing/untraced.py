"""Stepping outside the function that `jit`, `grad` or `vmap` is tracing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..core.storage import tracing


@contextmanager
def untraced() -> Iterator[None]:
    """What the block does is not replayed. It must not use the trace's tensors."""
    saved = tracing.trace, tracing.recording
    tracing.trace = tracing.recording = None
    try:
        yield
    finally:
        tracing.trace, tracing.recording = saved
