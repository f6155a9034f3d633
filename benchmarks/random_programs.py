"""Run seeded random programs against NumPy, and print each one that disagrees.

python benchmarks/random_programs.py --device cpu --count 20000
python benchmarks/random_programs.py --device opencl --device cpu --count 200 --size 1048576
"""

import argparse
import sys
import time
import traceback

import lazygraph as lg
from lazygraph.testing import random_program


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", action="append", help="give it twice to test transfers too")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--size", type=int, default=16, help="elements in a tensor: 16, 64, ...")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--fusion", type=int, default=2, help="operations in a kernel, roughly")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    options = parser.parse_args()

    began, done, failed = time.perf_counter(), 0, []
    for seed in range(options.seed, options.seed + options.count):
        if time.perf_counter() - began > options.seconds or len(failed) == 5:
            break
        program = random_program(seed, options.device, options.size, options.fusion)
        try:
            program.check()
        except Exception:
            failed.append(seed)
            print(f"# seed {seed}\n{program.source}\n{traceback.format_exc(-4)}", flush=True)
        done += 1
    devices = " and ".join(lg.get_device(name).description for name in options.device or [None])
    print(
        f"{done - len(failed)} of {done} programs agree with NumPy, from seed {options.seed}, "
        f"on {devices}, with {options.size} elements, in {time.perf_counter() - began:.0f} s"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
