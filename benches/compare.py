"""Times Kukri and its peers on one GPU in one run, and prints the ratios as Markdown.

Each peer is a worker process that prints `ready`, then answers every line `TYPE N K M...` with one
JSON object per M, or {"failure": reason}, followed by `ready`. Only one side is timed at once.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from report import GGUF_TYPES, Row, markdown

HERE = Path(__file__).resolve().parent
PEER_TYPES = {"machete": ("int4",), "humming": ("int4",), "cublas": ("int4",), "ggml": GGUF_TYPES}
TYPES = ("int4", *GGUF_TYPES)
# Catches a wrong result, not a coarse one: ggml's int8 activations alone cost about 1e-2.
MAX_ERROR = 3e-2
START = time.monotonic()

Reply = dict[str, Any]


class Case(NamedTuple):
    type: str
    n: int
    k: int
    ms: Sequence[int]

    def request(self) -> str:
        return " ".join(map(str, [self.type, self.n, self.k, *self.ms]))


def log(message: str) -> None:
    print(f"[{time.monotonic() - START:5.1f} s] {message}", file=sys.stderr, flush=True)


class Kukri:
    def __init__(self, binary: Path, timeout: float) -> None:
        self.binary, self.timeout = binary, timeout
        self.failure = ""

    def command(self, case: Case, launch: str) -> list[str]:
        dtype = "--g 128 --mode 1 --dtype bf16" if case.type == "int4" else "--dtype f32"
        flags = (
            f"bench gemm --device cuda --type {case.type} {dtype} --n {case.n} --k {case.k} "
            f"--m {','.join(map(str, case.ms))} --launch {launch} -o json"
        )
        return [str(self.binary), *flags.split()]

    def measure(self, case: Case) -> Iterator[Reply]:
        if self.failure:
            yield {"failure": self.failure}
            return
        command = self.command(case, "dependent,plain")
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=self.timeout)
        except subprocess.TimeoutExpired:
            self.failure = f"dropped after no answer in {self.timeout:g} s"
            yield {"failure": self.failure}
            return
        sys.stderr.write(done.stderr)
        replies = []
        with suppress(ValueError):
            replies = json.loads(done.stdout)
        yield from replies
        if done.returncode or not replies:
            lines = done.stderr.strip().splitlines() or ["no rows"]
            yield {"failure": f"exit status {done.returncode}: {lines[-1]}"}


class Worker:
    """A peer's process. If it dies or hangs, its remaining cases fail at once."""

    def __init__(self, command: Sequence[str], env: dict[str, str], timeout: float) -> None:
        self.timeout = timeout
        self.failure = ""
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True)

    def expire(self) -> None:
        self.failure = f"dropped after no answer in {self.timeout:g} s"
        self.process.kill()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def replies(self) -> Iterator[Reply]:
        """Reads up to the next `ready`."""
        assert self.process.stdout
        watchdog = threading.Timer(self.timeout, self.expire)
        watchdog.daemon = True
        watchdog.start()
        try:
            for line in self.process.stdout:
                if line == "ready\n":
                    return
                if line.startswith("{") and line.endswith("}\n"):
                    yield json.loads(line)
            status = self.process.wait()
            self.failure = self.failure or f"exit status {status}; stderr has the cause"
        finally:
            watchdog.cancel()

    def measure(self, case: Case) -> Iterator[Reply]:
        assert self.process.stdin
        if not self.failure:
            with suppress(BrokenPipeError):
                os.write(self.process.stdin.fileno(), f"{case.request()}\n".encode())
            yield from self.replies()
        if self.failure:
            yield {"failure": self.failure}


def peer_command(peer: str, folder: Path) -> list[str]:
    if peer == "ggml":
        return [str(folder / "ggml/ggml_matmul"), str(folder / "ggml/libggml-cuda.so")]
    return [sys.executable, str(HERE / "torch_peer.py"), peer, str(folder)]


def peer_env(peer: str) -> dict[str, str]:
    env = dict(os.environ)
    if peer == "ggml":
        # ggml links to cudart and cuBLAS, which PyTorch's wheels and the toolkit both have.
        folders = [Path(entry, "nvidia/cu13/lib") for entry in sys.path]
        found = [str(f) for f in [*folders, Path("/usr/local/cuda/lib64")] if f.is_dir()]
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), *found]))
    return env


def fill_caches(commands: Sequence[Sequence[str]], timeout: float) -> None:
    """Runs JIT compilations side by side. A failure here recurs, and is reported, when timing."""
    deadline = time.monotonic() + timeout

    def run(command: Sequence[str]) -> None:
        if (left := deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(command, capture_output=True, timeout=left)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, commands))


def to_row(side: str, case: Case, reply: Reply) -> Row:
    fields = ("m", "launch", "microseconds", "error", "schedule", "failure")
    row = Row(side, case.type, case.n, case.k, **{field: reply.get(field) for field in fields})
    if not row.failure and (row.error is None or not row.error <= MAX_ERROR):
        row.failure, row.error = f"wrong result, error {row.error}", None
    return row


def run(args: argparse.Namespace, record: Callable[[Row], None]) -> None:
    types = args.types or [t for t in TYPES if any(t in PEER_TYPES[p] for p in args.peers)]
    cases = [Case(t, n, k, args.m) for t in types for n, k in args.shapes]
    peers = [peer for peer in args.peers if set(types) & set(PEER_TYPES[peer])]
    kukri = Kukri(args.kukri, args.timeout)
    with ExitStack() as stack:
        workers = {}
        for peer in peers:
            command = peer_command(peer, args.folder)
            try:
                workers[peer] = Worker(command, peer_env(peer), args.timeout)
                stack.callback(workers[peer].close)
            except OSError as error:
                for case in cases:
                    if case.type in PEER_TYPES[peer]:
                        record(to_row(peer, case, {"failure": f"{error}; run prepare.py"}))

        if not args.cached:
            log("compiling kernels")
            humming = [*peer_command("humming", args.folder), "--compile"]
            jobs = [[*humming, c.request()] for c in cases if c.type == "int4"]
            jobs = jobs if "humming" in peers else []
            jobs += [[*kukri.command(c, "dependent"), "--iterations", "1"] for c in cases]
            fill_caches(jobs, args.timeout)
        for worker in workers.values():
            list(worker.replies())

        for case in cases:
            sides: dict[str, Kukri | Worker] = {"kukri": kukri}
            sides |= {p: worker for p, worker in workers.items() if case.type in PEER_TYPES[p]}
            for name, side in sides.items():
                log(f"{case.type} {case.n} x {case.k}: {name}")
                for reply in side.measure(case):
                    record(to_row(name, case, reply))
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

    def sizes(text: str, separator: str = ",") -> list[int]:
        values = [int(part) for part in text.split(separator)]
        if min(values) < 1:
            raise argparse.ArgumentTypeError("sizes must be positive")
        return values

    def shapes(text: str) -> list[tuple[int, int]]:
        return [(n, k) for n, k in (sizes(shape, "x") for shape in text.split(","))]

    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--kukri", type=Path, default=HERE.parent / "target/release/kukri", help="Kukri's binary")
    add("--peers", type=names(list(PEER_TYPES)), default=",".join(PEER_TYPES), help="peers to run")
    add("--types", type=names(TYPES), help="weight types; if None, all that the peers take")
    add("--shapes", type=shapes, default="4096x4096,28672x4096,4096x14336,57344x8192", help="NxK")
    add("--m", type=sizes, default="1,8,16,32,64,128,256,512,1024,4096", help="token counts")
    add("--json", type=Path, default=HERE / "results.json", help="where the raw rows go")
    add("--folder", type=Path, default=HERE / "peers", help="the folder that prepare.py filled")
    add("--timeout", type=float, default=90, help="seconds to compile, and per side and shape")
    add("--cached", action="store_true", help="skip the parallel compilation")
    args = parser.parse_args()
    args.kukri, args.folder = args.kukri.resolve(), args.folder.resolve()
    if not (args.kukri.is_file() and os.access(args.kukri, os.X_OK)):
        parser.error(f"no program at {args.kukri}: run `cargo build --release` or pass --kukri")
    if not args.json.parent.is_dir():
        parser.error(f"--json: no folder {args.json.parent}")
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
        run(args, record)
    except KeyboardInterrupt:
        return 130
    finally:
        print(markdown(gpu, rows))
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
