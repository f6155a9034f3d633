"""Compare a model with transformers in float32: logits, KL divergence and greedy tokens.

The same model is then scored from GGUF files, by us and by llama.cpp.
"""

import argparse
import tempfile
from pathlib import Path

import gguf_writer
import llama_cpp
import numpy as np
import torch
import transformers
from measuring import heading, row

from lazygraph import llm
from lazygraph.cli import DEFAULT_MODEL

QUESTIONS = ["What is the capital of France?", "Explain in a few sentences why the sky is blue."]


def score(label, logits, wanted):
    got = torch.from_numpy(logits).double()
    theirs, ours = wanted.log_softmax(-1), got.log_softmax(-1)
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    error = (got - wanted).norm() / wanted.norm()
    row(label, f"{error:.2g}", f"{divergence:.2g}")


def score_files(options, tokens, wanted):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "BF16")
        gguf_writer.convert(options.model, source)
        for format in ("BF16", "Q8_0", "Q4_K_M"):
            if not (path := Path(folder, format)).exists():
                gguf_writer.quantize(source, path, format)
            score(format, llm.load(path, options.device).logits(tokens), wanted)
            peer = llama_cpp.Llama(str(path), n_ctx=len(tokens), logits_all=True, verbose=False)
            peer.eval(tokens)
            score(f"{format}, llama.cpp", peer.scores[: len(tokens)], wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file, of which the first 512 tokens are scored")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    oracle = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    with open(options.text, encoding="utf-8-sig") as file, torch.no_grad():
        tokens = tokenizer.encode(file.read())[:512]
        wanted = oracle(torch.tensor([tokens])).logits[0].double()

    heading(f"On {len(tokens)} tokens", "Error", "Mean KL divergence")
    for exact in (False, True):
        model = llm.load(options.model, options.device, exact=exact)
        score(f"exact={exact}", model.logits(tokens), wanted)
    score_files(options, tokens, wanted)

    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        np.testing.assert_equal(model.tokenizer.encode_chat(chat), prompt)
        reply = oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=64)
        reply = reply[0, len(prompt) :].tolist()
        np.testing.assert_equal(list(model.generate(prompt, len(reply), ignore_eos=True)), reply)
        print(f"\nThe same {len(reply)} greedy tokens for {question!r}")


if __name__ == "__main__":
    main()
