"""What `grad` and `vmap` need of the lazy graph while their function runs.

They transform the nodes that the function makes, and an evaluated node has lost its sources. So
nothing is evaluated in place until the outermost of them ends: the host reads a copy of the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from ...errors import TraceError
from ...ir import dtypes
from ...ir.integers import Int
from ...ir.origin import caller
from ...ir.scalar import COMPARISONS, ROUNDINGS, Math
from ...ir.uop import Op, UOp, ancestors, next_serial
from ..core.evaluate import evaluate, lock
from ..core.storage import Storage, tracing

if TYPE_CHECKING:
    from ..tensor import Tensor

    # From the outputs' cotangents, the outputs, the inputs, and which of those want a gradient.
    Gradient = Callable[
        [list[Tensor], list[Tensor], list[Tensor], Sequence[bool]], Sequence[Tensor | None]
    ]

_STEPWISE = COMPARISONS | ROUNDINGS | {Math.FLOORDIV}  # whose slope is zero wherever they have one


class Rule(NamedTuple):
    """The gradient of some COPY nodes, in place of that of the values which they copy."""

    name: str
    outputs: tuple[UOp, ...]
    inputs: tuple[UOp, ...] = ()
    hidden: tuple[UOp, ...] = ()  # what else the outputs depend on, and must have no gradient
    gradient: Gradient = lambda *_: ()

    def map(self, function: Callable[[UOp], UOp]) -> Rule:
        groups = self.outputs, self.inputs, self.hidden
        outputs, inputs, hidden = (tuple(map(function, nodes)) for nodes in groups)
        return self._replace(outputs=outputs, inputs=inputs, hidden=hidden)


class Level(NamedTuple):
    """One `grad`, with respect to its roots. Nodes from before its start are constants."""

    start: int
    roots: Sequence[UOp]


class Batch:
    """One level of `vmap`, whose function sees a single example."""

    number: UOp  # the blank node that stands for the example's position

    def __init__(self, size: Int) -> None:
        self.size, self.start = size, next_serial()
        self.examples: dict[UOp, UOp] = {}  # each blank node, and the values that it stands for


class Recording:
    def __init__(self) -> None:
        self.rules: dict[UOp, Rule] = {}
        self.unrepeatable: set[UOp] = set()  # values that `checkpoint` keeps: other ranks made them
        self.levels: list[Level] = []
        self.batches: list[Batch] = []
        self._evaluated: dict[UOp, UOp] = {}  # the copies of nodes that tensors still hold

    def add(self, rule: Rule) -> None:
        self.rules.update(dict.fromkeys(rule.outputs, rule))

    def _sources(self, node: UOp) -> Sequence[UOp]:
        rule = self.rules.get(node)
        return (*node.src, *rule.outputs, *rule.inputs, *rule.hidden) if rule else node.src

    def since(self, start: int, roots: Iterable[UOp]) -> list[UOp]:
        """The nodes from this serial on that the roots, or their rules, are made from."""

        def newer(nodes: Iterable[UOp]) -> Iterable[UOp]:
            return (node for node in nodes if node.serial >= start)

        return ancestors(newer(roots), lambda node: newer(self._sources(node)))

    def frontier(self, start: int, roots: Sequence[UOp]) -> list[UOp]:
        """The older nodes that those are made from."""
        used = [*roots, *(x for node in self.since(start, roots) for x in self._sources(node))]
        return [node for node in dict.fromkeys(used) if node.serial < start]

    def varying(self, level: Level, nodes: Iterable[UOp]) -> set[UOp]:
        """The roots, and those of the nodes, in program order, whose values follow them."""
        found = set(level.roots)
        for node in nodes:
            if not found.isdisjoint(self._follows(node)):
                found.add(node)
        return found

    def varies(self, node: UOp) -> bool:
        return any(node in self.varying(x, self.since(x.start, [node])) for x in self.levels)

    def _follows(self, node: UOp) -> Sequence[UOp]:
        """The sources through which a node has a slope.

        An integer that holds a float's bits counts too, so that `grad` raises if it becomes a float
        again, rather than give zero.
        """
        if rule := self.rules.get(node):
            return (*rule.inputs, *rule.hidden) if node.dtype in dtypes.FLOATS else ()
        if node.op is Op.MATH:
            kinds = {node.dtype, node.src[0].dtype}
            if node.arg in _STEPWISE or (node.arg is Math.CAST and not kinds <= dtypes.FLOATS):
                return ()
        return node.src[:1] if node.op in (Op.ORDER, Op.GATHER) else node.src

    def check_write(self, name: str, storage: Storage) -> None:
        if self.batches and storage.serial < self.batches[-1].start:
            raise TraceError(
                f"{name}: under vmap every example would write this one tensor; pass it as an "
                "argument with an axis to map, or return the value"
            )

    def check_read(self, value: UOp) -> None:
        for batch in self.batches:
            if not batch.examples.keys().isdisjoint(self.since(batch.start, [value])):
                raise TraceError(
                    f"vmap: {caller()} reads a tensor on the host, but its value differs "
                    "from example to example; return it from the function instead"
                )

    def evaluated(self, value: UOp) -> UOp:
        """The same value in a buffer, from a copy of its graph.

        Values that tensors still hold are remembered. Otherwise a loop that reads one on each trip
        would compute all the earlier trips again.
        """
        known = self._evaluated
        nodes = ancestors([value], lambda node: () if node in known else node.src)
        lazy = [node for node in nodes if node not in known and node.op is not Op.BUFFER]
        copies = copy_graph(lazy, {x: readable(x, known[x]) for x in nodes if x in known})
        held = {node: copies[node] for node in lazy if node.holders and node.op is not Op.EMPTY}
        result = copies.get(value, value).derive(Op.COPY)
        del copies
        evaluate([result, *held.values()])
        self._evaluated = {node: copy for node, copy in known.items() if node.holders} | held
        return result


@contextmanager
def recording(levels: Callable[[list[Level]], list[Level]] = list) -> Iterator[Recording]:
    """Record within this block. `levels` maps the `grad`s around it to those that apply within."""
    with lock:
        outer = tracing.recording
        tracing.recording = current = outer or Recording()
        before, current.levels = current.levels, levels(current.levels)
        try:
            yield current
        finally:
            current.levels, tracing.recording = before, outer


def derivative_order() -> int:
    """How many times what is being computed now may be differentiated."""
    return len(tracing.recording.levels) if tracing.recording else 0


def readable(node: UOp, value: UOp | None = None) -> UOp:
    """A node, or an equal value, that a new node may read: a copy, if it is to be overwritten."""
    value = value or node
    return value.derive(Op.CONTIGUOUS) if node.is_replaced else value


def copy_graph(nodes: Iterable[UOp], given: dict[UOp, UOp]) -> dict[UOp, UOp]:
    """New nodes like these, on the `given` sources. Their writes reach no other node's buffer."""
    copies = dict(given)
    for node in nodes:
        for source in node.src:
            if source not in copies:
                copies[source] = readable(source)
        src = tuple(copies[source] for source in node.src)
        copies[node] = readable(node) if node.op is Op.BUFFER else node.like(src, node.arg)
    return copies
