"""The tables of attention and of the layer operations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from layer_suites import ATTENTION_PEERS, LAYER_SUITES, OPS_MIN_BYTES, LayerSuite
from tables import Times, ratio, speedup, table


@dataclass
class Reading:
    """A measurement, or with `failure` the reason that there is none."""

    suite: str
    side: str
    cell: str
    launch: str | None = None
    microseconds: float = 0
    gb_per_s: float | None = None
    tflop_per_s: float | None = None
    ceiling_share: float | None = None
    error: float | None = None
    schedule: str | None = None
    failure: str | None = None


class Score(NamedTuple):
    """What a cell has to compare with its suite's floor and goal, if it is held to them."""

    value: float
    cell: str
    is_held: bool


def shown(suite: LayerSuite, value: float) -> str:
    return ratio(value) if suite.peers else f"{value:.1f} µs" if suite.calls else f"{value:.0%}"


def score(suite: LayerSuite, kukri: Reading, times: Times, peers: Sequence[str]) -> Score | None:
    if not suite.calls:
        is_large = (kukri.gb_per_s or 0) * kukri.microseconds * 1e3 >= OPS_MIN_BYTES
        return Score(kukri.ceiling_share, kukri.cell, is_large) if kukri.ceiling_share else None
    value = speedup(times, peers, "dependent") if suite.peers else kukri.microseconds
    is_held = any(str(call) == kukri.cell and call.is_held for call in suite.calls)
    return Score(value, kukri.cell, is_held) if value else None


def details(suite: LayerSuite, readings: Sequence[Reading]) -> tuple[str, list[Score]]:
    """A line for each cell, and the cells' scores."""
    cells: dict[str, Times] = defaultdict(dict)
    for reading in readings:
        side = reading.launch or "dependent" if reading.side == "kukri" else reading.side
        cells[reading.cell][side] = reading.microseconds
    own = {r.cell: r for r in readings if r.side == "kukri" and r.launch != "plain"}
    peers = [peer for peer in suite.peers if any(peer in times for times in cells.values())]
    scores = {cell: s for cell, r in own.items() if (s := score(suite, r, cells[cell], peers))}

    def line(cell: str, times: Times) -> list[str]:
        rates = [own[cell].gb_per_s, own[cell].tflop_per_s] if cell in own else [None, None]
        return [
            cell,
            *(f"{times[side]:.1f}" if side in times else "-" for side in [*suite.launches, *peers]),
            *(f"{rate:.0f}" if rate else "-" for rate in rates),
            shown(suite, scores[cell].value) if cell in scores else "-",
        ]

    launches = ["Kukri" + f", {launch}" * (launch != "dependent") for launch in suite.launches]
    sides = [f"{side}, µs" for side in [*launches, *map(ATTENTION_PEERS.__getitem__, peers)]]
    last = "Speedup" if suite.peers else "Time" if suite.calls else "Share of bandwidth"
    header = ["Queries x keys" if suite.calls else "Operation", *sides, "GB/s", "TFLOP/s", last]
    return table(header, (line(*item) for item in cells.items())), list(scores.values())


def summarize(suite: LayerSuite, scores: Sequence[Score]) -> Iterator[list[str]]:
    for is_held in (True, False):
        if alike := [score for score in scores if score.is_held == is_held]:
            worst = (min if suite.goal > suite.floor else max)(alike)
            yield [
                suite.name + ", other shapes" * (not is_held),
                str(len(alike)),
                shown(suite, geometric_mean(score.value for score in alike)),
                f"{shown(suite, worst.value)} ({worst.cell})",
                *(shown(suite, limit) if is_held else "-" for limit in (suite.floor, suite.goal)),
            ]


def layer_sections(readings: Sequence[Reading]) -> Iterator[str]:
    summary: list[list[str]] = []
    for suite in LAYER_SUITES.values():
        if good := [r for r in readings if r.suite == suite.name and not r.failure]:
            lines, scores = details(suite, good)
            yield from (f"## {suite.name}: {suite.title}", lines)
            summary += summarize(suite, scores)
    if summary:
        yield "## Attention and the layer operations"
        yield table(["Suite", "Cells", "Geometric mean", "Worst cell", "Floor", "Goal"], summary)
