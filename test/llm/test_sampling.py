"""The filters against a full sort in NumPy, and the draws against their probabilities."""

import numpy as np
import pytest

import lazygraph as lg
from lazygraph.llm.sampling import Sampler, choose, kept_weights

pytestmark = pytest.mark.usefixtures("device")
SIZE = 5003  # several blocks, and a short one


def oracle(logits, temperature, top_k, top_p, min_p):
    logits = logits.astype(np.float64)
    weights = np.exp((logits - logits.max()) / temperature)
    ranked = np.sort(logits)[::-1]
    if top_k:
        weights[logits < ranked[min(top_k, len(logits)) - 1]] = 0
    if top_p < 1:
        running = np.cumsum(np.sort(weights)[::-1])
        weights[logits < ranked[np.searchsorted(running, top_p * running[-1])]] = 0
    return np.where(weights >= min_p, weights, 0)


def kinds_of_logits():
    rng = np.random.default_rng(0)
    flat = rng.standard_normal(SIZE, np.float32)
    return [
        flat,
        flat * 4 - 30,
        np.round(flat * 2),  # ties, and zeros of both signs
        np.where(rng.random(SIZE) < 0.999, -np.inf, flat).astype(np.float32),
        np.zeros(SIZE, np.float32),
    ]


def test_filters_keep_what_a_sort_would():
    kept = lg.jit(kept_weights)
    for logits in kinds_of_logits():
        for settings in [
            (1, 0, 1, 0),
            (0.7, 1, 1, 0),
            (0.7, 40, 1, 0),
            (2, 4999, 1, 0),
            (2, 10**6, 1, 0),
            (1, 0, 0, 0),
            (1, 0, 0.5, 0),
            (0.6, 0, 0.95, 0),
            (1, 0, 1, 0.05),
            (1, 0, 1, 1),
            (0.8, 200, 0.9, 0.1),
            (1.5, 20, 0.8, 0),
        ]:
            found = kept(lg.asarray(logits), lg.asarray(settings, lg.float32)).tokens.numpy()
            wanted = np.pad(oracle(logits, *settings), (0, found.size - SIZE))
            np.testing.assert_allclose(found.ravel(), wanted, 2e-5, 1e-37, err_msg=str(settings))
    assert kept.captures == 1


def drawn(logits, count, chooser, **options):
    sampler, logits = Sampler(None, seed=0, **options), lg.asarray(logits)
    tokens = [chooser(logits, sampler.draw(position)) for position in range(count)]
    return np.array([token.item() for token in tokens])


def test_draws_follow_the_kept_probabilities():
    logits, chooser = np.full(SIZE, -1, np.float32), lg.jit(choose)
    likely = [0, 1, 2047, 2048, 3000, SIZE - 1]  # at the edges of blocks
    logits[likely] = [0.5, 1, 0, 1.5, 0.2, 0.9]
    tokens = drawn(logits, 1000, chooser, temperature=0.8, top_k=6)
    weights = oracle(logits, 0.8, 6, 1, 0)[likely]
    expected, counts = 1000 * weights / weights.sum(), np.bincount(tokens, minlength=SIZE)[likely]
    assert counts.sum() == 1000
    assert ((counts - expected) ** 2 / expected).sum() < 20.5  # chi-squared's 99.9%, for 5 degrees

    for extreme in ({"temperature": 1e-60}, {"temperature": 1e60, "top_k": 1}):
        assert set(drawn(logits, 5, chooser, **extreme)) == {2048}
    assert 0 <= drawn(logits * np.nan, 1, chooser, temperature=1.0, top_p=0.5)[0] < SIZE
    assert chooser.captures == 1


def test_only_infinite_logits_are_drawn_if_there_are_any():
    logits, sampler = np.zeros(SIZE, np.float32), Sampler(lg.get_device(), 1.0, seed=0)
    logits[[7, 5000]], drawn = np.inf, lg.jit(choose)
    assert {drawn(logits, sampler.draw(at)).item() for at in range(20)} == {7, 5000}
