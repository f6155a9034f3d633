"""The tile language, in which users' kernels and our own are written. See docs/kernels.md."""

from .control import carry, range, span, task, tile, tiles, twin, when
from .functions import (
    abs,
    ceil,
    cos,
    cummax,
    cummin,
    cumsum,
    dot,
    erf,
    exp,
    exp2,
    expm1,
    fast_exp2,
    floor,
    fma,
    log,
    log1p,
    log2,
    max,
    maximum,
    min,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sum,
    take,
    tanh,
    where,
)
from .handwritten import native
from .interpreter import interpret
from .values import Carry, Index, Reference, Tile

__all__ = [
    "Carry", "Index", "Reference", "Tile", "abs", "carry", "ceil", "cos", "cummax", "cummin",
    "cumsum", "dot", "erf", "exp", "exp2", "expm1", "fast_exp2", "floor", "fma", "interpret", "log",
    "log1p", "log2", "max", "maximum", "min", "minimum", "native", "range", "rsqrt", "sigmoid",
    "sin", "span", "sqrt", "sum", "take", "tanh", "task", "tile", "tiles", "twin", "when", "where",
]  # fmt: skip
