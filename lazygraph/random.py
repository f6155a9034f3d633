"""Random numbers, computed lazily on the device.

The generator is SplitMix64, whose n-th number depends only on its state and n. The state is a
tensor that each draw advances in place, so draws stay fresh under `jit`.
"""

from __future__ import annotations

import math
import os
from typing import Any

import lazygraph as lg

_GAMMA = 0x9E3779B97F4A7C15
_states: dict[Any, lg.Tensor] = {}
_seed = [int.from_bytes(os.urandom(8))]


def seed(value: int) -> None:
    """Restart every device's sequence from this seed."""
    _seed[0] = value % 2**64
    for state in _states.values():
        state.assign(_mix(lg.full((), _seed[0], lg.uint64, state.device)))


def _mix(bits: lg.Tensor) -> lg.Tensor:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def bits(shape: Any, device: Any = None) -> lg.Tensor:
    """64 random bits for each element."""
    device, count = lg.get_device(device), lg.empty(shape, device=device).size
    if device not in _states:
        _states[device] = _mix(lg.full((), _seed[0], lg.uint64, device))
    state = _states[device]
    drawn = _mix(state + lg.arange(1, count + 1, dtype=lg.uint64, device=device) * _GAMMA)
    state += lg.full((), count, lg.uint64, device) * _GAMMA
    return drawn.reshape(shape)


def _fraction(word: lg.Tensor, digits: int, dtype: Any) -> lg.Tensor:
    """The top bits of a word, as a number from 0 up to but not including 1."""
    return (word >> (64 - digits)).astype(lg.int64 if digits > 31 else lg.int32).astype(
        dtype
    ) * 2.0**-digits


def _real(name: str, dtype: Any) -> tuple[Any, int]:
    """The dtype, and the digits of its significand."""
    dtype = lg.result_type(dtype)
    digits = {lg.bfloat16: 8, lg.float16: 11, lg.float32: 24, lg.float64: 53}
    if dtype not in digits:
        raise TypeError(f"{name}: expected a real dtype, got {dtype}")
    return dtype, digits[dtype]


def uniform(
    shape: Any, low: float = 0.0, high: float = 1.0, dtype: Any = lg.float32, device: Any = None
) -> lg.Tensor:
    dtype, digits = _real("uniform", dtype)
    return _fraction(bits(shape, device), digits, dtype) * (high - low) + low


def normal(
    shape: Any, mean: float = 0.0, std: float = 1.0, dtype: Any = lg.float32, device: Any = None
) -> lg.Tensor:
    dtype, _ = _real("normal", dtype)
    word = bits(shape, device)
    wide, digits = (lg.float64, 53) if dtype == lg.float64 else (lg.float32, 24)
    other = _mix(word) if dtype == lg.float64 else word << 32
    radius = lg.sqrt(-2 * lg.log(1 - _fraction(word, digits, wide)))
    return (radius * lg.cos(2 * math.pi * _fraction(other, digits, wide)) * std + mean).astype(
        dtype, copy=False
    )
