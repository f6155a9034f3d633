"""Reverse-mode differentiation of the lazy graph.

The gradients are more nodes of the same graph, so they fuse, and can be transformed in their turn.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import dtypes
from ..ir.origin import line_of
from ..ir.scalar import COMPARISONS, Math
from ..ir.uop import Op, UOp
from ..ir.view import View
from ..tensor import Tensor
from ..tensor.recording import Recording, Rule
from ..tensor.standins import tensor_of
from .cotangent import Cotangent
from .derivatives import DERIVATIVES, STEPWISE


def pull_back(
    record: Recording, start: int, roots: Sequence[UOp], seeds: Sequence[tuple[UOp, Tensor]]
) -> list[Tensor]:
    """The roots' gradients, given some nodes' cotangents. Nodes before `start` are constants."""
    return _Pullback(record, start, roots, seeds).run()


class _Pullback:
    def __init__(
        self,
        record: Recording,
        start: int,
        roots: Sequence[UOp],
        seeds: Sequence[tuple[UOp, Tensor]],
    ) -> None:
        self.rules, self.roots = record.rules, dict.fromkeys(roots)
        self.wanted, self.seeds = roots, seeds
        self.nodes = record.since(start, [node for node, _ in seeds])
        self.active = set(roots)  # what varies with them
        for node in self.nodes:
            if not self.active.isdisjoint(self._varies_with(node)):
                self.active.add(node)
        self.cotangents: dict[UOp, Cotangent] = {}

    def _varies_with(self, node: UOp) -> Sequence[UOp]:
        """Integers count if they hold a float's bits, so that a way back to floats can raise."""
        if rule := self.rules.get(node):
            return (*rule.inputs, *rule.hidden) if node.dtype in dtypes.FLOATS else ()
        if node.op is Op.MATH:
            kinds = {node.dtype, node.src[0].dtype}
            is_rounded = node.arg is Math.CAST and not kinds <= dtypes.FLOATS
            if is_rounded or node.arg in STEPWISE or node.arg in COMPARISONS:
                return ()
        return node.src[:1] if node.op in (Op.ORDER, Op.GATHER) else node.src

    def run(self) -> list[Tensor]:
        for node, cotangent in self.seeds:
            self._add(node, cotangent)
        for node in reversed(self.nodes):
            if node not in self.cotangents or node in self.roots:
                continue
            if rule := self.rules.get(node):
                self._follow(rule)
            elif node.op is Op.AFTER:
                self._undo(node.src[1], node.src[0], self.cotangents.pop(node))
            else:
                self._derive(node, self.cotangents.pop(node).total())
        return [self._of(root).total() for root in self.wanted]

    def _of(self, node: UOp) -> Cotangent:
        if node not in self.cotangents:
            self.cotangents[node] = Cotangent(node)
        return self.cotangents[node]

    def _is_wanted(self, node: UOp) -> bool:
        return node in self.active and node.dtype in dtypes.FLOATS

    def _add(self, node: UOp, g: Tensor) -> None:
        if not self._is_wanted(node):
            return
        g = g.astype(node.dtype, copy=False)
        g = g.sum() if g.ndim > len(node.shape) else g
        if node.op is not Op.VIEW or node in self.roots:
            self._of(node).add(g)
        elif node.dtype == node.src[0].dtype:
            view = View.strided(g._view.shape, node.arg.strides, node.arg.offset)
            self._of(node.src[0]).add(g, view)
        else:
            raise _reinterpreted()

    def _derive(self, node: UOp, g: Tensor) -> None:
        if node.op is Op.VIEW:  # only a state that was written, or a view of this view, comes here
            self._add(node, g)
            return
        if node.op is Op.MATH and node.arg is Math.BITCAST:
            raise _reinterpreted()
        for at, source in enumerate(node.src):
            if self._is_wanted(source):
                self._add(source, DERIVATIVES[node.op](node, g, at))

    def _undo(self, effect: UOp, state: UOp, cotangent: Cotangent) -> None:
        if effect.op is Op.CALL:
            raise NotImplementedError(
                f"grad: the kernel {effect.arg.program.name} ({line_of(effect.origin)}) has no "
                "gradient; give it one with lg.custom_gradient, or use lg.stop_gradient"
            )
        if effect.op is Op.STORE:
            if effect.src[1].dtype != state.dtype:
                raise _reinterpreted()
            self._add(effect.src[1], cotangent.take(effect.arg))
            if effect.arg == View.of(state.shape):
                return
        if state in self.active:
            cotangent.pass_to(self._of(state))

    def _follow(self, rule: Rule) -> None:
        if not self.active.isdisjoint(rule.hidden):
            raise TypeError(
                f"grad: {rule.name} has a gradient of its own, but depends on a differentiated "
                "tensor that is not among its arguments; pass it as one"
            )
        totals = [self.cotangents.pop(x, Cotangent(x)).total() for x in rule.outputs]
        groups = ([total._value() for total in totals], rule.outputs, rule.inputs)
        cotangents, outputs, inputs = ([*map(tensor_of, nodes)] for nodes in groups)
        wanted = [self._is_wanted(node) for node in rule.inputs]
        for node, g in zip(rule.inputs, rule.gradient(cotangents, outputs, inputs, wanted)):
            if g is not None:
                self._add(node, tensor_of(g._value()))


def _reinterpreted() -> Exception:
    return NotImplementedError(
        "grad: bits that are viewed as another dtype have no gradient; use astype, "
        "lg.stop_gradient or lg.custom_gradient"
    )
