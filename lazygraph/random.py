"""Random numbers, computed lazily on the device.

The generator is SplitMix64, whose n-th number depends only on its state and n. The state is a
tensor that each draw advances in place, so draws stay fresh under `jit`.
"""

from __future__ import annotations

import functools
import math
import operator
import os
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

import lazygraph as lg

from .tensor.kernel.checks import nonnegative
from .transforms.vmap import shared_by_examples

__all__ = [
    "bernoulli", "bits", "categorical", "choice", "exponential", "get_state", "gumbel", "normal",
    "permutation", "rand", "randint", "randn", "seed", "set_state", "uniform",
]  # fmt: skip

Given = ParamSpec("Given")
_GAMMA = 0x9E3779B97F4A7C15  # what each number adds to the state
_states: dict[Any, lg.Tensor] = {}
_seed = int.from_bytes(os.urandom(8))  # of the devices that have drawn nothing yet


def seed(value: int) -> None:
    """Restart every device's sequence from this seed."""
    global _seed
    _seed = operator.index(value) % 2**64
    for state in _states.values():
        state.assign(_mix(lg.full((), _seed, lg.uint64, state.device)))


def _mix(bits: lg.Tensor) -> lg.Tensor:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _state(device: Any) -> lg.Tensor:
    device = lg.get_device(device)
    if device not in _states:
        _states[device] = _mix(lg.full((), _seed, lg.uint64, device))
    return _states[device]


def get_state(device: Any = None) -> lg.Tensor:
    """Where a device's sequence has got to: one uint64, which `set_state` goes back to."""
    return _state(device).copy()


def set_state(state: Any, device: Any = None) -> None:
    """Resume from what `get_state` gave, on any device, or from an int. Captures see it too."""
    given = lg.asarray(state, lg.uint64 if isinstance(state, int) else None, lg.get_device(device))
    if given.dtype != lg.uint64 or given.size != 1:
        raise ValueError(f"set_state: expected one uint64, got {given.dtype}{list(given.shape)}")
    _state(device).assign(given.reshape(()))


def bits(shape: Any, device: Any = None) -> lg.Tensor:
    """64 random bits for each element, as uint64."""
    state = _state(device)
    device, count = state.device, lg.empty(shape, device=device).size
    with shared_by_examples(device) as (example, examples):
        numbers = lg.arange(1, count + 1, dtype=lg.uint64, device=device)
        numbers = numbers if example is None else numbers + (example * count).astype(lg.uint64)
        drawn = _mix(state + numbers * _GAMMA)
        state += lg.full((), count * examples, lg.uint64, device) * _GAMMA
    return drawn.reshape(shape, copy=True)


def _fraction(word: lg.Tensor, digits: int, dtype: Any) -> lg.Tensor:
    """The top bits of a word, as a number from 0 up to but not including 1."""
    top = (word >> (64 - digits)).astype(lg.int64 if digits > 31 else lg.int32)
    return top.astype(dtype) * 2.0**-digits


def _inside(word: lg.Tensor, dtype: Any) -> lg.Tensor:
    """Strictly between 0 and 1. Small numbers keep all their digits, so rare events are right."""
    return lg.minimum(_fraction(word | 2, 63, dtype), 1 - lg.finfo(dtype).eps / 2)


def _real(name: str, dtype: Any) -> tuple[Any, int]:
    """The dtype, and the digits of its significand."""
    dtype = lg.result_type(dtype)
    digits = {lg.bfloat16: 8, lg.float16: 11, lg.float32: 24, lg.float64: 53}
    if dtype not in digits:
        raise TypeError(f"{name}: expected a real dtype, got {dtype}")
    return dtype, digits[dtype]


def _shape_first(draw: Callable[Given, lg.Tensor]) -> Callable[Given, lg.Tensor]:
    """Refuse NumPy's order of arguments, in which `uniform(0, 1, 100)` would quietly be empty."""

    @functools.wraps(draw)
    def checked(*args: Given.args, **kwargs: Given.kwargs) -> lg.Tensor:
        is_no_size = len(args) > 1 and isinstance(args[0], int | float) and args[0] <= 0
        if is_no_size or "size" in kwargs or any(isinstance(x, tuple) for x in args[1:]):
            name = draw.__name__
            raise TypeError(f"{name}: the shape comes first, as in lg.random.{name}((2, 3), ...)")
        return draw(*args, **kwargs)

    return checked


def rand(*shape: int, device: Any = None) -> lg.Tensor:
    """`uniform`, with the sizes spread out."""
    return uniform(shape, device=device)


def randn(*shape: int, device: Any = None) -> lg.Tensor:
    """`normal`, with the sizes spread out."""
    return normal(shape, device=device)


@_shape_first
def uniform(
    shape: Any, low: float = 0.0, high: float = 1.0, dtype: Any = lg.float32, device: Any = None
) -> lg.Tensor:
    """Reals that are spread evenly from `low` to `high`."""
    dtype, digits = _real("uniform", dtype)
    return _fraction(bits(shape, device), digits, dtype) * (high - low) + low


@_shape_first
def normal(
    shape: Any, mean: float = 0.0, std: float = 1.0, dtype: Any = lg.float32, device: Any = None
) -> lg.Tensor:
    """Reals from the normal distribution."""
    dtype, _ = _real("normal", dtype)
    word = bits(shape, device)
    wide, digits = (lg.float64, 53) if dtype == lg.float64 else (lg.float32, 24)
    other = _mix(word) if dtype == lg.float64 else word << 32
    radius = lg.sqrt(-2 * lg.log(1 - _fraction(word, digits, wide)))
    angle = 2 * math.pi * _fraction(other, digits, wide)  # the Box-Muller transform
    return (radius * lg.cos(angle) * std + mean).astype(dtype, copy=False)


@_shape_first
def exponential(
    shape: Any, scale: float = 1.0, dtype: Any = lg.float32, device: Any = None
) -> lg.Tensor:
    """Reals from the exponential distribution whose mean is `scale`."""
    dtype, _ = _real("exponential", dtype)
    inside = _inside(bits(shape, device), lg.result_type(dtype, lg.float32))
    return (-lg.log1p(-inside) * scale).astype(dtype, copy=False)


def gumbel(shape: Any, dtype: Any = lg.float32, device: Any = None) -> lg.Tensor:
    """Reals from the standard Gumbel distribution. They are always finite."""
    dtype, _ = _real("gumbel", dtype)
    drawn = exponential(shape, dtype=lg.result_type(dtype, lg.float32), device=device)
    return (-lg.log(drawn)).astype(dtype, copy=False)


@_shape_first
def randint(
    shape: Any, low: int, high: int, dtype: Any = lg.int64, device: Any = None
) -> lg.Tensor:
    """Integers from `low` up to but not including `high`."""
    low, high, limits = operator.index(low), operator.index(high), lg.iinfo(dtype)
    if not limits.min <= low < high <= limits.max + 1:
        raise ValueError(
            f"randint: expected low < high, within {limits.dtype}, got {low} and {high}"
        )
    word, span = bits(shape, device), high - low
    if 2**32 < span < 2**64:  # One word would favour the lower numbers, so scale a 128-bit one.
        below = _upper_product(_mix(word), span)
        word = _upper_product(word, span) + (word * span + below < below)
    elif span <= 2**32:
        word %= span
    return (word + low % 2**64).astype(dtype, copy=False)


def _upper_product(word: lg.Tensor, factor: int) -> lg.Tensor:
    """`word * factor >> 64`, from products of halves."""
    (a, b), (c, d) = divmod(word, 2**32), divmod(factor, 2**32)
    middle = a * d + (b * d >> 32)
    return a * c + (middle >> 32) + (middle % 2**32 + b * c >> 32)


def bernoulli(p: Any = 0.5, shape: Any = None, device: Any = None) -> lg.Tensor:
    """Bools that are true with probability `p`, which broadcasts to `shape`."""
    p = lg.asarray(p, device=device)
    p = p if shape is None else lg.broadcast_to(p, shape)
    return _inside(bits(p.shape, p.device), lg.result_type(p, lg.float32)) < p


def categorical(logits: Any, axis: int = -1, shape: Any = None) -> lg.Tensor:
    """Positions along an axis, drawn in proportion to `exp(logits)`.

    The other axes broadcast to `shape`.
    """
    rows = lg.moveaxis(logits, axis, -1)
    if shape is not None:
        rows = lg.broadcast_to(rows, (*lg.broadcast_shapes(shape), rows.shape[-1]))
    return lg.argmax(rows + gumbel(rows.shape, lg.result_type(rows, lg.float32), rows.device), -1)


def permutation(x: Any, axis: int = 0, device: Any = None) -> lg.Tensor:
    """A tensor shuffled along an axis or, given a count, `arange` of it shuffled."""
    if not isinstance(x, lg.Tensor | np.ndarray | list | tuple):
        return lg.argsort(bits([x], device))
    x = lg.asarray(x, device=device)
    return lg.take(x, permutation(lg.moveaxis(x, axis, 0).shape[0], device=x.device), axis)


def choice(
    x: Any, size: Any = (), replace: bool = True, p: Any = None, device: Any = None
) -> lg.Tensor:
    """Rows of a tensor or, given a count, numbers below it, drawn in proportion to `p`."""
    x = lg.asarray(x, device=device) if np.iterable(x) else lg.arange(x, device=device)
    shape, rows = lg.broadcast_shapes(size), x.shape[0]
    if p is not None:
        p = nonnegative(lg.asarray(p, device=x.device), "choice: a probability is negative or NaN")
    logits = lg.zeros(rows, device=x.device) if p is None else lg.log(p)
    if logits.shape != (rows,):
        raise ValueError(f"choice: expected {rows} probabilities, got shape {logits.shape}")
    if replace and p is None:
        return x[randint(shape, 0, rows, device=x.device)]
    if replace:
        drawn = categorical(logits, 0, shape)
    elif (count := math.prod(shape)) <= rows:
        drawn = lg.top_k(logits + gumbel(rows, device=x.device), count).indices.reshape(shape)
    else:
        raise ValueError(f"choice: cannot draw {count} of {rows} without replacement")
    if p is not None:  # an impossible row is drawn only when no other is left
        possible = lg.where(p[drawn] > 0, drawn, -1)
        drawn = nonnegative(possible, "choice: too few probabilities are above zero")
    return x[drawn]
