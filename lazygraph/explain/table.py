"""An account as tables for the terminal. Every cell is a `Text`, so none is read as markup."""

from __future__ import annotations

from collections.abc import Iterable

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from .account import Account, KernelAccount

_COLOURS = {"RAW": "blue", "WAR": "dark_orange", "WAW": "red", "AFTER": "green"}


def tables(account: Account) -> Group:
    kernels = _table("#", "kernel, what it fuses, and where", "reads", "writes", "waits for")
    kernels.leading = 1
    has_devices = len({kernel.device for kernel in account.kernels}) > 1
    for number, kernel in enumerate(account.kernels):
        kernels.add_row(
            Text(str(number)),
            _description(kernel, has_devices),
            *(_lines(Text(touch.text) for touch in side) for side in (kernel.reads, kernel.writes)),
            _lines(
                Text.assemble(
                    f"{wait.kernel} ", (wait.kind, _COLOURS[wait.kind]), f" {wait.reason}"
                )
                for wait in kernel.waits
            ),
        )
    if any("*" in touch.text for k in account.kernels for touch in k.reads + k.writes):
        kernels.caption, kernels.caption_justify = "  * only some elements of this span", "left"
    buffers = _table("buffer", "type", "size", "role")
    for buffer in account.buffers:
        place = f" at byte {buffer.offset:,}" if buffer.offset is not None else ""
        role = buffer.role + place + f" on {buffer.device}" * has_devices
        buffers.add_row(*map(Text, (f"b{buffer.number}", buffer.type, buffer.size, role)))
    return Group(Text(account.summary), *[kernels, buffers] * bool(account.kernels))


def _table(first: str, *titles: str) -> Table:
    columns = (Column(title, overflow="fold") for title in titles)
    return Table(Column(first, justify="right", no_wrap=True), *columns, box=box.SIMPLE_HEAD)


def _lines(lines: Iterable[Text]) -> Text:
    return Text("\n").join(lines)


def _description(kernel: KernelAccount, has_devices: bool) -> Group:
    title = Text.assemble((kernel.name, "bold"), f" on {kernel.device}" * has_devices)
    if kernel.fused != kernel.name:
        title.append(f": {kernel.fused}")
    lines = [
        Text.assemble((s.place, "cyan"), " ", (s.text, "dim"), no_wrap=True, overflow="ellipsis")
        for s in kernel.statements
    ]
    return Group(title, *lines)
