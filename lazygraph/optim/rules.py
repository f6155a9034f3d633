"""The update rules."""

from __future__ import annotations

import math
from typing import Any

import lazygraph as lg

from .optimizer import Optimizer


class SGD(Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (dampening or not momentum):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening")
        self.momentum = self.checked("momentum", momentum)
        self.weight_decay = self.checked("weight_decay", weight_decay)
        self.dampening, self.nesterov = dampening, nesterov
        super().__init__(params, lr, ("momentum_buffer",) if momentum else ())

    def update(self, value: lg.Tensor, grad: lg.Tensor, state: dict[str, lg.Tensor]) -> lg.Tensor:
        if self.weight_decay:
            grad = grad + self.weight_decay * value
        if self.momentum:
            velocity, push = state["momentum_buffer"], grad
            if self.dampening:
                push = lg.where(self.steps == 1, grad, grad * (1 - self.dampening))
            velocity.assign(self.momentum * velocity + push)
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return value - self.lr * grad


class Adam(Optimizer):
    """Its weight decay is added to the gradient."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.betas = self.checked("betas", betas[0], 1), self.checked("betas", betas[1], 1)
        self.eps = self.checked("eps", eps)
        self.weight_decay = self.checked("weight_decay", weight_decay)
        super().__init__(params, lr, ("exp_avg", "exp_avg_sq"))

    def update(self, value: lg.Tensor, grad: lg.Tensor, state: dict[str, lg.Tensor]) -> lg.Tensor:
        decayed = grad + self.weight_decay * value if self.weight_decay else grad
        return value - self._move(decayed, state)

    def _move(self, grad: lg.Tensor, state: dict[str, lg.Tensor]) -> lg.Tensor:
        (first, second), mean, square = self.betas, state["exp_avg"], state["exp_avg_sq"]
        mean.assign(first * mean + (1 - first) * grad)
        square.assign(second * square + (1 - second) * grad * grad)
        size, spread = self._lr / self._filled(first), 1 / lg.sqrt(self._filled(second))
        return size * mean / (lg.sqrt(square) * spread + self.eps)

    def _filled(self, beta: float) -> lg.Tensor:
        """`1 - beta ** steps`, which in float32 would cancel most of its digits."""
        rate = math.log(beta) if beta else -math.inf
        return -lg.expm1(self._steps.astype(self._lr.dtype) * rate)


class AdamW(Adam):
    """Its weight decay shrinks the parameters directly."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def update(self, value: lg.Tensor, grad: lg.Tensor, state: dict[str, lg.Tensor]) -> lg.Tensor:
        return value * (1 - self._lr * self.weight_decay) - self._move(grad, state)
