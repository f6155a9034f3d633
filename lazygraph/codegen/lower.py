"""The driver: from a tile program to one back end's source."""

from __future__ import annotations

from collections.abc import Collection

from ..lang.program import Program
from ..lang.target import Target
from .emitter import Code, Emitter
from .passes.hoisting import hoist
from .passes.layout import Layouts
from .passes.placement import place, taken_from
from .passes.products import choose_products
from .sweeps.group import GroupLowering
from .sweeps.hoisted import HoistedLowering
from .sweeps.lone import LoneLowering
from .sweeps.sweeper import Sweeper


def lower(
    program: Program, target: Target, emitter: Emitter, settled: Collection[int] = ()
) -> Code:
    """`settled` are the parameters that may be read before earlier kernels have finished."""
    program = choose_products(program, target)
    sweeps = place(program)
    layouts = Layouts(sweeps, taken_from(program), target)
    sweeper = Sweeper(program, layouts, emitter)
    if layouts.threads == 1:
        LoneLowering(program, sweeper).run()
    elif settled and (hoisted := hoist(program, layouts, settled)):
        HoistedLowering(program, sweeper, hoisted).run()
    else:
        GroupLowering(program, sweeper).run()
    return emitter.finish(program.name, layouts.threads)
