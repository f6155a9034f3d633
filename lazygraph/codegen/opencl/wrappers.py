"""Launchable OpenCL kernels, around the functions that the emitter writes.

Both kinds take the slabs, a table with a row for each function to run, and an error word for each
word of the table. A row is a function's number, its count of tasks, whether it waits for all the
rows before it, the length of its argument record, and that record.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.integers import round_up
from ...lang.program import Native
from ..emitter import Code

ENTRY = "launch"
SLABS = 12
SLAB_SHIFT = 48  # an address is a slab's number above an offset of this many bits

_SLABS = [f"slab{number}" for number in range(SLABS)]
_SLAB_PARAMETERS = ", ".join(f"global uchar *{name}" for name in _SLABS)
_OFFSET = f"(address & {(1 << SLAB_SHIFT) - 1}L)"
_INLINE = "static inline __attribute__((always_inline)) void"
SMALL_SCRATCH = 12 << 10
_MAX_SPINS = 1 << 25  # some ten seconds


def _entry(threads: int) -> str:
    return f"""kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))
void {ENTRY}({_SLAB_PARAMETERS}, global long *table, global int *errors)"""


def launched(function: str, threads: int, scratch: int) -> str:
    """One row, which the launch's global offset points to."""
    choice = "".join(f"slab == {n} ? {name} : " for n, name in enumerate(_SLABS))
    return f"""#pragma OPENCL FP_CONTRACT OFF
#define THREADS {threads}
#define SLABS {_SLAB_PARAMETERS}
#define PASS_SLABS {", ".join(_SLABS)}
#define RECORD global
#define KERNEL {_INLINE} run
static inline global uchar *locate(SLABS, long address) {{
  int slab = address >> {SLAB_SHIFT};
  return ({choice}slab0) + {_OFFSET};
}}
{function}
{_entry(threads)} {{
  local uint4 scratch[{max(scratch // 16, 1)}] __attribute__((aligned(1024)));
  int at = get_global_offset(0);
  run(get_group_id(0), get_num_groups(0), 0, get_local_id(0), PASS_SLABS, table + at,
      (local uchar *)scratch, errors + at);
}}
"""


def handwritten(program: Native) -> Code:
    """It takes a whole group to be its own, so it offers no function to a persistent kernel."""
    passed = ["task"]
    for word, (parameter,) in enumerate(program.arguments, len(program.parameters)):
        pointer = f"(global void *)(locate(PASS_SLABS, record[{parameter}]) + record[{word}])"
        passed.append(f"record[{word}]" if parameter is None else pointer)
    passed += ["(local void *)scratch"] * bool(program.scratch)
    count = len(program.parameters) + len(program.arguments)
    function = f"""#line 1 "{program.name}"
{program.source}
#line 1 "the call of body"
KERNEL(int first, int step, int team, int thread, SLABS, RECORD const long *record,
       local uchar *scratch, global int *error) {{
  for (long task = first; task < record[{count}]; task += step) {{
    body({", ".join(passed)});
    {"barrier(CLK_LOCAL_MEM_FENCE);" * bool(program.scratch)}
  }}
}}"""
    source = launched(function, program.threads, round_up(program.scratch, 16))
    return Code(source, program.threads, program.scratch)


@dataclass(frozen=True)
class Persistent:
    """A whole table as one NVIDIA kernel, with a work-group on each multiprocessor.

    A group is several *teams*, each of which does what a group of the launched kernel would, so the
    bits are the same. Rows that wait meet at a barrier of the whole grid. After the table is that
    barrier's counter, which must start at zero. One group for each multiprocessor is always
    resident; should a barrier still not be met, the kernel traps and the next call raises.
    """

    codes: Sequence[Code]
    teams: int
    words: int  # in the table
    local_bytes: int

    @property
    def _small(self) -> int:
        """Bytes of scratch that every team has."""
        return max(
            (code.scratch for code in self.codes if code.scratch <= SMALL_SCRATCH), default=0
        )

    @property
    def _large(self) -> int:
        return max((code.scratch for code in self.codes if code.scratch > SMALL_SCRATCH), default=0)

    @property
    def length(self) -> int:
        """Words in all. The counter has a cache line to itself."""
        return self.words + 16

    @property
    def large_teams(self) -> int:
        """How many teams have room for the functions that need much scratch; it takes one."""
        room = self.local_bytes - 8 * (self.words + SLABS) - self.teams * self._small - 1024
        return max(0, min(self.teams, room // max(self._large, 1)))

    def _case(self, number: int, code: Code) -> str:
        large = code.scratch > SMALL_SCRATCH
        teams = self.large_teams if large else self.teams
        start, size = (self.teams * self._small, self._large) if large else (0, self._small)
        return f"""      case {number}: {{
        int first = turn(team, {teams}, begun);
        if (first < tasks)
          run{number}(first, {teams} * get_num_groups(0), team, thread, slabs, rows + at,
               (local uchar *)scratch + {start} + team * {size}, errors + at);
        break;
      }}"""

    @property
    def source(self) -> str:
        threads, newline = self.codes[0].threads, "\n"
        functions = (
            f"#define KERNEL {_INLINE} run{number}\n{code.function}\n#undef KERNEL"
            for number, code in enumerate(self.codes)
        )
        bases = " ".join(f"slabs[{n}] = (ulong){name};" for n, name in enumerate(_SLABS))
        scratch = self.teams * self._small + self.large_teams * self._large
        return f"""#pragma OPENCL FP_CONTRACT OFF
#define THREADS {threads}
#define SLABS local const ulong *slabs
#define PASS_SLABS slabs
#define RECORD local
static inline global uchar *locate(SLABS, long address) {{
  return (global uchar *)(slabs[address >> {SLAB_SHIFT}] + {_OFFSET});
}}
// A team's first task. Rows of one phase start where the last left off, and so spread out.
static inline int turn(int team, int teams, uint begun) {{
  uint all = teams * get_num_groups(0), own = team * get_num_groups(0) + get_group_id(0);
  return team < teams ? (own + all - begun % all) % all : INT_MAX;
}}
static inline void meet(global long *counter, uint everyone) {{
  __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(counter) : "memory");
  for (uint seen = 0, spins = 0; seen < everyone; spins++) {{
    __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (spins == {_MAX_SPINS}) __asm__ volatile("trap;");
  }}
}}
{newline.join(functions)}
{_entry(threads * self.teams)} {{
  local uint4 scratch[{max(scratch // 16, 1)}] __attribute__((aligned(128)));
  local long rows[{self.words}];
  local ulong slabs[{SLABS}];
  for (int at = get_local_id(0); at < {self.words}; at += get_local_size(0))
    rows[at] = table[at];
  if (get_local_id(0) == 0) {{ {bases} }}
  barrier(CLK_LOCAL_MEM_FENCE);
  uint phase = 0, begun = 0;
  for (int at = 4; at <= {self.words}; at += (int)rows[at - 1] + 4) {{
    int function = rows[at - 4], tasks = rows[at - 3], id = get_local_id(0);
    // Hide that this never changes, or each function's set-up is hoisted, and held in registers.
    __asm__ volatile("" : "+r"(id));
    int team = id / THREADS, thread = id % THREADS;
    if (rows[at - 2]) {{
      barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
      if (id == 0) meet(table + {self.length - 1}, ++phase * get_num_groups(0));
      barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
      begun = 0;
    }}
    switch (function) {{
{newline.join(self._case(number, code) for number, code in enumerate(self.codes))}
    }}
    __asm__ volatile("bar.sync %0, %1;" :: "r"(team + 1), "n"(THREADS) : "memory");
    begun += tasks;
  }}
}}
"""
