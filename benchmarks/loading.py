"""Peak memory, and seconds from a process's start to its first token, for GGUF files.

With no file, it writes Qwen3.5-0.8B's shape in BF16. A file that has no tokenizer is given one as
large as its vocabulary, since a real file pays for that too. Each runs twice, to warm the caches.
"""

import argparse
import itertools
import json
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import gguf_writer
from rich.console import Console
from rich.table import Table

from lazygraph.llm import bench
from lazygraph.llm.config import Config

ALLOWANCE = 400e6  # bytes, beside the file and the state
USER = """
import json, sys, time
from lazygraph import llm

model = llm.load(sys.argv[1], "cpu")
loaded = time.time()
list(model.generate(model.tokenizer.encode("Name three rivers."), 1, ignore_eos=True))
first = time.time()
list(model.generate(list(range(1000)), 32, ignore_eos=True))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([loaded, first, int(peak.split()[1]) * 1024, model.state_bytes]))
"""


def with_tokenizer(source, target):
    if "tokenizer.ggml.tokens" in (reader := gguf.GGUFReader(source)).fields:
        return source
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    size = next(int(t.shape[1]) for t in reader.tensors if t.name == "token_embd.weight")
    words = (word for n in range(1, 9) for word in itertools.product("Ġetaoin", repeat=n))
    singles = sorted(set(string.ascii_letters + string.punctuation) - set("etaoin"))
    tokens = singles + list(map("".join, itertools.islice(words, size - len(singles))))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens)
    writer.add_token_merges([f"{token[:-1]} {token[-1]}" for token in tokens if len(token) > 1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def measure(path):
    began = time.time()
    done = subprocess.run([sys.executable, "-c", USER, path], check=True, stdout=subprocess.PIPE)
    loaded, first, peak, state = json.loads(done.stdout)
    size = path.stat().st_size
    megabytes = [f"{count / 1e6:.0f}" for count in (size, state, peak, peak - size - state)]
    row = [*megabytes, f"{loaded - began:.2f}", f"{first - began:.2f}"]
    return row, peak <= size + state + ALLOWANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    files, fits = parser.parse_args().files, True
    table = Table("", "file MB", "state MB", "peak MB", "beyond both", "loaded s", "first token s")
    with tempfile.TemporaryDirectory() as folder:
        if not files:
            files, config = [Path(folder, "bf16.gguf")], Config(bench.QWEN35_SHAPE)
            gguf_writer.write(files[0], config, bench.random_weights(config))
        for file in files:
            path = with_tokenizer(file, Path(folder, "whole.gguf"))
            for run in ("first", "again"):
                row, is_within = measure(path)
                table.add_row(f"{file.name}, {run}", *row)
                fits &= is_within
    Console().print(table)
    return not fits


if __name__ == "__main__":
    sys.exit(main())
