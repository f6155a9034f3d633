"""Give each tile a layout: which thread, register and vector lane holds each of its elements.

Needs: sweeps. Leaves: a layout for each sweep and each kept tile, and the set of tiles that some
sweep reads in another layout than their own. Those go through local memory, unless a warp
only exchanges them between pairs of its threads.

Tiles over the same axes share a layout, and a tile over some of them gets its projection. So
elementwise code and reductions move nothing, and one product's result feeds the next in registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ...ir.integers import Variable, bounds, ceil_power_of_two, stride, substitute
from ...lang.axes import Axis, in_memory_order, volume
from ...lang.instructions import (
    Assign,
    Cell,
    Instruction,
    Load,
    Take,
    Value,
)
from ...lang.target import Target
from .layout_choice import MOST_RUN, Chooser, widest_run
from .placement import Sweep, tile_of
from .products import Method, Product, Stage
from .spread import (
    FRAGMENT,
    WARP,
    WARPGROUP,
    Digit,
    Layout,
    coalesced,
    fragment_columns,
    project,
    thread_bits,
)

_ACCUMULATORS = 160  # that a thread can hold; a kernel with more gets twice the threads


class Layouts:
    def __init__(
        self, sweeps: dict[Instruction, Sweep], taken: dict[Value, list[Take]], target: Target
    ) -> None:
        """`taken` are the tiles that are read at other positions than a sweep's own."""
        self.sweeps, self.taken, self.target = sweeps, taken, target
        products = [root for root in reversed(sweeps) if isinstance(root, Product)]
        tall = [product for product in products if product.method is Method.WARPGROUP]
        # A processor then has no registers left for a second such group.
        self.fills_processor = _accumulators(products) > target.threads * _ACCUMULATORS
        self.threads = _threads(target, tall, self.fills_processor)

        shuffled = {take.along for takes in taken.values() for take in takes}
        chooser = Chooser(sweeps, products, target, self.threads, shuffled)
        moved = {
            tile
            for tile, takes in taken.items()
            if not all(_stays(take, MOST_RUN) for take in takes)
        }
        self.of_sweep = chooser.assign(moved)
        self.of_tile = {
            tile_of(root): project(layout, root.axes)
            for root, layout in self.of_sweep.items()
            if isinstance(root, Value | Assign)
        }
        self.padded = _most_visited(self.of_sweep.values())
        self.shared = self._shared_tiles() if self.threads > 1 else set()

        # Operands that lie as their product wants them, each with its run of columns. See `homes`.
        self.swizzled: dict[Value | Cell, int] = {product.left: 2 for product in tall}
        self.swizzled |= {product.right: chooser.product_run for product in tall}
        self.panelled: dict[Value | Cell, int] = {
            product.right: self.of_sweep[product][product.axes[1]].run
            for product in products
            if self.threads == 1 and isinstance(product.right, Stage)
        }

    def _shared_tiles(self) -> set[Value | Cell]:
        """Those of which some thread reads an element that another one holds."""
        read = ((tile, root) for root, sweep in self.sweeps.items() for tile in sweep.kept)
        shared = {tile for tile, root in read if not self._matches(tile, root)}
        for tile, takes in self.taken.items():
            own = self.of_tile.get(tile)
            if own and not all(self._is_within_reach(take, own) for take in takes):
                shared.add(tile)
        return shared

    def _is_within_reach(self, take: Take, own: Layout) -> bool:
        """Whether each thread holds what it takes, or can get it by one shuffle of its warp."""
        spread = own[take.along]
        if take.twin or _stays(take, spread.run):
            return True
        # All of a warp must take part in a shuffle, and a store leaves out threads that are spare.
        reach = WARP if self.target.shuffles and sum(thread_bits(own)) == self.threads - 1 else 1
        is_binary = spread.coverage == ceil_power_of_two(take.along.extent)
        return bool(take.flipped) and is_binary and spread.holder(take.flipped).thread < reach

    def _matches(self, tile: Value | Cell, root: Instruction) -> bool:
        """Whether each thread of a sweep already holds the elements of the tile that it needs."""
        wanted = self.of_sweep[root]
        if isinstance(root, Product) and tile in (root.left, root.right):
            if root.method is Method.BLOCKED or tile is root.right:
                return False
            wanted = wanted | {root.depth: fragment_columns(root.depth.extent, Digit())}
        for take in self.taken.get(tile, ()) if isinstance(tile, Value) else ():
            if take.twin in wanted:  # then that axis of the sweep goes along the tile
                if take.along in wanted:
                    return False
                wanted = wanted | {take.along: wanted[take.twin]}
        return self.of_tile[tile] == project(wanted, tile.axes)

    def for_copy(self, load: Load) -> Layout:
        """To bring a load into local memory as it lies."""
        if not load.axes:
            return {}
        order = in_memory_order(load.axes, load.address)
        is_contiguous = stride(load.address, order[-1]) == 1
        run = widest_run(self.target, order[-1], load.dtype.itemsize) if is_contiguous else 1
        return coalesced({axis: axis.extent for axis in order}, run, self.threads)

    def admit(self, tile: Value, layout: Layout) -> None:
        """Keep a tile in local memory after all, since a pipeline copies it there."""
        self.of_tile[tile] = layout
        self.shared.add(tile)


def _accumulators(products: list[Product]) -> int:
    """A product that starts from another takes over its registers."""
    totals = set(products) - {product.initial for product in products}
    return sum(volume(product.axes) for product in totals)


def _threads(target: Target, tall: list[Product], fills_processor: bool) -> int:
    """Twice the usual, for more rows than one warpgroup takes or more totals than a group holds."""
    is_crowded = fills_processor
    if tall:
        is_crowded = any(product.axes[0].extent > WARPGROUP * FRAGMENT for product in tall)
    return 2 * target.threads if is_crowded and target.threads > 1 else target.threads


def _most_visited(layouts: Iterable[Layout]) -> dict[Axis, int]:
    """The positions that a tile needs room for on each axis, as a sweep may overshoot its end."""
    most: dict[Axis, int] = defaultdict(int)
    for layout in layouts:
        for axis, spread in layout.items():
            most[axis] = max(most[axis], spread.coverage)
    return most


def _stays(take: Take, run: int) -> bool:
    """Whether each position takes from within its own run of so many."""
    along = take.along
    first = along.start + Variable("run", 0, along.extent).expr * run
    here = first + Variable("lane", 0, run - 1).expr
    least, greatest = bounds(substitute(take.position, {along: here}.get) - first)
    return least >= 0 and greatest < run and take.axes == take.operand.axes
