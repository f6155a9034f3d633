"""The driver: from a tile program to one back end's source."""

from __future__ import annotations

from ..lang.program import Program
from ..lang.target import Target
from .emitter import Code, Emitter
from .passes.layout import Layouts
from .passes.placement import place, taken_from
from .passes.products import choose_products
from .sweeps.group import GroupLowering
from .sweeps.lone import LoneLowering
from .sweeps.sweeper import Sweeper


def lower(program: Program, target: Target, emitter: Emitter) -> Code:
    program = choose_products(program, target)
    sweeps = place(program)
    layouts = Layouts(sweeps, taken_from(program), target)
    lowering = LoneLowering if layouts.threads == 1 else GroupLowering
    lowering(program, Sweeper(program, layouts, emitter)).run()
    return emitter.finish(program.name, layouts.threads)
