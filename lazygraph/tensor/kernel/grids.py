"""Walking several dimensions with one counter, for kernels that take tensors of any rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ... import lang


def unravel(position: Any, shape: Sequence[Any]) -> list[Any]:
    """The index of element number `position`, in C order."""
    index = []
    for size in reversed(shape[1:]):
        divisor = lang.maximum(size, 1)  # a run-time size may be zero
        index.append(position % divisor)
        position = position // divisor
    return [position, *reversed(index)] if shape else []
