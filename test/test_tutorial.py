"""The tutorial's snippets and its example, which check their own results."""

import inspect
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def snippets():
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    return "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))


def test_the_snippets_run(device):
    exec(snippets(), {})


def test_the_example_runs_the_tutorials_kernel(device):
    example = runpy.run_path(str(ROOT / "examples" / "selective_scan.py"))
    example["main"]()
    assert inspect.getsource(example["selective_scan"]) in snippets()
