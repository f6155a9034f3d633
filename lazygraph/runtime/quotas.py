"""The cores and the memory that this process may use, which a container or a job may limit."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ..settings import settings

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_threads() -> int:
    """One for each core."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([count or 1, *(math.ceil(quota / period) for quota, period in limits)])


def threads() -> int:
    """How many the CPU computes with."""
    return settings.threads or default_threads()


def memory() -> int:
    limits = _limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(nbytes for (nbytes,) in limits)])


def _limits(controller: str, unified: list[str], legacy: list[str]) -> Iterator[list[int]]:
    """The numbers in these files of cgroups 2 or 1, for our group and for each that it is in."""
    lines = os.fsdecode(MEMBERSHIP.read_bytes()).splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (GROUPS / controller, legacy) if controllers else (GROUPS, unified)
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError):  # a container sees its own group as the root
                words = [w for name in names for w in (root / folder / name).read_text().split()]
                if words and words[0].isdecimal():  # no limit is "max", or -1
                    yield list(map(int, words))
