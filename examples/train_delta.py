"""Train a small gated-delta language model on the bytes of a text file, then let it write.

python examples/train_delta.py book.txt --steps 500 --checkpoint book.safetensors
"""

import argparse
import codecs
import math
from pathlib import Path

import numpy as np
from rich.progress import Progress

import lazygraph as lg
from lazygraph import nn, optim
from lazygraph.nn.functional import cross_entropy

WIDTH, HEADS, BATCH, TIME = 128, 4, 16, 128
PEAK_RATE, WARM_UP, SAVE_EVERY = 3e-3, 20, 100


class Block(nn.Module):
    def __init__(self, width):
        self.mixer_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.mixer = nn.GatedDeltaNet(width, HEADS, HEADS, width // HEADS, width // HEADS)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x, state):
        x = x + self.mixer(self.mixer_norm(x), state)
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, width=WIDTH, layers=2):
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256)

    def forward(self, tokens, states=None):
        x = self.embed(tokens)
        for block, state in zip(self.blocks, states or [None] * len(self.blocks)):
            x = block(x, state)
        return self.head(self.norm(x))


def loss_of(model, rows):
    return cross_entropy(model(rows[:, :-1]).reshape(-1, 256), rows[:, 1:].reshape(-1))


def learn(model, optimizer, rows):
    loss, grads = lg.value_and_grad(loss_of)(model, rows)
    optimizer.step(optim.clip_grad_norm(grads, 1.0)[0])
    return loss


def train(model, text, steps, checkpoint=None):
    optimizer = optim.AdamW(model)
    if checkpoint and checkpoint.exists():
        optim.load_checkpoint(checkpoint, model, optimizer)

    @lg.jit
    def step():
        starts = lg.random.randint((BATCH, 1), 0, len(text) - TIME)
        return learn(model, optimizer, text[starts + lg.arange(TIME + 1)])

    with Progress() as progress:
        bar = progress.add_task("compiling", total=steps, completed=int(optimizer.steps))
        for done in range(int(optimizer.steps) + 1, steps + 1):
            cooling = (1 + math.cos(math.pi * done / (steps + 1))) / 2
            optimizer.lr = PEAK_RATE * min(done / WARM_UP, cooling)
            progress.update(bar, advance=1, description=f"loss {step().item():.3f}")
            if checkpoint and (done % SAVE_EVERY == 0 or done == steps):
                optim.save_checkpoint(checkpoint, model, optimizer)


def generate(model, prompt, count, temperature=0.7):
    model.eval()
    states = [block.mixer.initial_state() for block in model.blocks]
    advance = lg.jit(lambda row: lg.random.categorical(model(row, states)[:, -1:] / temperature))
    tokens, written = lg.asarray([list(prompt)]), bytearray(prompt)
    for _ in range(count):
        tokens = advance(tokens)
        written.append(tokens.item())
    return written.decode(errors="replace")


def read_text(path):
    """As UTF-8 with plain newlines, whichever way it was saved."""
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.read_text("utf-16" if is_wide else "utf-8-sig", errors="replace").encode()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--checkpoint", type=Path, help="saved as it trains, and resumed from")
    options = parser.parse_args()
    if not options.text.is_file() or len(text := read_text(options.text)) <= TIME:
        parser.error(f"{options.text} should be a text file of more than {TIME} bytes")
    lg.random.seed(0)
    model = LanguageModel()
    train(model, lg.asarray(np.frombuffer(text, np.uint8)), options.steps, options.checkpoint)
    print(generate(model, text[:16], 400))


if __name__ == "__main__":
    main()
