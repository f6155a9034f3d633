"""Tensors that a transformed function receives in place of its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ...errors import TraceError
from ...ir.uop import Op, UOp
from ..core.storage import Storage
from ..kernel import may_overlap
from ..tensor import Tensor


def tensor_of(node: UOp) -> Tensor:
    """A node's value, with no copy until it is written, whatever has been written since."""
    if node.op is Op.VIEW and not node.src[0].is_replaced:
        return Tensor._make(Storage(node.src[0]), node.arg, node.dtype, node.device)
    if node.is_replaced:
        node = UOp.shared(Op.CONTIGUOUS, (node,), None, node.shape, node.dtype, node.device)
    return Tensor._of(node)


class Write(NamedTuple):
    argument: Tensor
    value: UOp


class Outcome(NamedTuple):
    writes: list[Write]  # that were made to stand-ins, and that the arguments are due
    named: set[Tensor]  # the arguments whose storage the function also reached by another name


@contextmanager
def standing_in(
    name: str, given: Sequence[Tensor], stand_ins: Sequence[Tensor]
) -> Iterator[Outcome]:
    """Watch a block that is given stand-ins. The outcome is filled in when it ends.

    A write to a stand-in reaches its argument only afterwards, and a write to an argument never
    reaches the stand-in. So this raises wherever the function could have noticed the difference.
    """
    storages = [tensor._storage.use() for tensor in given]
    versions, uses = [x.version for x in storages], [x.uses for x in storages]
    outcome = Outcome([], set())
    yield outcome
    outcome.named.update(x for x, now, old in zip(given, storages, uses) if now.uses != old)
    written = [at for at, x in enumerate(stand_ins) if x._storage.use().version]
    pairs = ((a, b) for a in written for b in range(len(given)) if a != b)
    if (
        versions != [storage.version for storage in storages]
        or any(given[at] in outcome.named for at in written)
        or any(may_overlap(given[a], given[b]) for a, b in pairs)
    ):
        raise TraceError(
            f"{name}: the function writes a tensor that it also reaches through another argument "
            "or name; pass a copy"
        )
    outcome.writes.extend(Write(given[at], stand_ins[at]._value()) for at in written)
