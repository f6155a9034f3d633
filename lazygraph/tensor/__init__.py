"""Tensors: views of storage, the functions on them, and their evaluation."""

from .tensor import Tensor

__all__ = ["Tensor"]
