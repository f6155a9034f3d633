"""Record what transformers gives for the models of `tiny_models`. Needs PyTorch."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
import tiny_models

recorded = {}
for name in tiny_models.CONFIGS:
    with tempfile.TemporaryDirectory() as folder:
        tiny_models.write(Path(folder), name)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        with torch.no_grad():
            recorded[name] = model(torch.tensor([tiny_models.TOKENS])).logits[0].numpy()
            rounded = model.bfloat16()(torch.tensor([tiny_models.TOKENS])).logits[0]
            recorded[f"{name} in bfloat16"] = rounded.float().numpy()
np.savez_compressed(Path(__file__).with_name("logits.npz"), **recorded)
