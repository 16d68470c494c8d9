"""Turns the rows of one run into Markdown: python3 benches/report.py RESULTS.json"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

GGUF_TYPES = ("q4_0", "q8_0", "q4_k", "q6_k")
NAMES = {"machete": "Machete", "humming": "Humming", "cublas": "cuBLAS bf16", "ggml": "ggml"}
LAUNCHES = ("dependent", "plain")


@dataclass
class Row:
    """A measurement, or with `failure` the reason that there is none."""

    side: str
    type: str
    n: int
    k: int
    m: int | None = None
    launch: str | None = None
    microseconds: float | None = None
    error: float | None = None
    schedule: str | None = None
    failure: str | None = None


class Cell(NamedTuple):
    type: str
    n: int
    k: int
    m: int


class Target(NamedTuple):
    peers: tuple[str, ...]
    types: tuple[str, ...]
    min_m: int
    max_m: float
    floor: float = 0
    goal: float = 0
    cell_floor: float = 0


TARGETS = (
    Target(("machete", "humming"), ("int4",), 1, 128, floor=1.2, goal=1.5, cell_floor=0.95),
    Target(("machete", "humming"), ("int4",), 256, math.inf, floor=0.97, goal=1.1),
    Target(("ggml",), GGUF_TYPES, 1, 1, floor=1.2, goal=1.6),
    Target(("ggml",), GGUF_TYPES, 8, math.inf, floor=2.5, goal=3.3),
    Target(("cublas",), ("int4",), 1, 128),
    Target(("cublas",), ("int4",), 256, math.inf),
    *(Target(("ggml",), (t,), *ms) for t in GGUF_TYPES for ms in ((1, 1), (8, math.inf))),
)

# Microseconds by peer, and Kukri's by launch.
Times = dict[str, float]


def speedup(times: Times, peers: Sequence[str], launch: str) -> float | None:
    """The fastest peer's time over Kukri's. A missing peer would flatter it, so none may be."""
    if not peers or any(side not in times for side in [launch, *peers]):
        return None
    return min(times[peer] for peer in peers) / times[launch]


def ratio(value: float | None) -> str:
    return f"{value:.2f}x" if value else "-"


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *lines])


def measured(cells: dict[Cell, Times], peers: Iterable[str]) -> list[str]:
    return [peer for peer in peers if any(peer in times for times in cells.values())]


def summarize(target: Target, cells: dict[Cell, Times]) -> list[str] | None:
    low, high = target.min_m, target.max_m
    cells = {c: t for c, t in cells.items() if c.type in target.types and low <= c.m <= high}
    peers = measured(cells, target.peers)
    dependent, plain = (
        {c: r for c, times in cells.items() if (r := speedup(times, peers, launch))}
        for launch in LAUNCHES
    )
    if not dependent:
        return None
    worst = min(dependent, key=lambda cell: dependent[cell])
    against = " and ".join(NAMES[peer] for peer in peers)
    types = ", ".join(dict.fromkeys(cell.type for cell in dependent))
    span = f"= {low}" if low == high else f"≥ {low}" if high == math.inf else f"≤ {high}"
    return [
        f"{'The faster of ' if len(peers) > 1 else ''}{against}, {types}, M {span}",
        f"{len(dependent)} of {len(cells)}",
        ratio(geometric_mean(dependent.values())),
        ratio(geometric_mean(plain.values()) if plain else None),
        f"{ratio(dependent[worst])} ({worst.type}, {worst.n} x {worst.k}, M = {worst.m})",
        ratio(target.floor) + (f", no cell under {target.cell_floor}x" * bool(target.cell_floor)),
        ratio(target.goal),
    ]


def details(cells: dict[Cell, Times]) -> str:
    peers = measured(cells, NAMES)
    rivals = [peer for peer in peers if peer != "cublas"] or peers
    header = ["N x K", "M", "Kukri", "Kukri, plain", *(NAMES[peer] for peer in peers)]
    return table(
        [*header, "Speedup", "Speedup, plain"],
        (
            [f"{cell.n} x {cell.k}", str(cell.m)]
            + [f"{times[side]:.1f}" if side in times else "-" for side in [*LAUNCHES, *peers]]
            + [ratio(speedup(times, rivals, launch)) for launch in LAUNCHES]
            for cell, times in cells.items()
        ),
    )


def markdown(gpu: str, rows: Sequence[Row]) -> str:
    """The summary comes last, where a terminal or a log's tail shows it."""
    cells: dict[Cell, Times] = defaultdict(dict)
    failures: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in rows:
        if row.failure:
            where = f"{row.type} {row.n} x {row.k}" + (f" at M = {row.m}" if row.m else "")
            failures[row.side, row.failure].append(where)
        elif row.m and row.microseconds:
            cells[Cell(row.type, row.n, row.k, row.m)][row.launch or row.side] = row.microseconds

    parts = [f"# Quantized matmul on {gpu}"]
    for name in dict.fromkeys(cell.type for cell in cells):
        parts += [f"## {name}, µs", details({c: t for c, t in cells.items() if c.type == name})]
    if summary := [line for target in TARGETS if (line := summarize(target, cells))]:
        header = ["Against", "Cells", "Speedup", "Plain launch", "Worst cell", "Floor", "Goal"]
        parts += ["## Geometric means", table(header, summary)]
    if failures:
        lines = (f"- {side} ({'; '.join(at)}): {why}" for (side, why), at in failures.items())
        parts += ["## Failures", "\n".join(lines)]
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    results = json.loads(parser.parse_args().results.read_text())
    print(markdown(results["gpu"], [Row(**row) for row in results["rows"]]))


if __name__ == "__main__":
    main()
