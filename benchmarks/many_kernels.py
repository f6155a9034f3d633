"""The memory of a process that keeps compiling new kernels. Linux only.

python benchmarks/many_kernels.py [--kernels N] [--device D]
"""

import argparse
import mmap
import tempfile
import time
from pathlib import Path

from measuring import heading, row

import lazygraph as lg


def report(count, cache):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    mappings = len(Path("/proc/self/maps").read_text().splitlines())
    files = [path.stat().st_size for path in Path(cache).rglob("*") if path.is_file()]
    figures = count, resident / 1e6, mappings, len(files), sum(files) / 1e6, time.process_time()
    row(*(f"{figure:,.0f}" for figure in figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kernels", type=int, default=10_000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    heading("Kernels so far", "Resident MB", "Mappings", "Cached files", "Their MB", "Processor s")
    with tempfile.TemporaryDirectory() as cache, lg.configure(device=options.device, cache=cache):
        x = lg.arange(16, dtype=lg.int32).realize()
        for count in range(1, options.kernels + 1):
            # A divisor is compiled into its kernel, as other constants are not.
            assert ((x + count) // count).tolist() == [n // count + 1 for n in range(16)]
            if count == 1 or count % max(options.kernels // 10, 1) == 0:
                report(count, cache)


if __name__ == "__main__":
    main()
