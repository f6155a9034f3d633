"""Allocate the arrays that hold a kernel's tiles.

Local memory is scarce, so a later tile takes over the array of one that is finished with. It takes
it whole, and so the barriers between the two are those of any one array.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...errors import DeviceError
from ...ir.dtypes import DType
from ...ir.integers import round_up
from ...lang.instructions import Cell, Value
from ..emitter import ALIGNMENT, Array, Emitter, Space, stored_type
from ..passes.layout import Layouts
from .homes import Home, arrange

_MOST_WASTE = 4  # a tile takes over no array that is more than this many times its size
_MAX_PRIVATE_BYTES = 2 << 20  # of a group: PoCL puts them on a stack, and crashes if they overflow


class TileMemory:
    def __init__(self, layouts: Layouts, emitter: Emitter) -> None:
        self._layouts, self._emitter = layouts, emitter
        self._sizes: dict[Array, int] = {}  # in bytes, of every tile's local array
        self._spare: list[Array] = []
        self._private_bytes = 0

    def allocate(self, tile: Value | Cell, copies: int = 1, private: bool = False) -> Home:
        is_shared = tile in self._layouts.shared and not private
        home = arrange(tile, self._layouts.of_tile[tile], self._layouts, is_shared)
        count = home.size * copies
        if not is_shared:
            return replace(home, array=self.array(Space.PRIVATE, tile.dtype, count))
        nbytes = count * tile.dtype.itemsize
        array = self._take(self._spare, nbytes) or self.array(Space.LOCAL, tile.dtype, count)
        self._sizes.setdefault(array, nbytes)
        return replace(home, array=array)

    def release(self, home: Home) -> None:
        if home.array.space is Space.LOCAL:
            self._spare.append(home.array)

    def array(self, space: Space, dtype: DType, count: int) -> Array:
        """A new one, which is never reused."""
        if space is Space.PRIVATE and self._layouts.threads > 1:
            self._private_bytes += count * dtype.itemsize * self._layouts.threads
            if self._private_bytes > _MAX_PRIVATE_BYTES:
                raise DeviceError(
                    f"a kernel keeps more than {_MAX_PRIVATE_BYTES:,} bytes of tiles in one task; "
                    "use smaller tiles"
                )
        return self._emitter.allocate(space, stored_type(dtype), count)

    def lacking(self, wanted: Iterable[int]) -> int:
        """The bytes of local memory that would be new, if arrays of these sizes were asked for."""
        spare = list(self._spare)
        return sum(round_up(size, ALIGNMENT) for size in wanted if not self._take(spare, size))

    def _take(self, spare: list[Array], nbytes: int) -> Array | None:
        """Remove the smallest that is large enough, unless most of it would go to waste."""
        fitting = (array for array in spare if nbytes <= self._sizes[array] <= _MOST_WASTE * nbytes)
        array = min(fitting, key=self._sizes.__getitem__, default=None)
        spare[:] = [other for other in spare if other is not array]
        return array
