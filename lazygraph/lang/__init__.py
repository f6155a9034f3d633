"""The tile language, in which users' kernels and our own are written. See docs/kernels.md."""

from .control import carry, range, span, task, tile, tiles, when
from .functions import (
    ceil,
    cos,
    dot,
    erf,
    exp,
    expm1,
    floor,
    fma,
    log,
    log1p,
    max,
    maximum,
    min,
    minimum,
    sin,
    sqrt,
    sum,
    tanh,
    where,
)
from .values import Carry, Index, Reference, Tile

__all__ = [
    "Carry", "Index", "Reference", "Tile", "carry", "ceil", "cos", "dot", "erf", "exp", "expm1",
    "floor", "fma", "log", "log1p", "max", "maximum", "min", "minimum", "range", "sin", "span",
    "sqrt", "sum", "tanh", "task", "tile", "tiles", "when", "where",
]  # fmt: skip
