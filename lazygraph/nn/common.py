"""What the layers' files share: working precision, initial weights, and checks of arguments."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import lazygraph as lg

from .. import random
from ..ir import dtypes
from ..tensor import shapes

Sizes = int | Sequence[int]  # for all axes, or for each
PADDINGS = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # as `lg.pad` has them


def wide(x: lg.Tensor) -> lg.Tensor:
    """In float32 at least, so that a half type is rounded only once, by `like`."""
    return x.astype(lg.result_type(x, lg.float32), copy=False)


def like(result: lg.Tensor, x: lg.Tensor) -> lg.Tensor:
    """In the type of `x`, or in float32 if that is not real."""
    return result.astype(lg.result_type(x, 0.0), copy=False)


def written(result: lg.Tensor, x: lg.Tensor, inplace: bool) -> lg.Tensor:
    return x.assign(result) if inplace else result


def initial(shape: tuple[int, ...], inputs: int, device: Any, dtype: Any) -> lg.Tensor:
    """PyTorch's default. It is lazy, and so costs nothing if it is replaced."""
    bound = inputs**-0.5 if inputs else 0.0
    return random.uniform(shape, -bound, bound, dtype, device)


def per_axis(name: str, label: str, sizes: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """A size for each of `count` axes, from one for them all or from one for each."""
    given = shapes.listed(name, sizes, "sizes") if np.iterable(sizes) else [sizes] * count
    each = tuple(map(operator.index, given))
    if len(each) != count or min(each) < least:
        raise ValueError(f"{name}: {label} should be {count} of {least} or more, got {sizes}")
    return each


def chosen(name: str, label: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name}: {label} should be one of {', '.join(choices)}, got {value!r}")
    return value


def unwrapped(labels: lg.Tensor, count: int) -> lg.Tensor:
    """Indexing refuses a label that is past the last class, so a negative one is made so."""
    labels = labels.astype(lg.int64, copy=False) if labels.dtype in dtypes.INTEGERS else labels
    return lg.where(labels < 0, count, labels)


def checked_labels(labels: lg.Tensor, count: int) -> lg.Tensor:
    return lg.arange(count, device=labels.device)[unwrapped(labels, count)]


def is_class(labels: lg.Tensor, count: int) -> lg.Tensor:
    """Bools with one more axis, on which only each label's own class is true."""
    return lg.arange(count, device=labels.device) == labels[..., None]
