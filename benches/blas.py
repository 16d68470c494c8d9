"""Times Kukri's dense BLAS against cuBLAS on a GPU, or against NumPy's OpenBLAS on the CPU.

Prints the ratios as Markdown. Only one side is timed at once. A peer answers each line
`OP DTYPE BATCH TRANSPOSED MILLISECONDS SIZE...` as the workers of sides.py do.
"""

import argparse
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from sides import HERE, MAX_ERROR, Kukri, Reply, Worker, log
from tables import ratio, table

FLAGS = {"f32": "--fp32", "f16": "--fp16", "bf16": "--bf16"}


@dataclass(frozen=True)
class Suite:
    """One call of Kukri. Each problem is a batch, and then the sizes of the command."""

    op: str
    dtypes: Sequence[str]
    problems: Sequence[Sequence[int]]
    floor: float
    transposed: bool = False

    def arguments(self) -> list[str]:
        batches, *sizes = (",".join(map(str, each)) for each in zip(*self.problems, strict=True))
        return [
            *("blas", self.op, *sizes, *(["0.5"] if self.op == "axpy" else [])),
            *("--batch", batches, *map(FLAGS.__getitem__, self.dtypes)),
            *(["--transpose"] if self.transposed else []),
        ]

    def requests(self, milliseconds: int) -> list[str]:
        """In the order of Kukri's rows."""
        return [
            " ".join(map(str, [self.op, dtype, batch, int(self.transposed), milliseconds, *sizes]))
            for dtype in self.dtypes
            for batch, *sizes in self.problems
        ]


def cubes(*sides: int) -> list[tuple[int, ...]]:
    return [(1, side, side, side) for side in sides]


VECTORS, SQUARES = [(1, 10**7), (1, 10**8)], [(1, 4096, 4096), (1, 16384, 16384)]
BATCHES = [(64, 512, 512, 128), (16, 1024, 1024, 1024)]
CPU_SQUARES = [(1, 1024, 1024), (1, 4096, 4096)]
SUITES = {
    "cuda": [
        Suite("axpy", ["f32", "f16"], VECTORS, 1),
        Suite("dot", ["f32", "f16"], VECTORS, 1),
        Suite("gemv", ["f32", "f16"], SQUARES, 1),
        Suite("gemv", ["f32", "f16"], SQUARES, 1, transposed=True),
        Suite("gemm", ["f32", "bf16"], [*cubes(256, 1024, 2048, 4096, 8192), *BATCHES], 0.97),
    ],
    "cpu": [
        Suite("gemv", ["f32"], CPU_SQUARES, 0.9),
        Suite("gemv", ["f32"], CPU_SQUARES, 0.9, transposed=True),
        Suite("gemm", ["f32"], [*cubes(256, 1024, 2048), (32, 128, 256, 64)], 0.9),
    ],
}
HEADER = ["Call", "Batch", "Type", "Kukri, µs", "Peer, µs", "Speedup", "Floor", "Of the roofline"]


def best(rounds: Sequence[Reply]) -> Reply:
    """The fastest of a cell's rounds, or else a failure."""
    for reply in rounds:
        if not reply.get("passed", reply.get("error", math.inf) <= MAX_ERROR):
            return {"failure": reply.get("failure", f"wrong result, error {reply.get('error')}")}
    return min(rounds, key=lambda reply: reply["microseconds"])


def lines(suite: Suite, peer: Worker, args: argparse.Namespace) -> Iterator[list[str]]:
    flags = ["--device", args.device, "--duration", str(args.duration), "-o", "json"]
    requests = suite.requests(args.duration)
    cells: list[tuple[list[Reply], list[Reply]]] = [([], []) for _ in requests]
    for _ in range(args.rounds):
        try:
            rows, failure = Kukri(args.kukri, args.timeout).call([*suite.arguments(), *flags])
        except subprocess.TimeoutExpired:
            rows, failure = [], f"no answer in {args.timeout:g} s"
        for index, (ours, theirs) in enumerate(cells):
            ours.append(rows[index] if index < len(rows) else {"failure": failure})
            theirs.extend(peer.measure(requests[index]))
    for request, rounds in zip(requests, cells, strict=True):
        (op, dtype, batch, _, _, *sizes), (own, other) = request.split(), map(best, rounds)
        times = [side.get("microseconds") for side in (own, other)]
        yield [
            f"{op} {' x '.join(sizes)}{', column-major' if suite.transposed else ''}",
            batch,
            dtype,
            *(
                f"{side['microseconds']:.1f}"
                if "microseconds" in side
                else f"FAILED: {side['failure']}"
                for side in (own, other)
            ),
            ratio(times[1] / times[0] if times[0] and times[1] else None),
            ratio(suite.floor),
            f"{own['ceiling_share']:.0%}" if "ceiling_share" in own else "-",
        ]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, ops = parser.add_argument, ["axpy", "dot", "gemv", "gemm"]
    add("--kukri", type=Path, default=HERE.parent / "target/release/kukri", help="Kukri's binary")
    add("--device", choices=SUITES, default="cuda", help="where both sides run")
    add("--ops", nargs="+", choices=ops, default=ops, help="operations to keep")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="each side's, on the CPU")
    add("--rounds", type=int, default=1, help="turns for each side, of which the fastest counts")
    add("--duration", type=int, default=20, help="milliseconds to time a cell")
    add("--timeout", type=float, default=90, help="seconds for each answer")
    args = parser.parse_args()
    args.kukri = args.kukri.resolve()
    if not os.access(args.kukri, os.X_OK):
        parser.error(f"no program at {args.kukri}: run `cargo build --release` or pass --kukri")
    if min(args.threads, args.rounds, args.duration) < 1:
        parser.error("--threads, --rounds and --duration must be positive")
    return args


def main() -> int:
    args = parse_args()
    os.environ["KUKRI_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(args.threads)
    if coretype := os.environ.get("OPENBLAS_CORETYPE") if args.device == "cpu" else None:
        log(f"OPENBLAS_CORETYPE holds the peer to its {coretype} kernels: unset it to be fair")
    script = HERE / ("numpy_blas.py" if args.device == "cpu" else "torch_blas.py")
    failed = False
    with closing(Worker([sys.executable, str(script)], dict(os.environ), args.timeout)) as peer:
        list(peer.replies())
        print(table(HEADER, []))
        for suite in (suite for suite in SUITES[args.device] if suite.op in args.ops):
            log(suite.op)
            for line in lines(suite, peer, args):
                print(f"| {' | '.join(line)} |", flush=True)
                failed |= any(cell.startswith("FAILED") for cell in line)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
