"""The update rules."""

from __future__ import annotations

import math
from typing import Any

import lazygraph as lg

from .. import lang
from ..lang.values import Tile
from .optimizer import Optimizer


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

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

    def factors(self) -> tuple[lg.Tensor, ...]:
        return self.lr, lg.where(self.steps == 1, 1, lg.full_like(self.lr, 1 - self.dampening))

    def update(self, value: Tile, grad: Tile, state: list[Tile], *factors: Tile) -> list[Tile]:
        rate, push = factors
        if self.weight_decay:
            grad = grad + self.weight_decay * value
        if not self.momentum:
            return [value - rate * grad]
        if not state:
            raise ValueError("SGD: it was made with no momentum, and so has no buffers for one")
        velocity = self.momentum * state[0] + push * grad
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        return [value - rate * direction, velocity]


class Adam(Optimizer):
    """Adam, with its weight decay added to the gradient."""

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

    def factors(self) -> tuple[lg.Tensor, ...]:
        first, second = map(self._filled, self.betas)
        return self.lr, self.lr / first, 1 / lg.sqrt(second)

    def update(self, value: Tile, grad: Tile, state: list[Tile], *factors: Tile) -> list[Tile]:
        (rate, size, spread), (first, second) = factors, self.betas
        if self.weight_decay:
            value, grad = self._decayed(value, grad, rate)
        mean = first * state[0] + (1 - first) * grad
        square = second * state[1] + (1 - second) * grad * grad
        return [value - size * mean / (lang.sqrt(square) * spread + self.eps), mean, square]

    def _decayed(self, value: Tile, grad: Tile, rate: Tile) -> tuple[Tile, Tile]:
        return value, grad + self.weight_decay * value

    def _filled(self, beta: float) -> lg.Tensor:
        """`1 - beta ** steps`, which in float32 would cancel most of its digits."""
        rate = math.log(beta) if beta else -math.inf
        return -lg.expm1(self._steps.astype(self._lr.dtype) * rate)


class AdamW(Adam):
    """Adam, with a weight decay that shrinks the parameters directly."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _decayed(self, value: Tile, grad: Tile, rate: Tile) -> tuple[Tile, Tile]:
        return value * (1 - rate * self.weight_decay), grad
