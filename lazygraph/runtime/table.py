"""The format of a table: the 64-bit words that tell a device which kernels to run, and on what.

Each row is a `Launch` and an argument record. `linking` writes it. The CPU's pool and the OpenCL
wrappers read it as it is.
"""

from __future__ import annotations

from typing import NamedTuple

from ..codegen.launch import HEADER, Launch
from .status import Later

TASKS, WAITS, _WORDS = map(Launch._fields.index, ("tasks", "waits", "words"))


Failures = list[int] | Later[list[int]]  # the rows that met an index out of range


class Row(NamedTuple):
    start: int  # its first word
    tasks: int


def rows(table: list[int]) -> list[Row]:
    found, at = [], 0
    while at < len(table):
        found.append(Row(at, table[at + TASKS]))
        at += HEADER + table[at + _WORDS]
    return found
