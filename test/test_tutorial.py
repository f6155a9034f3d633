"""The tutorial's snippets and its example, which check their own results."""

import inspect
import runpy
from pathlib import Path

from test_manual import snippets

ROOT = Path(__file__).parents[1]


def test_the_snippets_run(device):
    exec(snippets("docs/tutorial.md"), {})


def test_the_example_runs_the_tutorials_kernel(device):
    example = runpy.run_path(str(ROOT / "examples" / "selective_scan.py"))
    example["main"]()
    assert inspect.getsource(example["selective_scan"]) in snippets("docs/tutorial.md")
