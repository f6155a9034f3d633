"""Mamba's selective scan as one kernel. docs/tutorial.md builds up to it.

Each channel has a few numbers of state, its modes. The input chooses how much each step forgets:

    state = exp(delta[t] * a) * state + delta[t] * x[t] * b[t]
    y[t] = c[t] @ state + skip * x[t]
"""

import numpy as np

import lazygraph as lg
from lazygraph import lang


@lg.kernel
def selective_scan(y, state, x, delta, a, b, c, skip, block=64):
    modes, channels = lang.span(state.shape[0]), lang.tile(x.shape[1], block)
    hidden, rates = lang.carry(state[modes, channels]), a[modes, channels]
    for t in lang.range(x.shape[0]):
        step, value = delta[t, channels], x[t, channels]
        hidden.set(lang.fma(lang.exp(step * rates), hidden, step * value * b[t, modes]))
        y[t, channels] = lang.sum(hidden * c[t, modes], modes) + skip[channels] * value
    state[modes, channels] = hidden


def reference(state, x, delta, a, b, c, skip):
    """The outputs and the last state, from NumPy in float64."""
    state, y = state.astype(np.float64), np.empty(x.shape)
    for t, step in enumerate(delta.astype(np.float64)):
        state = np.exp(step * a) * state + np.outer(b[t], step * x[t])
        y[t] = c[t] @ state + skip * x[t]
    return y, state


def random_inputs(steps, channels, modes):
    """`state, x, delta, a, b, c, skip`, with steps and rates as Mamba initialises them."""
    rng = np.random.default_rng(0)
    state, x = rng.normal(size=(modes, channels)), rng.normal(size=(steps, channels))
    delta = np.exp(rng.uniform(np.log(1e-3), np.log(1e-1), (steps, channels)))
    a = -np.arange(1, modes + 1)[:, None] * rng.uniform(0.5, 1.5, (modes, channels))
    b, c = rng.normal(size=(2, steps, modes))
    return [v.astype(np.float32) for v in (state, x, delta, a, b, c, rng.normal(size=channels))]


def main():
    inputs = random_inputs(steps=65, channels=100, modes=16)
    state, x, *rest = map(lg.asarray, inputs)
    y = lg.empty_like(x)
    selective_scan(y, state, x, *rest)
    for got, wanted in zip((y, state), reference(*inputs)):
        np.testing.assert_allclose(got.numpy(), wanted, atol=1e-5)
    print("The outputs and the last state agree with NumPy's.")


if __name__ == "__main__":
    main()
