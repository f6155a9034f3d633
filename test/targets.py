"""Tensors with given values in each state that a write can find them in, small or large."""

import numpy as np
import pytest

import lazygraph as lg
from lazygraph import lang

KINDS = ["lazy", "evaluated", "constant"]
LARGE = 2**20


class Maker:
    """Each value is repeated along a last axis, which is long enough for races to show or is 1."""

    def __init__(self, kind, width):
        self.kind, self.width = kind, width

    def array(self, values, dtype=np.int32):
        return np.repeat(np.asarray(values, dtype)[..., None], self.width, -1)

    def __call__(self, values, dtype=np.int32):
        if self.kind == "evaluated":
            return lg.asarray(self.array(values, dtype)).realize()
        if self.kind == "lazy":
            return lg.asarray(self.array(values, dtype) - dtype(1)) + 1
        flat, shape = np.ravel(values).tolist(), (*np.shape(values), self.width)
        if len(set(flat)) == 1:
            return lg.full(shape, flat[0], dtype)
        if set(np.diff(flat)) == {1}:
            ramp = lg.arange(flat[0], flat[-1] + 1, dtype=dtype).reshape(*shape[:-1], 1)
            return lg.broadcast_to(ramp, shape).copy()
        return lg.concat([lg.full((1, self.width), value, dtype) for value in flat]).reshape(shape)

    def check(self, tensor, values):
        found, expected = tensor.numpy(), np.asarray(values)[..., None]
        assert found.shape == (*expected.shape[:-1], self.width)
        assert (found == expected).all(), (found[..., 0].tolist(), values)


MAKERS = [
    pytest.param(Maker(kind, width), id=f"{kind}-{width}") for width in (1, LARGE) for kind in KINDS
]


@lg.kernel
def add_into(out, x):
    row, columns = lang.task(out.shape[0]), lang.tile(out.shape[1], 1024)
    out[row, columns] = out[row, columns] + x[row, columns]


@lg.kernel
def add_one(out):
    row, columns = lang.task(out.shape[0]), lang.tile(out.shape[1], 1024)
    out[row, columns] = out[row, columns] + 1
