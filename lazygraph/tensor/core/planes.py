"""Move a quantised weight's bytes between a file's order and a device's.

A file has each row's blocks one after another. A device has each part of a block, such as its scale
or its codes, in a *plane*, where the rows of a panel lie side by side. `Encoding` has the details.
"""

from __future__ import annotations

import math

import numpy as np

from ...ir import dtypes
from ...ir.quantization import Encoding, Plane


def lay_out(blocks: np.ndarray, encoding: Encoding, laid: np.ndarray) -> None:
    """Fill `laid` from a file's blocks, in a few long NumPy calls that let other threads run."""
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


def as_blocks(laid: np.ndarray, encoding: Encoding) -> np.ndarray:
    """The inverse of `lay_out`."""
    kind, (*stack, height, columns) = encoding.format, encoding.padded
    blocks = np.empty((math.prod(stack) * height, columns // kind.block * kind.nbytes), np.uint8)
    for plane in kind.planes:
        _flip(plane, _on_device(laid, encoding, plane), _in_file(blocks, encoding, plane))
    return blocks.reshape(*stack, height, -1)[..., : encoding.shape[-2], :]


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
