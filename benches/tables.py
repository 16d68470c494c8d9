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


def line(name: str, values: Sequence[str], gain: float, *targets: float | None) -> list[str]:
    """A row that ends with the gain, its floor and goal, and which of them it meets."""
    floor, goal = targets
    verdict = "" if not floor else "MISSED" if gain < floor else "floor"
    verdict = "goal" if goal and gain >= goal else verdict
    return [name, *values, ratio(gain), ratio(floor), ratio(goal), verdict]


def rate(tokens: int, milliseconds: float) -> str:
    per_second = tokens / milliseconds * 1e3
    return f"{per_second:,.{int(per_second < 100)}f} tokens/s"
