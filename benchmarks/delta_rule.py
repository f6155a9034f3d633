"""The gated delta rule on the CPU, beside transformers' PyTorch form, in float32 and in one run."""

import numpy as np
import torch
from measuring import heading, in_turns, milliseconds, row
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import lazygraph as lg
from lazygraph.nn.functional import gated_delta_rule
from lazygraph.runtime.quotas import default_threads

TOKENS, HEADS, DIM = 3072, 16, 128


def main():
    torch.set_num_threads(default_threads())
    random = np.random.default_rng(0)
    arrays = [random.standard_normal((1, TOKENS, HEADS, DIM), np.float32) for _ in range(3)]
    arrays += [random.random((1, TOKENS, HEADS), np.float32) * scale for scale in (-0.1, 1)]
    mine, peers = [lg.asarray(a, device="cpu") for a in arrays], list(map(torch.from_numpy, arrays))
    compiled = lg.jit(gated_delta_rule)

    def ours():
        return compiled(*mine, normalize=True)

    @torch.no_grad()
    def theirs():
        return torch_chunk_gated_delta_rule(*peers, use_qk_l2norm_in_kernel=True)[0]

    np.testing.assert_allclose(ours().numpy(), theirs().numpy(), atol=1e-5)
    times = in_turns({"lazygraph": ours, "transformers": theirs}, rounds=5)
    heading("Case, in ms", *times, "Ratio")
    ratio = times["transformers"] / times["lazygraph"]
    row(f"{TOKENS:,} tokens", *map(milliseconds, times.values()), f"{ratio:.1f}")


if __name__ == "__main__":
    main()
