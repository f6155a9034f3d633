"""Losses. Options that PyTorch puts after its deprecated ones are given by keyword."""

from __future__ import annotations

import lazygraph as lg

from ..ir import dtypes
from .activations import log_softmax, logsigmoid
from .common import checked_labels, chosen, is_class, like, wide
from .module import layer_of

_LEAST_LOG = -100.0  # PyTorch's floor in binary_cross_entropy


def _reduced(name: str, losses: lg.Tensor, x: lg.Tensor, reduction: str) -> lg.Tensor:
    if chosen(name, "reduction", reduction, "mean", "sum", "none") != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return like(losses, x)


def _matching(name: str, x: lg.Tensor, target: lg.Tensor) -> lg.Tensor:
    """Broadcasting `[n, 1]` against `[n]` would give a plausible loss that is wrong."""
    target = lg.asarray(target, device=x.device)
    if target.shape != x.shape:
        raise ValueError(f"{name}: expected a target of shape {x.shape}, got {target.shape}")
    return target.astype(wide(x).dtype, copy=False)


def mse_loss(x: lg.Tensor, target: lg.Tensor, *, reduction: str = "mean") -> lg.Tensor:
    return _reduced("mse_loss", (wide(x) - _matching("mse_loss", x, target)) ** 2, x, reduction)


def l1_loss(x: lg.Tensor, target: lg.Tensor, *, reduction: str = "mean") -> lg.Tensor:
    return _reduced("l1_loss", abs(wide(x) - _matching("l1_loss", x, target)), x, reduction)


def smooth_l1_loss(
    x: lg.Tensor, target: lg.Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> lg.Tensor:
    if beta < 0:
        raise ValueError(f"smooth_l1_loss: beta cannot be negative, got {beta}")
    error = abs(wide(x) - _matching("smooth_l1_loss", x, target))
    losses = lg.where(error < beta, error**2 / (2 * beta), error - beta / 2) if beta else error
    return _reduced("smooth_l1_loss", losses, x, reduction)


def huber_loss(
    x: lg.Tensor, target: lg.Tensor, reduction: str = "mean", delta: float = 1.0
) -> lg.Tensor:
    if delta <= 0:
        raise ValueError(f"huber_loss: delta should be positive, got {delta}")
    target = _matching("huber_loss", x, target)
    losses = delta * smooth_l1_loss(wide(x), target, reduction="none", beta=delta)
    return _reduced("huber_loss", losses, x, reduction)


def _floored_log(x: lg.Tensor) -> lg.Tensor:
    return lg.maximum(lg.log(x), _LEAST_LOG)


def binary_cross_entropy(
    x: lg.Tensor, target: lg.Tensor, weight: lg.Tensor | None = None, *, reduction: str = "mean"
) -> lg.Tensor:
    name = "binary_cross_entropy"
    target = _matching(name, x, target)
    losses = (target - 1) * _floored_log(1 - wide(x)) - target * _floored_log(wide(x))
    return _reduced(name, losses if weight is None else losses * weight, x, reduction)


def binary_cross_entropy_with_logits(
    x: lg.Tensor,
    target: lg.Tensor,
    weight: lg.Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: lg.Tensor | None = None,
) -> lg.Tensor:
    name = "binary_cross_entropy_with_logits"
    target = _matching(name, x, target)
    positive = target if pos_weight is None else target * pos_weight
    losses = (target - 1) * logsigmoid(-wide(x)) - positive * logsigmoid(wide(x))
    return _reduced(name, losses if weight is None else losses * weight, x, reduction)


def _classes_last(name: str, x: lg.Tensor, weight: lg.Tensor | None) -> lg.Tensor:
    if not x.ndim:
        raise ValueError(f"{name}: expected [batch, classes, ...] or [classes], got a scalar")
    scores = lg.moveaxis(x, min(1, x.ndim - 1), -1)
    if weight is not None and weight.shape != scores.shape[-1:]:
        raise ValueError(
            f"{name}: weight should have shape {scores.shape[-1:]}, not {weight.shape}"
        )
    return wide(scores)


def _of_labels(
    name: str,
    logs: lg.Tensor,
    target: lg.Tensor,
    weight: lg.Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> lg.Tensor:
    """The loss of `logs[..., classes]`, given the right class for each row."""
    if target.dtype not in dtypes.INTEGERS or target.shape != logs.shape[:-1]:
        raise ValueError(
            f"{name}: expected integer targets of shape {logs.shape[:-1]}, "
            f"got {target.dtype}{list(target.shape)}"
        )
    count, target = logs.shape[-1], target.astype(lg.int64, copy=False)
    is_counted = target != ignore_index
    labels = checked_labels(lg.where(is_counted, target, 0), count)
    shares = lg.where(is_counted, 1 if weight is None else weight[labels], 0).astype(logs.dtype)
    # A selection has a gradient that fuses, where a gather's would be a scatter.
    losses = -lg.where(is_class(labels, count), logs, 0).sum(-1) * shares
    if smoothing:
        uniform = -(logs if weight is None else logs * weight).mean(-1)
        losses = (1 - smoothing) * losses + smoothing * uniform
    losses = lg.where(is_counted, losses, 0)
    if reduction == "mean":  # of the rows that count, by their classes' weights
        return losses.sum() / shares.sum()
    return _reduced(name, losses, logs, reduction)


def nll_loss(
    x: lg.Tensor,
    target: lg.Tensor,
    weight: lg.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> lg.Tensor:
    logs, target = _classes_last("nll_loss", x, weight), lg.asarray(target, device=x.device)
    return like(_of_labels("nll_loss", logs, target, weight, ignore_index, reduction, 0.0), x)


def cross_entropy(
    x: lg.Tensor,
    target: lg.Tensor,
    weight: lg.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> lg.Tensor:
    """Of logits `x[batch, classes, ...]`, against labels or against probabilities like `x`."""
    name, smoothing = "cross_entropy", label_smoothing
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing should be from 0 to 1, got {smoothing}")
    logs, target = log_softmax(_classes_last(name, x, weight)), lg.asarray(target, device=x.device)
    if target.dtype not in dtypes.FLOATS:
        return like(_of_labels(name, logs, target, weight, ignore_index, reduction, smoothing), x)
    if target.shape != x.shape:
        raise ValueError(
            f"{name}: expected integer labels of shape {logs.shape[:-1]}, or probabilities of "
            f"shape {x.shape}; got {target.dtype}{list(target.shape)}"
        )
    shares = _classes_last(name, _matching(name, x, target), None)
    shares = shares * (1 - smoothing) + smoothing / logs.shape[-1]
    shares = shares if weight is None else shares * weight
    return _reduced(name, -(logs * shares).sum(-1), x, reduction)


BCELoss = layer_of("BCELoss", binary_cross_entropy, inputs=2)
BCEWithLogitsLoss = layer_of("BCEWithLogitsLoss", binary_cross_entropy_with_logits, inputs=2)
CrossEntropyLoss = layer_of("CrossEntropyLoss", cross_entropy, inputs=2)
HuberLoss = layer_of("HuberLoss", huber_loss, inputs=2)
L1Loss = layer_of("L1Loss", l1_loss, inputs=2)
MSELoss = layer_of("MSELoss", mse_loss, inputs=2)
NLLLoss = layer_of("NLLLoss", nll_loss, inputs=2)
SmoothL1Loss = layer_of("SmoothL1Loss", smooth_l1_loss, inputs=2)
