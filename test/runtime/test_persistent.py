"""The plan of a persistent kernel, which can be checked on a device that cannot run one."""

from collections import defaultdict

import numpy as np
import pytest
from conftest import open_opencl

import lazygraph as lg
from lazygraph.nn.functional import rms_norm
from lazygraph.runtime.device import HEADER, rows
from lazygraph.runtime.persistent import chain

UNITS = 7


@pytest.fixture
def planned(monkeypatch):
    """Six layers that each read two weights, and one row of a table."""
    device, runs = open_opencl(), []
    weights = [lg.empty((256, 256), device=device).realize() for _ in range(13)]
    x = weights[12][lg.asarray([3], device=device)]
    for first, second in zip(weights[:6], weights[6:]):
        x = lg.tanh(rms_norm((x @ first.T).contiguous() + (x @ second.T).contiguous()))
    monkeypatch.setattr(device, "run", lambda *run: runs.append(run[:2]) or [])
    x.realize()
    ((kernels, table),) = runs
    addresses = [weight._storage.state.buffer.address for weight in weights]
    return chain(kernels, table, 1 << 18, UNITS), table, addresses


def test_a_row_waits_for_every_group_of_every_earlier_phase(planned):
    program, table, _ = planned
    arrived, needed, busy = 0, 0, set()
    for turn, (at, _) in zip(program.turns, rows(table.tolist()), strict=True):
        if table[at + 2]:
            needed, busy = arrived, set()
        groups = {(turn.first_group + n) % UNITS for n in range(turn.groups)}
        assert (turn.record, turn.needed) == (at + HEADER, needed)
        assert groups and groups.isdisjoint(busy)
        arrived, busy = arrived + turn.groups, busy | groups
    assert needed > 0


def test_each_weight_is_prefetched_once_and_a_gathered_table_never(planned):
    program, table, addresses = planned
    counts = defaultdict(lambda: np.zeros(256 * 256 * 4, int))
    for stream in program.streams:
        assert stream.opens < stream.closes
        counts[table[stream.pointer]][stream.offset : stream.offset + stream.nbytes] += 1
    assert all((counts[address] == 1).all() for address in addresses[:12])
    assert addresses[12] not in counts
