"""Launchable OpenCL kernels, around the functions that the emitter writes.

A kernel takes the slabs, a table with a row for each function to run, and the error words. A row is
a `Launch` and an argument record.
"""

from __future__ import annotations

from ...ir.integers import round_up
from ...lang.program import Native
from ..emitter import Code

ENTRY = "launch"
SLABS = 12
SLAB_SHIFT = 48  # an address is a slab's number above an offset of this many bits

SLAB_NAMES = [f"slab{number}" for number in range(SLABS)]
_SLAB_PARAMETERS = ", ".join(f"global uchar *{name}" for name in SLAB_NAMES)
OFFSET = f"(address & {(1 << SLAB_SHIFT) - 1}L)"
INLINE = "static inline __attribute__((always_inline)) void"


def entry(threads: int) -> str:
    return f"""kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))
void {ENTRY}({_SLAB_PARAMETERS}, global long *table, global int *errors)"""


def launched(function: str, threads: int, scratch: int) -> str:
    """One row. The launch's global offsets point to its record and to its error word."""
    choice = "".join(f"slab == {n} ? {name} : " for n, name in enumerate(SLAB_NAMES))
    return f"""#pragma OPENCL FP_CONTRACT OFF
#define SLABS {_SLAB_PARAMETERS}
#define PASS_SLABS {", ".join(SLAB_NAMES)}
#define KERNEL {INLINE} run
static inline global uchar *locate(SLABS, long address) {{
  int slab = address >> {SLAB_SHIFT};
  return ({choice}slab0) + {OFFSET};
}}
{function}
{entry(threads)} {{
  local uint4 scratch[{max(scratch // 16, 1)}] __attribute__((aligned(1024)));
  int at = get_global_offset(0);
  run(get_group_id(0), get_num_groups(0), get_local_id(0), PASS_SLABS, table + at,
      (local uchar *)scratch, errors + get_global_offset(1));
}}
"""


def handwritten(program: Native) -> Code:
    """It takes a whole group to be its own, so it cannot be part of a persistent kernel."""
    passed = ["task"]
    for word, (parameter,) in enumerate(program.arguments, len(program.parameters)):
        pointer = f"(global void *)(locate(PASS_SLABS, record[{parameter}]) + record[{word}])"
        passed.append(f"record[{word}]" if parameter is None else pointer)
    passed += ["(local void *)scratch"] * bool(program.scratch)
    count = len(program.parameters) + len(program.arguments)
    function = f"""#line 1 "{program.name}"
{program.source}
#line 1 "the call of body"
KERNEL(int first, int step, int thread, SLABS, global const long *record,
       local uchar *scratch, global int *error) {{
  for (long task = first; task < record[{count}]; task += step) {{
    body({", ".join(passed)});
    {"barrier(CLK_LOCAL_MEM_FENCE);" * bool(program.scratch)}
  }}
}}"""
    source = launched(function, program.threads, round_up(program.scratch, 16))
    return Code(source, program.threads, program.scratch)
