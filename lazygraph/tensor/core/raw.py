"""The public face of the IR: `Tensor.uop`, and `Tensor(uop)` with its raw stores."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import cast

from ...errors import StaleError, TraceError
from ...ir.uop import Op, UOp
from ..tensor import Tensor
from . import writing
from .evaluate import lock
from .storage import Storage, apply_effect, tracing

# For each raw STORE that has happened, the version of its target that it made; 0 if it was empty.
_done: weakref.WeakKeyDictionary[UOp, int] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class _Place:
    tensor: Tensor
    version: int
    snapshot: Tensor  # a live value like any other, so that writes leave it as it was

    @property
    def value(self) -> UOp:
        return cast(Storage, self.snapshot._storage).state  # a copy's is never a stand-in

    def __str__(self) -> str:
        return f"version {self.version} on {self.snapshot.device}"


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


def _storage(uop: UOp) -> Storage:
    """The storage that a place lies in, or that a store targets."""
    return _base(uop.src[0] if uop.op is Op.STORE else uop).tensor._storage.use()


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


def _check(root: UOp, nodes: list[UOp]) -> None:
    """Raise whatever would be raised, before any store has happened."""
    own = {(_storage(node), _done[node]) for node in nodes if node in _done}
    pending = [node for node in nodes if node.op is not Op.PLACE and node not in _done]
    # Every write since a place was taken must be one of this expression's own stores.
    for node in [root, *(node.src[0] for node in pending)]:
        held, storage = _base(node), _storage(node)
        if not all((storage, old + 1) in own for old in range(held.version, storage.version)):
            state = f"{node.dtype}{list(node.shape)}, {held}"
            raise StaleError(
                f"Tensor: this state ({state}) was replaced by a later write; take .uop again"
            )
    for node in pending:
        if node.op is Op.STORE:
            target, value = (_base(source) for source in node.src)
            if tracing.trace is not None and target.snapshot._storage not in tracing.trace.born:
                raise TraceError(
                    "jit: a store to a state from before the call can happen only once; "
                    "take .uop inside the function"
                )
            writing.writable("store", target.tensor)
            writing.fitted(value.snapshot, target.tensor, target.tensor._view.shape)


def interpret(root: UOp) -> Tensor:
    if not isinstance(root, UOp):
        raise TypeError(f"Tensor takes a UOp, not {type(root).__name__}; for data use lg.asarray")
    with lock:
        nodes = _left_to_right(root)
        _check(root, nodes)
        values: dict[UOp, Tensor] = {}
        made: dict[UOp, UOp] = {}  # the state that each store makes
        for node in nodes:
            if node.op is Op.PLACE:
                values[node] = node.arg.snapshot
                continue
            tensor, storage = _base(node.src[0]).tensor, _storage(node)
            if node.op is Op.AFTER:
                others = [other for other in node.src[1:] if _storage(other) is not storage]
                _order(storage, [made.get(other, _storage(other).state) for other in others])
                values[node] = tensor.copy()
            elif node not in _done:
                version = storage.version
                writing.assign(tensor, values[node.src[1]])
                _done[node] = storage.version if storage.version > version else 0
                if storage.state.op is Op.AFTER:
                    made[node] = storage.state
        tensor = _base(root).tensor
        return tensor._with(tensor._view)


def _order(storage: Storage, states: list[UOp]) -> None:
    """Make whatever next uses a storage wait for these states."""
    if states:
        apply_effect([storage], lambda: storage.state.derive(Op.ORDER, *states), is_write=False)
