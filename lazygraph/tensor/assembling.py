"""NumPy's shorthands for making tensors out of others, and for taking them apart."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import creation, manipulation, shapes
from .tensor import Tensor


def array(data: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = True) -> Tensor:
    """Like `asarray`, but it copies a tensor, and stacks nested lists of tensors lazily."""
    if copy is not False and (stacked := _stacked(data)) is not None:
        return creation.asarray(stacked, dtype, device)
    return creation.asarray(data, dtype, device, copy)


def _stacked(data: Any) -> Tensor | None:
    """Nested lists as one tensor, if there is any tensor in them."""
    if not isinstance(data, list | tuple):
        return None
    items = [item if (inner := _stacked(item)) is None else inner for item in data]
    return manipulation.stack(items) if any(isinstance(x, Tensor) for x in items) else None


def copy(x: Any, /) -> Tensor:
    return creation.asarray(x, copy=True)


def ravel(x: Any, /) -> Tensor:
    return creation.as_tensor(x).ravel()


def _at_least(x: Any, rank: int) -> Tensor:
    x = creation.as_tensor(x)
    return x[(*[None] * (rank - x.ndim), ...)]


def atleast_1d(x: Any, /) -> Tensor:
    return _at_least(x, 1)


def atleast_2d(x: Any, /) -> Tensor:
    return _at_least(x, 2)


def vstack(arrays: Sequence[Any], /) -> Tensor:
    return manipulation.concat([*map(atleast_2d, manipulation.on_one_device("vstack", arrays))])


def hstack(arrays: Sequence[Any], /) -> Tensor:
    parts = [*map(atleast_1d, manipulation.on_one_device("hstack", arrays))]
    return manipulation.concat(parts, 1 if parts and parts[0].ndim > 1 else 0)


def column_stack(arrays: Sequence[Any], /) -> Tensor:
    parts = manipulation.on_one_device("column_stack", arrays)
    return manipulation.concat([x if x.ndim > 1 else atleast_2d(x).T for x in parts], 1)


def append(x: Any, values: Any, /, axis: int | None = None) -> Tensor:
    return manipulation.concat([x, values], axis)


def array_split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Like `split`, but if the sections cannot be equal the first few are one longer."""
    x, cuts = creation.as_tensor(x), indices_or_sections
    if not np.iterable(cuts):
        if (sections := operator.index(cuts)) < 1:
            raise ValueError(f"array_split: expected at least one section, got {sections}")
        shapes.few("array_split", sections, "sections")
        each, rest = divmod(x.shape[shapes.as_axis("array_split", axis, x.ndim)], sections)
        cuts = [each * n + min(n, rest) for n in range(1, sections)]
    return manipulation.split(x, cuts, axis)
