"""Times Kukri and its peers on one GPU in one run, and prints the ratios as Markdown.

Only one side is timed at once.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import layers
from layer_report import Reading
from layer_suites import ATTENTION_PEERS, LAYER_SUITES
from report import Row, markdown
from sides import (
    HERE,
    Kukri,
    Reply,
    Worker,
    jobs,
    judged,
    log,
    peer_command,
    peer_env,
    run_side_by_side,
)
from suites import ALL_TYPES, PEER_TYPES, SUITES, Suite, Weight, grid

# Starting CUDA is slow, so a process times many cells, though few enough to lose in a crash.
TIMED_CELLS = 120
COMPILED_CELLS = 30


def chosen_suites(args: argparse.Namespace) -> Iterator[Suite]:
    """The suites as the flags narrow them. Experts keep their shapes, so --shapes only selects."""
    for suite in (SUITES[name] for name in args.suites if name in SUITES):
        weights = [weight for weight in suite.weights if weight.type in args.types]
        if args.shapes and any(weight.experts > 1 for weight in weights):
            weights = [weight for weight in weights if (weight.n, weight.k) in args.shapes]
        elif args.shapes:
            weights = grid(list(dict.fromkeys(weight.type for weight in weights)), args.shapes)
        if suite.peers:
            weights = [weight for weight in weights if set(suite.rivals(weight)) & set(args.peers)]
        if weights:
            ms, milliseconds = (
                suite.ms and (args.m or suite.ms),
                args.duration or suite.milliseconds,
            )
            yield replace(suite, weights=weights, ms=ms, milliseconds=milliseconds)


def compilations(suites: Sequence[Suite], args: argparse.Namespace) -> Iterator[list[str]]:
    """Commands that fill the caches of the products' kernels."""
    for suite in (suite for suite in suites if suite.ms):
        for weight in suite.weights:
            if "humming" in suite.rivals(weight) and "humming" in args.peers:
                yield [*peer_command("humming", args.folder), "--compile", suite.request(weight)]
        # A kernel is the same however it is launched.
        for job in jobs(replace(suite, launches=["dependent"]), COMPILED_CELLS):
            yield [str(args.kukri), *job.arguments(), "--compile-only"]


def to_row(suite: Suite, side: str, weight: Weight, reply: Reply) -> Row:
    return Row(suite.name, side, **judged(reply, Row) | weight._asdict())


def run(suites: Sequence[Suite], args: argparse.Namespace, record: Callable[[Row], None]) -> None:
    kukri = Kukri(args.kukri, args.timeout)
    cases = [(suite, weight) for suite in suites for weight in suite.weights]
    needed = {peer for suite, weight in cases for peer in suite.rivals(weight)}
    with ExitStack() as stack:
        workers = {}
        for peer in filter(needed.__contains__, args.peers):
            command = peer_command(peer, args.folder)
            try:
                workers[peer] = Worker(command, peer_env(peer), args.timeout)
                stack.callback(workers[peer].close)
            except OSError as error:
                for suite, weight in ((s, w) for s, w in cases if peer in s.rivals(w)):
                    record(to_row(suite, peer, weight, {"failure": f"{error}; run prepare.py"}))
        if suites and not args.cached:
            log("compiling kernels")
            run_side_by_side(list(compilations(suites, args)), args.timeout)
        for worker in workers.values():
            list(worker.replies())

        for job in (job for suite in suites for job in jobs(suite, TIMED_CELLS)):
            suite, types = job.suite, ", ".join(dict.fromkeys(w.type for w in job.weights))
            log(f"{suite.name}, {types}: kukri")
            for weight, reply in kukri.measure(job):
                record(to_row(suite, "kukri", weight, reply))
            for peer in filter(workers.__contains__, suite.rivals(job.weights[0])):
                log(f"{suite.name}, {types}: {peer}")
                for weight in job.weights:
                    for reply in workers[peer].measure(suite.request(weight)):
                        record(to_row(suite, peer, weight, reply))


def gpu_name() -> str:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    index = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    try:
        found = subprocess.check_output([*command, f"--id={index}"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return "an unknown GPU"
    return found.strip().replace(", ", ", driver ")


def parse_args() -> argparse.Namespace:
    def names(known: Sequence[str]) -> Callable[[str], list[str]]:
        def parse(text: str) -> list[str]:
            if not set(text.split(",")) <= set(known):
                raise argparse.ArgumentTypeError(f"choose among {','.join(known)}")
            return list(dict.fromkeys(text.split(",")))

        return parse

    def size(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("sizes must be positive")
        return int(text)

    def sizes(text: str) -> list[int]:
        return list(dict.fromkeys(map(size, text.split(","))))

    def shapes(text: str) -> list[tuple[int, int]]:
        pairs = (shape.split("x") for shape in text.split(","))
        return list(dict.fromkeys((size(n), size(k)) for n, k in pairs))

    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--kukri", type=Path, default=HERE.parent / "target/release/kukri", help="Kukri's binary")
    suites, peers = [*SUITES, *LAYER_SUITES], list(dict.fromkeys([*PEER_TYPES, *ATTENTION_PEERS]))
    add("--suites", type=names(suites), default=",".join(suites), help="suites to run")
    add("--peers", type=names(peers), default=",".join(peers), help="peers to run")
    add("--types", type=names(ALL_TYPES), default=",".join(ALL_TYPES), help="weight types to keep")
    add("--shapes", type=shapes, help="NxK pairs, in place of each suite's")
    add("--m", type=sizes, help="token counts, in place of each suite's")
    add("--duration", type=size, help="milliseconds to time a cell, in place of each suite's")
    add("--json", type=Path, default=HERE / "results.json", help="where the raw rows go")
    add("--folder", type=Path, default=HERE / "peers", help="the folder that prepare.py filled")
    add("--timeout", type=float, default=90, help="seconds to compile, and for each answer")
    add("--cached", action="store_true", help="skip the parallel compilation")
    args = parser.parse_args()
    args.kukri, args.folder = args.kukri.resolve(), args.folder.resolve()
    if not (args.kukri.is_file() and os.access(args.kukri, os.X_OK)):
        parser.error(f"no program at {args.kukri}: run `cargo build --release` or pass --kukri")
    if not args.json.parent.is_dir():
        parser.error(f"--json: no folder {args.json.parent}")
    args.layer_suites = [LAYER_SUITES[name] for name in args.suites if name in LAYER_SUITES]
    args.suites = list(chosen_suites(args))
    if not (args.suites or args.layer_suites):
        parser.error("no suite has those --types, --shapes and --peers: leave one of them out")
    return args


def main() -> int:
    args = parse_args()
    gpu = gpu_name()
    rows: list[Row] = []
    readings: list[Reading] = []
    lines: dict[str, list[str]] = {"rows": [], "readings": []}

    def record(row: Row | Reading) -> None:
        if isinstance(row, Row):
            rows.append(row)
        else:
            readings.append(row)
        line = json.dumps({k: v for k, v in asdict(row).items() if v is not None})
        lines["rows" if isinstance(row, Row) else "readings"].append(line)
        lists = (f'"{name}": [\n' + ",\n".join(items) + "\n]" for name, items in lines.items())
        # Replaced whole, so that the file is valid wherever the run is cut off.
        draft = args.json.with_name(args.json.name + ".tmp")
        draft.write_text(f'{{"gpu": {json.dumps(gpu)}, {", ".join(lists)}}}\n')
        draft.replace(args.json)
        if row.failure:
            log(f"{row.side} failed: {row.failure}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(args.suites, args, record)
        layers.run(args.layer_suites, args, record)
        log("done")
    except KeyboardInterrupt:
        return 130
    finally:
        print(markdown(gpu, rows, readings))
    return int(any(row.failure for row in rows) or any(reading.failure for reading in readings))


if __name__ == "__main__":
    sys.exit(main())
