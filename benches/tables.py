"""Ratios and Markdown tables."""

from collections.abc import Iterable, Sequence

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
