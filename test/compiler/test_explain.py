"""`plan.explain()` and `plan.save_html()`. The page is opened in Chromium, if there is one."""

import io
import re
import runpy
import shutil

import pytest
from conftest import lacking
from targets import add_into

import lazygraph as lg
from lazygraph.nn.functional import silu

HOSTILE = "</script><img src=x onerror=alert(1)>[bold]$data \x1b[2J"
PROGRAM = """\
import lazygraph as lg
x, other = lg.ones((8, 8)).realize(), lg.ones(8).realize()
total = lg.exp(x)  # {}
total = total.sum(axis=1)
x[:4] = 0
x[:, 0] = 1
other = lg.Tensor(other.uop.after(x.uop.store(x.T.uop)))
plan = lg.plan(total, other * 2)
"""


def planned(folder, name="model.py", comment=""):
    (folder / name).write_text(PROGRAM.format(comment), encoding="utf-8")
    return runpy.run_path(str(folder / name))["plan"]


def explained(plan):
    plan.explain(file := io.StringIO())
    return file.getvalue()


def rows(plan):
    """The text of each kernel's row, on one line."""
    table = explained(plan).partition("buffer   type")[0]
    return [" ".join(row.split()) for row in re.split(r"\n +\d+   ", table)[1:]]


def chain(count):
    x = lg.ones(1 << 14).realize()
    for _ in range(count):
        x = (x * 2).contiguous()
    return lg.plan(x)


def test_the_table_tells_what_was_fused_from_where_and_why_it_waits(device, tmp_path):
    plan = planned(tmp_path)
    before = rows(plan)
    assert before[:3] == [
        "exp_sum: exp, sum b0 b2 model.py:3 total = lg.exp(x) # "
        "model.py:4 total = total.sum(axis=1)",
        "store b0[0:32] 0 WAR overwrites b0 model.py:5 x[:4] = 0",
        "store b0[0:57]* 0 WAR overwrites b0 model.py:6 x[:, 0] = 1 1 WAW overwrites b0",
    ]
    assert "1 RAW reads b0" in before[3] and "4 AFTER explicit" in before[5]
    assert re.search(r"b0 +float32\[8, 8\] +256 B +updated", explained(plan))
    plan.run()
    assert rows(plan) == before


def test_an_edge_that_reuse_needs_names_both_buffers():
    assert "1 WAR b3 reuses b1" in rows(chain(4))[2]


def test_a_custom_kernel_shows_the_argument_that_was_spliced_into_it():
    x = lg.ones((2, 1024)).realize()
    add_into(x, lg.exp(lg.ones((2, 1024)).realize()))
    (row,) = rows(lg.plan(x))
    assert row.startswith("add_into: exp, add_into") and "test_explain.py:" in row


def test_a_transfer_and_an_empty_plan(device):
    x = lg.ones(3, device="cpu").realize()
    assert "0 kernels" in explained(lg.plan(x))
    text = explained(lg.plan((x + 1).to_device(device) * 2))
    assert ("transfer on opencl" in text) == (device == "opencl")


def test_the_same_work_from_two_lines_is_one_cached_plan_with_its_own_lines():
    x, y = lg.ones(3).realize(), lg.zeros(3).realize()
    first = lg.plan(-x)
    second = lg.plan(-y)
    assert first._evaluation.schedule is second._evaluation.schedule
    assert "first = lg.plan" in explained(first) and "second = lg.plan" in explained(second)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lg.astype(x, lg.int32),
        lambda x: x.astype(lg.int32) + x,
        lambda x: lg.tanh(x),
        lambda x: lg.add(x, x[0]),
        lambda x: lg.where(x > 0, x, 1),
        lambda x: lg.matmul(x, x),
        lambda x: x.contiguous(),
        lambda x: silu(x),
    ],
)
def test_an_operation_belongs_to_the_innermost_line_outside_the_library(call):
    text = explained(lg.plan(call(lg.ones((2, 2)).realize())))
    assert re.findall(r"\w+\.py:(\d+)", text) == [str(call.__code__.co_firstlineno)]


def test_the_terminal_shows_users_text_as_text(tmp_path):
    text = explained(planned(tmp_path, "[red]a.py", "[bold]\x1b[2J"))
    assert r"[red]a.py:3 total = lg.exp(x)  # [bold]\x1b[2J" in text and "\x1b" not in text


def test_too_large_a_plan_is_refused_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr("lazygraph.explain.page.MAX_KERNELS", 3)
    with pytest.raises(ValueError, match="up to 3 kernels and this plan has 4"):
        chain(4).save_html(tmp_path / "plan.html")
    assert chain(4)._repr_html_() is None and not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def browser(graphviz):
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        lacking("Chromium is not installed")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=[f"--disable-{x}" for x in quiet]
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens a plan's page, which must raise nothing, log nothing and ask for nothing."""
    path, problems = tmp_path / "plan.html", []
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda asked: asked.url == path.as_uri() or problems.append(asked.url))

    def opened(plan, is_inline=False):
        if is_inline:
            path.write_text(plan._repr_html_(), encoding="utf-8")
        else:
            plan.save_html(path)
        page.goto(path.as_uri())
        return page.frame_locator("iframe") if is_inline else page

    yield opened
    page.close()
    assert not problems


def test_the_page_shows_the_graph_the_memory_and_the_source(device, show, tmp_path):
    page = show(plan := planned(tmp_path))
    assert page.locator(".kernel").count() == len(plan.kernels)
    assert page.locator(".edge:not(.implied)").count() == plan.graph.number_of_edges()
    colours = {
        page.locator(f".edge.{kind}").first.evaluate("edge => getComputedStyle(edge).stroke")
        for kind in ("RAW", "WAR", "WAW", "AFTER")
    }
    assert len(colours) == 4
    page.locator(".kernel").nth(2).click()
    assert page.text_content("pre") == plan.kernels[2].source
    page.get_by_text("Tile program").click()
    page.locator("aside a", has_text="0 exp_sum").click()
    assert page.text_content("pre") == plan.kernels[0].program
    assert "b2 float32[8, 1], 32 B" in page.text_content("#memory .buffer.written")
    assert "Nothing to run" in show(lg.plan()).text_content("aside")


@pytest.mark.parametrize("is_inline", [False, True])
def test_the_page_shows_users_text_as_text(show, tmp_path, is_inline):
    page = show(planned(tmp_path, "<b>&amp;\"'.py", HOSTILE), is_inline)
    details = page.locator("aside").text_content()
    assert "<b>&amp;\"'.py:3" in details and HOSTILE.replace("\x1b", r"\x1b") in details
    assert page.locator("img, b").count() == 0
    assert str(tmp_path) not in (tmp_path / "plan.html").read_text(encoding="utf-8")


def test_any_of_500_kernels_is_a_search_or_a_click_away(show):
    page = show(chain(500))

    def chosen():
        box, canvas = (page.locator(x).bounding_box() for x in (".kernel.chosen", "#canvas"))
        assert 0 < box["y"] - canvas["y"] < canvas["height"] and box["height"] > 30
        return int(page.text_content("aside h2").split()[0])

    chart = page.locator("#memory").bounding_box()
    page.mouse.click(chart["x"] + chart["width"] / 2, chart["y"] + 20)
    assert 220 < (middle := chosen()) < 260
    page.keyboard.press("ArrowRight")
    assert chosen() == middle + 1
    page.fill("#search", "b400")
    assert page.text_content("#matches").startswith("2 found") and chosen() == 399
    page.press("#search", "Enter")
    assert chosen() == 400


def test_the_page_outlasts_having_no_room(show, tmp_path):
    page = show(planned(tmp_path))
    for width in (40, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("new Promise(go => requestAnimationFrame(() => requestAnimationFrame(go)))")
    assert page.locator("#memory .buffer.written").count() == 1
