"""A whole table as one kernel for Hopper, with a work-group on each multiprocessor.

A group is several *teams*, each of which does what a group of the launched kernel would, so the
bits are the same. Each row is run by a range of the groups. A group adds one to a counter when it
has done its share of a row, and starts on another once the counter has reached what that row needs.
The last addition wraps it round to zero, ready for the next launch.

One group for each multiprocessor is always resident; should a wait still not end, the kernel traps
and the next call raises.

One more warp in each group brings the coming rows' data into the L2 cache. It goes at the pace of
the memory itself, since a burst would queue up in front of the counter and delay every wait.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..emitter import Code
from ..passes.spread import WARP
from .wrappers import INLINE, OFFSET, SLAB_NAMES, SLAB_SHIFT, SLABS, entry

WORKERS = 512  # threads of a group, besides the warp that prefetches
CHUNK = 2048  # bytes that a group prefetches at a time
_CHUNK_CYCLES = 190  # all groups together then ask for about 90% of the memory's bandwidth
_TEAMS_SCRATCH = 64 << 10  # of all the teams; more would come out of the L1 cache
_MAX_SPINS = 1 << 25  # some ten seconds


class Turn(NamedTuple):
    """Who runs a row, and when."""

    record: int  # its place in the table
    function: int
    first_group: int
    groups: int
    needed: int  # of the counter


class Stream(NamedTuple):
    """Bytes that a row will read, to be fetched while the counter is from `opens` to `closes`."""

    pointer: int  # its place in the table
    offset: int
    nbytes: int
    first_group: int  # which takes the first chunk
    opens: int
    closes: int


def _structure(kind: type[Turn | Stream]) -> str:
    return f"typedef struct {{ int {', '.join(kind._fields)}; }} {kind.__name__};"


def teams_for(code: Code) -> int:
    return max(1, min(WORKERS // code.threads, _TEAMS_SCRATCH // max(code.scratch, 1)))


@dataclass(frozen=True)
class Persistent:
    codes: Sequence[Code]
    words: int  # in the table
    turns: Sequence[Turn]
    streams: Sequence[Stream]

    threads = WORKERS + WARP

    @property
    def appendix(self) -> np.ndarray:
        """What follows the table. It ends in the counter, which has a cache line to itself."""
        fields = [field for record in (*self.turns, *self.streams) for field in record]
        return np.array(fields + [0] * (64 + len(fields) % 2), np.int32).view(np.int64)

    @property
    def _scratch(self) -> int:
        return max(16, *(teams_for(code) * code.scratch for code in self.codes))

    @property
    def local_bytes(self) -> int:
        return self._scratch + 8 * (self.words + SLABS) + self.appendix.nbytes

    def _case(self, number: int, code: Code) -> str:
        teams = teams_for(code)
        return f"""      case {number}: {{
        int team = id / {code.threads};
        if (team < {teams})
          run{number}(team * turn.groups + rank, {teams} * turn.groups, team, id % {code.threads},
               slabs, rows + turn.record, (local uchar *)scratch + team * {code.scratch},
               (global int *)(table + turn.record - 4));
        break;
      }}"""

    def _function(self, number: int, code: Code) -> str:
        macros = {
            "KERNEL": f"{INLINE} run{number}",
            "THREADS": code.threads,
            "TEAMS": teams_for(code),
            "COMMON": f"(scratch - team * {code.scratch})",
        }
        defined = (f"#define {name} {value}" for name, value in macros.items())
        return "\n".join([*defined, code.function, *(f"#undef {name}" for name in macros)])

    @property
    def source(self) -> str:
        newline, length = "\n", self.words + len(self.appendix)
        arrivals = sum(turn.groups for turn in self.turns)
        bases = " ".join(f"slabs[{n}] = (ulong){name};" for n, name in enumerate(SLAB_NAMES))
        return f"""#pragma OPENCL FP_CONTRACT OFF
#define SLABS local const ulong *slabs
#define PASS_SLABS slabs
#define RECORD local
{_structure(Turn)}
{_structure(Stream)}
static inline global uchar *locate(SLABS, long address) {{
  return (global uchar *)(slabs[address >> {SLAB_SHIFT}] + {OFFSET});
}}
static inline int rank_from(int first_group) {{
  int rank = (int)get_group_id(0) - first_group;
  return rank < 0 ? rank + (int)get_num_groups(0) : rank;
}}
static inline void workers_meet(void) {{
  __asm__ volatile("bar.sync 0, {WORKERS};" ::: "memory");
}}
static inline void await_count(global long *counter, int needed, volatile local int *progress) {{
  for (int seen = *progress, spins = 0; seen < needed; spins++) {{
    __asm__ volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    *progress = seen;
    if (spins == {_MAX_SPINS}) __asm__ volatile("trap;");
  }}
}}
static inline void prefetch_all(SLABS, local long *rows, local Stream *streams,
                                volatile local int *progress) {{
  uint last = 0, now;
  for (int number = 0; number < {len(self.streams)}; number++) {{
    Stream stream = streams[number];
    int at = rank_from(stream.first_group) * {CHUNK};
    if (at >= stream.nbytes) continue;
    ulong start = (ulong)(locate(slabs, rows[stream.pointer]) + stream.offset) & -16L;
    while (*progress < stream.opens) {{}}
    for (; at < stream.nbytes && *progress < stream.closes; at += {CHUNK} * get_num_groups(0)) {{
      do __asm__ volatile("mov.u32 %0, %%clock;" : "=r"(now)); while (now - last < {_CHUNK_CYCLES});
      last = now;
      __asm__ volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                       :: "l"(start + at), "r"(min({CHUNK}, (stream.nbytes - at + 15) & -16)));
    }}
  }}
}}
{newline.join(self._function(number, code) for number, code in enumerate(self.codes))}
{entry(self.threads)} {{
  local uint4 scratch[{self._scratch // 16}] __attribute__((aligned(128)));
  local long rows[{length}];
  local ulong slabs[{SLABS}];
  volatile local int progress[1];
  local Turn *turns = (local Turn *)(rows + {self.words});
  global long *counter = table + {length - 16};
  #pragma unroll 16
  for (int at = get_local_id(0); at < {length - 32}; at += {self.threads}) rows[at] = table[at];
  if (get_local_id(0) == 0) {{ {bases} *progress = 0; }}
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) >= {WORKERS}) {{
    if (get_local_id(0) == {WORKERS})
      prefetch_all(slabs, rows, (local Stream *)(turns + {len(self.turns)}), progress);
    return;
  }}
  for (int row = 0; row < {len(self.turns)}; row++) {{
    Turn turn = turns[row];
    int rank = rank_from(turn.first_group), id = get_local_id(0);
    if (rank >= turn.groups) continue;
    // Hide that this never changes, or each function's set-up is hoisted, and held in registers.
    __asm__ volatile("" : "+r"(id));
    if (id == 0) await_count(counter, turn.needed, progress);
    workers_meet();
    switch (turn.function) {{
{newline.join(self._case(number, code) for number, code in enumerate(self.codes))}
    }}
    workers_meet();
    if (id == {WORKERS - WARP})
      __asm__ volatile("red.release.gpu.global.inc.u32 [%0], {arrivals - 1};"
                       :: "l"(counter) : "memory");
  }}
  if (get_local_id(0) == 0) *progress = INT_MAX;
}}
"""
