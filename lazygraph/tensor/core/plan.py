"""A schedule that users can look at before it runs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ...errors import StaleError, TraceError
from ...ir.region import Region
from ...ir.uop import Op
from ...schedule.dependencies import as_digraph
from ...schedule.steps import Step
from ..tensor import Tensor
from .evaluate import Evaluation, gather, lock
from .host import report_faults
from .storage import Storage, tracing

if TYPE_CHECKING:
    import networkx as nx

    from ...explain.account import Account

_FILE_COLUMNS = 120  # of a table that goes elsewhere than to a terminal


@dataclass(frozen=True)
class Access:
    """A buffer, by its number in the plan, and the bytes of it that a kernel may touch."""

    buffer: int
    region: Region
    _plan: Plan

    def __repr__(self) -> str:
        return f"buffer {self.buffer}[{self.region.start}:{self.region.stop}]"

    def overlaps(self, other: Tensor | Access) -> bool:
        if isinstance(other, Access):
            return other.buffer == self.buffer and other.region.overlaps(self.region)
        if self._plan._buffer_of(other._storage.use()) != self.buffer:
            return False
        is_packed = other._packing is not None
        return is_packed or Region.of(other._view, other.dtype.itemsize).overlaps(self.region)


class PlannedKernel:
    def __init__(self, plan: Plan, step: Step) -> None:
        self._step, self.name = step, step.name
        self.device = plan._evaluation.schedule.slots[step.pointers[0][0]].device
        self.reads: list[Access] = []
        self.writes: list[Access] = []
        for slot, region, writes in step.accesses:
            (self.writes if writes else self.reads).append(Access(slot, region, plan))

    def __repr__(self) -> str:
        return f"<{self.name} reads {self.reads} writes {self.writes}>"

    @property
    def program(self) -> str:
        """The kernel in the tile language's IR. A copy between devices has none."""
        return self._step.program.text if self._step.program else ""

    @cached_property
    def source(self) -> str:
        """LLVM IR or OpenCL C."""
        return self.device.lower(self._step.program).source if self._step.program else ""


class Plan:
    def __init__(self, tensors: tuple[Tensor, ...]) -> None:
        self._storages = [tensor._storage.use() for tensor in tensors]
        self._states = [storage.state for storage in self._storages]
        self._evaluation = Evaluation(self._states)
        self._ops = [node.op for node in self._evaluation.nodes]
        self._has_run = False
        schedule = self._evaluation.schedule
        self._buffers = {
            self._evaluation.nodes[node]: slot for node, slot in schedule.slot_of.items()
        }
        self.peak_bytes: int = schedule.peak_bytes

    def __repr__(self) -> str:
        return f"<plan of {len(self.kernels)} kernels that allocates {self.peak_bytes:,} bytes>"

    @cached_property
    def kernels(self) -> list[PlannedKernel]:
        """In the order that they run by default."""
        return [PlannedKernel(self, step) for step in self._evaluation.schedule.steps]

    @cached_property
    def graph(self) -> nx.DiGraph[int]:
        """Over indices into `kernels`. Each edge has a set of `kinds`: RAW, WAR, WAW or AFTER."""
        return as_digraph(self._evaluation.schedule.edges)

    def explain(self, file: IO[str] | None = None) -> None:
        """Print the kernels: what each fuses, from which lines, what it touches and waits for."""
        from rich.console import Console

        from ...explain.table import tables

        console = Console(file=file)
        if not (console.is_terminal or console.is_jupyter):
            console.width = max(console.width, _FILE_COLUMNS)
        console.print(tables(self._account()))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, which needs no network, of the graph, the memory plan and the source."""
        Path(path).expanduser().write_text(self._page(), encoding="utf-8")

    def _repr_html_(self) -> str | None:
        from ...explain import page

        return page.inline(self._page()) if len(self.kernels) <= page.MAX_KERNELS else None

    def _account(self) -> Account:
        from ...explain.account import give_account

        origins = [node.origin for node in self._evaluation.nodes]
        return give_account(self._evaluation.schedule, origins)

    def _page(self) -> str:
        from ...explain.page import MAX_KERNELS, Listing, page

        if len(self.kernels) > MAX_KERNELS:
            raise ValueError(
                f"save_html: a page holds up to {MAX_KERNELS:,} kernels and this plan has "
                f"{len(self.kernels):,}; use explain, or plan a part of the program"
            )
        distinct = {(k._step.program, k.device): k for k in self.kernels}  # to lower each once
        twins = (distinct[k._step.program, k.device] for k in self.kernels)
        listings = [Listing(twin.program, twin.source) for twin in twins]
        return page(self._account(), as_digraph(self._evaluation.schedule.edges), listings)

    def _buffer_of(self, storage: Storage) -> int | None:
        state = storage.state
        while state not in self._buffers and state.op is Op.AFTER:
            state = state.src[0]
        return self._buffers.get(state)

    def run(self, order: Iterable[int] | None = None) -> None:
        """Run once, in the default order or in any other topological order of `graph`."""
        _refuse_while_tracing("run")
        order = None if order is None else self._checked(list(order))
        with lock:
            if self._is_stale():
                raise StaleError(
                    "run: the plan has run already, or its tensors have been used since; plan again"
                )
            executable = self._evaluation.compile(order)
            self._evaluation.run(executable)
            self._has_run = True
            report_faults(self._states)

    def _checked(self, order: list[int]) -> list[int]:
        schedule = self._evaluation.schedule
        if sorted(order) != list(range(count := len(schedule.steps))):
            raise ValueError(f"run: the order must list each of the {count} kernels once")
        when = {kernel: at for at, kernel in enumerate(order)}
        for second, awaited in enumerate(schedule.edges):
            for first in awaited:
                if when[first] > when[second]:
                    raise ValueError(f"run: kernel {first} must come before kernel {second}")
        return order

    def _is_stale(self) -> bool:
        """Whether a node has been evaluated, a tensor written, or a state given a new reader."""
        planned = self._evaluation
        if self._has_run or [node.op for node in planned.nodes] != self._ops:
            return True
        if [storage.state for storage in self._storages] != self._states:
            return True
        return not set(gather(self._states, planned.outputs)[0]) <= set(planned.nodes)


def _refuse_while_tracing(name: str) -> None:
    if tracing.trace is not None:
        raise TraceError(f"{name}: under jit the whole function is one plan; plan it without jit")
    if tracing.recording is not None:
        raise TraceError(f"{name}: grad and vmap need the whole graph; plan what they return")


def plan(*tensors: Tensor) -> Plan:
    """Schedule what evaluating these tensors would run, without running it."""
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise TypeError("plan: expected tensors")
    _refuse_while_tracing("plan")
    with lock:
        return Plan(tensors)
