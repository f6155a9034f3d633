"""Prefill and decode of Qwen3.5-0.8B's shape, with random weights in three formats.

python benchmarks/gpu_models.py [--device D] [bf16] [q8_0] [q4_k_m]
"""

import argparse
import re
import statistics
from functools import cache, partial

import numpy as np
from measuring import heading, rounded, row

import lazygraph as lg
from lazygraph.ir.quantization import FORMATS
from lazygraph.llm import bench, loading
from lazygraph.llm.config import Config
from lazygraph.llm.files.stored import Stored
from lazygraph.llm.model import Model

PROMPT, DECODED, REPEATS = 3072, 128, 5
# The scale and the minimum that give random codes a spread of about 0.02 around zero.
FACTORS = {"q8_0": [2.7e-4], "q6_k": [1.5e-5], "q4_k": [6e-5, 4.5e-4]}
# The tensors that llama.cpp's Q4_K_M keeps in q6_k, for this shape.
FINER = re.compile(
    r"embed_tokens|layers\.(11|23)\..*v_proj"
    r"|layers\.([0-2]|5|8|11|14|17|2[0-3])\..*(down_proj|in_proj_qkv)"
)


@cache
def random_blocks(name):
    format = FORMATS[name]
    blocks = np.random.default_rng(0).integers(0, 256, (65521, format.nbytes), np.uint8)
    for factor, value in zip((format.scale, format.minimum), FACTORS[name]):
        blocks[:, factor.start : factor.start + 2] = np.float16([value]).view(np.uint8)
    return blocks


def stored(name, array, mix):
    if mix == "bf16" or array.ndim != 2:
        return array
    format = FORMATS[mix if mix in FORMATS else "q6_k" if FINER.match(name) else "q4_k"]
    shape = (len(array), array.shape[1] // format.block * format.nbytes)
    return Stored(array.shape, lambda: np.resize(random_blocks(format.name), shape), format.name)


def load(mix, device, **changes):
    config = Config(bench.QWEN35_SHAPE | changes)
    weights = ((name, stored(name, array, mix)) for name, array in bench.random_weights(config))
    decoder = loading.assemble(config, weights, lg.get_device(device), exact=False)
    return Model(decoder, None, set(), 4096, exact=False)


def rates(model, length, **sampling):
    """Tokens a second for a prompt of this length, and for those after it."""
    prompt = np.random.default_rng(0).integers(model.vocabulary, size=length).tolist()
    run = partial(bench.time_generation, model, prompt, DECODED, None, **sampling)
    times = [run() for _ in range(REPEATS + 1)]
    prefill, decode = map(statistics.median, zip(*times[1:]))
    return length / prefill, DECODED / decode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="opencl")
    parser.add_argument("formats", nargs="*", default=["bf16", "q8_0", "q4_k_m"])
    options = parser.parse_args()
    print(lg.get_device(options.device).description)
    later = f"Prefill of {PROMPT:,}", f"Decode of the next {DECODED}"
    heading("Weights", f"Decode of {DECODED}, from empty", "The same, sampled", *later)
    for mix in options.formats:
        model = load(mix, options.device)
        (_, decode), (prefill, late) = rates(model, 1), rates(model, PROMPT)
        _, sampled = rates(model, 1, temperature=0.8, top_k=40, top_p=0.9, seed=0)
        row(mix.upper(), *map(rounded, (decode, sampled, prefill, late)))


if __name__ == "__main__":
    main()
