"""Distinct elements and membership. As in the Array API standard, each NaN is distinct."""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from . import creation, cumulative, manipulation, padding, searching, sorting
from .core import host
from .tensor import Tensor


class UniqueAll(NamedTuple):
    values: Tensor  # ascending
    indices: Tensor  # of each value's first occurrence in the flattened tensor
    inverse_indices: Tensor  # of each element among the values
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _unique(name: str, x: Any, merges_nans: bool = False) -> UniqueAll:
    """Only the number of values is found now. The parts that nobody reads are never computed."""
    x = creation.as_tensor(x)
    flat = x.flatten()[: int(x.size)]
    order = sorting.argsort(flat)
    ordered = flat[order]
    differs = ordered[1:] != ordered[:-1]
    if merges_nans:  # they are last
        differs &= ordered[:-1] == ordered[:-1]
    is_first = padding.pad(differs, (1, 0), constant_values=True)[: len(flat)]
    starts = np.flatnonzero(host.for_shape(name, is_first))
    indices, counts = order[starts], creation.as_tensor(np.diff(starts, append=len(flat)), x)
    inverse = (cumulative.cumulative_sum(is_first) - 1)[sorting.argsort(order)]
    return UniqueAll(flat[indices], indices, manipulation.reshape(inverse, x.shape, True), counts)


def unique_all(x: Any, /) -> UniqueAll:
    return _unique("unique_all", x)


def unique_counts(x: Any, /) -> UniqueCounts:
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverse:
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Tensor:
    return _unique("unique_values", x).values


def unique(
    x: Any, /, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """NumPy's, in which all NaNs count as one."""
    found = _unique("unique", x, merges_nans=True)
    wanted = (return_index, return_inverse, return_counts)
    return (found.values, *compress(found[1:], wanted)) if any(wanted) else found.values


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    wanted, members = manipulation.on_one_device("isin", (x1, x2))
    ordered = sorting.sort(members, None)
    at = searching.searchsorted(ordered, wanted)
    found = (padding.pad(ordered, (0, 1))[at] == wanted) & (at < ordered.size)
    return ~found if invert else found
