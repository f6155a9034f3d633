"""Tensors. `tensor.py` has the class, and the files beside it have NumPy's functions.

The folders have the machinery: `core` for storage, writes and evaluation; `kernel` for calling the
tile language; `jit`; and `tracing` for what that shares with `grad` and `vmap`. Pickles name a
function by its file, so the files that define public ones keep their names.
"""

from .tensor import Tensor

__all__ = ["Tensor"]
