"""An assertion on what fuses."""

from __future__ import annotations

from ..tensor import Tensor
from ..tensor.core.plan import plan


def assert_kernel_count(expected: int, *tensors: Tensor) -> None:
    """Raise unless evaluating the tensors together would take this many kernels. Runs nothing."""
    if not tensors:
        raise TypeError("assert_kernel_count: expected a count and then at least one tensor")
    kernels = plan(*tensors).kernels
    if len(kernels) != expected:
        listing = "".join(f"\n  {at}: {kernel}" for at, kernel in enumerate(kernels))
        raise AssertionError(f"expected {expected} kernels, but there are {len(kernels)}{listing}")
