"""Divide a machine's cores and GPUs among the ranks that run on it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..runtime.quotas import default_threads
from ..settings import settings

# Open MPI 4 passes on its options as variables. These are the ones that say where ranks go.
_CHOICES = ("binding_policy", "mapping_policy", "cpu_set", "cpu_list", "cpus_per", "rankfile")


def take_share(neighbours: Any) -> None:
    """`neighbours` is the communicator of this machine's ranks."""
    settings.local_rank = neighbours.rank
    if not hasattr(os, "sched_getaffinity"):
        settings.threads = settings.threads or max(default_threads() // neighbours.size, 1)
        return
    if _is_confined():
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    cores = os.sched_getaffinity(0)
    rivals = [at for at, theirs in enumerate(neighbours.allgather(cores)) if theirs == cores]
    settings.threads = settings.threads or max(default_threads() // len(rivals), 1)
    if settings.threads * len(rivals) <= len(cores):
        ordered = sorted(cores, key=_position)
        os.sched_setaffinity(0, _share(ordered, rivals.index(neighbours.rank), len(rivals)))


def _share(cores: list[int], number: int, count: int) -> list[int]:
    return cores[number * len(cores) // count : (number + 1) * len(cores) // count]


def _is_confined() -> bool:
    """By default Open MPI binds each of two ranks to one core, however many there are."""
    options = [name for name in os.environ if name.startswith("OMPI_MCA_")]
    is_chosen = settings.threads == 1 or any(part in name for name in options for part in _CHOICES)
    has_one_core = len(set(map(_position, os.sched_getaffinity(0)))) == 1
    return "OMPI_COMM_WORLD_RANK" in os.environ and has_one_core and not is_chosen


def _position(core: int) -> tuple[int, ...]:
    """Sorts the cores of a socket together, and the hardware threads of a core."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        return tuple(int((folder / x).read_text()) for x in ("physical_package_id", "core_id"))
    except (OSError, ValueError):
        return 0, core
