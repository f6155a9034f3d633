"""Seconds from starting Python to the first token of a GGUF file, and peak memory. Linux only.

With no file, it takes Qwen3.5-0.8B's shape in three formats. A file that has no tokenizer is given
one as large as its vocabulary, and a chat template, since a real file pays for those too.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf_writer
from against_llama_cpp import QWEN35, file_of
from measuring import heading, row

import lazygraph as lg

PROMPT = "Name three rivers."
TARGETS = ("12", "3")  # seconds, with an empty cache and a warm one
ALLOWANCE = 400e6  # bytes, beside the file and the state
COMMAND = ["-m", "lazygraph", "generate", PROMPT, "--device=cpu", "--max-tokens=1", "--model"]
LOAD = "import sys; from lazygraph import llm; model = llm.load(sys.argv[1], 'cpu')"
FIRST = f"{LOAD}; print(next(model.generate(model.tokenizer.encode({PROMPT!r}))), flush=True)"
PEAK = f"""{LOAD}
list(model.generate(list(range(1000)), 32, ignore_eos=True))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024, model.state_bytes)
"""


def until_output(*arguments):
    """The seconds that Python, with these arguments, takes to write its first byte."""
    began, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen([sys.executable, *arguments], stdout=pipe, stderr=pipe) as process:
        process.stdout.read(1)
        taken, errors = time.perf_counter() - began, process.communicate()[1]
    if process.returncode:
        sys.exit(errors.decode())
    return taken


def first_token(path, repeats):
    """With an empty cache, and then with a warm one through the command and through `llm.load`."""

    def cached(*arguments):
        times = sorted(until_output(*arguments, path) for _ in range(repeats))
        return f"{statistics.median(times):.1f} ({times[0]:.1f} to {times[-1]:.1f})"

    return f"{until_output(*COMMAND, path):.1f}", cached(*COMMAND), cached("-c", FIRST)


def memory(path):
    """Bytes: of the file, of the state, at the peak, and beyond the first two."""
    peak, state = map(int, subprocess.check_output([sys.executable, "-c", PEAK, path]).split())
    size = path.stat().st_size
    return size, state, peak, peak - size - state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--folder", help="keep the model files here, for later runs")
    parser.add_argument("--repeats", type=int, default=5)
    options, used = parser.parse_args(), {}
    compileall.compile_dir(Path(lg.__file__).parent, quiet=1)  # as installing it does

    heading("First token, in s", "Command, empty cache", "Command, cached", "`llm.load`, cached")
    row("target", *TARGETS, TARGETS[1])
    with tempfile.TemporaryDirectory() as temporary:
        formats, folder = ("Q8_0", "Q4_K_M", "BF16"), options.folder or temporary
        for file in options.files or [file_of(folder, QWEN35, format) for format in formats]:
            path = gguf_writer.with_tokenizer(file, Path(temporary, "whole.gguf"))
            os.sync()  # or the copy would be written out while the clock runs
            os.environ["LAZYGRAPH_CACHE"] = tempfile.mkdtemp(dir=temporary)
            row(file.stem, *first_token(path, options.repeats))
            used[file.stem] = memory(path)

    heading("Memory, in MB", "File", "State", "Peak", "Beyond the file and state")
    for name, counts in used.items():
        row(name, *(f"{count / 1e6:,.0f}" for count in counts))
    if max(counts[-1] for counts in used.values()) > ALLOWANCE:
        sys.exit(f"a peak is over {ALLOWANCE / 1e6:.0f} MB beyond the file and state")


if __name__ == "__main__":
    main()
