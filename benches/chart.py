"""Draws the cost of verification from the table that models.py prints."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ROW = re.compile(r"\| 8b: verifying (\d+) at depth 1024 \| ([\d.]+) ms \| ([\d.]+) ms")


def draw(markdown: str, file: Path) -> None:
    tokens, *sides = zip(*(map(float, row) for row in ROW.findall(markdown)), strict=True)
    figure = Figure(figsize=(7.2, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, colour, times in zip(("llama.cpp", "Kukri"), ("0.45", "C3"), sides, strict=True):
        axes.plot(tokens, times, "o-", color=colour, label=name)
        for point in zip(tokens, times, strict=True):
            label = f"{point[1]:.1f}"
            axes.annotate(label, point, (0, 6), "data", "offset points", color=colour, ha="center")
    axes.set_xscale("log", base=2)
    axes.set_xticks(tokens, [f"{count:.0f}" for count in tokens])
    axes.set(xlabel="Tokens verified in one step", ylabel="ms", ylim=(0, 1.12 * max(sides[0])))
    axes.set_title("Llama 3.1 8B's shapes in Q4_K_M, at depth 1024")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # The same table gives the same bytes, and text stays text.
    with rc_context({"svg.hashsalt": "kukri", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
