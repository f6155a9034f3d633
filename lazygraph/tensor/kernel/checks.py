"""Checking the values of a tensor on its device."""

from __future__ import annotations

import math
from typing import Any

from ... import lang
from ...lang import values
from .. import creation
from ..tensor import Tensor
from . import kernel
from .grids import unravel


def nonnegative(x: Tensor, refusal: str) -> Tensor:
    """A copy. If an element is negative, reading what is computed from it raises ValueError."""
    out = creation.empty_like(x)
    if 0 not in x._view.shape:
        check_signs(out[None], x[None], refusal)
    return out


@kernel(pure=True)
def check_signs(out: Any, x: Any, refusal: str) -> None:
    at = tuple(unravel(lang.tile(math.prod(x.shape), 1024), x.shape))
    values.check(x[at] >= 0, refusal)
    out[at] = x[at]
