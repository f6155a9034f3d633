"""The distributions, each within five standard errors, and the generator's state."""

import numpy as np
import pytest

import lazygraph as lg
from lazygraph import random

COUNT = 100_000


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def assert_frequencies(drawn, probabilities):
    p = np.asarray(probabilities)
    found = np.bincount(np.ravel(drawn), minlength=len(p)) / np.size(drawn)
    assert (abs(found - p) <= 5 * np.sqrt(p * (1 - p) / np.size(drawn))).all(), found


def test_randint(device):
    drawn = random.randint(COUNT, -3, 4, lg.int8).numpy()
    assert drawn.dtype == np.int8
    assert_frequencies(drawn + 3, [1 / 7] * 7)
    # A remainder of one word would put half of these in the first third.
    assert_frequencies(
        (random.randint(COUNT, 0, 3 << 62, lg.uint64) >> 62).astype(int), [1 / 3] * 3
    )
    for low, high in [(3, 3), (0, 129)]:
        with pytest.raises(ValueError, match="randint: expected low < high, within int8"):
            random.randint(1, low, high, lg.int8)


def test_bernoulli(device):
    drawn = random.bernoulli([0.0, 0.1, 1.0], (COUNT, 3)).numpy()
    assert not drawn[:, 0].any() and drawn[:, 2].all()
    assert_frequencies(drawn[:, 1], [0.9, 0.1])


def test_categorical(device):
    p = np.array([[0.5, 0.0], [0.0, 0.01], [0.5, 0.99]], np.float32)
    drawn = random.categorical(lg.log(p), 0, (COUNT, 2)).numpy()
    for column in (0, 1):
        assert_frequencies(drawn[:, column], p[:, column])


def test_exponential(device):
    quartiles = np.searchsorted(
        -2 * np.log([0.75, 0.5, 0.25]), random.exponential(COUNT, 2.0).numpy()
    )
    assert_frequencies(quartiles, [0.25] * 4)


def test_permutations_are_even_and_fresh_under_jit(device):
    shuffle, rows = lg.jit(lambda x: random.permutation(x, 1)), lg.arange(6).reshape(2, 3)
    drawn = np.array([shuffle(rows).numpy() for _ in range(300)])
    assert (np.sort(drawn) == rows.numpy()).all() and (drawn[:, 0] + 3 == drawn[:, 1]).all()
    assert_frequencies(np.unique(drawn[:, 0], axis=0, return_inverse=True)[1], [1 / 6] * 6)


def test_a_saved_state_resumes_a_captured_function(device):
    draw = lg.jit(lambda: random.bits(4))
    draw()
    state = random.get_state()
    expected = [draw().tolist() for _ in range(2)]
    for saved in (state, state.item(), state.numpy(), state.to_device("cpu")):
        random.set_state(saved)
        assert [draw().tolist() for _ in range(2)] == expected
    assert expected[0] != expected[1]
    with pytest.raises(ValueError, match="set_state: expected one uint64"):
        random.set_state(lg.zeros(2))


def test_a_run_time_size_draws_what_the_plain_one_does():
    expected = random.bits((2, 3, 4)).tolist()
    random.seed(0)
    assert random.bits((2, lg.variable("n", 1, 9).bind(3), 4)).tolist() == expected


def test_numpys_shorthands(device):
    lg.random.seed(3)
    first = [lg.random.uniform((2, 3)).tolist(), lg.random.normal(4).tolist()]
    lg.random.seed(3)
    assert [lg.random.rand(2, 3).tolist(), lg.random.randn(4).tolist()] == first

    assert set(lg.random.choice([4, 7], 100).tolist()) == {4, 7}
    drawn = lg.random.choice(3, 2000, p=[0.2, 0, 0.8]).numpy()
    np.testing.assert_allclose(np.bincount(drawn) / 2000, [0.2, 0, 0.8], atol=0.04)
    assert sorted(lg.random.choice(6, (2, 3), replace=False).numpy().flat) == [*range(6)]


@pytest.mark.parametrize(
    ("p", "replace", "message"),
    [
        ([0.5, -0.5, 1], True, "negative"),
        ([1.0, 0, 0], False, "too few"),
        ([0.0] * 3, True, "too few"),
    ],
)
def test_choice_never_gives_what_is_impossible(p, replace, message):
    with pytest.raises(ValueError, match=message):
        lg.random.choice(3, 2, replace, p).numpy()
