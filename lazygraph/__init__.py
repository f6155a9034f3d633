"""A lazy tensor compiler. This module is its namespace, with NumPy's names."""

# ruff: noqa: F401

from math import e, inf, nan, pi

from .errors import DeviceError, KernelError, StaleError, TraceError
from .ir.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from .ir.dtypes import bool_ as bool
from .ir.symbol import variable
from .ir.uop import UOp
from .runtime.devices import best_device, get_device
from .runtime.profile import profile
from .settings import configure
from .tensor import Tensor
from .tensor.creation import (
    arange,
    asarray,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from .tensor.elementwise import (
    abs,
    add,
    astype,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    reciprocal,
    remainder,
    result_type,
    round,
    sign,
    sin,
    sqrt,
    square,
    subtract,
    tanh,
    trunc,
    where,
)
from .tensor.host import realize
from .tensor.indexing import nonzero, take
from .tensor.jit import jit
from .tensor.kernel import kernel
from .tensor.linalg import matmul, pack
from .tensor.manipulation import (
    broadcast_arrays,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    repeat,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    tril,
    triu,
    unstack,
)
from .tensor.plan import plan
from .tensor.reductions import all, any, argmax, argmin, max, mean, min, prod, std, sum, var

__version__ = "0.1.0"
newaxis = None
