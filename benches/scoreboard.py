"""Times every feature beside its peer, rewrites docs/benchmarks.md, and lists the worst rows first.

The page is the only record. A part that is left out, or fails, keeps the figures that it has there.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chart import draw
from models import HERE, choices, output
from sides import log
from tables import table

CHART = "verification.svg"
FIGURES = ("Gain", "Speedup", "Geometric mean", "Result")


@dataclass(frozen=True)
class Part:
    command: str
    # Those of this script's that it takes too.
    flags: tuple[str, ...] = ("kukri", "folder", "files")
    # Of a long report, the page has only the tables with goals.
    is_summarized: bool = False


PARTS = {
    "models": Part("models.py"),
    "untuned": Part("models.py --rows untuned", ("kukri", "folder")),
    "llama.cpp": Part("llama_cpp.py", ("kukri", "folder", "files", "plugin")),
    "python": Part("from_python.py", ("kukri",)),
    "vulkan": Part("vulkan.py"),
    "cpu": Part("cpu.py --rows decode,verify,prompt,deep"),
    "cpu products": Part("cpu.py --rows products --rounds 7"),
    "scaling": Part("scaling.py", ("kukri",)),
    "kernels": Part("compare.py", ("kukri", "folder"), is_summarized=True),
}


def block(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def tables_with_goals(markdown: str) -> list[str]:
    found = re.findall(r"(?:^\|.*\n?)+", markdown, re.MULTILINE)
    return [text.strip() for text in found if "| Goal |" in text.partition("\n")[0]]


def measure(part: Part, args: argparse.Namespace) -> str:
    script, *arguments = part.command.split()
    flags = [f"--{flag}={getattr(args, flag)}" for flag in part.flags]
    report = output([sys.executable, str(HERE / script), *arguments, *flags])
    return "\n\n".join(tables_with_goals(report)) if part.is_summarized else report.strip()


def number(cell: str) -> float | None:
    found = re.match(r"[\d.]+", cell)
    return float(found[0]) if found else None


def shares_of_goals(markdown: str) -> Iterator[tuple[float, list[str]]]:
    """For each row that has a goal: its name, figure and goal."""
    for text in tables_with_goals(markdown):
        header, _, *rows = ([c.strip() for c in row.split("|")[1:-1]] for row in text.split("\n"))
        figures, goals = next(map(header.index, {*FIGURES} & {*header})), header.index("Goal")
        names = 2 if header[1] in ("Test", "Against") else 1
        for row in rows:
            if (figure := number(row[figures])) and (goal := number(row[goals])):
                share = goal / figure if row[goals].endswith("µs") else figure / goal
                yield share, [", ".join(row[:names]), row[figures], row[goals]]


def ranking(page: str) -> str:
    texts = ((name, text) for name in PARTS for text in block(name).findall(page))
    rows = sorted((*found, name) for name, text in texts for found in shares_of_goals(text))
    lines = ([name, *cells, f"{share:.0%}"] for share, cells, name in rows)
    return table(["Part", "Row", "Result", "Goal", "Share of the goal"], lines)


def parse_args(scratch: Path) -> argparse.Namespace:
    parser, names = argparse.ArgumentParser(description=__doc__), list(PARTS)
    add, release = parser.add_argument, HERE.parent / "target/release"
    add("--parts", type=choices(names), default=names, help=",".join(names))
    add("--list", dest="parts", action="store_const", const=[], help="time nothing")
    add("--page", type=Path, default=HERE.parent / "docs/benchmarks.md")
    add("--kukri", type=Path, default=release / "kukri")
    add("--plugin", type=Path, default=release / "libggml_kukri.so")
    add("--folder", type=Path, default=HERE / "peers", help="prepare.py's")
    add("--files", type=Path, default=scratch, help="a folder that keeps the models")
    args = parser.parse_args()
    page = args.page.read_text()
    if missing := [name for name in args.parts if not block(name).search(page)]:
        parser.error(f"{args.page} has no <!-- {missing[0]} --> and <!-- end --> around a table")
    return args


def rewrite(page: Path, name: str, text: str) -> None:
    page.write_text(block(name).sub(lambda _: f"\n{text}\n\n", page.read_text(), count=1))


def main() -> None:
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        args = parse_args(Path(scratch))
        for name in args.parts:
            try:
                rewrite(args.page, name, measure(PARTS[name], args))
            except (subprocess.CalledProcessError, OSError) as error:
                log(f"{name} failed: {error}")
                failed = True
    page = args.page.read_text()
    draw(block("models").findall(page)[0], args.page.with_name(CHART))
    print(ranking(page))
    sys.exit(failed)


if __name__ == "__main__":
    main()
