"""Every figure for the CPU beside its peers or its target, as tables in Markdown.

Each part is a script of this folder. It runs in a process of its own, so that no library's threads
or settings disturb the next. Needs the `llm` and `bench` extras, and about 15 GB of disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import seconds


class Part(NamedTuple):
    title: str
    reads_models: bool = False  # from GGUF files, which the first such part makes


PARTS = {
    "against_llama_cpp": Part("Language models", reads_models=True),
    "loading": Part("The first token", reads_models=True),
    "tensor_cases": Part("Ordinary tensor code"),
    "models": Part("Networks and training"),
    "overheads": Part("Overheads"),
}


def stolen_seconds():
    """For which a virtual machine's host has run something else, summed over the cores."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}")
    parser.add_argument("--folder", help="keep the model files here, for later runs")
    options, failed = parser.parse_args(), []
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")

    def run(name, folder):
        script = Path(__file__).with_name(f"{name}.py")
        arguments = ["--folder", folder] if PARTS[name].reads_models else []
        if subprocess.call([sys.executable, script, *arguments]):
            failed.append(name)

    with tempfile.TemporaryDirectory() as temporary:
        for name in options.parts:
            print(f"\n### {PARTS[name].title}", flush=True)
            before, taken = stolen_seconds(), seconds(run, name, options.folder or temporary)
            stolen = (stolen_seconds() - before) / taken / os.cpu_count()
            print(f"\nThat took {taken:.0f} s. The host withheld {stolen:.0%} of the cores' time.")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
