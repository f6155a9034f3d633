"""A whole table as one kernel for Hopper, with a work-group on each multiprocessor.

Each row is run by a range of the groups. A group adds one to a counter when it has done its share
of a row, and reads another's inputs once the counter has reached what that row needs. The last
addition wraps it round to zero, ready for the next launch. A group's threads have three jobs:

- The *workers* call the rows' functions, in teams.
- The *keeper*, a warp, does all the waiting and counting. So while a group's results are being
  published, its workers are already loading the next row's weights.
- The *fetcher*, another, brings later rows' data into the L2 cache. It goes at the pace of the
  memory itself, since a burst would queue up in front of the counter and delay every wait.

One group for each multiprocessor is always resident; should a wait still not end, the kernel traps
and the next call raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..emitter import Code
from ..passes.spread import WARP, WARPGROUP
from .nvidia import hidden
from .wrappers import INLINE, OFFSET, SLAB_NAMES, SLAB_SHIFT, SLABS, entry

WORKERS = 512
CHUNK = 2048  # bytes that a group prefetches at a time
_KEEPER, _FETCHER = WORKERS, WORKERS + WARP  # their first threads
# Each thread starts with 96, which is all there are. Those who only help give some to the workers.
_WORKER_REGISTERS, _HELPER_REGISTERS = 112, 32
_CHUNK_CYCLES = 190  # all groups together then ask for about 90% of the memory's bandwidth
_TEAMS_SCRATCH = 64 << 10  # of all the teams; more would come out of the L1 cache
# Barriers 1 to 4 are the teams' own, and 15 is that of their prologue.
_ADMITTED, _FINISHED = 0, 14  # at which the workers meet the keeper, before a row and after it
_TAIL_WORDS = 32  # end the appendix. The counter is in their middle, alone in a cache line
_NO_TASK = 1 << 30  # the first task of a team that has none
_MAX_SPINS = 1 << 25  # some ten seconds


class Turn(NamedTuple):
    """Who runs a row, and when."""

    record: int  # its place in the table
    pointers: int  # at the start of that record
    function: int
    first_group: int
    groups: int
    opens: int  # the counter's value from which its function may read its settled parameters
    needed: int  # and that from which it may read them all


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
    """How many take tasks. All of them share a prologue."""
    return max(1, min(WORKERS // code.threads, _TEAMS_SCRATCH // max(code.scratch, 1)))


_PRELUDE = f"""#pragma OPENCL FP_CONTRACT OFF
{_structure(Turn)}
{_structure(Stream)}
static inline int rank_from(int first_group) {{
  int rank = (int)get_group_id(0) - first_group;
  return rank < 0 ? rank + (int)get_num_groups(0) : rank;
}}
// Tells the assembler that a warp agrees on a value, and so cannot diverge on it.
static inline int uniform(int value) {{
  __asm__ volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
  return value;
}}
// The compiler takes this for arithmetic, so it does not read the word again after each barrier.
static inline long word_of(uint record, int number) {{
  long word;
  __asm__("ld.shared.s64 %0, [%1];" : "=l"(word) : "r"(record + 8 * number));
  return word;
}}
static inline void meet_keeper(void) {{
  __asm__ volatile("bar.sync {_ADMITTED}, {WORKERS + WARP};" ::: "memory");
}}
// The keeper's side of that meeting. `progress` is the count that it saw last.
static inline void admit_workers(global long *counter, int needed, volatile local int *progress) {{
  if (get_local_id(0) == {_KEEPER})
    for (int seen = *progress, spins = 0; seen < needed; spins++) {{
      __asm__ volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                       : "=r"(seen) : "l"(counter) : "memory");
      *progress = seen;
      if (spins == {_MAX_SPINS}) __asm__ volatile("trap;");
    }}
  meet_keeper();
}}"""


@dataclass(frozen=True)
class Persistent:
    codes: Sequence[Code]  # from a `TeamEmitter`
    words: int  # in the table
    turns: Sequence[Turn]
    streams: Sequence[Stream]

    threads = WORKERS + WARPGROUP * WARP

    @property
    def appendix(self) -> np.ndarray:
        """What follows the table: the turns, the streams, and then zeros for the counter."""
        fields = [field for record in (*self.turns, *self.streams) for field in record]
        zeros = [0] * (len(fields) % 2 + 2 * _TAIL_WORDS)
        return np.array(fields + zeros, np.int32).view(np.int64)

    @property
    def local_bytes(self) -> int:
        return self._scratch + 8 * (self.words + SLABS) + self.appendix.nbytes

    @property
    def source(self) -> str:
        functions = (self._function(number, code) for number, code in enumerate(self.codes))
        jobs = self._work(), self._keep(), self._fetch()
        return "\n".join([_PRELUDE, *functions, *jobs, self._entry()])

    @property
    def _scratch(self) -> int:
        return max(16, *(code.common + teams_for(code) * code.scratch for code in self.codes))

    def _function(self, number: int, code: Code) -> str:
        macros = {
            "KERNEL": f"{INLINE} run{number}",
            "THREADS": code.threads,
            "TEAMS": WORKERS // code.threads,
        }
        defined = (f"#define {name} {value}" for name, value in macros.items())
        return "\n".join([*defined, code.source, *(f"#undef {name}" for name in macros)])

    def _case(self, number: int, code: Code) -> str:
        """Every worker meets the keeper once: in the function, if that is where it waits."""
        teams = teams_for(code)
        return f"""
      case {number}: {{
        int team = uniform(id / {code.threads});
        int first = team < {teams} ? team * turn.groups + rank : {_NO_TASK};
        {"" if code.awaits else "meet_keeper();"}
        run{number}(first, {teams} * turn.groups, team, id % {code.threads}, record,
             scratch, scratch + {code.common} + team * {code.scratch}, error);
        break;
      }}"""

    def _work(self) -> str:
        cases = "".join(self._case(number, code) for number, code in enumerate(self.codes))
        return f"""
{INLINE} work(global int *errors, local long *rows, local Turn *turns, local uchar *scratch) {{
  for (int row = 0, passed = 0; row < {len(self.turns)}; row++) {{
    Turn turn = turns[row];
    int rank = rank_from(turn.first_group), id = get_local_id(0);
    if (rank >= turn.groups) continue;
    // Hide that this never changes, or each function's set-up is hoisted, and held in registers.
    __asm__ volatile("" : "+r"(id));
    global int *error = errors + get_global_offset(0) + row;
    uint record = (uint)(ulong)(rows + turn.record);
    if (turn.opens > passed) meet_keeper();
    passed = turn.needed;
    switch (turn.function) {{{cases}
    }}
    __asm__ volatile("bar.arrive {_FINISHED}, {WORKERS + WARP};" ::: "memory");
  }}
}}"""

    def _keep(self) -> str:
        arrivals = sum(turn.groups for turn in self.turns)
        return f"""
{INLINE} keep(local Turn *turns, global long *counter, volatile local int *progress) {{
  for (int row = 0, passed = 0; row < {len(self.turns)}; row++) {{
    Turn turn = turns[row];
    if (rank_from(turn.first_group) >= turn.groups) continue;
    if (turn.opens > passed) admit_workers(counter, turn.opens, progress);
    admit_workers(counter, passed = turn.needed, progress);
    __asm__ volatile("bar.sync {_FINISHED}, {WORKERS + WARP};" ::: "memory");
    if (get_local_id(0) == {_KEEPER})
      __asm__ volatile("red.release.gpu.global.inc.u32 [%0], {arrivals - 1};"
                       :: "l"(counter) : "memory");
  }}
  if (get_local_id(0) == {_KEEPER}) *progress = INT_MAX;
}}"""

    def _fetch(self) -> str:
        return f"""
{INLINE} fetch(local long *rows, local Stream *streams, volatile local int *progress) {{
  uint last = 0, now;
  for (int number = 0; number < {len(self.streams)}; number++) {{
    Stream stream = streams[number];
    int at = rank_from(stream.first_group) * {CHUNK};
    if (at >= stream.nbytes) continue;
    ulong start = (rows[stream.pointer] + stream.offset) & -16L;
    while (*progress < stream.opens) {{}}
    for (; at < stream.nbytes && *progress < stream.closes; at += {CHUNK} * get_num_groups(0)) {{
      do __asm__ volatile("mov.u32 %0, %%clock;" : "=r"(now)); while (now - last < {_CHUNK_CYCLES});
      last = now;
      __asm__ volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                       :: "l"(start + at), "r"(min({CHUNK}, (stream.nbytes - at + 15) & -16)));
    }}
  }}
}}"""

    def _entry(self) -> str:
        """Each group copies the table, and turns the addresses in its copy into pointers."""
        length = self.words + len(self.appendix)
        counter = length - _TAIL_WORDS // 2
        bases = " ".join(f"slabs[{n}] = (ulong){name};" for n, name in enumerate(SLAB_NAMES))
        return f"""
{entry(self.threads)} {{
  local uint4 scratch[{self._scratch // 16}] __attribute__((aligned(128)));
  local long rows[{length}];
  local ulong slabs[{SLABS}];
  volatile local int progress[1];
  local Turn *turns = (local Turn *)(rows + {self.words});
  int id = get_local_id(0);
  #pragma unroll 16
  for (int at = id; at < {length - _TAIL_WORDS}; at += {self.threads}) rows[at] = table[at];
  if (id == 0) {{ {bases} *progress = 0; }}
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int row = id; row < {len(self.turns)}; row += {self.threads})
    for (int at = turns[row].record, end = at + turns[row].pointers; at < end; at++) {{
      long address = rows[at];
      rows[at] = slabs[address >> {SLAB_SHIFT}] + {OFFSET};
    }}
  barrier(CLK_LOCAL_MEM_FENCE);
  {hidden(".minnctapersm 1")}
  if (uniform(id) < {_KEEPER}) {{
    {hidden(f"setmaxnreg.inc.sync.aligned.u32 {_WORKER_REGISTERS};")}
    work(errors, rows, turns, (local uchar *)scratch);
    return;
  }}
  {hidden(f"setmaxnreg.dec.sync.aligned.u32 {_HELPER_REGISTERS};")}
  if (uniform(id) < {_FETCHER}) keep(turns, table + {counter}, progress);
  else if (id == {_FETCHER}) fetch(rows, (local Stream *)(turns + {len(self.turns)}), progress);
}}
"""
