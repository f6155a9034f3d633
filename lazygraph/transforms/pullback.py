"""Reverse-mode differentiation of the lazy graph.

The gradients are more nodes of the same graph, so they fuse, and can be transformed in their turn.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir import dtypes
from ..ir.origin import line_of
from ..ir.scalar import COSTLY, Math
from ..ir.uop import Op, UOp
from ..ir.view import View
from ..tensor import Tensor
from ..tensor.tracing.recording import Level, Recording, Rule
from ..tensor.tracing.standins import tensor_of
from .cotangent import Cotangent
from .derivatives import DERIVATIVES, MATH


def pull_back(record: Recording, level: Level, seeds: Sequence[tuple[UOp, Tensor]]) -> list[Tensor]:
    """The gradients of a level's roots, given the cotangents of some nodes."""
    nodes = record.since(level.start, [node for node, _ in seeds])
    active = record.varying(level, nodes)
    pullback = _Pullback(record.rules, set(level.roots), active, _twins(nodes))
    for node, cotangent in seeds:
        pullback.add(node, cotangent)
    for node in reversed(nodes):
        pullback.visit(node)
    return [pullback.of(root).total() for root in level.roots]


def _twins(nodes: list[UOp]) -> dict[UOp, UOp]:
    """Duplicates, for the gradient's use, of values like `0.5 * x` that are cheap to compute again.

    If the function and its gradient both used one node, it would get a buffer and a kernel.
    """
    users = Counter(source for node in nodes for source in set(node.src))
    operands = {source for node in nodes if node.op is Op.MATH for source in node.src}
    twins: dict[UOp, UOp] = {}
    for node in nodes:
        if node.op is Op.MATH and node.arg not in COSTLY and node in operands and users[node] == 1:
            large = list(filter(_is_large, node.src))
            is_cheap = len(large) == 1 and large[0] not in twins
            if is_cheap and not any(source.is_replaced for source in node.src):
                twins[node] = node.like(node.src, node.arg)
    return twins


def _is_large(node: UOp) -> bool:
    return bool(node.shape) and not (node.op is Op.VIEW and node.arg.is_broadcast)


@dataclass
class _Pullback:
    """Visits the nodes from last to first, and hands each one's cotangent on to its sources."""

    rules: dict[UOp, Rule]
    roots: set[UOp]
    active: set[UOp]  # the nodes whose values depend on a root
    twins: dict[UOp, UOp]
    cotangents: dict[UOp, Cotangent] = field(default_factory=dict)

    def visit(self, node: UOp) -> None:
        if node not in self.cotangents or node in self.roots:
            return
        if rule := self.rules.get(node):
            self._follow(rule)
        elif node.op is Op.AFTER:
            self._undo(node.src[1], node.src[0], self.cotangents.pop(node))
        else:
            self._derive(node, self.cotangents.pop(node).total())

    def of(self, node: UOp) -> Cotangent:
        if node not in self.cotangents:
            self.cotangents[node] = Cotangent(node)
        return self.cotangents[node]

    def _is_wanted(self, node: UOp) -> bool:
        return node in self.active and node.dtype in dtypes.FLOATS

    def add(self, node: UOp, g: Tensor) -> None:
        """Contribute to a node's cotangent or, if it is a view, straight to that of its source."""
        if not self._is_wanted(node):
            return
        g = g.astype(node.dtype, copy=False)
        g = g.sum() if g.ndim > len(node.shape) else g  # a scalar operand is broadcast with no view
        if node.op is not Op.VIEW or node in self.roots:
            self.of(node).add(g)
        elif node.dtype == node.src[0].dtype:
            view = View.strided(g._view.shape, node.arg.strides, node.arg.offset)
            self.of(node.src[0]).add(g, view)
        else:
            raise _reinterpreted()

    def _derive(self, node: UOp, g: Tensor) -> None:
        if node.op is Op.VIEW:  # only a state that was written, or a view of this view, comes here
            self.add(node, g)
            return
        wanted = [(at, source) for at, source in enumerate(node.src) if self._is_wanted(source)]
        if node.op is not Op.MATH:
            for at, source in wanted:
                self.add(source, DERIVATIVES[node.op](node, g, at))
        elif node.arg is Math.BITCAST:
            raise _reinterpreted()
        else:
            values = [tensor_of(self.twins.get(x, x)) for x in (node, *node.src)]
            for at, source in wanted:
                self.add(source, MATH[node.arg][at](g, *values))

    def _undo(self, effect: UOp, state: UOp, cotangent: Cotangent) -> None:
        """Go back over a write: share the cotangent between its value and the `state` before it."""
        if effect.op is Op.CALL:
            raise NotImplementedError(
                f"grad: the kernel {effect.arg.program.name} ({line_of(effect.origin)}) has no "
                "gradient; give it one with lg.custom_gradient, or use lg.stop_gradient"
            )
        if effect.op is Op.STORE:
            if effect.src[1].dtype != state.dtype:
                raise _reinterpreted()
            if effect.arg == View.of(state.shape):
                self.add(effect.src[1], cotangent.total())
                return
            self.add(effect.src[1], cotangent.take(effect.arg))
        if state in self.active:
            cotangent.pass_to(self.of(state))

    def _follow(self, rule: Rule) -> None:
        """Go from all of a rule's outputs at once to its inputs."""
        if not self.active.isdisjoint(rule.hidden):
            raise TypeError(
                f"grad: {rule.name} has a gradient of its own, but depends on a differentiated "
                "tensor that is not among its arguments; pass it as one"
            )
        totals = [self.cotangents.pop(x, Cotangent(x)).total() for x in rule.outputs]
        cotangents = [tensor_of(total._value()) for total in totals]  # which the rule may write
        outputs, inputs = [*map(tensor_of, rule.outputs)], [*map(tensor_of, rule.inputs)]
        wanted = [self._is_wanted(node) for node in rule.inputs]
        for node, g in zip(rule.inputs, rule.gradient(cotangents, outputs, inputs, wanted)):
            if g is not None:
                self.add(node, tensor_of(g._value()))


def _reinterpreted() -> Exception:
    return NotImplementedError(
        "grad: bits that are viewed as another dtype have no gradient; use astype, "
        "lg.stop_gradient or lg.custom_gradient"
    )
