"""`lg.plan`: accesses, hazards by region, memory, and running in other orders."""

import networkx as nx
import numpy as np
import pytest
from targets import add_into

import lazygraph as lg
from lazygraph.testing import assert_kernel_count, scrambled

pytestmark = pytest.mark.usefixtures("device")


def ramp(*shape):
    return lg.asarray(np.arange(np.prod(shape), dtype=np.int32).reshape(shape)).realize()


def kinds(plan):
    return {(first, second): found for first, second, found in plan.graph.edges(data="kinds")}


def test_each_kind_of_hazard():
    x = ramp(8)
    before = x + 1
    x[:4] = 0
    x[2:6] = 1
    after = x + 1
    plan = lg.plan(before, after)
    assert kinds(plan) == {
        (0, 1): {"WAR"}, (0, 2): {"WAR"}, (1, 2): {"WAW"}, (1, 3): {"RAW"}, (2, 3): {"RAW"},
    }  # fmt: skip
    assert plan.kernels[0].writes[0].overlaps(before) and plan.kernels[0].reads[0].overlaps(x)
    assert all(kernel.name and kernel.source for kernel in plan.kernels)


@pytest.mark.parametrize(
    ("first", "second", "meet"),
    [
        ("[:2]", "[2:]", False),
        ("[::2]", "[1::2]", False),
        ("[:, :2]", "[:, 2:]", False),
        ("[0]", ".T[0]", True),
        ("[low : low + 1]", "[2:]", False),
        ("[any : any + 1]", "[2:]", True),
        ("[:2][rows]", "[2:]", False),
        ("[rows]", "[2:]", True),
    ],
)
def test_writes_are_ordered_only_if_their_regions_can_meet(first, second, meet):
    x, low, any = ramp(4, 4), lg.variable("at", 0, 1).bind(0), lg.variable("at", 0, 3).bind(0)
    names = {"x": x, "low": low, "any": any, "rows": lg.asarray([0]).realize()}
    exec(f"x{first} = 1; x{second} = 2", names)
    plan = lg.plan(x)
    writers = [at for at, kernel in enumerate(plan.kernels) if kernel.writes[0].overlaps(x)]
    assert len(writers) == 2
    assert nx.has_path(plan.graph, *writers) == meet


def test_a_cache_update_costs_its_slice():
    cache, new = lg.zeros((2, 1024, 8), lg.int32).realize(), ramp(2, 1, 8)
    cache[:, 5:6] = new * 2
    plan = lg.plan(cache)
    [kernel] = plan.kernels
    [write] = kernel.writes
    assert (plan.peak_bytes, write.region.nbytes) == (0, new.nbytes)
    assert write.overlaps(cache[1, 5]) and not write.overlaps(cache[:, 6:])
    assert not write.overlaps(new)
    plan.run()
    assert cache[1, 5].tolist() == list(range(16, 32, 2))


def test_a_write_stays_in_place_while_its_old_state_has_readers():
    x = ramp(1024)
    total = x.sum()
    x += 1
    assert lg.plan(x).peak_bytes == total.nbytes
    assert (x[:2].tolist(), total.item()) == ([1, 2], 523776)


def packed():
    conv, new, rec = ramp(3, 1), ramp(1, 1), ramp(1, 1)
    window = lg.concat([conv, new + 7])
    q = window.sum(0, lg.int32, keepdims=True)
    state = lg.Tensor(rec.uop.after(conv.uop.store(window[-3:].uop)))
    del window
    add_into(state, q)
    return conv, state, lg.plan(state, conv)


def test_a_packed_store_belongs_to_its_target_in_every_order():
    conv, state, plan = packed()
    [store], [scan] = (
        [at for at, kernel in enumerate(plan.kernels) if kernel.writes[0].overlaps(target)]
        for target in (conv, state)
    )
    assert kinds(plan)[store, scan] == {"AFTER"}
    assert any("WAR" in found for (_, second), found in kinds(plan).items() if second == store)
    orders = list(nx.all_topological_sorts(plan.graph))
    assert len(orders) > 1
    for order in orders:
        conv, state, plan = packed()
        plan.run(order)
        assert (conv.numpy().ravel().tolist(), state.item()) == ([1, 2, 7], 10)


def test_an_after_waits_for_every_store_that_it_carries():
    x, carrier, value = ramp(4), ramp(2), ramp(2)
    lg.Tensor(carrier.uop.after(x[:2].uop.store(value.uop), x[2:].uop.store(value.uop)))
    assert kinds(lg.plan(carrier + 1)) == {(0, 2): {"AFTER"}, (1, 2): {"AFTER"}}


def test_transfers_are_nodes(device):
    y = (lg.asarray([1, 2], lg.int32, "cpu") + 1).to_device(device).to_device("cpu") + 1
    plan = lg.plan(y)
    assert [kernel.name for kernel in plan.kernels].count("transfer") == 2 * (device != "cpu")
    assert nx.is_weakly_connected(plan.graph)


def chain(x):
    for _ in range(8):
        x = (x + 1).contiguous()
    return x


def test_temporaries_share_memory():
    x = ramp(1024)
    assert lg.plan(chain(x)).peak_bytes == 3 * x.nbytes
    with lg.configure(planner=False):
        assert lg.plan(chain(x)).peak_bytes == 8 * x.nbytes


def test_poison_fills_a_temporary_after_its_last_use(device, monkeypatch):
    y, upload, poisoned = chain(ramp(1024)), lg.get_device(device).upload, []

    def record(buffer, data, offset=0):
        poisoned.append(data.nbytes)
        upload(buffer, data, offset)

    monkeypatch.setattr(lg.get_device(device), "upload", record)
    with scrambled(None, poison=True):
        assert y[:2].tolist() == [8, 9]
    assert poisoned.count(y.nbytes) == 1 + 7  # the result when it is allocated, and each temporary


def test_a_bad_order_is_refused():
    y = chain(ramp(1024))
    plan = lg.plan(y)
    with pytest.raises(ValueError, match="before"):
        plan.run(reversed(range(8)))
    with pytest.raises(ValueError, match="once"):
        plan.run([0])
    plan.run(range(8))
    assert_kernel_count(0, y)


@pytest.mark.parametrize(
    "event", ["plan.run()", "x.realize()", "x += 1", "source[0] = 1; x.numpy()"]
)
def test_a_stale_plan_raises(event):
    x, source = ramp(8), ramp(8)
    x += source
    plan = lg.plan(x)
    exec(event, {"plan": plan, "x": x, "source": source})
    with pytest.raises(lg.StaleError):
        plan.run()
    assert x[-1].item() == 14 + (event == "x += 1")


def test_a_plan_that_is_kept_does_not_run_its_writes_again():
    x, source = ramp(8), ramp(8)
    x += source
    x += source
    plan = lg.plan(x)
    plan.run()
    source += 1
    source.realize()
    assert x[-1].item() == 21


def test_long_programs_need_no_recursion():
    x = ramp(8)
    for _ in range(1500):
        x += 1
    assert x[0].item() == 1500


def test_a_plan_still_runs_after_a_reader_that_it_evaluates_is_dropped():
    x = lg.asarray([1, 2])
    reader = x * 10
    later = reader + 1
    x += 5
    plan = lg.plan(x)
    del reader
    plan.run()
    assert (x.tolist(), later.tolist()) == ([6, 7], [11, 21])
