"""Run a program in many legal kernel orders, and compare the bits."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import cycle, product
from typing import Any

import numpy as np

from ..schedule import Schedule
from ..schedule.dependencies import as_digraph
from ..settings import configure
from ..tensor import Tensor
from ..tensor.core.evaluate import ordering
from ..tensor.core.host import realize
from ..tensor.tracing import trees

_SWITCHES = ("planner", "replay", "poison")


@contextmanager
def scrambled(seed: int | None, **switches: bool) -> Iterator[None]:
    """Run every plan, and every capture of `jit`, in another order that its graph allows.

    Seed 0 runs each kernel as far from the program's order as it can, other seeds at random, and
    None in the default order. `switches` go to `lg.configure`.
    """
    import networkx as nx

    generator = random.Random(seed)

    def choose(schedule: Schedule) -> list[int]:
        ranks = list(range(len(schedule.steps)))
        if seed == 0:
            ranks.reverse()
        elif seed is not None:
            generator.shuffle(ranks)
        graph = as_digraph(schedule.edges)
        return list(nx.lexicographical_topological_sort(graph, ranks.__getitem__))

    before, ordering.choose = ordering.choose, choose
    try:
        with configure(**switches):
            yield
    finally:
        ordering.choose = before


def check_orders(build: Callable[[], Any], orders: int = 24, seed: int = 0) -> Any:
    """Raise AssertionError unless `build()` gives the same bits however it is run.

    `build` makes its state afresh and returns tensors or arrays, alone or in containers. It is run
    once plainly, and then `orders` times, each in other kernel orders and with the next setting of
    the planner, replay and poison. Gives the plain run's result, with arrays in place of tensors.
    """
    if orders < 1:
        raise ValueError(f"check_orders: orders must be at least 1, got {orders}")
    structure, expected = _plainly(build)
    if not expected:
        raise ValueError("check_orders: build must return the tensors to compare, and gave none")
    settings = list(product((True, False), repeat=len(_SWITCHES)))
    for run, setting in zip(range(orders), cycle(settings)):
        switches = dict(zip(_SWITCHES, setting))
        # The first round of settings all get the most contrary order.
        chosen = 0 if run < len(settings) and seed == 0 else seed * orders + run
        with scrambled(chosen, **switches):
            found_structure, found = _evaluated(build())
        problems = (difference(*pair) for pair in zip(found, expected))
        problem = next((f"result {at} {text}" for at, text in enumerate(problems) if text), None)
        if problem or found_structure != structure:
            if any(map(difference, _plainly(build)[1], expected)):
                raise AssertionError(
                    "check_orders: two plain runs differ too; "
                    "build must make its state afresh, seed its random numbers, and have no race"
                )
            options = ", ".join(f"{name}={value}" for name, value in switches.items())
            raise AssertionError(
                f"check_orders: {problem or 'the result has other Python values'}, "
                f"under `with lazygraph.testing.scrambled({chosen}, {options})`"
            )
    return trees.unflatten(structure, iter(expected))


def _plainly(build: Callable[[], Any]) -> tuple[Hashable, list[np.ndarray]]:
    with scrambled(None, **dict.fromkeys(_SWITCHES, False)):
        return _evaluated(build())


def _evaluated(result: Any) -> tuple[Hashable, list[np.ndarray]]:
    structure, leaves = trees.flatten(result, lambda x: isinstance(x, Tensor | np.ndarray))
    realize(*(leaf for leaf in leaves if isinstance(leaf, Tensor)))
    return structure, [np.array(leaf) for leaf in leaves]


def difference(found: np.ndarray, expected: np.ndarray) -> str | None:
    """How two arrays differ in their bits, if they do."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    bits = f"u{found.itemsize}"
    if not len(wrong := np.argwhere(found.view(bits) != expected.view(bits))):
        return None
    at = tuple(wrong[0].tolist())
    return (
        f"differs in {len(wrong)} of {found.size} elements: "
        f"at {list(at)} it is {found[at]}, not {expected[at]}"
    )
