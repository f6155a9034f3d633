"""A recurrent layer with two states, whose updates are packed into one expression.

The layer keeps its last three inputs for a short convolution, and a running state that a custom
kernel advances. The store to the first rides on the AFTER of the second. The convolution has to
read the old inputs before that store, and the plan shows the edge that makes it so.
"""

import numpy as np

import lazygraph as lg
from lazygraph import lang
from lazygraph.testing import check_orders

CHANNELS, HISTORY = 8, 3


@lg.kernel
def decay_scan(out, state, x):
    """`state = state / 2 + x[t]` for each time t, with every state written to `out`."""
    channels = lang.tile(x.shape[1], 64)
    running = lang.carry(state[channels])
    for t in lang.range(x.shape[0]):
        running.set(running * 0.5 + x[t, channels])
        out[t, channels] = running
    state[channels] = running


def layer(x, history, state):
    window = lg.concat([history, x])
    mixed = window[HISTORY:] + window[:-HISTORY]  # each input, and the one three steps before it
    state = lg.Tensor(state.uop.after(history.uop.store(window[-HISTORY:].uop)))
    out = lg.empty_like(x)
    decay_scan(out, state, mixed)
    return out


def fresh_states():
    return lg.zeros((HISTORY, CHANNELS)).realize(), lg.zeros(CHANNELS).realize()


def main():
    inputs = np.arange(8 * CHANNELS, dtype=np.float32).reshape(8, CHANNELS)

    history, state = fresh_states()
    plan = lg.plan(layer(lg.asarray(inputs).realize(), history, state))
    for first, second, kinds in plan.graph.edges(data="kinds"):
        names = (f"{at} {plan.kernels[at].name}" for at in (first, second))
        print(" -> ".join(names), *sorted(kinds))

    step = lg.jit(layer)

    def in_chunks():
        states = fresh_states()
        return lg.concat([step(lg.asarray(chunk), *states) for chunk in np.split(inputs, 4)])

    whole = layer(lg.asarray(inputs), *fresh_states())
    np.testing.assert_array_equal(check_orders(in_chunks), whole.numpy())
    print("Four chunks give the bits of one piece, in every order that was tried.")


if __name__ == "__main__":
    main()
