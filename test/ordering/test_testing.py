"""Random programs, and proof that the verifier and the property tests can fail."""

import random
import re
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, find, given, settings
from targets import add_into, add_one

import lazygraph as lg
from lazygraph import schedule
from lazygraph.errors import CompilerError
from lazygraph.ir.region import Region
from lazygraph.ir.uop import Op
from lazygraph.schedule import dependencies, memory, steps
from lazygraph.tensor.core.evaluate import plans
from lazygraph.testing import assert_kernel_count, check_orders, programs, random_program

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("batch", range(4))
def test_seeded_programs(device, batch):
    count = 100 if device == "cpu" else 8
    for seed in range(batch * count, (batch + 1) * count):
        random_program(seed, dict.fromkeys([device, "cpu"])).check()


def test_large_programs(device):
    for seed in range(6 if device == "cpu" else 2):
        random_program(seed, size=2**20).check()


def test_programs_with_much_fusion():
    for seed in range(40):
        random_program(seed, "cpu", fusion=6).check()


@settings(SEEDED, max_examples=150)
@given(programs("cpu"))
def test_drawn_programs(program):
    program.check()


def test_programs_have_every_kind_of_statement():
    text = "".join(random_program(seed, ["cpu", "opencl"]).source for seed in range(100))
    for feature in [
        r"\.T\b", r"\[::2\]", r"\[at:", r"\[picks.*\] = ", r"< 0\] = ", r"asarray\(half",
        r"\.uop\.store", r"  mix\(", r"  scan\(", r"  exchange\(", "del ", r"\.realize\(\)",
        r"\.run\(\)", "@lg.jit", "to_device", "poison=True", "planner=False", "replay=False",
    ]:  # fmt: skip
        assert re.search(feature, text), feature


# Each mutation is a fault that a real scheduler has had, with a program that it breaks.


def drop_war_edges(patch):
    add_edge = dependencies.add_edge
    patch.setattr(dependencies, "add_edge", lambda *edge: edge[-1] == "WAR" or add_edge(*edge))


def reader_then_write():
    x = lg.asarray([1, 2], lg.int32)
    y = x + 10
    x *= 2
    return x, y


def file_stores_under_their_after(patch):
    def make_steps(graph, fusion):
        made = steps.make_steps(graph, fusion)
        for carrier, *states in (node.src for node in graph if node.op is Op.ORDER):
            stores = {graph[state].src[1] for state in states if graph[state].op is Op.AFTER}
            for step in (step for step in made.steps if step.node in stores):
                step.accesses = [
                    access._replace(slot=made.slot_of[carrier]) if access.writes else access
                    for access in step.accesses
                ]
        return made

    patch.setattr(schedule, "make_steps", make_steps)


def packed_state():
    conv, new, rec = (lg.asarray([[value]], lg.int32) for value in (1, 20, 300))
    q = (conv * 2).contiguous()
    state = lg.Tensor(rec.uop.after(conv.uop.store(new.uop)))
    add_into(state, q)
    return state, conv


def plan_held_buffers(patch):
    """Give the planner a buffer that holds data, if only an AFTER leads to it."""

    def plan_memory(made, graph, phases, reuse):
        with pytest.MonkeyPatch.context() as inner:
            if reuse:
                written = {a.slot for step in made.steps for a in step.accesses if a.writes}
                held = {id(made.slots[number]) for number in written}
                is_free = property(lambda slot: slot.kept is None and id(slot) in held)
                inner.setattr(steps.Slot, "is_temporary", is_free)
            return memory.plan_memory(made, graph, phases, reuse)

    patch.setattr(schedule, "plan_memory", plan_memory)


def held_buffer():
    held = lg.asarray([[41]], lg.int32)
    add_one(held)
    return held * 2


def omit_reuse_edges(patch):
    patch.setattr(memory, "order_reuse", lambda *_: None)


def two_chains():
    short, long = (lg.asarray([value], lg.int32) for value in (1, 2))
    short = ((short + 1).contiguous() * 3).contiguous() + 1
    for _ in range(6):
        long = (long * 5).contiguous()
    return short, long


MUTATIONS = [
    pytest.param(mutate, build, message, id=mutate.__name__)
    for mutate, build, message in [
        (drop_war_edges, reader_then_write, r"reads and kernel \d+ \(\w+\) writes the same bytes"),
        (file_stores_under_their_after, packed_state, "writes the same bytes"),
        (plan_held_buffers, held_buffer, "is in the arena"),
        (omit_reuse_edges, two_chains, "share"),
    ]
]


@pytest.fixture
def patch(monkeypatch):
    """No plan is cached from before a mutation, or kept from during it."""
    plans.clear()
    with lg.configure(device="cpu", threads=1):  # or a missing edge is a race, which may not show
        yield monkeypatch
    plans.clear()


def fails(program):
    try:
        program.check()
    except (AssertionError, IndexError) as error:  # an index may be what was overwritten
        assert not isinstance(error, CompilerError)
        return True
    return False


@pytest.mark.parametrize(("mutate", "build", "message"), MUTATIONS)
def test_a_mutation_is_caught_three_ways(patch, mutate, build, message):
    check_orders(build)
    plans.clear()
    mutate(patch)
    with pytest.raises(CompilerError, match=message):
        check_orders(build)
    with lg.configure(verify=False):
        with pytest.raises(AssertionError, match=r"check_orders: result \d differs"):
            check_orders(build)
        assert any(fails(random_program(seed)) for seed in range(400))


def test_a_failure_shrinks_to_a_short_script(patch, tmp_path):
    drop_war_edges(patch)
    phases = (Phase.generate, Phase.shrink)
    with lg.configure(verify=False):
        found = find(programs(), fails, settings=settings(SEEDED, max_examples=500, phases=phases))
    assert found.source in repr(found)
    statements = found.source.partition("def lazy():\n")[2].partition("\n\n")[0].splitlines()
    assert len([line for line in statements if "yield" not in line]) <= 5, found.source
    script = tmp_path / "found.py"
    script.write_text(found.source)
    subprocess.run([sys.executable, script], check=True)  # it passes on the real scheduler


def test_the_verifier_sees_a_read_on_the_wrong_side_of_a_write(patch):
    """Edges follow the order of the steps, so only the graph's states can show that it is wrong."""

    def make_steps(graph, fusion):
        made = steps.make_steps(graph, fusion)
        made.steps.reverse()
        return made

    patch.setattr(schedule, "make_steps", make_steps)
    with pytest.raises(CompilerError, match="the write must come second"):
        lg.realize(*reader_then_write())
    x = lg.asarray([1, 2], lg.int32)
    x[0] = 5
    x[:] = 6
    with pytest.raises(CompilerError, match="reversed"):
        x.realize()


@pytest.mark.parametrize("window", [2, 1024])
def test_the_verifier_misses_no_edge_that_is_needed(patch, window):
    """The scheduler adds an edge of these kinds only between kernels that must be ordered."""
    patch.setattr(verify_module := sys.modules["lazygraph.schedule.verify"], "_WINDOW", window)
    calls, generator = [], random.Random(0)
    patch.setattr(schedule, "verify", lambda *given: calls.append(given))
    for _ in range(15):
        x = lg.asarray(np.zeros(8, np.int32))
        total = lg.asarray(np.zeros(2, np.int32))
        for _ in range(12):
            source, target = (slice(at, at + 2) for at in generator.choices(range(7), k=2))
            total = (total + x[source]).contiguous()
            x[target] = generator.choice([total, 1, 1])
        lg.plan(x, total)
    assert len(calls) == 15

    def edges_of(digraph):
        return [dict.fromkeys(digraph.pred[later], ()) for later in range(len(digraph))]

    for graph, made, edges in calls:
        needed = nx.transitive_reduction(whole := dependencies.as_digraph(edges))
        verify_module.verify(graph, made, edges_of(needed))
        for edge in needed.edges:
            with pytest.raises(CompilerError, match="they need an edge"):
                verify_module.verify(graph, made, edges_of(nx.restricted_view(whole, [], [edge])))


def test_regions_that_the_verifier_takes_to_interleave_share_no_byte():
    generator, count = random.Random(0), 0
    for _ in range(2000):
        steps = [1, *sorted(generator.sample([2, 3, 4, 6, 8, 12, 24], 2))]
        pair = [
            Region(generator.randrange(12), tuple((n, generator.randint(1, 3)) for n in steps))
            for _ in range(2)
        ]
        if sys.modules["lazygraph.schedule.verify"]._interleave(*pair):
            assert not pair[0].overlaps(pair[1])
            count += 1
    assert count > 100


def test_a_long_plan_is_verified(patch):
    drop_war_edges(patch)
    x = total = lg.asarray([1, 2], lg.int32)
    for _ in range(1100):
        total = (total + 1).contiguous()
    x[:] = 0
    with lg.configure(planner=False), pytest.raises(CompilerError, match="they need an edge"):
        lg.plan(x, total)


def test_check_orders_recaptures_an_older_jitted_function(patch):
    step = lg.jit(lambda x: (x + 10, x.assign(x * 2)))

    def build():
        return step(lg.asarray([1, 2], lg.int32))

    assert [result.tolist() for result in check_orders(build)] == [[11, 12], [2, 4]]
    plans.clear()
    drop_war_edges(patch)
    with lg.configure(verify=False), pytest.raises(AssertionError, match="replay=True"):
        check_orders(build)


def test_check_orders_compares_bits_and_needs_something_to_compare():
    zeros = iter([0.0, -0.0, 0.0])
    with pytest.raises(AssertionError, match=r"it is -0\.0, not 0\.0"):
        check_orders(lambda: lg.asarray(next(zeros)))
    check_orders(lambda: lg.asarray([lg.nan]), orders=1)
    with pytest.raises(ValueError, match="gave none"):
        check_orders(lambda: None)


def test_kernel_counts():
    y = (lg.asarray([1.0], device="cpu") + 1).contiguous() * 2
    assert_kernel_count(2, y)
    with pytest.raises(AssertionError, match="expected 1 kernels, but there are 2\n  0: <add"):
        assert_kernel_count(1, y)


def test_state_that_is_not_fresh_is_not_blamed_on_the_order():
    total = lg.zeros(2)
    with pytest.raises(AssertionError, match="make its state afresh"):
        check_orders(lambda: total.assign(total + 1))
