"""Inference and training steps in float32, beside PyTorch and torch.compile on the same weights.

Each side prepares its weights for inference: `pack()` here; channels-last and Inductor's freezing
there. PyTorch's AdamW is the fused one. The engines take turns, and their results must agree.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch_models
from measuring import heading, in_turns, milliseconds, row, summary, turn

import lazygraph as lg
from lazygraph import nn, optim
from lazygraph.runtime.quotas import default_threads

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import minilm
import resnet
import train_delta

TOLERANCE = 1e-4
random = np.random.default_rng(0)


class Case(NamedTuple):
    ours: Callable
    eager: Callable
    compiled: Callable
    difference: float  # the greatest, between our first result and PyTorch's


def perceptron(nn):
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers)


def transformer(nn, width=256, heads=4, layers=4, context=128):
    """A GPT over bytes, written once for both libraries."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width)
            self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
            up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

        def forward(self, x):
            normal, split = self.norm(x), (*x.shape[:2], heads, -1)
            parts = (
                p(normal).reshape(split).swapaxes(1, 2) for p in (self.query, self.key, self.value)
            )
            mixed = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
            x = x + self.mix(mixed.swapaxes(1, 2).reshape(x.shape))
            return x + self.mlp(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
            blocks = (Block() for _ in range(layers))
            self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 256))

        def forward(self, tokens):
            return self.layers(self.words(tokens) + self.positions.weight)

    return Model()


def arrays_of(peer):
    return {key: value.cpu().numpy() for key, value in peer.state_dict().items()}


def load_pretrained(peer, repository):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    state = load_file(hf_hub_download(repository, "model.safetensors"))
    peer.load_state_dict({key: state[key] for key in peer.state_dict()})


def compiled(function, options):
    return torch.compile(function, mode="reduce-overhead" if options.peer == "cuda" else None)


def difference(ours, theirs):
    return float(np.abs(ours.numpy() - theirs.detach().cpu().numpy()).max())


def inference(model, peer, inputs, options):
    mine = [lg.asarray(x).realize() for x in inputs]
    theirs = [torch.from_numpy(x).to(options.peer) for x in inputs]
    peer = peer.to(options.peer).eval()
    frozen = torch._inductor.config.patch(freezing=True)
    ours, eager = (
        partial(lg.jit(model.eval().pack()), *mine),
        torch.no_grad()(partial(peer, *theirs)),
    )
    fast = frozen(torch.no_grad()(partial(compiled(peer, options), *theirs)))
    return Case(ours, eager, fast, difference(ours(), eager()))


def training(model, peer, inputs, targets, options):
    def loss(nn, model, inputs, targets):
        logits = model(inputs)
        return nn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets)

    model.load_state_dict(arrays_of(peer))
    mine = [lg.asarray(x).realize() for x in (inputs, targets)]
    theirs = [torch.from_numpy(x).to(options.peer) for x in (inputs, targets)]
    peer = peer.to(options.peer)
    gap = difference(model.eval()(mine[0]), peer.eval()(theirs[0]))
    optimizer = optim.AdamW(model.train())
    peer_optimizer = torch.optim.AdamW(peer.train().parameters(), fused=True)

    @lg.jit
    def step(inputs, targets):
        value, grads = lg.value_and_grad(partial(loss, nn))(model, inputs, targets)
        optimizer.step(grads)
        return value

    def peer_step(forward):
        peer_optimizer.zero_grad()
        (value := forward(*theirs)).backward()
        peer_optimizer.step()
        return value.detach()

    def forward(inputs, targets):
        return loss(torch.nn, peer, inputs, targets)

    peers = (partial(peer_step, way) for way in (forward, compiled(forward, options)))
    return Case(partial(step, *mine), *peers, gap)


def convolution(options):
    model, peer = (n.Sequential(n.Conv2d(64, 64, 3, padding=1), n.ReLU()) for n in (nn, torch.nn))
    model.load_state_dict(arrays_of(peer))
    return inference(model, peer, [random.standard_normal((8, 64, 56, 56), np.float32)], options)


def classify(batch, options):
    model, peer = resnet.ResNet18(), torch_models.ResNet18()
    if not options.random:
        load_pretrained(peer, resnet.REPOSITORY)
    model.load_state_dict(arrays_of(peer))
    images = random.standard_normal((batch, 3, 224, 224), np.float32)
    return inference(model, peer.to(memory_format=torch.channels_last), [images], options)


def embed(batch, options):
    model, peer = minilm.MiniLM(), torch_models.MiniLM()
    if not options.random:
        load_pretrained(peer.bert, minilm.REPOSITORY)
    model.load_state_dict(minilm.from_bert(arrays_of(peer.bert)))
    inputs = random.integers(1000, 30000, (batch, 64)), np.full(batch, 64)
    return inference(model, peer, inputs, options)


def train_perceptron(options):
    inputs, targets = random.standard_normal((128, 784), np.float32), random.integers(0, 10, 128)
    return training(perceptron(nn), perceptron(torch.nn), inputs, targets, options)


def train_on_bytes(model, peer, batch, options):
    rows = random.integers(0, 256, (batch, 129))
    return training(model, peer, rows[:, :-1].copy(), rows[:, 1:].ravel(), options)


def train_transformer(options):
    return train_on_bytes(transformer(nn), transformer(torch.nn), 8, options)


def train_delta_model(options):
    return train_on_bytes(train_delta.LanguageModel(), torch_models.DeltaModel(), 16, options)


# By name, each with its title.
USUAL = {
    "resnet-1": ("ResNet-18, batch 1", partial(classify, 1)),
    "resnet-16": ("ResNet-18, batch 16", partial(classify, 16)),
    "minilm-1": ("MiniLM, 64 tokens, batch 1", partial(embed, 1)),
    "minilm-16": ("MiniLM, 64 tokens, batch 16", partial(embed, 16)),
    "train-mlp": ("a step of a 784-512-512-10 MLP, batch 128", train_perceptron),
    "train-transformer": (
        "a step of a transformer, 4 layers of 256, on 8 × 128 tokens",
        train_transformer,
    ),
}
CASES = USUAL | {
    "train-delta": ("a step of the gated-delta example", train_delta_model),
    "convolution": ("one convolution, with packed weights", convolution),
}


def median_seconds(engines, rounds):
    """Each call is timed until an element of its result reaches the host."""

    def finished(engine):
        result = engine()
        return result[*[slice(1)] * result.ndim, ...].item()

    for engine in engines * 3:
        engine()
    runs = {engine: partial(finished, engine) for engine in engines}
    return in_turns(runs, rounds, partial(turn, least=0.15)).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=USUAL, help=", ".join(CASES))
    parser.add_argument("--device", default="cpu", help="any other puts PyTorch on CUDA")
    parser.add_argument("--random", action="store_true", help="download no weights")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    parser.add_argument("--profile", action="store_true", help="also print our kernels' times")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    options.peer = "cpu" if options.device == "cpu" else "cuda"
    torch.set_num_threads(default_threads())
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True

    engines = ["lazygraph", "PyTorch"] + ["`torch.compile`"] * (not options.eager)
    heading("Case, in ms", *engines, "Ratio", "Difference")
    ratios = []
    for name in options.cases:
        title, make = CASES[name]
        torch.compiler.reset()
        with lg.configure(device=options.device):
            case = make(options)
            assert case.difference < TOLERANCE, f"{name} differs by {case.difference}"
            ours, *peers = median_seconds(case[: len(engines)], options.rounds)
            if options.profile:
                with lg.profile() as profile:
                    case.ours()
                print(profile)
        ratio = min(peers) / ours
        ratios += [ratio] * (name in USUAL)
        row(title, *map(milliseconds, (ours, *peers)), f"{ratio:.2f}", f"{case.difference:.0e}")
    summary(ratios, mean=1.3, least=0.9)


if __name__ == "__main__":
    main()
