"""Checks on Qwen3.5-0.8B's shape that are too large for the tests.

`bits` compares persistent with launched replay; `logits` compares with transformers in float32.
"""

import argparse

import numpy as np

import lazygraph as lg
from lazygraph.llm import bench
from lazygraph.llm.config import Config

STEPS, TOKENS = 10_000, 300


def bits(device):
    model, runs = bench.load(bench.RANDOM_MODEL, device, STEPS + 1), []
    for persistent in (True, False):
        with lg.configure(persistent=persistent):
            model.reset()
            tokens = list(model.generate([1], STEPS, temperature=1.0, seed=0, ignore_eos=True))
            runs.append((tokens, [x.numpy().tobytes() for layer in model.state for x in layer]))
    assert runs[0] == runs[1], "persistent and launched replay differ"
    print(f"{STEPS:,} steps, {len(set(tokens)):,} distinct tokens: the same tokens and state")


def logits(device):
    import torch
    import transformers

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        torch.backends.cudnn.allow_tf32 = False
        config = transformers.AutoConfig.for_model(**bench.QWEN35_SHAPE)
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        own = peer.model.state_dict()
        for name, weight in bench.random_weights(Config(bench.QWEN35_SHAPE)):
            own.pop(name).copy_(torch.as_tensor(weight.astype(np.float32)))
        assert not own, own.keys()
        tokens = np.random.default_rng(0).integers(config.vocab_size, size=TOKENS).tolist()
        wanted = peer(torch.tensor([tokens])).logits[0].cpu().numpy()
        rounded = peer.bfloat16()(torch.tensor([tokens])).logits[0].float().cpu().numpy()

    def report(name, got):
        print(f"{name}: {np.linalg.norm(got - wanted) / np.linalg.norm(wanted):.1e}")

    report("transformers in bfloat16", rounded)
    for exact in (False, True):
        model = bench.load(bench.RANDOM_MODEL, device, 512, exact)
        for chunk in (TOKENS, 1):
            report(f"exact={exact}, chunks of {chunk}", model.logits(tokens, chunk))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["bits", "logits"])
    parser.add_argument("--device", default="opencl")
    options = parser.parse_args()
    {"bits": bits, "logits": logits}[options.check](options.device)


if __name__ == "__main__":
    main()
