"""For the derivatives that an operator's backward kernels do not give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import lazygraph as lg


def gradient_of(
    plain: Callable[..., Sequence[lg.Tensor]], cotangents: Sequence[lg.Tensor], *args: lg.Tensor
) -> Any:
    """From the operator's twin in plain tensor code, so that it can be differentiated again."""

    def product(*args: lg.Tensor) -> Any:
        return sum((x * g).sum() for x, g in zip(plain(*args), cotangents))

    return lg.grad(product, range(len(args)))(*args)
