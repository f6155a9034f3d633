"""Give each tile a layout: which thread, register and vector lane holds each of its elements.

Needs: sweeps. Leaves: a layout for each sweep and each kept tile, and the set of tiles that some
sweep reads in another layout than their own. Those go through local memory, which is the only
conversion that there is.

Tiles over the same axes share a layout, and a tile over some of them gets its projection. So
elementwise code and reductions move nothing, and one product's result feeds the next in registers.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from ..ir.integers import Int, ceil_div, divisor, round_up, stride
from ..lang.program import Assign, Axes, Axis, Cell, Instruction, Load, Reduce, Store, Value
from ..lang.target import Target
from .placement import Sweep, volume
from .products import Method, Product, Stage

WARP = 32
FRAGMENT = 16  # a matrix instruction's rows and depth, and the columns of two of them


@dataclass(frozen=True)
class Digit:
    """Some bits of a thread's number."""

    size: int = 1
    stride: int = 1

    @staticmethod
    def of(size: int, stride: int) -> Digit:
        return Digit(size, stride if size > 1 else 1)

    def read(self, thread: Int) -> Int:
        return thread // self.stride % self.size


@dataclass(frozen=True)
class Spread:
    """Position `lane + run * (near + near.size * (repeat + repeats * far))` along one axis.

    A thread holds `repeats` runs of consecutive positions. `near` and `far` tell threads apart.
    """

    repeats: int
    run: int = 1
    near: Digit = Digit()
    far: Digit = Digit()

    @staticmethod
    def covering(extent: int, run: int = 1, near: Digit = Digit(), far: Digit = Digit()) -> Spread:
        return Spread(ceil_div(extent, run * near.size * far.size), run, near, far)

    @property
    def coverage(self) -> int:
        return self.run * self.near.size * self.repeats * self.far.size

    def offset(self, thread: Int, repeat: Int) -> Int:
        runs = (
            self.near.read(thread)
            + (self.far.read(thread) * self.repeats + repeat) * self.near.size
        )
        return runs * self.run


Layout = dict[Axis, Spread]  # the innermost axis is last, and only it has runs


def project(layout: Layout, axes: Axes) -> Layout:
    return {axis: spread for axis, spread in layout.items() if axis in axes}


def fragment_columns(extent: int, warps: Digit = Digit()) -> Spread:
    return Spread.covering(round_up(extent, FRAGMENT * warps.size), 2, Digit(4, 1), warps)


def _power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


class Layouts:
    def __init__(self, sweeps: dict[Instruction, Sweep], taken: set[Value], target: Target) -> None:
        """`taken` are the tiles that are read at other positions than a sweep's own."""
        self.sweeps, self.target = sweeps, target
        self.products = [root for root in reversed(sweeps) if isinstance(root, Product)]
        held = sum(volume(product.axes) for product in self.products)
        crowded = target.threads > 1 and held > 1.25 * target.threads * target.tiles.accumulators
        self.threads = target.threads * (2 if crowded else 1)

        self._by_axes: dict[frozenset[Axis], Layout] = {}
        for product in self.products:
            self._by_axes.setdefault(frozenset(product.axes), self._for_product(product))
        groups: dict[frozenset[Axis], list[Instruction]] = defaultdict(list)
        self.of_sweep: dict[Instruction, Layout] = {}
        for root, sweep in reversed(sweeps.items()):
            if isinstance(root, Stage) and (
                self.threads == 1 or not any(t.axes for t in sweep.kept)
            ):
                self.of_sweep[root] = self._for_stage(root)
            else:
                groups[frozenset(sweep.axes)].append(root)
        for axes in sorted(groups, key=lambda axes: (-len(axes), -volume(tuple(axes)))):
            layout = self._by_axes[axes] = self._for_group(groups[axes])
            self.of_sweep |= dict.fromkeys(groups[axes], layout)
        self.of_sweep |= {product: self._for_product(product) for product in self.products}

        self.of_tile: dict[Value | Cell, Layout] = {}
        self.padded: dict[Axis, int] = defaultdict(int)
        for root, layout in self.of_sweep.items():
            if isinstance(root, Value | Assign):
                self.of_tile[root.cell if isinstance(root, Assign) else root] = project(
                    layout, root.axes
                )
            for axis, spread in layout.items():
                self.padded[axis] = max(self.padded[axis], spread.coverage)
        read = ((tile, root) for root, sweep in sweeps.items() for tile in sweep.kept)
        moved = {tile for tile, root in read if self.threads > 1 and not self._matches(tile, root)}
        self.shared = moved | taken if self.threads > 1 else moved

    def _matches(self, tile: Value | Cell, root: Instruction) -> bool:
        """Whether each thread of a sweep already holds the elements of the tile that it needs."""
        wanted = self.of_sweep[root]
        if isinstance(root, Product) and tile in (root.left, root.right):
            if root.method is not Method.MMA or tile is root.right:
                return False
            wanted = wanted | {root.depth: fragment_columns(root.depth.extent)}
        return self.of_tile[tile] == project(wanted, tile.axes)

    def _for_product(self, product: Product) -> Layout:
        rows, columns = product.axes
        if self.threads == 1:
            return self._vectorised(product.axes)
        if product.method is not Method.MMA:
            run = min(
                self.target.vector, _power_of_two(max(volume(product.axes) // self.threads, 1))
            )
            return self._coalesced({rows: rows.extent, columns: columns.extent}, run, 16)
        # Rows that are reduced or multiplied again are best kept within one warp.
        chained = any(
            isinstance(r, Reduce) or (isinstance(r, Product) and r.axes != product.axes)
            for r in self.sweeps
        )
        warps = self.threads // WARP
        down = min(warps if chained else 2, _power_of_two(ceil_div(rows.extent, FRAGMENT)))
        across = min(warps // down, _power_of_two(ceil_div(columns.extent, FRAGMENT)))
        height = round_up(rows.extent, FRAGMENT * down)
        return {
            rows: Spread.covering(height, 1, Digit(8, 4), Digit.of(down, WARP)),
            columns: fragment_columns(columns.extent, Digit.of(across, WARP * down)),
        }

    def _for_stage(self, stage: Stage) -> Layout:
        if self.threads == 1:
            return self._vectorised(stage.axes)
        whole = FRAGMENT if self.target.mma else 1
        extents = {axis: round_up(axis.extent, whole) for axis in stage.axes}
        return self._coalesced(extents, self._run(stage.axes[-1], stage.dtype.itemsize), WARP)

    def _for_group(self, roots: list[Instruction]) -> Layout:
        axes = self.sweeps[roots[0]].axes
        for others, layout in self._by_axes.items():
            if others == set(axes) or (self.threads > 1 and others > set(axes)):
                return project(layout, axes)
        if not axes:
            return {}
        # The innermost axis is the one along which memory is most often contiguous.
        votes = {axis: 1e-9 * (axis.extent > 1) * (at + 1) for at, axis in enumerate(axes)}
        itemsize = 16
        for root in roots:
            accesses: list[Load | Store] = [*self.sweeps[root].loads]
            for access in [*accesses, root] if isinstance(root, Store) else accesses:
                weight = 8.0 ** len(self.sweeps[root].loops)
                if self.threads == 1:  # one thread can broadcast what a group must load together
                    weight *= volume(access.axes) / volume(axes)
                for axis in access.axes:
                    if axis.extent > 1 and stride(access.address, axis) in (1, -1):
                        votes[axis] += weight * min(axis.extent / self.target.vector, 1)
                        moved = access if isinstance(access, Load) else access.value
                        itemsize = min(itemsize, moved.dtype.itemsize)
        minor = max(axes, key=votes.__getitem__)
        order = (*(axis for axis in axes if axis is not minor), minor)
        if self.threads == 1:
            return self._vectorised(order)
        run = min(
            self._run(minor, itemsize), _power_of_two(volume(axes) // self.threads + 1) // 2 or 1
        )
        return self._coalesced({axis: axis.extent for axis in order}, run, WARP)

    def _vectorised(self, order: Axes) -> Layout:
        """Runs of several registers, which hide latency without any unrolling."""
        minor, vector = order[-1], self.target.vector
        run = min(vector * self.target.block[1], _power_of_two(minor.extent))
        while (
            run > vector and round_up(minor.extent, run) > round_up(minor.extent, vector) * 9 // 8
        ):
            run //= 2
        return {axis: Spread.covering(axis.extent, run if axis is minor else 1) for axis in order}

    def _run(self, axis: Axis, itemsize: int) -> int:
        """The widest load that never straddles the end of the axis."""
        run = min(self.target.vector * 4 // itemsize, 8)
        while any(divisor(end) % run for end in (axis.start, axis.stop, axis.extent)):
            run //= 2
        return run

    def _coalesced(self, extents: dict[Axis, int], run: int, widest: int) -> Layout:
        """Neighbouring threads take neighbouring runs, then other rows, then the row's rest."""
        minor = next(reversed(extents))
        near, used = {}, 1
        for axis, extent in reversed(extents.items()):
            wanted = min(widest, ceil_div(extent, run)) if axis is minor else extent
            near[axis] = Digit.of(min(_power_of_two(wanted), self.threads // used), used)
            used *= near[axis].size
        layout = {axis: Spread.covering(extents[axis], 1, near[axis]) for axis in extents}
        layout[minor] = Spread.covering(extents[minor], run, near[minor])
        far = Digit.of(min(self.threads // used, _power_of_two(layout[minor].repeats)), used)
        layout[minor] = replace(
            layout[minor], far=far, repeats=ceil_div(layout[minor].repeats, far.size)
        )
        return layout
