"""Choose the layout of each sweep, for `layout`.

A product's is set by the instruction that computes it. Any other sweep follows one that has its
axes already, so that nothing need move between the two, or else follows its own loads and stores.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...ir.integers import ceil_power_of_two, divisor, floor_power_of_two, round_up, stride
from ...lang.axes import Axes, Axis, is_aligned_run, volume
from ...lang.instructions import (
    ByteDot,
    Instruction,
    Load,
    Quads,
    Reduce,
    Store,
    Value,
)
from ...lang.target import Target
from .placement import Sweep
from .products import Method, Product, Stage
from .spread import (
    FRAGMENT,
    PANEL,
    WARP,
    Layout,
    Spread,
    blocked,
    coalesced,
    fragments,
    held,
    project,
    vectorised,
    warpgroup_fragments,
)

MOST_RUN = 8  # neighbouring elements that a thread of a group holds
_REPLICATED = 64  # elements; a thread holds no more of a tile only to match a wider one
_MOST_SHUFFLED = 64  # elements; a lone thread takes among so many as one vector, with no gather
_TRIPS = 8.0  # a guess at each loop's, to weigh the accesses inside it


def widest_run(target: Target, axis: Axis, itemsize: int, whole: bool = True) -> int:
    """The elements in the widest load along an axis. If `whole`, it never straddles the end."""
    run = min(target.vector * 4 // itemsize, MOST_RUN)
    multiples = [axis.start, axis.extent, axis.stop] if whole else [axis.start, axis.extent]
    while any(divisor(multiple) % run for multiple in multiples):
        run //= 2
    return run


class Chooser:
    def __init__(
        self,
        sweeps: dict[Instruction, Sweep],
        products: list[Product],
        target: Target,
        threads: int,
        shuffled: set[Axis],
    ) -> None:
        """Elements are taken from other positions along the `shuffled` axes."""
        self.sweeps, self.products, self.target, self.threads = sweeps, products, target, threads
        self.shuffled, self.product_run = shuffled, self._product_run(products)

    def assign(self, moved: set[Value]) -> dict[Instruction, Layout]:
        """Products choose first, and then the other sweeps, largest first.

        The `moved` tiles go through local memory anyway, so nothing gains by matching them.
        """
        chosen: dict[Instruction, Layout] = {
            root: self._for_product(root) for root in self.products
        }
        chosen |= {
            root: vectorised(self.target, root.axes)
            for root in self.sweeps
            if isinstance(root, ByteDot)
        }
        settled = list(chosen.values())
        groups: dict[frozenset[Axis], list[Instruction]] = defaultdict(list)
        for root, sweep in reversed(self.sweeps.items()):
            in_registers = (tile for tile in sweep.kept if tile.axes and tile not in moved)
            only_copies = self.threads == 1 or not any(in_registers)
            if isinstance(root, Stage) and only_copies:
                chosen[root] = self._for_stage(root)
            elif self._is_regrouped(root):
                chosen[root] = self._for_accesses([root])
            elif root not in chosen:
                groups[frozenset(sweep.axes)].append(root)
        for axes in sorted(groups, key=lambda axes: (-len(axes), -volume(tuple(axes)))):
            known = self._following(axes, settled)
            settled.append(self._for_accesses(groups[axes]) if known is None else known)
            chosen |= dict.fromkeys(groups[axes], settled[-1])
        return chosen | {stage: self._for_stage(stage) for stage in self._too_short(chosen)}

    def _too_short(self, chosen: dict[Instruction, Layout]) -> Iterator[Stage]:
        """Operands that follow a layout which ends sooner along the depth than their fragments do.

        The rest of a fragment must be zeros, and only a sweep that visits it can write those.
        """
        for product in self.products:
            if product.method in (Method.MMA, Method.WARPGROUP):
                needed = round_up(product.depth.extent, FRAGMENT)
                for stage in (product.left, product.right):
                    if isinstance(stage, Stage) and chosen[stage][product.depth].coverage < needed:
                        yield stage

    def _following(self, axes: frozenset[Axis], settled: list[Layout]) -> Layout | None:
        """A settled layout over these axes, or else the projection of one over more."""
        same = [layout for layout in settled if axes == layout.keys()]
        wider = [layout for layout in settled if self.threads > 1 and axes < layout.keys()]
        parts = (project(layout, tuple(axes)) for layout in wider)
        return next(iter(same + [part for part in parts if held(part) <= _REPLICATED]), None)

    def _is_regrouped(self, root: Instruction) -> bool:
        """A staged result is stored in whole vectors, if that takes no barrier inside a loop."""
        is_staged = isinstance(root, Store) and isinstance(root.value, Stage)
        return is_staged and self.product_run == 2 and not self.sweeps[root].loops

    def _for_product(self, product: Product) -> Layout:
        if self.threads == 1:
            is_blocked = product.method is Method.BLOCKED
            return vectorised(self.target, product.axes, product.dtype.itemsize, is_blocked)
        if product.method is Method.WARPGROUP:
            rows, columns = product.axes
            return warpgroup_fragments(rows, columns, self.threads // WARP, self.product_run)
        if product.method is not Method.MMA:
            run = min(self.target.vector, ceil_power_of_two(volume(product.axes) // self.threads))
            if product.right.axes[-1] is product.depth:
                run = 1  # its columns are then rows of local memory, and neighbours use other banks
            rows, columns = product.axes
            return blocked(rows, columns, run, self.threads, product.left.axes[-1] is rows)
        # Rows that are reduced or multiplied again are best kept within one warp.
        (rows, columns), warps = product.axes, self.threads // WARP
        return fragments(rows, columns, warps, most_down=warps if self._is_chained(product) else 2)

    def _for_stage(self, stage: Stage) -> Layout:
        if self.threads == 1:
            return vectorised(self.target, stage.axes, stage.dtype.itemsize)
        minor, itemsize, has_fragments = stage.axes[-1], stage.dtype.itemsize, self.target.mma
        whole = FRAGMENT if has_fragments else 1
        run = widest_run(self.target, minor, itemsize, whole=not has_fragments)
        if has_fragments and isinstance(load := stage.operand, Load):
            # Such a device copies aligned runs in the background, if they are at least a word.
            while run > max(4 // itemsize, 1) and not is_aligned_run(load.address, minor, run):
                run //= 2
        extents = {axis: round_up(axis.extent, whole) for axis in stage.axes}
        return coalesced(extents, run, self.threads)

    def _for_accesses(self, roots: list[Instruction]) -> Layout:
        """The innermost axis is the one along which memory is most often contiguous."""
        axes = self.sweeps[roots[0]].axes
        if not axes:
            return {}
        for root in roots:
            if isinstance(root, Reduce) and isinstance(root.operand, Quads):
                return self._for_quads(axes, *root.over)
        votes, itemsize = self._votes(roots, axes)
        minor = max(reversed(axes), key=lambda axis: (votes[axis], axis.extent > 1))
        order = (*(axis for axis in axes if axis is not minor), minor)
        if self.threads == 1:
            layout = vectorised(self.target, order)
            if minor in self.shuffled and minor.extent <= _MOST_SHUFFLED:
                layout[minor] = Spread(1, ceil_power_of_two(minor.extent))
            return layout
        share = floor_power_of_two(volume(axes) // self.threads)  # so that no thread is idle
        run = min(widest_run(self.target, minor, itemsize), share)
        return coalesced({axis: axis.extent for axis in order}, run, self.threads)

    def _votes(self, roots: list[Instruction], axes: Axes) -> tuple[dict[Axis, float], int]:
        """How much is accessed contiguously along each axis, and the smallest element that is."""
        votes, itemsize = dict.fromkeys(axes, 0.0), 16
        for root in roots:
            sweep = self.sweeps[root]
            stores = [root] if isinstance(root, Store) else []
            accesses: list[Load | Store] = [*sweep.loads, *stores]
            for access in accesses:
                weight = _TRIPS ** len(sweep.loops)
                if self.threads == 1:  # one thread can broadcast what a group must load together
                    weight *= volume(access.axes) / volume(axes)
                for axis in access.axes:
                    if axis.extent > 1 and stride(access.address, axis) in (1, -1):
                        votes[axis] += weight * min(axis.extent / self.target.vector, 1)
                        itemsize = min(itemsize, access.dtype.itemsize)
        return votes, itemsize

    def _for_quads(self, axes: Axes, quads: Axis) -> Layout:
        """A thread has whole groups, and so multiplies by each one's scale only once."""
        others = coalesced(
            {axis: axis.extent for axis in axes if axis is not quads}, 1, self.threads
        )
        return others | {quads: Spread.covering(quads.extent, widest_run(self.target, quads, 4))}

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
        return (
            max(2, widest_run(self.target, columns, max(sizes)))
            if columns.extent % PANEL == 0
            else 2
        )

    def _is_chained(self, product: Product) -> bool:
        """Whether the kernel has a reduction, or another shape of product, that this may feed."""
        return any(
            isinstance(root, Reduce) or (isinstance(root, Product) and root.axes != product.axes)
            for root in self.sweeps
        )
