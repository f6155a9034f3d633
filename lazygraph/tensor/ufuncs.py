"""NumPy's ufuncs on tensors, which is also how `ndarray + tensor` arrives."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .tensor import Tensor

_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


@cache
def _ours() -> dict[np.ufunc, Callable[..., Tensor]]:
    """Our function for each ufunc that has a namesake among our public names."""
    names = vars(sys.modules["lazygraph"])
    pairs = ((vars(np).get(name), function) for name, function in names.items())
    return {theirs: ours for theirs, ours in pairs if isinstance(theirs, np.ufunc)}


def call(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A plain call of a function that we have stays lazy. Any other runs on copies on the host."""
    if method == "__call__" and not options and ufunc in _ours():
        if ufunc in _COMPARISONS and isinstance(inputs[0], np.ndarray):
            inputs = (inputs[0][()], inputs[1])  # a NumPy scalar comes as an array of rank 0
        return _ours()[ufunc](*inputs)
    written = (*options.get("out", ()), *(inputs[:1] if method == "at" else ()))
    if any(isinstance(x, Tensor) for x in written):
        raise TypeError(
            f"{ufunc.__name__}: NumPy cannot write to a tensor; use assign or scatter_add"
        )

    def on_host(x: Any) -> Any:
        return np.asarray(x) if isinstance(x, Tensor) else x

    options = {name: on_host(value) for name, value in options.items()}
    return getattr(ufunc, method)(*map(on_host, inputs), **options)
