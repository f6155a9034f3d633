"""Compare a model with transformers in float32: logits, KL divergence and greedy tokens."""

import argparse

import numpy as np
import torch
import transformers

from lazygraph import llm
from lazygraph.cli import DEFAULT_MODEL

QUESTIONS = ["What is the capital of France?", "Explain in a few sentences why the sky is blue."]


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

    for exact in (False, True):
        model = llm.load(options.model, options.device, exact=exact)
        got = torch.from_numpy(model.logits(tokens)).double()
        theirs, ours = wanted.log_softmax(-1), got.log_softmax(-1)
        divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
        error = (got - wanted).norm() / wanted.norm()
        print(f"exact={exact}: error {error:.2g}, mean KL {divergence:.2g}, {len(tokens)} tokens")

    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        np.testing.assert_equal(model.tokenizer.encode_chat(chat), prompt)
        reply = oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=64)
        reply = reply[0, len(prompt) :].tolist()
        np.testing.assert_equal(list(model.generate(prompt, len(reply), ignore_eos=True)), reply)
        print(f"the same {len(reply)} greedy tokens for {question!r}")


if __name__ == "__main__":
    main()
