"""The manual: its snippets run and print what it shows, and its links lead somewhere."""

import inspect
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tiny_models
from conftest import open_opencl
from ranks import succeed

from lazygraph import llm

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# A snippet, and the block right after it, if that is its output.
SNIPPET = re.compile(r"```python\n(.*?)```(?:\n\n```(text|llvm|asm|c)\n(.*?)```)?", re.DOTALL)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def snippets(page):
    return "".join(code for code, _, _ in SNIPPET.findall(read(page)))


def loosely(text):
    """Without the numbers of generated values, or the widths of tables."""
    text = re.sub(r"\b[vt]\d+\b|\bi\d{3,}\b|─+", "_", text)
    return " ".join(text.split())


def assert_shows(printed, shown):
    rest = loosely(printed)
    for piece in shown.split("..."):
        at = rest.find(loosely(piece))
        assert at >= 0, f"the manual shows\n{piece}\nbut its snippet prints\n{printed}"
        rest = rest[at + len(loosely(piece)) :]
    assert "..." in shown or loosely(shown) == loosely(printed)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a page's snippets as one file, and gives the names that they define."""

    def run(page, unchecked=()):
        monkeypatch.chdir(tmp_path)  # some save files
        path, names, lines = tmp_path / "example.py", {}, 0
        path.write_text(snippets(page), encoding="utf-8")  # plans quote it
        for code, language, shown in SNIPPET.findall(read(page)):
            exec(compile("\n" * lines + code, path, "exec"), names)
            lines += code.count("\n")
            printed = capsys.readouterr().out
            if language == "asm":  # their order and operands are LLVM's choice
                assert set(re.findall(r"^ +(\w+)", shown, re.MULTILINE)) <= set(printed.split())
            elif shown and language not in unchecked:
                assert_shows(printed, shown)
        return names

    return run


SPECIAL = ("distributed", "generation", "kernels", "tour", "tutorial")  # the first needs mpiexec


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page) and Path(page).stem not in SPECIAL]
)
def test_the_snippets_run(page, run, request):
    if "save_html" in snippets(page):
        request.getfixturevalue("graphviz")
    if '"opencl"' in snippets(page):
        open_opencl()
    assert "assert" in snippets(page)
    run(page)


def test_the_tour_shows_what_the_compiler_makes(run):
    run("docs/tour.md", unchecked=["c"] if open_opencl().is_gpu else [])  # it shows PoCL's code


def test_the_tutorial_runs(run, device):
    run("docs/tutorial.md")
    example = runpy.run_path(str(ROOT / "examples" / "selective_scan.py"))
    example["main"]()
    assert inspect.getsource(example["selective_scan"]) in snippets("docs/tutorial.md")


def test_the_chat_runs_on_a_tiny_model(run, tmp_path, monkeypatch):
    model = llm.load(tiny_models.write(tmp_path, "qwen35"), "cpu", max_context=512, exact=True)
    monkeypatch.setattr(llm, "load", lambda name: model)
    roles = [message["role"] for message in run("docs/generation.md")["chat"].messages]
    assert roles == ["system", "user", "assistant", "user", "assistant"]


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", re.sub(r"`.*?`", "", prose(page)))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_commands_name_what_exists(page):
    for name, anchor in links(page):
        target = (ROOT / page).parent / (name or Path(page).name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    for script in re.findall(r"\b(?:benchmarks|docs|examples)/\w+\.py", read(page)):
        assert (ROOT / script).exists()


def test_every_page_and_example_is_linked():
    assert {name for name, _ in links("README.md")} >= set(PAGES[1:])
    linked = {Path(name).name for page in PAGES for name, _ in links(page)}
    assert linked >= {path.name for path in ROOT.glob("examples/*.py")}


def test_the_chart_shows_the_tables():
    figures = runpy.run_path(str(ROOT / "docs" / "chart.py"))["figures"]()
    drawn = ElementTree.fromstring(read("docs/performance.svg")).findtext(".//{*}description")
    assert drawn == repr(figures), "run python docs/chart.py"


def test_the_reference_is_current():
    succeed(1, str(ROOT / "docs" / "api.py"), "--check")  # importing `distributed` starts MPI
