"""The memory of a process that keeps compiling new kernels. Linux only.

python benchmarks/many_kernels.py [--kernels N] [--device D]
"""

import argparse
import mmap
import tempfile
import time
from pathlib import Path

import lazygraph as lg


def report(count, cache, began):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    mappings = len(Path("/proc/self/maps").read_text().splitlines())
    files = [path.stat().st_size for path in Path(cache).rglob("*") if path.is_file()]
    print(
        f"{count:>7,} kernels: {resident / 1e6:,.0f} MB resident in {mappings:,} mappings, "
        f"{sum(files) / 1e6:.1f} MB in {len(files):,} cached files, "
        f"{time.process_time() - began:.0f} s of processor time",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kernels", type=int, default=10_000)
    parser.add_argument("--device", default="cpu")
    options, began = parser.parse_args(), time.process_time()
    with tempfile.TemporaryDirectory() as cache, lg.configure(device=options.device, cache=cache):
        x = lg.arange(16, dtype=lg.int32).realize()
        for count in range(1, options.kernels + 1):
            # A divisor is compiled into its kernel, as other constants are not.
            assert ((x + count) // count).tolist() == [n // count + 1 for n in range(16)]
            if count == 1 or count % max(options.kernels // 10, 1) == 0:
                report(count, cache, began)


if __name__ == "__main__":
    main()
