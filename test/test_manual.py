"""Pages whose snippets check their own results."""

import re
from pathlib import Path

import pytest


def snippets(page):
    text = (Path(__file__).parents[1] / page).read_text(encoding="utf-8")
    return "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/gradients.md",
        "docs/inspecting.md",
        "docs/layers.md",
        "docs/training.md",
        "docs/tensors.md",
        "docs/weights.md",
    ],
)
def test_the_snippets_run(page, tmp_path, monkeypatch, request):
    if "save_html" in snippets(page):
        request.getfixturevalue("graphviz")
    monkeypatch.chdir(tmp_path)  # some save files
    assert "assert" in snippets(page)
    exec(snippets(page), {})
