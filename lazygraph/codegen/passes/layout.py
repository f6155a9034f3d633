"""Give each tile a layout: which thread, register and vector lane holds each of its elements.

Needs: sweeps. Leaves: a layout for each sweep and each kept tile, and the set of tiles that some
sweep reads in another layout than their own. Those go through local memory, which is the only
conversion that there is.

Tiles over the same axes share a layout, and a tile over some of them gets its projection. So
elementwise code and reductions move nothing, and one product's result feeds the next in registers.
"""

from __future__ import annotations

from collections import defaultdict

from ...ir.integers import Variable, bounds, divisor, round_up, stride, substitute
from ...lang.axes import Axes, Axis, in_memory_order
from ...lang.instructions import (
    Assign,
    ByteDot,
    Cell,
    Instruction,
    Load,
    Quads,
    Reduce,
    Store,
    Take,
    Value,
)
from ...lang.target import Target
from .placement import Sweep, volume
from .products import Method, Product, Stage
from .spread import (
    FRAGMENT,
    PANEL,
    WARP,
    WARPGROUP,
    Digit,
    Layout,
    Spread,
    coalesced,
    fragment_columns,
    fragments,
    held,
    power_of_two,
    project,
    vectorised,
    warpgroup_fragments,
)

_ACCUMULATORS = 160  # that a thread can hold; a kernel with more gets twice the threads
_REPLICATED = 64  # elements; a thread holds no more of a tile only to match a wider one
_TRIPS = 8.0  # a guess at each loop's, to weigh the accesses inside it


def _stays(take: Take, run: int) -> bool:
    """Whether each position takes from within its own run of so many."""
    along = take.along
    first = along.start + Variable("run", 0, along.extent).expr * run
    here = first + Variable("lane", 0, run - 1).expr
    least, greatest = bounds(substitute(take.position, {along: here}.get) - first)
    return least >= 0 and greatest < run and take.axes == take.operand.axes


class Layouts:
    def __init__(
        self, sweeps: dict[Instruction, Sweep], taken: dict[Value, list[Take]], target: Target
    ) -> None:
        """`taken` are the tiles that are read at other positions than a sweep's own."""
        self.sweeps, self.target = sweeps, target
        products = [root for root in reversed(sweeps) if isinstance(root, Product)]
        totals = set(products) - {product.initial for product in products}
        crowded = sum(volume(product.axes) for product in totals) > target.threads * _ACCUMULATORS
        self.fills_processor = crowded  # which then has no registers for a second such group
        if tall := [product for product in products if product.method is Method.WARPGROUP]:
            crowded = any(product.axes[0].extent > WARPGROUP * FRAGMENT for product in tall)
        self.threads = target.threads * (2 if crowded and target.threads > 1 else 1)
        self.product_run = self._product_run(products)
        self.swizzled: dict[Value | Cell, int] = {product.left: 2 for product in tall}
        self.swizzled |= {product.right: self.product_run for product in tall}
        moved = {tile for tile, takes in taken.items() if not all(_stays(t, 8) for t in takes)}
        self.of_sweep = self._assign(products, moved)

        self.panelled: dict[Value | Cell, int] = {
            product.right: self.of_sweep[product][product.axes[1]].run
            for product in products
            if self.threads == 1 and isinstance(product.right, Stage)
        }

        self.of_tile: dict[Value | Cell, Layout] = {}
        self.padded: dict[Axis, int] = defaultdict(int)  # the most positions that any sweep visits
        for root, layout in self.of_sweep.items():
            if isinstance(root, Value | Assign):
                tile = root.cell if isinstance(root, Assign) else root
                self.of_tile[tile] = project(layout, root.axes)
            for axis, spread in layout.items():
                self.padded[axis] = max(self.padded[axis], spread.coverage)

        self.shared: set[Value | Cell] = set()
        if self.threads > 1:
            read = ((tile, root) for root, sweep in sweeps.items() for tile in sweep.kept)
            self.shared = {tile for tile, root in read if not self._matches(tile, root)}
            for tile, takes in taken.items():
                own = self.of_tile.get(tile)
                if own and not all(_stays(take, own[take.along].run) for take in takes):
                    self.shared.add(tile)

    def for_copy(self, load: Load) -> Layout:
        """To bring a load into local memory as it lies."""
        if not load.axes:
            return {}
        order = in_memory_order(load.axes, load.address)
        is_contiguous = stride(load.address, order[-1]) == 1
        run = self._run(order[-1], load.dtype.itemsize) if is_contiguous else 1
        return coalesced({axis: axis.extent for axis in order}, run, self.threads)

    def admit(self, tile: Value, layout: Layout) -> None:
        """Keep a tile in local memory after all, since a pipeline copies it there."""
        self.of_tile[tile] = layout
        self.shared.add(tile)

    def _product_run(self, products: list[Product]) -> int:
        """How many neighbouring columns of a warpgroup's product each thread holds.

        The instruction gives two. But if the right operand's columns are rows of local memory, they
        can lie there in any order, and so the product can be stored in whole vectors.
        """
        if not products or self._is_chained(products[0]):
            return 2
        columns, sizes = products[0].axes[1], [2]
        for product in products:
            right, is_tall = product.right, product.method is Method.WARPGROUP
            if not is_tall or right.axes[-1] is columns or self.sweeps[right].kept:
                return 2
        for root, sweep in self.sweeps.items():
            if isinstance(root, Store) and columns in root.axes:
                sizes += [value.dtype.itemsize for value in (root.value, *sweep.loads)]
        return max(2, self._run(columns, max(sizes))) if columns.extent % PANEL == 0 else 2

    def _is_chained(self, product: Product) -> bool:
        return any(
            isinstance(root, Reduce) or (isinstance(root, Product) and root.axes != product.axes)
            for root in self.sweeps
        )

    def _assign(self, products: list[Product], taken: set[Value]) -> dict[Instruction, Layout]:
        """Products choose first, and then the other sweeps, largest first."""
        chosen: dict[Instruction, Layout] = {root: self._for_product(root) for root in products}
        chosen |= {
            root: self.vectorised(root.axes) for root in self.sweeps if isinstance(root, ByteDot)
        }
        settled = list(chosen.values())
        groups: dict[frozenset[Axis], list[Instruction]] = defaultdict(list)
        for root, sweep in reversed(self.sweeps.items()):
            in_registers = (tile for tile in sweep.kept if tile.axes and tile not in taken)
            only_copies = self.threads == 1 or not any(in_registers)
            if isinstance(root, Stage) and only_copies:
                chosen[root] = self._for_stage(root)
            elif self._is_regrouped(root):
                chosen[root] = self._for_accesses([root])
            elif root not in chosen:
                groups[frozenset(sweep.axes)].append(root)
        for axes in sorted(groups, key=lambda axes: (-len(axes), -volume(tuple(axes)))):
            same = [layout for layout in settled if axes == layout.keys()]
            wider = [layout for layout in settled if self.threads > 1 and axes < layout.keys()]
            parts = (project(layout, tuple(axes)) for layout in wider)
            known = same + [part for part in parts if held(part) <= _REPLICATED]
            settled.append(known[0] if known else self._for_accesses(groups[axes]))
            chosen |= dict.fromkeys(groups[axes], settled[-1])
        return chosen

    def _is_regrouped(self, root: Instruction) -> bool:
        """A staged result is stored in whole vectors, if that takes no barrier inside a loop."""
        is_staged = isinstance(root, Store) and isinstance(root.value, Stage)
        return is_staged and self.product_run == 2 and not self.sweeps[root].loops

    def _matches(self, tile: Value | Cell, root: Instruction) -> bool:
        """Whether each thread of a sweep already holds the elements of the tile that it needs."""
        wanted = self.of_sweep[root]
        if isinstance(root, Product) and tile in (root.left, root.right):
            if root.method is Method.BLOCKED or tile is root.right:
                return False
            wanted = wanted | {root.depth: fragment_columns(root.depth.extent, Digit())}
        return self.of_tile[tile] == project(wanted, tile.axes)

    def vectorised(self, order: Axes, itemsize: int = 4) -> Layout:
        return vectorised(order, self.target.vector, self.target.block[1] * 4 // max(itemsize, 4))

    def _for_product(self, product: Product) -> Layout:
        if self.threads == 1:
            return self.vectorised(product.axes, product.dtype.itemsize)
        if product.method is Method.WARPGROUP:
            rows, columns = product.axes
            return warpgroup_fragments(rows, columns, self.threads // WARP, self.product_run)
        if product.method is not Method.MMA:
            run = min(self.target.vector, power_of_two(volume(product.axes) // self.threads))
            return coalesced({axis: axis.extent for axis in product.axes}, run, self.threads, 16)
        # Rows that are reduced or multiplied again are best kept within one warp.
        (rows, columns), warps = product.axes, self.threads // WARP
        return fragments(rows, columns, warps, most_down=warps if self._is_chained(product) else 2)

    def _for_stage(self, stage: Stage) -> Layout:
        if self.threads == 1:
            return self.vectorised(stage.axes, stage.dtype.itemsize)
        whole = FRAGMENT if self.target.mma else 1
        extents = {axis: round_up(axis.extent, whole) for axis in stage.axes}
        run = self._run(stage.axes[-1], stage.dtype.itemsize, whole=not self.target.mma)
        return coalesced(extents, run, self.threads)

    def _for_accesses(self, roots: list[Instruction]) -> Layout:
        """The innermost axis is the one along which memory is most often contiguous."""
        axes = self.sweeps[roots[0]].axes
        if not axes:
            return {}
        for root in roots:
            if isinstance(root, Reduce) and isinstance(root.operand, Quads):
                return self._for_quads(axes, *root.over)
        votes, itemsize = dict.fromkeys(axes, 0.0), 16
        for root in roots:
            accesses: list[Load | Store] = [*self.sweeps[root].loads]
            for access in [*accesses, root] if isinstance(root, Store) else accesses:
                weight = _TRIPS ** len(self.sweeps[root].loops)
                if self.threads == 1:  # one thread can broadcast what a group must load together
                    weight *= volume(access.axes) / volume(axes)
                for axis in access.axes:
                    if axis.extent > 1 and stride(access.address, axis) in (1, -1):
                        votes[axis] += weight * min(axis.extent / self.target.vector, 1)
                        itemsize = min(itemsize, access.dtype.itemsize)
        minor = max(reversed(axes), key=lambda axis: (votes[axis], axis.extent > 1))
        order = (*(axis for axis in axes if axis is not minor), minor)
        if self.threads == 1:
            return self.vectorised(order)
        share = power_of_two(volume(axes) // self.threads + 1) // 2  # so that no thread is idle
        run = min(self._run(minor, itemsize), max(share, 1))
        return coalesced({axis: axis.extent for axis in order}, run, self.threads)

    def _for_quads(self, axes: Axes, quads: Axis) -> Layout:
        """A thread has whole groups, and so multiplies by each one's scale only once."""
        others = coalesced(
            {axis: axis.extent for axis in axes if axis is not quads}, 1, self.threads
        )
        return others | {quads: Spread.covering(quads.extent, self._run(quads, 4))}

    def _run(self, axis: Axis, itemsize: int, whole: bool = True) -> int:
        """The widest load along an axis. If `whole`, it never straddles the end."""
        run = min(self.target.vector * 4 // itemsize, 8)
        while any(divisor(end) % run for end in (axis.start, axis.stop * whole, axis.extent)):
            run //= 2
        return run
