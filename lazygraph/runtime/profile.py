"""Time, bandwidth and arithmetic rate, kernel by kernel."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

_MAX_RUNS = 200_000  # that a trace keeps; the totals count them all


class Run(NamedTuple):
    """One run of one kernel."""

    name: str
    device: str
    began: float
    seconds: float
    nbytes: int
    flops: int


@dataclass
class KernelTime:
    """The totals of every run of one kernel."""

    name: str
    calls: int = 0
    seconds: float = 0.0
    nbytes: int = 0
    flops: int = 0

    @property
    def gb_per_second(self) -> float:
        return self.nbytes / max(self.seconds, 1e-12) / 1e9

    @property
    def gflops(self) -> float:
        return self.flops / max(self.seconds, 1e-12) / 1e9


@dataclass
class Profile:
    _totals: dict[Any, KernelTime] = field(default_factory=dict)
    _runs: deque[Run] = field(default_factory=lambda: deque(maxlen=_MAX_RUNS), repr=False)

    def record(self, kernel: Any, run: Run) -> None:
        self._runs.append(run)
        total = self._totals.setdefault(kernel, KernelTime(run.name))
        total.calls += 1
        total.seconds += run.seconds
        total.nbytes += run.nbytes
        total.flops += run.flops

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the last runs in the Trace Event format, which Perfetto opens: a track a device."""
        import json

        devices = dict.fromkeys(run.device for run in self._runs)
        tracks = {device: {"pid": 1, "tid": number} for number, device in enumerate(devices, 2)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "lazygraph"}},
            *({"ph": "M", "name": "thread_name", "args": {"name": d}} | tracks[d] for d in tracks),
        ]
        for run in self._runs:
            # Perfetto drops slices that overlap, so each ends 2 ns early, whatever the rounding.
            began = int((run.began - self._runs[0].began) * 1e9)
            times = {"ts": began / 1e3, "dur": max(int(run.seconds * 1e9) - 2, 0) / 1e3}
            work = {"bytes": run.nbytes, "flops": run.flops}
            events.append({"ph": "X", "name": run.name, "args": work} | times | tracks[run.device])
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    @property
    def kernels(self) -> list[KernelTime]:
        """Slowest first."""
        return sorted(self._totals.values(), key=lambda total: -total.seconds)

    @property
    def seconds(self) -> float:
        return sum(total.seconds for total in self._totals.values())

    def __rich__(self) -> Any:
        from rich.table import Column, Table

        figures = ("calls", "ms", "share", "µs each", "GB/s", "Gflop/s")
        table = Table("kernel", *(Column(title, justify="right") for title in figures), box=None)
        for total in self.kernels:
            share, each = 100 * total.seconds / self.seconds, total.seconds / total.calls * 1e6
            rounded = (f"{n:.1f}" for n in (share, each, total.gb_per_second, total.gflops))
            table.add_row(total.name, str(total.calls), f"{total.seconds * 1e3:.3f}", *rounded)
        return table

    def __str__(self) -> str:
        from rich.console import Console

        console = Console(width=100, color_system=None)
        with console.capture() as text:
            console.print(self)
        return text.get().rstrip()


active: list[Profile] = []


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each kernel that runs in the block, inside replays too. Print the result afterwards."""
    active.append(result := Profile())
    try:
        yield result
    finally:
        active[:] = [other for other in active if other is not result]
