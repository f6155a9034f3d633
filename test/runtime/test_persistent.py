"""The parts of a persistent kernel that can be checked on a device that cannot run one."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from conftest import open_opencl

import lazygraph as lg
from lazygraph.codegen.lower import lower
from lazygraph.codegen.sweeps.hoisted import HoistedLowering
from lazygraph.llm.sampling import Sampler, choose
from lazygraph.nn.functional import gated_delta_rule, linear, rms_norm, sigmoid
from lazygraph.runtime.opencl import OpenCL
from lazygraph.runtime.persistent import chain
from lazygraph.runtime.table import HEADER, rows

UNITS = 7


@pytest.fixture
def planned(monkeypatch):
    """Six layers that each read two weights, and one row of a table."""
    device, runs = open_opencl(), []
    weights = [lg.empty((256, 256), device=device).realize() for _ in range(13)]
    x = weights[12][lg.asarray([3], device=device)]
    for first, second in zip(weights[:6], weights[6:]):
        x = lg.tanh(rms_norm((x @ first.T).contiguous() + (x @ second.T).contiguous()))
    monkeypatch.setattr(device, "target", replace(device.target, local_bytes=1 << 18))
    monkeypatch.setattr(device, "run", lambda *run: runs.append(run[:2]) or [])
    x.realize()
    ((kernels, table),) = runs
    addresses = [weight._storage.state.buffer.address for weight in weights]
    return chain(device, kernels, table, UNITS), table, addresses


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


def test_an_index_that_comes_from_data_does_not_make_a_kernel_seem_long(monkeypatch):
    device, runs = open_opencl(), []
    sampler = Sampler(device, temperature=0.5, seed=0)
    token = choose(lg.empty(5000, device=device).realize(), sampler.draw(0))
    monkeypatch.setattr(device, "run", lambda *run: runs.append(run[:2]) or [])
    token.realize()
    assert chain(device, *runs[0], UNITS)


def test_a_row_reads_early_only_what_the_phase_before_leaves_alone(monkeypatch):
    """Each step's weight is given, but for one, which the step before has just computed."""
    device, runs, asked = open_opencl(), [], []
    x, weight = (lg.empty(shape, device=device).realize() for shape in ((64,), (64, 64)))
    for _ in range(8):
        x = lg.tanh(weight @ x).contiguous()
    x = lg.exp((weight * x).contiguous() @ weight[0])
    monkeypatch.setattr(device, "run", lambda *run: runs.append(run[:2]) or [])
    monkeypatch.setattr(
        "lazygraph.runtime.persistent.lower", lambda *given: asked.append(given) or lower(*given)
    )
    x.realize()
    ((kernels, table),) = runs
    program, settled = chain(device, kernels, table, UNITS), {p: s for p, _, _, s in asked}
    address, previous = weight._storage.state.buffer.address, 0
    for turn, kernel in zip(program.turns, kernels, strict=True):
        inputs = range(1, turn.pointers)
        weights = {n for n in inputs if table[turn.record + n] == address}
        assert weights and settled[kernel.program] & set(inputs) == weights
        assert program.codes[turn.function].awaits and turn.opens == previous
        previous = turn.needed


@pytest.mark.parametrize("format", ["q4_0", "bfloat16"])
def test_reading_early_changes_no_bit(format, monkeypatch):
    usual, hoisted = open_opencl(), []
    eager = OpenCL("eager", usual.device)
    eager.generate = lambda program: lower(
        program, eager.target, eager.emitter(), range(len(program.parameters))
    )
    run = HoistedLowering.run
    monkeypatch.setattr(HoistedLowering, "run", lambda self: hoisted.append(self) or run(self))

    def step(device):
        random = np.random.default_rng(0)
        x, gain, weight, state = (
            lg.asarray(random.standard_normal(shape, np.float32), device=device)
            for shape in [(1, 512), (512,), (2100, 512), (1, 2, 16, 16)]
        )
        weight = lg.quantize(weight, format) if format == "q4_0" else weight.astype(format)
        y = linear(rms_norm(x, weight=gain), weight.realize(), precision="int8")
        q, k, v = y[:, :96].reshape(3, 1, 1, 2, 16)
        gate = sigmoid(y[None, :, 96:98])
        out = gated_delta_rule(q, k, v, -gate, gate, state, normalize=True)
        return [tensor.numpy().tobytes() for tensor in (y, out, state)]

    assert step(eager) == step(usual)
    assert any(lowering.program.parts[0] for lowering in hoisted)
