"""Random programs. Each is a script that runs the same statements on lazygraph and on NumPy."""

from __future__ import annotations

import math
import random
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from ..settings import settings
from .writer import GENE_BYTES, Options, Writer

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_MODES = 4096
_SCRIPT = """\
import numpy as np
import lazygraph as lg
from lazygraph.testing import scrambled
from lazygraph.testing.prelude import *

def lazy():
{lazy}

def eager():
{eager}

with lg.configure(device={device!r}), scrambled({how}):
    compare(lazy(), eager())
"""


@dataclass(frozen=True, repr=False)
class Program:
    """A script, in `source`, that runs the same statements on lazygraph and on NumPy."""

    source: str

    def __repr__(self) -> str:
        return f'Program("""\n{self.source}""")'

    def check(self) -> None:
        """Run the script. It raises AssertionError if any value that it reads is not NumPy's."""
        exec(compile(self.source, "<program>", "exec"), {})


def _program(options: Options, mode: int, genes: Sequence[bytes]) -> Program:
    """`mode` says how to run it. At 0, where shrinking leads, a missing edge shows most surely."""
    lines = Writer(options).write(genes, ends_together=mode % 4 < 3)
    lazy, eager = (textwrap.indent("\n".join(filter(None, x)), "    ") for x in zip(*lines))
    how = [repr([0, mode, mode, None][mode // 4 % 4])]
    how += ["poison=True"] * (mode // 16 % 2 == 1)
    how += ["planner=False"] * (mode // 32 % 4 == 3)
    how += ["replay=False"] * (mode // 128 % 8 == 7)
    device = options.devices[0]
    return Program(_SCRIPT.format(lazy=lazy, eager=eager, device=device, how=", ".join(how)))


def _options(devices: str | Sequence[str] | None, size: int, fusion: int) -> Options:
    devices = settings.device if devices is None else devices
    names = (devices,) if isinstance(devices, str) else tuple(devices)
    if not names:
        raise ValueError("programs: expected at least one device")
    if size < 16 or math.isqrt(size) ** 2 != size or size % 16:
        raise ValueError(f"programs: size must be the square of a multiple of 4, got {size}")
    return Options(names, math.isqrt(size), fusion)


def programs(
    devices: str | Sequence[str] | None = None, size: int = 16, fusion: int = 2
) -> SearchStrategy[Program]:
    """A Hypothesis strategy for programs on square tensors of `size` elements.

    They start on the first of the devices, and move data to the others. `fusion` is about the most
    operations that one kernel may get: a higher one tests more of fusion, and compiles much more.
    """
    from hypothesis import strategies as st

    options = _options(devices, size, fusion)
    gene = st.binary(min_size=GENE_BYTES, max_size=GENE_BYTES)
    # Hypothesis favours lists of about five, and a list of such lists is a program's length.
    genes = st.lists(st.lists(gene, max_size=8), max_size=8).map(lambda x: list(chain(*x)))
    return st.tuples(st.integers(0, _MODES - 1), genes).map(lambda drawn: _program(options, *drawn))


def random_program(
    seed: int, devices: str | Sequence[str] | None = None, size: int = 16, fusion: int = 2
) -> Program:
    """The program of this seed, from the same family as `programs`. Needs no Hypothesis."""
    generator = random.Random(seed)
    genes = [generator.randbytes(GENE_BYTES) for _ in range(generator.randint(4, 24))]
    return _program(_options(devices, size, fusion), generator.randrange(_MODES), genes)
