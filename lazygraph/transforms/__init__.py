"""Transforms of functions. Each runs its function once, lazily, and then works on the graph."""

from .checkpoint import checkpoint
from .grad import grad, value_and_grad
from .vmap import vmap

__all__ = ["checkpoint", "grad", "value_and_grad", "vmap"]
