"""Times whole models in Kukri and in llama.cpp, on the same synthetic files and in one run."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sides import log, peer_env
from tables import line, rate, table

HERE = Path(__file__).resolve().parent
MODELS = {
    "8b": "llama-3.1-8b",
    "30b": "qwen3-30b-a3b",
    "smollm2": "smollm2-135m",
    "qwen2.5": "qwen2.5-7b",
    "70b": "llama-3.1-70b",
}
REPETITIONS = {"decode": 2, "prompt": 3, "verify": 15}
PROMPT = "The capital of France is"
COLD_START_SECONDS = 15
# Of 16 tokens, beside one.
DRAFT_COST_GOAL = 1.15
# Two medians that are closer than this count as equal.
NOISE = 1.03


@dataclass(frozen=True)
class Test:
    kind: str
    tokens: int
    depth: int = 0

    def __str__(self) -> str:
        action = {
            "decode": "decoding",
            "prompt": f"a prompt of {self.tokens}",
            "fresh": f"a new context's prompt of {self.tokens}",
            "verify": f"verifying {self.tokens}",
            "slots": f"{self.tokens} sequences",
        }[self.kind]
        return action + (f" at depth {self.depth}" if self.depth else "")

    def shown(self, milliseconds: float) -> str:
        is_rate = self.kind in ("decode", "prompt")
        return rate(self.tokens, milliseconds) if is_rate else f"{milliseconds:.2f} ms"

    def llama_arguments(self, model: str) -> list[str]:
        """One for each setting that may be llama.cpp's best: its micro-batch, and cuBLAS."""
        settings = [(512, False)]
        if self.kind == "prompt" and self.tokens > 512:
            settings = [(2048, model == "8b"), (4096, True)]
        elif self.kind == "verify" and self.tokens > 128:
            settings.append((512, True))
        elif self.depth > 4096:
            settings = [(2048, True)]  # Fills the cache sooner, and changes nothing for one token.
        start = f"{self.kind},{self.tokens},{self.depth}"
        return [f"{start},{size},{cublas:d},{REPETITIONS[self.kind]}" for size, cublas in settings]


@dataclass(frozen=True)
class Row:
    """The floor and the goal are speedups."""

    model: str
    group: str
    test: Test
    floor: float | None = None
    goal: float | None = None


def verify(model: str, tokens: int, floor: float | None = None, goal: float | None = None) -> Row:
    return Row(model, "verify", Test("verify", tokens, 1024), floor, goal)


def untuned(model: str) -> list[Row]:
    """Sizes that nothing was tuned on, beside the 8B's goals."""
    goals = {Test("decode", 32, 128): 2, Test("prompt", 128): 2, Test("prompt", 1501): 2}
    goals |= {Test("verify", tokens, 128): 3 for tokens in (3, 23, 100)}
    return [Row(model, "untuned", test, None, goal) for test, goal in goals.items()]


ROWS = [
    Row("8b", "decode", Test("decode", 128), 1.6, 2),
    verify("8b", 1),
    verify("8b", 2),
    verify("8b", 4, 2.2),
    verify("8b", 8, 3),
    verify("8b", 16, 2.8),
    verify("8b", 32),
    verify("8b", 64, 3, 4),
    verify("8b", 128),
    verify("8b", 256, 3, 4),
    Row("8b", "prompt", Test("prompt", 4096), 1.6, 2),
    Row("8b", "deep", Test("decode", 64, 32768), 1.45, 1.8),
    Row("30b", "decode", Test("decode", 128), 1.5, 2),
    verify("30b", 1),
    verify("30b", 16, 2, 3),
    Row("30b", "prompt", Test("prompt", 4096), 2, 3),
    *(row for model in ("smollm2", "qwen2.5", "70b") for row in untuned(model)),
    Row("8b", "untuned", Test("decode", 32, 131072 - 32), None, 1.8),
]
USUAL_GROUPS = ("decode", "verify", "prompt", "deep", "memory", "start")
GROUPS = (*USUAL_GROUPS, "untuned")

# Median milliseconds.
Times = dict[Test, float]


@dataclass(frozen=True)
class Sides:
    """Both programs, on one file."""

    kukri: Path
    llama: Path
    model: str
    file: Path
    device: str = "cuda"

    def kukri_command(self, *arguments: object) -> list[str]:
        return list(map(str, [self.kukri, *arguments, "-m", self.file, "--device", self.device]))

    def llama_command(self, *tests: str) -> list[str]:
        return [str(self.llama), str(self.file), *tests]

    def kukri_times(self, tests: Sequence[Test]) -> Times:
        times = {}
        # One run serves the verifications at a depth, and another the rest there.
        for verifies, depth in sorted({(test.kind == "verify", test.depth) for test in tests}):
            own = [t for t in tests if (t.kind == "verify", t.depth) == (verifies, depth)]
            counts = {
                kind: ",".join(str(test.tokens) for test in own if test.kind == kind) or "0"
                for kind in REPETITIONS
            }
            command = ["bench", "model", "-p", counts["prompt"], "-n", counts["decode"]]
            if verifies:
                command = ["verify-bench", "-nv", counts["verify"]]
            repetitions = max(REPETITIONS[test.kind] for test in own)
            command = self.kukri_command(*command, "-d", depth, "-r", repetitions, "-o", "json")
            for row in json.loads(output(command)):
                kind = "verify" if verifies else "prompt" if row["n_prompt"] else "decode"
                tokens = row.get("n_verify") or row["n_prompt"] + row["n_gen"]
                times[Test(kind, tokens, depth)] = row["median_ms"]
        return times

    def llama_times(self, tests: Sequence[Test]) -> Times:
        runs = [(test, text) for test in tests for text in test.llama_arguments(self.model)]
        lines = output(self.llama_command(*(text for _, text in runs))).split() if runs else []
        times: Times = {}
        for (test, text), ms in zip(runs, lines, strict=True):
            log(f"  llama.cpp {text}: {ms} ms")
            times[test] = min(float(ms), times.get(test, float("inf")))
        return times


def environment(**more: str) -> dict[str, str]:
    return peer_env("ggml") | {"GGML_CUDA_GRAPH_OPT": "1"} | more


def output(command: Sequence[str], **variables: str) -> str:
    log(" ".join([*(f"{name}={value}" for name, value in variables.items()), *command]))
    return subprocess.run(
        command, env=environment(**variables), stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def seconds_to_first_token(command: Sequence[str], **variables: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment(**variables), stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds


def peak_mebibytes(command: Sequence[str]) -> float:
    """Of the first GPU, as its driver counts, over what was in use before."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    with subprocess.Popen([*query, "--loop-ms=20"], stdout=subprocess.PIPE, text=True) as watcher:
        assert watcher.stdout
        try:
            before = float(watcher.stdout.readline())
            output(command)
        finally:
            watcher.terminate()
        return max(map(float, watcher.stdout.read().split())) - before


def speed_line(row: Row, theirs: Times, ours: Times) -> list[str]:
    test, llama, kukri = row.test, theirs[row.test], ours[row.test]
    values = [test.shown(llama), test.shown(kukri)]
    curve = {t.tokens: ms for t, ms in ours.items() if t.kind == test.kind == "verify"}
    if 1 in curve and test.tokens > 1:
        values[1] += f" ({kukri / curve[1]:.2f} of one token)"
    if any(tokens > test.tokens and ms * NOISE < kukri for tokens, ms in curve.items()):
        values[1] += ", a CLIFF"
    return line(f"{row.model}: {test}", values, llama / kukri, row.floor, row.goal)


def speed_lines(sides: Sides, rows: Sequence[Row]) -> Iterator[list[str]]:
    tests = [row.test for row in rows]
    theirs, ours = sides.llama_times(tests), sides.kukri_times(tests)
    yield from (speed_line(row, theirs, ours) for row in rows)
    one, draft = (verify(sides.model, tokens).test for tokens in (1, 16))
    if sides.model == "8b" and {one, draft} <= ours.keys():
        name = "8b: one token's time over that of 16"
        yield line(name, ["-", "-"], ours[one] / ours[draft], None, 1 / DRAFT_COST_GOAL)


def memory_lines(sides: Sides) -> Iterator[list[str]]:
    """Both at their default settings."""
    llama = peak_mebibytes(sides.llama_command("prompt,512,0,512,0,1", "decode,128,384,512,0,1"))
    kukri = peak_mebibytes(sides.kukri_command("bench", "model", "-p", 512, "-n", 128, "-r", 1))
    values = [f"{mebibytes:,.0f} MiB" for mebibytes in (llama, kukri)]
    yield line(f"{sides.model}: memory, prompt 512 and decode", values, llama / kukri, 1, None)


def start_lines(sides: Sides) -> Iterator[list[str]]:
    """The file is in the page cache. Kukri's first run fills an empty cache of kernels."""
    with tempfile.TemporaryDirectory() as cache:
        command = sides.kukri_command("run", "--raw", "-n", 2, "-p", PROMPT)
        cold, *warm = (seconds_to_first_token(command, KUKRI_CACHE=cache) for _ in range(3))
    llama = min(seconds_to_first_token(sides.llama_command(f"first,{PROMPT}")) for _ in warm)
    values = [f"{seconds:.2f} s" for seconds in (llama, min(warm))]
    yield line(f"{sides.model}: first token", values, llama / min(warm), 1, None)
    verdict = "floor" if cold <= COLD_START_SECONDS else "MISSED"
    name = f"{sides.model}: first token, compiling"
    yield [name, "-", f"{cold:.2f} s", "-", f"{COLD_START_SECONDS} s", "-", verdict]


@contextmanager
def model_file(kukri: Path, model: str, kind: str, folder: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        file = (folder or Path(scratch)) / f"{model}-{kind}.gguf"
        if not file.exists():
            output([str(kukri), "synth", model, "--type", kind, "-o", str(file)])
        yield file


def choices(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)} is not among {', '.join(known)}")
        return text.split(",")

    return parse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=choices(list(MODELS)), default=list(MODELS))
    parser.add_argument("--rows", type=choices(GROUPS), default=USUAL_GROUPS, help=",".join(GROUPS))
    parser.add_argument("--kukri", type=Path, default=HERE.parent / "target/release/kukri")
    parser.add_argument("--folder", type=Path, default=HERE / "peers", help="prepare.py's")
    parser.add_argument("--files", type=Path, help="a folder that keeps the models")
    args = parser.parse_args()
    kukri, llama = args.kukri.resolve(), args.folder.resolve() / "llama/llama_model"
    for program, cure in (kukri, "cargo build --release"), (llama, "prepare.py llama"):
        if not os.access(program, os.X_OK):
            parser.error(f"{program} is missing: run `{cure}`")

    lines: list[list[str]] = []
    failed = False
    for model in args.models:
        rows = [row for row in ROWS if row.model == model and row.group in args.rows]
        parts: list[Callable[[Sides], Iterator[list[str]]]] = [partial(speed_lines, rows=rows)]
        parts += [memory_lines] * ("memory" in args.rows and model in ("8b", "30b"))
        parts += [start_lines] * ("start" in args.rows and model == "8b")
        if not rows and len(parts) == 1:
            continue
        with model_file(kukri, MODELS[model], "q4_k_m", args.files) as file:
            for part in parts:
                try:
                    for cells in part(Sides(kukri, llama, model, file)):
                        log(" | ".join(cells))
                        lines.append(cells)
                except (subprocess.CalledProcessError, OSError) as error:
                    log(f"Failed: {error}")
                    failed = True
    print(table(["Q4_K_M", "llama.cpp", "Kukri", "Gain", "Floor", "Goal", "Meets"], lines))
    sys.exit(failed)


if __name__ == "__main__":
    main()
