"""Draw performance.svg from the ratios in the tables of performance.md. Needs matplotlib."""

import re
from pathlib import Path

PAGE = Path(__file__).with_name("performance.md")
INK, BLUE, ORANGE = "#768390", "#3987e5", "#d9722b"  # each legible on white and on black
STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "lazygraph",  # the same figures give the same file
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "ytick.left": False,
    "figure.constrained_layout.hspace": 0.08,
    **dict.fromkeys(["text.color", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
}


def ratios(heading):
    """Of the first table under a heading: the Ratio columns, each by the names of the rows."""
    section = PAGE.read_text(encoding="utf-8").split(f"# {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    names = [", ".join(row[: 2 if "Weights" in header else 1]) for row in rows]
    return [
        {name: float(row[at]) for name, row in zip(names, rows)}
        for at, title in enumerate(header)
        if title == "Ratio"
    ]


def figures():
    prefill, decode = ratios("CPU")
    (cases,), (networks,) = ratios("Ordinary tensor code"), ratios("Networks and training")
    return prefill, decode, cases, networks


def draw_bars(axes, title, ratios, colour):
    bars = axes.barh(list(ratios), list(ratios.values()), 0.62, color=colour)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set(title=title, xticks=[1], xticklabels=["llama.cpp"], ylim=(len(ratios) - 0.4, -0.6))
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")


def draw_dots(axes, title, rows):
    for name, ratios in rows.items():
        label = [f"{len(ratios)} {name}"] * len(ratios)
        axes.scatter(list(ratios.values()), label, color=BLUE, alpha=0.6, linewidths=0)
        case, least = min(ratios.items(), key=lambda item: item[1])
        if least < 0.5:  # an outlier deserves its name
            axes.text(least + 0.06, label[0], case.replace("`", ""), va="center")
    axes.set(title=title, xlim=(0, None), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")


def main():
    import matplotlib.pyplot as plt

    plt.rcParams.update(STYLE)
    prefill, decode, cases, networks = figures()
    reach = [1.12 * max(prefill.values()), 0.9 + max(decode.values())]  # on one scale
    figure, axes = plt.subplot_mosaic(
        [["prefill", "decode"], ["rest", "rest"]],
        figsize=(7.5, 1.9 + 0.22 * len(prefill)),
        width_ratios=reach,
        height_ratios=[len(prefill), 2.4],
        layout="constrained",
    )
    draw_bars(axes["prefill"], "Prefill, in multiples of llama.cpp", prefill, BLUE)
    draw_bars(axes["decode"], "Decode", decode, ORANGE)
    axes["prefill"].set(xlim=(0, reach[0]))
    axes["decode"].set(xlim=(0, reach[1]), yticks=[])
    rest = {"tensor cases": cases, "networks and steps": networks}
    draw_dots(axes["rest"], "Other code, in multiples of its quickest peer", rest)
    # The description lets a test see that the chart is current, without drawing it.
    metadata = {"Description": repr(figures()), "Date": None}
    figure.savefig(PAGE.with_suffix(".svg"), transparent=True, metadata=metadata)


if __name__ == "__main__":
    main()
