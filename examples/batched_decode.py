"""Decode eight sequences at once, each at its own position, and restart one of them midway.

The step is captured once. Its writes to the cache and to the recurrent state replay in place.
"""

import numpy as np

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn.functional import scaled_dot_product_attention

WIDTH, CONTEXT, VOCABULARY = 32, 16, 50


class Hybrid(nn.Module):
    """A delta net, then attention with one head."""

    def __init__(self):
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.delta = nn.GatedDeltaNet(WIDTH, key_heads=2, value_heads=2, key_dim=16, value_dim=16)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)


class Batch:
    def __init__(self, model, size):
        self.model, self.state = model, model.delta.initial_state(size)
        self.kv = lg.zeros((size, CONTEXT, 2 * WIDTH))
        self.pos = lg.zeros(size, lg.int32)
        self.step = lg.jit(self.step)

    def step(self, tokens, done):
        """The logits after one more token in each row. Rows that are `done` start afresh first."""
        model, kv, pos = self.model, self.kv, self.pos
        for state in (*self.state, pos):
            state[done] = 0
        x = model.embed(tokens[:, None])
        x = x + model.delta(x, self.state)
        q, new = lg.split(model.qkv(x[:, 0]), [WIDTH], axis=-1)
        kv[lg.arange(len(pos)), pos] = new
        pos += 1
        keys, values = lg.split(kv[:, None], 2, axis=-1)
        mixed = scaled_dot_product_attention(q[:, None, None], keys, values, lengths=pos)
        return model.head(x[:, 0] + mixed[:, 0, 0])


def decode(batch, tokens, done):
    steps = (batch.step(lg.asarray(row), lg.asarray(flags)) for row, flags in zip(tokens, done))
    return np.stack([logits.numpy() for logits in steps])


def main():
    lg.random.seed(0)
    model = Hybrid()
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(12, 8))
    done = np.zeros((12, 8), bool)
    done[5, 3] = True
    batch = Batch(model, 8)
    together = decode(batch, tokens, done)
    assert batch.step.captures == 1

    for row in range(8):
        for run in np.split(np.arange(12), done[:, row].nonzero()[0]):
            alone = decode(Batch(model, 1), tokens[run, row, None], np.zeros((len(run), 1), bool))
            np.testing.assert_allclose(together[run, row], alone[:, 0], atol=1e-5)
    print("eight rows in one capture match eight single runs")


if __name__ == "__main__":
    main()
