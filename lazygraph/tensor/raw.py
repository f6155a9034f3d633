"""The public face of the IR: `Tensor.uop`, and `Tensor(uop)` with its raw stores."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from ..errors import StaleError
from ..ir.uop import Op, UOp, ancestors
from . import writing
from .evaluate import lock
from .storage import apply_effect
from .tensor import Tensor

# For each raw STORE that has happened, the version of its target that it made.
_done: weakref.WeakKeyDictionary[UOp, int] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class _Place:
    tensor: Tensor
    version: int
    snapshot: Tensor  # a live value like any other, so that writes leave it as it was

    def __str__(self) -> str:
        return f"{self.snapshot.dtype}{list(self.snapshot.shape)} on {self.snapshot.device}, version {self.version}"


def place(tensor: Tensor) -> UOp:
    with lock:
        held = _Place(tensor, tensor._storage.use().version, tensor.copy())
        return UOp(Op.PLACE, (), held, tensor._view.shape, tensor.dtype, tensor.device)


def _base(uop: UOp) -> _Place:
    """The place that a chain of AFTERs starts from."""
    while uop.op is Op.AFTER:
        uop = uop.src[0]
    if uop.op is not Op.PLACE:
        raise TypeError(f"Tensor: expected x.uop or x.uop.after(...), got a {uop.op.name}")
    return uop.arg


def _left_to_right(root: UOp) -> list[UOp]:
    """Each node once, after its sources."""
    order: dict[UOp, None] = {}
    pending = [(root, False)]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            order[node] = None
        elif node not in order:
            pending += [(node, True), *((source, False) for source in reversed(node.src))]
    return list(order)


def _check_current(root: UOp) -> None:
    """Every write since a place was taken must be one of this expression's own stores."""
    nodes = [node for node in ancestors([root]) if node.op is not Op.PLACE]
    own = {
        (_base(node.src[0]).tensor._storage.use(), _done[node]) for node in nodes if node in _done
    }
    for node in [root, *(node.src[0] for node in nodes if node not in _done)]:
        held = _base(node)
        storage = held.tensor._storage.use()
        if any(
            (storage, version + 1) not in own for version in range(held.version, storage.version)
        ):
            raise StaleError(
                f"Tensor: this state ({held}) was replaced by a later write; take .uop again"
            )
    for node in nodes:
        if node.op is Op.STORE:
            target = _base(node.src[0]).tensor
            writing.writable("store", target)
            writing.fitted(_base(node.src[1]).snapshot, target, target._view.shape)


def interpret(root: UOp) -> Tensor:
    if not isinstance(root, UOp):
        raise TypeError(f"Tensor takes a UOp, not {type(root).__name__}; for data use lg.asarray")
    with lock:
        _check_current(root)
        values: dict[UOp, Tensor] = {}
        for node in _left_to_right(root):
            if node.op is Op.PLACE:
                values[node] = node.arg.snapshot
                continue
            tensor = _base(node.src[0]).tensor
            storage = tensor._storage.use()
            if node.op is Op.AFTER:
                _order(
                    tensor,
                    [
                        _base(other.src[0] if other.op is Op.STORE else other).tensor
                        for other in node.src[1:]
                    ],
                )
                values[node] = tensor.copy()
            elif node not in _done:
                writing.assign(tensor, values[node.src[1]])
                _done[node] = storage.version
        tensor = _base(root).tensor
        return tensor._with(tensor._view)


def _order(tensor: Tensor, others: list[Tensor]) -> None:
    """Make whatever uses a tensor from now on wait for the others, as they are now."""
    storage = tensor._storage.use()
    if states := [s.state for other in others if (s := other._storage.use()) is not storage]:
        apply_effect([storage], lambda: storage.state.derive(Op.ORDER, *states), is_write=False)
