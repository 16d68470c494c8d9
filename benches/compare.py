"""Times Kukri and its peers on one GPU in one run, and prints the ratios as Markdown.

Only one side is timed at once.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

from report import Row, markdown
from sides import HERE, Kukri, Reply, Worker, jobs, peer_command, peer_env
from suites import ALL_TYPES, PEER_TYPES, SUITES, Suite, Weight, grid

# Catches a peer's wrong result, not a coarse one: ggml's int8 activations alone cost about 1e-2.
MAX_ERROR = 3e-2
# Starting CUDA is slow, so a process times many cells, though few enough to lose in a crash.
TIMED_CELLS = 120
COMPILED_CELLS = 30
START = time.monotonic()


def log(message: str) -> None:
    print(f"[{time.monotonic() - START:5.1f} s] {message}", file=sys.stderr, flush=True)


def chosen_suites(args: argparse.Namespace) -> Iterator[Suite]:
    """The suites as the flags narrow them. Experts keep their shapes, so --shapes only selects."""
    for suite in (SUITES[name] for name in args.suites):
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


def run_side_by_side(commands: Sequence[Sequence[str]], timeout: float) -> None:
    """A failure here recurs, and is reported, when timing."""
    deadline = time.monotonic() + timeout
    # The processes fill the cores already, and each thread holds memory on the GPU.
    env = os.environ | {"RAYON_NUM_THREADS": "4"} if len(commands) > 4 else None

    def run(command: Sequence[str]) -> None:
        if (left := deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(command, capture_output=True, timeout=left, env=env)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, commands))


def to_row(suite: Suite, side: str, weight: Weight, reply: Reply) -> Row:
    known = {field.name: reply[field.name] for field in fields(Row) if field.name in reply}
    row = Row(suite.name, side, **known | weight._asdict())
    # Kukri judges its own rows, by far tighter bounds.
    passed = reply.get("passed", row.error is not None and row.error <= MAX_ERROR)
    if not (row.failure or passed):
        row.failure, row.error = f"wrong result, error {row.error}", None
    return row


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
        if not args.cached:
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
    log("done")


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
    add("--suites", type=names(list(SUITES)), default=",".join(SUITES), help="suites to run")
    add("--peers", type=names(list(PEER_TYPES)), default=",".join(PEER_TYPES), help="peers to run")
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
    args.suites = list(chosen_suites(args))
    if not args.suites:
        parser.error("no suite has those --types, --shapes and --peers: leave one of them out")
    return args


def main() -> int:
    args = parse_args()
    gpu = gpu_name()
    rows: list[Row] = []
    lines: list[str] = []

    def record(row: Row) -> None:
        rows.append(row)
        lines.append(json.dumps({k: v for k, v in asdict(row).items() if v is not None}))
        # Replaced whole, so that the file is valid wherever the run is cut off.
        draft = args.json.with_name(args.json.name + ".tmp")
        draft.write_text(f'{{"gpu": {json.dumps(gpu)}, "rows": [\n' + ",\n".join(lines) + "\n]}\n")
        draft.replace(args.json)
        if row.failure:
            log(f"{row.side} failed: {row.failure}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(args.suites, args, record)
    except KeyboardInterrupt:
        return 130
    finally:
        print(markdown(gpu, rows))
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
