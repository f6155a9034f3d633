"""An account as one page that needs no network.

The page gets its content as JSON, and its script makes only text nodes of it.
"""

from __future__ import annotations

import html
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, NamedTuple

from .account import Account, KernelAccount

if TYPE_CHECKING:
    import networkx as nx

MAX_KERNELS = 2000  # laying out a tangled graph takes about quadratic time
_LETTER, _MAX_LETTERS = 7.3, 30  # pixels of the page's monospaced font, and letters in a box


class Listing(NamedTuple):
    program: str
    source: str


def page(account: Account, graph: nx.DiGraph[int], listings: Sequence[Listing]) -> str:
    from .drawing import draw

    labels = [_label(number, kernel) for number, kernel in enumerate(account.kernels)]
    distinct = {listing: at for at, listing in enumerate(dict.fromkeys(listings))}
    widths = [round(max(map(len, label)) * _LETTER) + 20 for label in labels]
    data = asdict(account) | {
        "labels": labels,
        "drawing": asdict(draw(graph, widths)),
        "listings": [listing._asdict() for listing in distinct],
        "listingOf": [distinct[listing] for listing in listings],
    }
    frame, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    content = json.dumps(data).replace("<", r"\u003c")  # so that nothing in it ends its element
    return Template(frame).substitute(style=style, script=script, data=content)


def inline(document: str) -> str:
    """The page in a frame, which keeps its style and its script apart from a notebook's."""
    return (
        '<iframe title="lazygraph plan" sandbox="allow-scripts" '
        f'style="width:100%;height:640px;border:1px solid #8884" srcdoc="{html.escape(document)}">'
        "</iframe>"
    )


def _label(number: int, kernel: KernelAccount) -> list[str]:
    lines = [f"{number} {kernel.name}", kernel.statements[-1].place if kernel.statements else ""]
    return [s if len(s) <= _MAX_LETTERS else s[: _MAX_LETTERS - 1] + "…" for s in lines]
