"""The limits that the manual states, other than those on shapes and on compiled code."""

import io
import json

import pytest

import lazygraph as lg


def test_too_many_threads_are_refused():
    x = lg.arange(3, device="cpu")
    with lg.configure(threads=1025), pytest.raises(ValueError, match="from 1 to 1024, not 1025"):
        x.realize()
    assert x.tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_function_keeps_its_64_newest_captures():
    function, x = lg.jit(lambda x, label: x + 1), lg.asarray([1])
    for label in [*range(65), 1]:
        function(x, label)
    assert function.captures == 65
    assert function(x, 0).item() == 2 and function.captures == 66


def test_a_trace_keeps_the_last_runs_and_the_totals_count_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr("lazygraph.runtime.profile._MAX_RUNS", 3)
    x = lg.asarray([1])
    with lg.profile() as profile:
        for _ in range(5):
            (x + 1).realize()
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (sum(event["ph"] == "X" for event in events), profile.kernels[0].calls) == (3, 5)


def test_past_64_pending_accesses_a_write_follows_them_all():
    x, table = lg.zeros(70, lg.int32).realize(), io.StringIO()
    for at in range(70):
        x[at] = 7
    plan = lg.plan(x)
    assert not plan.graph.subgraph(range(65)).edges and plan.graph.in_degree[65] == 65
    plan.explain(table)
    assert "too many accesses" in table.getvalue()
    plan.run()
    assert x.tolist() == [7] * 70
