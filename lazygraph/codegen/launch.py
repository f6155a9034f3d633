"""The words that lie before a kernel's argument record, in a row of a device's table."""

from __future__ import annotations

from typing import NamedTuple


class Launch(NamedTuple):
    entry: int  # see `Kernel`
    tasks: int
    waits: int  # 1 if all earlier rows must be done before this one starts
    words: int  # in the record


HEADER = len(Launch._fields)
