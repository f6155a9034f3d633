"""Tools to check that lazy evaluation and replay change no value. See docs/testing.md."""

from .counting import assert_kernel_count
from .orders import check_orders, scrambled
from .program import Program, programs, random_program

__all__ = [
    "Program",
    "assert_kernel_count",
    "check_orders",
    "programs",
    "random_program",
    "scrambled",
]
