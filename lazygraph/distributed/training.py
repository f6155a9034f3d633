"""Data parallelism: every rank holds the whole model, and has examples of its own."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TypeVar

import lazygraph as lg

from ..ir import dtypes
from ..tensor.tracing import trees
from ..tensor.tracing.containers import join, split
from .collectives import all_reduce, broadcast

T = TypeVar("T")


def replicate(*holders: Any, root: int = 0) -> None:
    """Give these modules, optimisers or tensors, in any containers, the root's values."""
    found = trees.leaves_of(holders, lambda x: isinstance(x, lg.Tensor) or hasattr(x, "state_dict"))
    states = [x if isinstance(x, lg.Tensor) else x.state_dict() for x in found]
    for tensor in dict.fromkeys(split(states)[1]):
        lg.realize(tensor.assign(broadcast(tensor, root)))


def average_gradients(grads: T, bucket_bytes: int = 16 << 20) -> T:
    """The mean over the ranks of each tensor in a container. Small ones travel together."""
    structure, tensors = split(grads)
    if operator.index(bucket_bytes) < 0:
        raise ValueError(f"average_gradients: bucket_bytes cannot be negative, got {bucket_bytes}")
    if wrong := [x.dtype for x in tensors if x.dtype not in dtypes.FLOATS]:
        raise TypeError(f"average_gradients: expected real tensors, got {wrong[0]}")
    means: dict[lg.Tensor, lg.Tensor] = {}
    for bucket in _buckets(tensors, bucket_bytes):
        means.update(zip(bucket, _averaged(bucket)))
    return join(structure, [means[tensor] for tensor in tensors])


def _buckets(tensors: list[lg.Tensor], limit: int) -> Iterator[list[lg.Tensor]]:
    """Each has one dtype and one device, and is past the limit only if it is a single tensor."""
    for kind in dict.fromkeys((x.dtype, x.device) for x in tensors):
        bucket: list[lg.Tensor] = []
        filled = 0
        for tensor in (x for x in tensors if (x.dtype, x.device) == kind):
            if filled and filled + tensor.nbytes > limit:
                yield bucket
                bucket, filled = [], 0
            bucket.append(tensor)
            filled += tensor.nbytes
        yield bucket


def _averaged(bucket: list[lg.Tensor]) -> list[lg.Tensor]:
    """The means of a bucket's tensors, which travel end to end in one buffer."""
    if len(bucket) == 1:
        return [all_reduce(bucket[0], "mean")]
    stops = list(accumulate(tensor.size for tensor in bucket))
    flat = lg.empty(stops[-1], bucket[0].dtype, bucket[0].device)

    def part(whole: lg.Tensor, at: int) -> lg.Tensor:
        return whole[stops[at] - bucket[at].size : stops[at]].reshape(bucket[at].shape)

    for at, tensor in enumerate(bucket):
        part(flat, at).assign(tensor)
    mean = all_reduce(flat, "mean")
    return [part(mean, at).copy() for at in range(len(bucket))]
