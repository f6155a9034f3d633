"""Weights that stay quantised in memory, and are decoded inside the kernels that read them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..ir import dtypes
from ..ir.quantization import FORMATS, Encoding, Format, Plane
from ..ir.scalar import Math
from ..ir.uop import UOp
from ..ir.view import View
from ..runtime.devices import get_device
from ..runtime.sharing import host_array
from . import creation, elementwise
from .core import host
from .core.evaluate import lock
from .core.storage import Storage
from .tensor import Tensor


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
            _lay_out(blocks, encoding, host_array(leaf.buffer))
        else:
            _lay_out(blocks, encoding, laid := np.empty(encoding.nbytes, np.uint8))
            with lock:
                device.upload(leaf.buffer, laid)
        view = View.strided(shape, View.of(encoding.padded).strides, 0)
        result = Tensor._make(Storage(leaf), view, dtypes.float32, device, encoding)
        assert isinstance(result, QuantizedTensor)
        return result

    @property
    def format(self) -> str:
        return self._packing.format.name

    @property
    def nbytes(self) -> int:
        return self.size * self._packing.format.nbytes // self._packing.format.block

    def to_blocks(self) -> np.ndarray:
        """What `from_blocks` takes."""
        encoding, kind = self._packing, self._packing.format
        if not self._is_whole:
            raise ValueError("to_blocks: this is a view of a quantised tensor, not the whole of it")
        whole = View.of((encoding.nbytes,))
        laid = host.download(Tensor._make(self._storage, whole, dtypes.uint8, self.device))
        *stack, height, columns = encoding.padded
        blocks = np.empty(
            (math.prod(stack) * height, columns // kind.block * kind.nbytes), np.uint8
        )
        for plane in kind.planes:
            _flip(plane, _on_device(laid, encoding, plane), _in_file(blocks, encoding, plane))
        return blocks.reshape(*stack, height, -1)[..., : encoding.shape[-2], :]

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


def _lay_out(blocks: np.ndarray, encoding: Encoding, laid: np.ndarray) -> None:
    """In a few long calls of NumPy, during which other threads can run."""
    panel, first = encoding.panel, 0
    for matrix in map(blocks.__getitem__, np.ndindex(blocks.shape[:-2])):
        whole, ragged = np.split(matrix, [len(matrix) // panel * panel])
        for rows in filter(len, (whole, np.pad(ragged, [(0, -len(ragged) % panel), (0, 0)]))):
            part = Encoding(encoding.format, (len(rows), encoding.shape[-1]), panel)
            rows, stop = np.ascontiguousarray(rows), first + len(rows) // panel
            for plane in encoding.format.planes:
                target = _on_device(laid, encoding, plane)[first:stop]
                _flip(plane, _in_file(rows, part, plane), target)
            first = stop


def _planes(data: np.ndarray, encoding: Encoding, plane: Plane, *steps: int) -> np.ndarray:
    """One plane as `[panel, block, unit, row]`."""
    rows, blocks = math.prod(encoding.padded[:-1]), encoding.shape[-1] // encoding.format.block
    shape = (rows // encoding.panel, blocks, plane.size // plane.unit, encoding.panel)
    return np.ndarray(shape, dtypes.unsigned(plane.unit), data, steps[0], steps[1:])


def _on_device(data: np.ndarray, encoding: Encoding, plane: Plane) -> np.ndarray:
    return _planes(data, encoding, plane, *encoding.steps(plane))


def _in_file(data: np.ndarray, encoding: Encoding, plane: Plane) -> np.ndarray:
    row, block = data.shape[-1], encoding.format.nbytes
    return _planes(data, encoding, plane, plane.start, row * encoding.panel, block, plane.unit, row)


def _flip(plane: Plane, source: np.ndarray, target: np.ndarray) -> None:
    """Copy a plane, between signed bytes and those with 128 added if it has them."""
    if plane.is_signed:
        np.bitwise_xor(source, int.from_bytes(b"\x80" * plane.unit), out=target)
    else:
        target[...] = source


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


def _to_q8_0(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = abs(x).max(-1, keepdims=True) / 127
    scaled = x * _inverse(scale)
    whole = elementwise.apply(Math.TRUNC, scaled)
    away = elementwise.apply(Math.TRUNC, 2 * (scaled - whole))  # halves round away from zero
    return scale, (whole + away).astype(dtypes.int8)


def _to_q4_0(x: Tensor) -> tuple[Tensor, Tensor]:
    first = abs(x).argmax(-1, keepdims=True) == creation.arange(x.shape[-1], device=x.device)
    scale = elementwise.where(first, x, -np.inf).max(-1, keepdims=True) / -8
    codes = (x * _inverse(scale) + 8.5).clip(0, 15).astype(dtypes.uint8)
    return scale, codes[:, :16] | (codes[:, 16:] << 4)


_ROUNDINGS = {"q8_0": _to_q8_0, "q4_0": _to_q4_0}
