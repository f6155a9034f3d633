"""Time, bandwidth and arithmetic rate, kernel by kernel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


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

    def record(self, kernel: Any, name: str, seconds: float, nbytes: int, flops: int) -> None:
        total = self._totals.setdefault(kernel, KernelTime(name))
        total.calls += 1
        total.seconds += seconds
        total.nbytes += nbytes
        total.flops += flops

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
        for k in self.kernels:
            numbers = (k.seconds * 1e3, 100 * k.seconds / self.seconds, k.seconds / k.calls * 1e6)
            rates = (k.gb_per_second, k.gflops)
            table.add_row(
                k.name,
                str(k.calls),
                f"{numbers[0]:.3f}",
                *(f"{n:.1f}" for n in numbers[1:] + rates),
            )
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
