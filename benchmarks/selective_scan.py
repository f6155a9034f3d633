"""Time the tutorial's selective scan beside `jax.lax.scan`, in turns. Needs `pip install jax`.

JAX gets several formulations, and the comparison is with whichever is fastest.
"""

import argparse
import functools
import itertools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from measuring import heading, in_turns, milliseconds, row

import lazygraph as lg

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "selective_scan.py"))


@lg.jit
def ours(state, x, *rest):
    y, state = lg.empty_like(x), state.copy()
    example["selective_scan"](y, state, x, *rest)
    return y, state


def theirs(modes_last, readout, unroll, state, x, delta, a, b, c, skip):
    laid = jnp.transpose if modes_last else jnp.asarray
    rates = laid(a)

    def advance(state, inputs):
        x, delta, b, c = inputs
        drive = laid((delta * x)[None]) * laid(b[:, None])
        state = jnp.exp(laid(delta[None]) * rates) * state + drive
        return state, READOUTS[readout](laid(state), c) + skip * x

    state, y = jax.lax.scan(advance, laid(state), (x, delta, b, c), unroll=unroll)
    return y, laid(state)


READOUTS = {
    "dot": lambda state, c: c @ state,
    "sum": lambda state, c: (c[:, None] * state).sum(0),
    "terms": lambda state, c: sum(c[n] * state[n] for n in range(len(c))),
}


def contenders(inputs):
    """By name, functions that give the outputs and the last state once they are computed."""
    tensors, arrays = [lg.asarray(v).realize() for v in inputs], jax.device_put(inputs)

    def run_ours():
        results = ours(*tensors)
        results[0].device.synchronize()
        return results

    found = {"lazygraph": run_ours}
    for modes_last, readout, unroll in itertools.product((False, True), READOUTS, (1, 4)):
        jitted = jax.jit(functools.partial(theirs, modes_last, readout, unroll))
        name = f"jax, modes {'last' if modes_last else 'first'}, {readout}, unroll {unroll}"
        found[name] = lambda jitted=jitted: jax.block_until_ready(jitted(*arrays))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 2048, "channels": 1536, "modes": 16, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    inputs = example["random_inputs"](options.steps, options.channels, options.modes)
    runs, expected = contenders(inputs), example["reference"](*inputs)
    for name, run in runs.items():  # which also compiles them
        for got, wanted in zip(run(), expected):
            np.testing.assert_allclose(np.asarray(got), wanted, atol=1e-4, err_msg=name)

    times = in_turns(runs, options.rounds)
    heading("Formulation", "ms")
    for name in sorted(times, key=times.get):
        row(name, milliseconds(times[name]))
    own = times.pop("lazygraph")
    print(f"\n{min(times.values()) / own:.2f} times as fast as JAX {jax.__version__} at its best")


if __name__ == "__main__":
    main()
