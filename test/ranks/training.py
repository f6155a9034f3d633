"""Ranks that each see a part of every batch must learn what one process does from all of it."""

import numpy as np

import lazygraph as lg
from lazygraph import distributed, nn, optim
from lazygraph.nn.functional import cross_entropy

RANK, SIZE = distributed.rank(), distributed.size()
INPUTS = np.random.default_rng(0).standard_normal((30, 8 * SIZE, 6), np.float32)
LABELS = (INPUTS[..., :3] + INPUTS[..., 3:]).argmax(-1)


def network(seed):
    lg.random.seed(seed)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
    return model, optim.AdamW(model, lr=0.05)


def curve(model, optimizer, rows, combine):
    @lg.jit
    def step(x, y):
        loss, grads = combine(lg.value_and_grad(lambda model: cross_entropy(model(x), y))(model))
        optimizer.step(grads)
        return loss

    return [step(x[rows], y[rows]).item() for x, y in zip(INPUTS, LABELS)]


alone = network(seed=0)
expected = curve(*alone, slice(None), lambda found: found)
together = network(seed=RANK)
distributed.replicate({"model": together[0]}, together[1])
found = curve(*together, slice(RANK, None, SIZE), lambda x: distributed.average_gradients(x, 400))

assert max(expected[-5:]) < expected[0] / 2
np.testing.assert_allclose(found, expected, rtol=1e-4)
for weight in together[0].state_dict().values():
    everyones = distributed.all_gather(weight[None]).numpy()
    assert (everyones == everyones[0]).all()
if RANK == 0:
    print(np.abs(np.array(found) / expected - 1).max())
