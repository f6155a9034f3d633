"""Bring api.md up to date with the signatures and docstrings. With --check, only compare.

A heading in backticks names a module or class. Under it, each public name must be either in the
second column of a table, or an entry of a list. To add an entry, write "- `name()`:" and run this;
without the brackets it gets no signature.
"""

import difflib
import inspect
import pkgutil
import re
import sys
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
ENTRY = re.compile(r"^- `([\w.]+)(\(?).*(?:\n  .*)*", re.MULTILINE)
SECOND_COLUMN = re.compile(r"^\|[^|]*\|([^|]*)", re.MULTILINE)


def public_names(scope):
    names = scope.__all__ if inspect.ismodule(scope) else vars(scope)
    return {name for name in names if not name.startswith("_")}


def signature(function):
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return re.sub(r"dtype\('(\w+)'\)", r"\1", str(inspect.Signature(bare)))


def entry(scope, name, is_called):
    thing = pkgutil.resolve_name(f"{scope}.{name}")
    if not thing.__doc__:
        sys.exit(f"{scope}.{name} has no docstring")
    summary = " ".join(thing.__doc__.split("\n\n")[0].split())
    head = f"- `{name}{signature(thing) if is_called else ''}`:"
    return "\n  ".join([head, *textwrap.wrap(summary, 98, break_on_hyphens=False)])


def refreshed(section):
    if not (heading := re.match(r"## `([\w.]+)`", section)):
        return section
    scope = heading[1]
    named = {name for name, _ in ENTRY.findall(section) if "." not in name}
    named |= set(re.findall(r"`(\w+)`", "".join(SECOND_COLUMN.findall(section))))
    if named != (public := public_names(pkgutil.resolve_name(scope))):
        sys.exit(f"{scope}: api.md lacks {sorted(public - named)}; remove {sorted(named - public)}")
    return ENTRY.sub(lambda found: entry(scope, *found.groups()), section)


if __name__ == "__main__":
    old = PAGE.read_text(encoding="utf-8")
    new = "".join(map(refreshed, re.split(r"^(?=## )", old, flags=re.MULTILINE)))
    if "--check" not in sys.argv:
        PAGE.write_text(new, encoding="utf-8")
    elif new != old:
        changes = difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm="")
        sys.exit("\n".join(["api.md is out of date: run python docs/api.py", *changes]))
