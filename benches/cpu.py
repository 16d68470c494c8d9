"""Times Kukri's CPU backend and llama.cpp's in turn, on the same files and threads."""

import argparse
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from models import HERE, Test, choices, model_file, output
from sides import MAX_ERROR, Worker, log
from suites import DENSE_TYPES, GGML_TYPES
from tables import line, table

GROUPS = ("decode", "verify", "prompt", "deep", "products")
MODEL_TYPES = "q4_k_m,q4_0,q8_0,iq4_xs"
DRAFTS = (2, 4, 8, 16)
DEPTH = 8192
# Decoding is brief, and follows the bandwidth, which drifts most: it takes this many turns a round.
DECODE_TURNS = 5
PRODUCT_TYPES = (*GGML_TYPES, "tq1_0", "tq2_0", *DENSE_TYPES)
PRODUCT_TOKENS = (1, 8, 512)
PRODUCT_SHAPE = (4096, 2048)
PRODUCT_MILLISECONDS = 40

# Each side's milliseconds for some tests.
Side = Callable[[], Sequence[float]]


@dataclass(frozen=True)
class Result:
    llama: float
    kukri: float
    gain: float


def alternate(llama: Side, kukri: Side, rounds: int) -> list[Result]:
    """Medians. A gain is that of the rounds' own ratios, since a machine's speed drifts."""
    pairs = [zip(llama(), kukri(), strict=True) for _ in range(rounds)]
    return [
        Result(*map(median, zip(*((a, b, a / b) for a, b in test), strict=True)))
        for test in zip(*pairs, strict=True)
    ]


@dataclass(frozen=True)
class Bench:
    kukri: Path
    peer: Path
    rounds: int

    def kukri_rows(self, arguments: str, *more: object) -> list[dict[str, float]]:
        command = [self.kukri, *arguments.split(), *more, "--device", "cpu", "-o", "json"]
        rows: list[dict[str, float]] = json.loads(output(list(map(str, command))))
        return rows

    def llama_times(self, file: Path, tests: Sequence[Test], runs: int, cache: str) -> list[float]:
        texts = [f"{test.kind},{test.tokens},{test.depth},512,0,{runs},{cache}" for test in tests]
        return list(map(float, output([str(self.peer / "llama_model"), str(file), *texts]).split()))

    def rate(self, file: Path, test: Test, runs: int, cache: str = "f16") -> Result:
        counts = f"-p {test.tokens} -n 0" if test.kind == "prompt" else f"-p 0 -n {test.tokens}"
        arguments = f"bench model {counts} -d {test.depth} -r {runs} -ctk {cache} -ctv {cache} -m"
        return alternate(
            partial(self.llama_times, file, [test], runs, cache),
            lambda: [row["median_ms"] for row in self.kukri_rows(arguments, file)],
            self.rounds,
        )[0]

    def rate_line(self, name: str, test: Test, result: Result, *targets: float) -> list[str]:
        values = [test.shown(result.llama), test.shown(result.kukri)]
        return line(name, values, result.gain, *targets)

    def decode(self, file: Path) -> Iterator[list[str]]:
        test, longer = Test("decode", 8), replace(self, rounds=DECODE_TURNS * self.rounds)
        yield self.rate_line("decode", test, longer.rate(file, test, 3), 1.15, 0)
        runs = (self.kukri_rows("verify-bench -nv 1 -d 16 -m", file) for _ in range(self.rounds))
        share = median(rows[0]["limit_share"] for rows in runs)
        yield ["decode, share of the bandwidth", "-", "-", f"{share:.0%}", "88%", "92%", ""]

    def verify(self, file: Path) -> Iterator[list[str]]:
        tests = [Test("verify", tokens, 256) for tokens in DRAFTS]
        arguments = f"verify-bench -nv {','.join(map(str, DRAFTS))} -d 256 -r 5 -m"
        results = alternate(
            partial(self.llama_times, file, tests, 5, "f16"),
            lambda: [r["median_ms"] for r in self.kukri_rows(arguments, file)[-len(DRAFTS) :]],
            self.rounds,
        )
        sides = zip(*((result.llama, result.kukri) for result in results), strict=True)
        values = [", ".join(f"{ms:.1f}" for ms in times) + " ms" for times in sides]
        gain = geometric_mean(result.gain for result in results)
        yield line(f"verify {', '.join(map(str, DRAFTS))}", values, gain, 1.4, 2)

    def prompt(self, file: Path) -> Iterator[list[str]]:
        test = Test("prompt", 512)
        yield self.rate_line("prompt of 512", test, self.rate(file, test, 1), 1.35, 2)

    def deep(self, file: Path) -> Iterator[list[str]]:
        test = Test("decode", 4, DEPTH - 4)
        for cache in ("f16", "q8_0"):
            name = f"decode at depth {DEPTH}, {cache} cache"
            yield self.rate_line(name, test, self.rate(file, test, 5, cache), 1.3, 2)

    def products(self, types: Sequence[str]) -> Iterator[list[str]]:
        (n, k), ms = PRODUCT_SHAPE, list(map(str, PRODUCT_TOKENS))
        command = [str(self.peer / "ggml_matmul"), str(self.peer / "libggml-cpu.so")]
        worker = Worker(command, dict(os.environ), timeout=120)
        list(worker.replies())

        def llama(name: str) -> list[float]:
            request = f"{name} {PRODUCT_MILLISECONDS} {n} {k} 1 1 {' '.join(ms)}"
            replies = list(worker.measure(request))
            if any(not reply.get("error", 1) <= MAX_ERROR for reply in replies):
                raise RuntimeError(f"ggml failed on {name}: {replies}")
            return [reply["microseconds"] for reply in replies]

        def kukri(name: str) -> list[float]:
            shape = f"--n {n} --k {k} --m {','.join(ms)} --iterations 3 --warmup 1"
            rows = self.kukri_rows(f"bench gemm --dtype f32 --type {name} {shape}")
            return [row["microseconds"] for row in rows]

        try:
            for name in types:
                results = alternate(partial(llama, name), partial(kukri, name), self.rounds)
                for m, result in zip(ms, results, strict=True):
                    values = [f"{us:,.0f} µs" for us in (result.llama, result.kukri)]
                    yield line(f"{name}, M = {m}", values, result.gain, 1, 2)
        finally:
            worker.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.2-1b", help="as in `kukri synth`")
    parser.add_argument("--types", default=MODEL_TYPES, help="of that model")
    parser.add_argument("--gguf", type=Path, nargs="+", help="files in place of that model")
    parser.add_argument("--product-types", default=",".join(PRODUCT_TYPES))
    parser.add_argument("--rows", type=choices(GROUPS), default=GROUPS, help=",".join(GROUPS))
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kukri", type=Path, default=HERE.parent / "target/release/kukri")
    parser.add_argument("--folder", type=Path, default=HERE / "peers", help="prepare.py's")
    parser.add_argument("--files", type=Path, help="a folder that keeps the models")
    args = parser.parse_args()
    bench = Bench(args.kukri.resolve(), args.folder.resolve() / "cpu", args.rounds)
    cures = {bench.kukri: "cargo build --release", bench.peer / "llama_model": "prepare.py cpu"}
    for program, cure in cures.items():
        if not os.access(program, os.X_OK):
            parser.error(f"{program} is missing: run `{cure}`")
    os.environ["KUKRI_THREADS"] = str(args.threads)

    lines: list[list[str]] = []

    def record(subject: str, cells: Iterator[list[str]]) -> None:
        for row in cells:
            lines.append([subject, *row])
            log(" | ".join(lines[-1]))

    def whole(file: Path) -> None:
        for group in groups:
            record(file.stem, getattr(bench, group)(file))

    groups = [group for group in args.rows if group != "products"]
    for file in args.gguf or []:
        whole(file)
    for kind in args.types.split(",") if groups and not args.gguf else []:
        with model_file(bench.kukri, args.model, kind, args.files) as file:
            whole(file)
    if "products" in args.rows:
        record(" x ".join(map(str, PRODUCT_SHAPE)), bench.products(args.product_types.split(",")))
    print(table(["Weights", "Test", "llama.cpp", "Kukri", "Gain", "Floor", "Goal", "Meets"], lines))


if __name__ == "__main__":
    main()
