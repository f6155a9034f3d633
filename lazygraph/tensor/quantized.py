"""Weights that stay quantised in memory, and are decoded inside the kernels that read them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..ir import dtypes
from ..ir.quantization import FORMATS, Encoding, Format
from ..ir.scalar import Math
from ..ir.uop import UOp
from ..ir.view import View
from ..runtime.devices import get_device
from ..runtime.sharing import host_array
from . import creation, elementwise
from .core import host, planes
from .core.evaluate import lock
from .core.storage import Storage
from .tensor import Tensor


class Block(NamedTuple):
    """The unit of a quantised format."""

    elements: int
    nbytes: int


class QuantizedTensor(Tensor):
    """An immutable float32 tensor `[..., rows, columns]`, stored in one of GGML's block formats.

    Its views are quantised too. Everything computed from it is an ordinary tensor.
    """

    __slots__ = ()
    _packing: Encoding

    @staticmethod
    def from_blocks(blocks: np.ndarray, format: str, device: Any = None) -> QuantizedTensor:
        """From `uint8[..., rows, bytes of a row]`, as a GGUF file holds them."""
        kind, device = _format("from_blocks", format, FORMATS), get_device(device)
        if not isinstance(blocks, np.ndarray) or blocks.dtype != dtypes.uint8:
            given = blocks.dtype if isinstance(blocks, np.ndarray) else type(blocks).__name__
            raise TypeError(f"from_blocks: expected a NumPy array of uint8, got {given}")
        if blocks.ndim < 2 or not blocks.size or blocks.shape[-1] % kind.nbytes:
            raise ValueError(
                f"from_blocks: expected rows of whole {kind} blocks, of {kind.nbytes} bytes each, "
                f"got shape {blocks.shape}"
            )
        shape = (*blocks.shape[:-1], blocks.shape[-1] // kind.nbytes * kind.block)
        encoding = Encoding(kind, shape, device.target.quantized_panel)
        with lock:
            leaf = UOp.holding(device.allocate(encoding.nbytes), (encoding.nbytes,), dtypes.uint8)
        if device.name == "cpu":  # without the lock, so that threads can each load a weight
            planes.lay_out(blocks, encoding, host_array(leaf.buffer))
        else:
            planes.lay_out(blocks, encoding, laid := np.empty(encoding.nbytes, np.uint8))
            with lock:
                device.upload(leaf.buffer, laid)
        view = View.strided(shape, View.of(encoding.padded).strides, 0)
        result = Tensor._make(Storage(leaf), view, dtypes.float32, device, encoding)
        assert isinstance(result, QuantizedTensor)
        return result

    @staticmethod
    def formats() -> Mapping[str, Block]:
        """The formats by name, each with the `elements` and `nbytes` of one block."""
        return {name: Block(kind.block, kind.nbytes) for name, kind in FORMATS.items()}

    @property
    def format(self) -> str:
        return self._packing.format.name

    @property
    def nbytes(self) -> int:
        return self.size * self._packing.format.nbytes // self._packing.format.block

    def to_blocks(self) -> np.ndarray:
        """What `from_blocks` takes."""
        if not self._is_whole:
            raise ValueError("to_blocks: this is a view of a quantised tensor, not the whole of it")
        whole = View.of((self._packing.nbytes,))
        laid = host.download(Tensor._make(self._storage, whole, dtypes.uint8, self.device))
        return planes.as_blocks(laid, self._packing)

    def to_device(self, device: Any, *, stream: None = None) -> Tensor:
        if get_device(device) is self.device or not self._is_whole:
            return super().to_device(device)
        return QuantizedTensor.from_blocks(self.to_blocks(), self.format, device)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._is_whole:
            return self.copy().__reduce__()
        return QuantizedTensor.from_blocks, (self.to_blocks(), self.format, self.device.name)

    @property
    def _is_whole(self) -> bool:
        encoding = self._packing
        return self._view == View.strided(encoding.shape, View.of(encoding.padded).strides, 0)


def _format(name: str, format: str, known: Any) -> Format:
    if not isinstance(format, str) or format.lower() not in known:
        raise ValueError(f"{name}: format must be one of {', '.join(known)}, got {format!r}")
    return FORMATS[format.lower()]


def quantize(weight: Any, format: str) -> QuantizedTensor:
    """`weight[..., rows, columns]` in "q8_0" or "q4_0", rounded just as llama.cpp rounds it."""
    kind, weight = _format("quantize", format, _ROUNDINGS), creation.as_tensor(weight)
    if weight.dtype not in dtypes.FLOATS:
        raise TypeError(f"quantize: expected floats, got {weight.dtype}")
    host.check_constant("quantize", weight)
    fixed = all(isinstance(size, int) and size for size in weight.shape)
    if weight.ndim < 2 or not fixed or weight.shape[-1] % kind.block:
        raise ValueError(
            f"quantize: expected a matrix, or a stack of them, whose rows are whole blocks of "
            f"{kind.block}, got shape {weight.shape}"
        )
    scale, codes = _ROUNDINGS[kind.name](weight.reshape(-1, kind.block).astype(dtypes.float32))
    scale = scale.astype(dtypes.float16)
    host.realize(scale, codes)
    scales = scale.numpy()
    if not np.isfinite(scales).all():
        raise ValueError(f"quantize: the weight has a NaN, or a value too large for {kind}")
    blocks = np.concatenate([scales.view(np.uint8), codes.numpy().view(np.uint8)], axis=-1)
    return QuantizedTensor.from_blocks(
        blocks.reshape(*weight.shape[:-1], -1), format, weight.device
    )


def _inverse(scale: Tensor) -> Tensor:
    return elementwise.where(scale == 0, 0, 1 / scale)


# Each of these takes a block to a row, and gives the blocks' scales and their codes.


def _to_q8_0(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = abs(x).max(-1, keepdims=True) / 127
    scaled = x * _inverse(scale)
    whole = elementwise.apply(Math.TRUNC, scaled)
    away = elementwise.apply(Math.TRUNC, 2 * (scaled - whole))  # halves round away from zero
    return scale, (whole + away).astype(dtypes.int8)


def _to_q4_0(x: Tensor) -> tuple[Tensor, Tensor]:
    # The first element of the greatest magnitude, sign and all, gets the code that stands for -8.
    first = abs(x).argmax(-1, keepdims=True) == creation.arange(x.shape[-1], device=x.device)
    scale = elementwise.where(first, x, -np.inf).max(-1, keepdims=True) / -8
    codes = (x * _inverse(scale) + 8.5).clip(0, 15).astype(dtypes.uint8)
    return scale, codes[:, :16] | (codes[:, 16:] << 4)


_ROUNDINGS = {"q8_0": _to_q8_0, "q4_0": _to_q4_0}
