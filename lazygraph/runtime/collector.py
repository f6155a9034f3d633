"""Python's collector of cycles, which scans every live object again and again as more are made."""

from __future__ import annotations

import gc


class Uncollected:
    """Holds the collector back during work that makes many objects, and next to no cycles."""

    __slots__ = ("_was_enabled",)

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        if self._was_enabled:
            gc.disable()

    def __exit__(self, *error: object) -> None:
        if self._was_enabled:
            gc.enable()
