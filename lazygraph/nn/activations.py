"""Activations. Each is written so that its gradient at a kink is the one that PyTorch chooses."""

from __future__ import annotations

import math

import lazygraph as lg

from .common import chosen, like, wide, written
from .module import layer_of


def relu(x: lg.Tensor, inplace: bool = False) -> lg.Tensor:
    return written(lg.where(x <= 0, 0, x), x, inplace)


def leaky_relu(x: lg.Tensor, negative_slope: float = 0.01, inplace: bool = False) -> lg.Tensor:
    return written(lg.where(x > 0, x, x * negative_slope), x, inplace)


def hardtanh(
    x: lg.Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> lg.Tensor:
    return written(lg.where(x <= min_val, min_val, lg.where(x >= max_val, max_val, x)), x, inplace)


def relu6(x: lg.Tensor, inplace: bool = False) -> lg.Tensor:
    return hardtanh(x, 0, 6, inplace)


def hardsigmoid(x: lg.Tensor, inplace: bool = False) -> lg.Tensor:
    return written(like(relu6(wide(x) + 3) / 6, x), x, inplace)


def hardswish(x: lg.Tensor, inplace: bool = False) -> lg.Tensor:
    return written(like(wide(x) * hardsigmoid(wide(x)), x), x, inplace)


def elu(x: lg.Tensor, alpha: float = 1.0, inplace: bool = False) -> lg.Tensor:
    below = alpha * lg.expm1(wide(x))
    return written(like(lg.where(x > 0, x, below), x), x, inplace)


def sigmoid(x: lg.Tensor) -> lg.Tensor:
    return like(1 / (1 + lg.exp(-wide(x))), x)


def tanh(x: lg.Tensor) -> lg.Tensor:
    return lg.tanh(x)


def silu(x: lg.Tensor, inplace: bool = False) -> lg.Tensor:
    return written(like(wide(x) / (1 + lg.exp(-wide(x))), x), x, inplace)


def gelu(x: lg.Tensor, approximate: str = "none") -> lg.Tensor:
    y = wide(x)
    if chosen("gelu", "approximate", approximate, "none", "tanh") == "none":
        return like(0.5 * y * (1 + lg.erf(y * 0.5**0.5)), x)
    return like(0.5 * y * (1 + lg.tanh((2 / math.pi) ** 0.5 * (y + 0.044715 * y * y * y))), x)


def softplus(x: lg.Tensor, beta: float = 1.0, threshold: float = 20.0) -> lg.Tensor:
    y = wide(x) if beta == 1 else wide(x) * beta
    smooth = lg.where(y > threshold, y, lg.maximum(y, 0) + lg.log1p(lg.exp(-abs(y))))
    return like(smooth if beta == 1 else smooth / beta, x)


def logsigmoid(x: lg.Tensor) -> lg.Tensor:
    return -softplus(-x, threshold=math.inf)


def mish(x: lg.Tensor, inplace: bool = False) -> lg.Tensor:
    return written(like(wide(x) * lg.tanh(softplus(wide(x))), x), x, inplace)


def glu(x: lg.Tensor, dim: int = -1) -> lg.Tensor:
    value, gate = lg.split(x, 2, dim)
    return value * sigmoid(gate)


def _below_peak(x: lg.Tensor, dim: int) -> lg.Tensor:
    return wide(x) - lg.stop_gradient(wide(x).max(dim, keepdims=True))


def softmax(x: lg.Tensor, dim: int = -1) -> lg.Tensor:
    weights = lg.exp(_below_peak(x, dim))
    return like(weights / weights.sum(dim, keepdims=True), x)


def log_softmax(x: lg.Tensor, dim: int = -1) -> lg.Tensor:
    shifted = _below_peak(x, dim)
    return like(shifted - lg.log(lg.exp(shifted).sum(dim, keepdims=True)), x)


ELU = layer_of("ELU", elu)
GELU = layer_of("GELU", gelu)
GLU = layer_of("GLU", glu)
Hardsigmoid = layer_of("Hardsigmoid", hardsigmoid)
Hardswish = layer_of("Hardswish", hardswish)
Hardtanh = layer_of("Hardtanh", hardtanh)
LeakyReLU = layer_of("LeakyReLU", leaky_relu)
LogSigmoid = layer_of("LogSigmoid", logsigmoid)
LogSoftmax = layer_of("LogSoftmax", log_softmax)
Mish = layer_of("Mish", mish)
ReLU = layer_of("ReLU", relu)
ReLU6 = layer_of("ReLU6", relu6)
SiLU = layer_of("SiLU", silu)
Sigmoid = layer_of("Sigmoid", sigmoid)
Softmax = layer_of("Softmax", softmax)
Softplus = layer_of("Softplus", softplus)
Tanh = layer_of("Tanh", tanh)
