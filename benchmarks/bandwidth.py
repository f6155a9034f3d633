"""How fast the CPU's threads can read memory: loops that do nothing else, on huge pages.

Each thread reads one stream. Two, four or eight streams a thread were no faster, and mostly slower.
"""

from functools import partial
from typing import NamedTuple

from measuring import heading, in_turns, row, seconds

import lazygraph as lg
from lazygraph import lang

NBYTES = 1 << 30  # far more than any cache holds
LINE, PIECE = 64, 1 << 20  # each task reads a piece, and each thread neighbouring ones
HINTS = {"first cache": 3, "second cache": 2, "no cache": 0}  # as LLVM numbers them
PREFETCH = "call void @llvm.prefetch.p0(ptr %ahead, i32 0, i32 {hint}, i32 1)"
LOOP = """
define void @body(i64 %task, ptr %out, ptr %data) "min-legal-vector-width"="512" {{
entry:
  %piece = getelementptr [{piece} x i8], ptr %data, i64 %task
  br label %loop
loop:
  %at = phi i64 [0, %entry], [%next, %loop]
  %sum = phi <16 x i32> [zeroinitializer, %entry], [%total, %loop]
  %line = getelementptr i8, ptr %piece, i64 %at
  %ahead = getelementptr i8, ptr %line, i64 {distance}
  {prefetch}
  %words = load <16 x i32>, ptr %line
  %total = xor <16 x i32> %sum, %words
  %next = add i64 %at, {line}
  %more = icmp ult i64 %next, {piece}
  br i1 %more, label %loop, label %done
done:
  %result = getelementptr <16 x i32>, ptr %out, i64 %task
  store <16 x i32> %total, ptr %result
  ret void
}}
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
"""


class Style(NamedTuple):
    """Of prefetching."""

    distance: int = 0  # in bytes
    hint: str = ""  # with none, it is left to the processor

    def source(self):
        prefetch = PREFETCH.format(hint=HINTS[self.hint]) if self.hint else ""
        return LOOP.format(piece=PIECE, line=LINE, distance=self.distance, prefetch=prefetch)


STYLES = [Style(), *(Style(distance, hint) for distance in (2048, 8192, 32768) for hint in HINTS)]


@lg.kernel
def read(out, data, source):
    lang.native(out, data, reads=[data], writes=[out], tasks=data.shape[0], llvm=source)


def readers():
    """For each style, a function that reads `NBYTES`."""
    data = lg.ones((NBYTES // PIECE, PIECE), lg.uint8, "cpu").contiguous().realize()
    out = lg.empty((len(data), LINE), lg.uint8, "cpu").realize()
    return {style: lg.jit(partial(read, out, data, style.source())) for style in STYLES}


def fastest(functions, count):
    """Those of the readers that take least time just now."""
    times = in_turns(functions, 7, seconds)
    return [functions[style] for style in sorted(times, key=times.get)[:count]]


if __name__ == "__main__":
    heading("Bytes ahead", "Prefetched to", "GB/s")
    for style, time in in_turns(readers(), 15, seconds).items():
        row(*style, f"{NBYTES / time / 1e9:.1f}")
