"""Turns the rows of one run into Markdown: python3 benches/report.py RESULTS.json"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from layer_report import Reading, layer_sections
from suites import PACKING_FLOOR_GB_PER_S, PEER_TYPES, SUITES, Suite, Target
from tables import Times, ratio, speedup, table

NAMES = {peer: peer.title() for peer in PEER_TYPES} | {"cublas": "cuBLAS", "ggml": "ggml"}


@dataclass
class Row:
    """A measurement, or with `failure` the reason that there is none."""

    suite: str
    side: str
    type: str
    n: int
    k: int
    experts: int = 1
    used: int = 1
    m: int | None = None
    launch: str | None = None
    microseconds: float | None = None
    gb_per_s: float | None = None
    ceiling_share: float | None = None
    error: float | None = None
    schedule: str | None = None
    failure: str | None = None


class Cell(NamedTuple):
    type: str
    n: int
    k: int
    m: int


Cells = dict[Cell, Times]


def measured(cells: Cells, peers: Iterable[str]) -> list[str]:
    return [peer for peer in peers if any(peer in times for times in cells.values())]


def speedups(cells: Cells, peers: Sequence[str], launch: str = "dependent") -> dict[Cell, float]:
    return {cell: r for cell, times in cells.items() if (r := speedup(times, peers, launch))}


def mean(ratios: dict[Cell, float]) -> str:
    return ratio(geometric_mean(ratios.values()) if ratios else None)


def covered(target: Target, cells: Cells) -> Cells:
    types = [name for name in target.types if name in PEER_TYPES[target.peers[0]]]
    return {
        c: t for c, t in cells.items() if c.type in types and target.min_m <= c.m <= target.max_m
    }


def span(cells: Iterable[Cell]) -> str:
    ms = sorted({cell.m for cell in cells})
    return f"M = {ms[0]}" + (f" to {ms[-1]}" if len(ms) > 1 else "")


def summarize(suite: Suite, target: Target, cells: Cells) -> list[str] | None:
    cells = covered(target, cells)
    peers = measured(cells, target.peers)
    if not (ratios := speedups(cells, peers)):
        return None
    worst = min(ratios, key=lambda cell: ratios[cell])
    against = " and ".join(NAMES[peer] for peer in peers)
    types = list(dict.fromkeys(cell.type for cell in ratios))
    named = ", ".join(types) if len(types) <= 4 else f"{len(types)} types"
    return [
        suite.name,
        f"{'The faster of ' if len(peers) > 1 else ''}{against}, {named}, {span(ratios)}",
        f"{len(ratios)} of {len(cells)}",
        mean(ratios),
        mean(speedups(cells, peers, "plain")),
        f"{ratio(ratios[worst])} ({worst.type}, {worst.n} x {worst.k}, M = {worst.m})",
        ratio(target.floor) + (f", no cell under {target.cell_floor}x" * bool(target.cell_floor)),
        ratio(target.goal),
    ]


def details(suite: Suite, cells: Cells) -> str:
    """A line for each cell of one type."""
    peers = measured(cells, NAMES)
    rivals = [peer for peer in peers if peer != "cublas"] or peers
    launches = ["" if launch == "dependent" else f", {launch}" for launch in suite.launches]
    header = [
        "N x K",
        "M",
        *(f"Kukri{launch}" for launch in launches),
        *map(NAMES.__getitem__, peers),
    ]
    return table(
        [*header, *(f"Speedup{launch}" for launch in launches)],
        (
            [f"{cell.n} x {cell.k}", str(cell.m)]
            + [f"{times[side]:.1f}" if side in times else "-" for side in [*suite.launches, *peers]]
            + [ratio(speedup(times, rivals, launch)) for launch in suite.launches]
            for cell, times in cells.items()
        ),
    )


def overview(suite: Suite, cells: Cells, rows: Sequence[Row]) -> str:
    """A line for each type: its speedups, as geometric means over the shapes."""
    ms = sorted({cell.m for cell in cells})
    many = covered(suite.targets[-1], cells)

    def line(name: str) -> list[str]:
        ratios = {c: r for c, r in speedups(cells, suite.peers).items() if c.type == name}
        shares = [r.ceiling_share for r in rows if (r.type, r.m) == (name, 1) and r.ceiling_share]
        return [
            name,
            f"{geometric_mean(shares):.0%}" if shares else "-",
            *(mean({c: r for c, r in ratios.items() if c.m == m}) for m in ms),
            mean({c: r for c, r in ratios.items() if c in many}),
        ]

    header = ["Type", "Bandwidth, M = 1", *(f"M = {m}" for m in ms), span(many) if many else "Mean"]
    return table(header, map(line, dict.fromkeys(cell.type for cell in cells)))


def section(suite: Suite, cells: Cells, rows: Sequence[Row]) -> Iterator[str]:
    yield f"## {suite.name}: {suite.title}"
    if suite.name == "pack":
        header = ["Type", "N x K", f"GB/s (floor {PACKING_FLOOR_GB_PER_S})"]
        yield table(header, ([r.type, f"{r.n} x {r.k}", f"{r.gb_per_s:.0f}"] for r in rows))
    elif suite.name == "types":
        yield overview(suite, cells, rows)
    else:
        for name, experts, used in dict.fromkeys((r.type, r.experts, r.used) for r in rows):
            yield f"### {name}{f', {used} of {experts} experts' if experts > 1 else ''}, µs"
            yield details(suite, {c: t for c, t in cells.items() if c.type == name})


def markdown(gpu: str, rows: Sequence[Row], readings: Sequence[Reading]) -> str:
    """The summary comes last, where a terminal or a log's tail shows it."""
    parts, summary = [f"# Kukri on {gpu}"], []
    for suite in SUITES.values():
        good = [row for row in rows if row.suite == suite.name and not row.failure]
        cells: Cells = defaultdict(dict)
        for row in good:
            if row.m and row.microseconds:
                cells[Cell(row.type, row.n, row.k, row.m)][row.launch or row.side] = (
                    row.microseconds
                )
        if good:
            parts += section(suite, cells, good)
        summary += [line for target in suite.targets if (line := summarize(suite, target, cells))]
    parts += layer_sections(readings)
    if summary:
        header = ["Suite", "Against", "Cells", "Speedup", "Plain launch", "Worst cell"]
        parts += ["## Geometric means", table([*header, "Floor", "Goal"], summary)]

    failures: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in rows:
        if row.failure:
            where = f"{row.type} {row.n} x {row.k}" + (f" at M = {row.m}" if row.m else "")
            failures[f"{row.suite}, {row.side}", row.failure].append(where)
    for reading in readings:
        if reading.failure:
            failures[f"{reading.suite}, {reading.side}", reading.failure].append(reading.cell)
    if failures:
        lines = (f"- {side} ({'; '.join(at)}): {why}" for (side, why), at in failures.items())
        parts += ["## Failures", "\n".join(lines)]
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    results = json.loads(parser.parse_args().results.read_text())
    rows = [Row(**{"suite": "core", **row}) for row in results["rows"]]
    print(markdown(results["gpu"], rows, [Reading(**r) for r in results.get("readings", [])]))


if __name__ == "__main__":
    main()
