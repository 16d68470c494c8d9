"""The processes that are timed: Kukri's command, and a worker for each peer.

A worker prints `ready`, then answers every line `TYPE MILLISECONDS N K EXPERTS USED M...` with one
JSON object per M, or {"failure": reason}, followed by `ready`. For attention a line is
`DTYPE CACHE MILLISECONDS HEADS KV_HEADS SIZE QUERIES KEYS`, and has one answer.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from suites import DENSE_TYPES, Suite, Weight

HERE = Path(__file__).resolve().parent
# Catches a peer's wrong result, not a coarse one: ggml's int8 activations alone cost about 1e-2.
MAX_ERROR = 3e-2
START = time.monotonic()

Reply = dict[str, Any]


def log(message: str) -> None:
    print(f"[{time.monotonic() - START:5.1f} s] {message}", file=sys.stderr, flush=True)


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


def judged(reply: Reply, record: type[Any]) -> Reply:
    """The fields of a reply that a dataclass has, with a failure if its result is wrong."""
    known = {field.name: reply[field.name] for field in fields(record) if field.name in reply}
    error = reply.get("error")
    # Kukri judges its own rows, by far tighter bounds.
    if reply.get("failure") or reply.get("passed", error is not None and error <= MAX_ERROR):
        return known
    return known | {"failure": f"wrong result, error {error}", "error": None}


def activations(weight: Weight) -> str:
    """The type that the peers take."""
    return weight.type if weight.type in DENSE_TYPES else "bf16" if weight.type == "int4" else "f32"


@dataclass(frozen=True)
class Job:
    """What one call of Kukri sweeps: some types of a suite, each in the same shapes."""

    suite: Suite
    weights: Sequence[Weight]

    def arguments(self) -> list[str]:
        suite, first = self.suite, self.weights[0]
        types = ",".join(dict.fromkeys(weight.type for weight in self.weights))
        shapes = ",".join(dict.fromkeys(f"{weight.n}x{weight.k}" for weight in self.weights))
        shared = f"--device cuda --type {types} --shapes {shapes} -o json {suite.flags}"
        if not suite.ms:
            return f"bench pack {shared}".split()
        stack = f"--experts {first.experts} --used {first.used}" if first.experts > 1 else ""
        return (
            f"bench gemm {shared} {stack} --dtype {activations(first)} "
            f"--m {','.join(map(str, suite.ms))} --launch {','.join(suite.launches)} "
            f"--duration {suite.milliseconds}"
        ).split()


def jobs(suite: Suite, cells: int) -> Iterator[Job]:
    """Splits a suite into jobs of whole types, and of at most `cells` cells if a type allows."""

    def flags(weight: Weight) -> object:
        return suite.ms and (activations(weight), weight.experts, weight.used)

    for _, alike in groupby(suite.weights, flags):
        types = [list(weights) for _, weights in groupby(alike, lambda weight: weight.type)]
        step = max(1, cells // (len(types[0]) * max(1, len(suite.ms)) * len(suite.launches)))
        for start in range(0, len(types), step):
            yield Job(suite, [w for weights in types[start : start + step] for w in weights])


class Kukri:
    def __init__(self, binary: Path, timeout: float) -> None:
        self.binary, self.timeout = binary, timeout

    def measure(self, job: Job, retries: int = 2) -> Iterator[tuple[Weight, Reply]]:
        """Kukri stops at a type that cannot run, so the types after it get a new process."""
        try:
            replies, failure = self.call(job.arguments())
        except subprocess.TimeoutExpired:
            replies, failure, retries = [], f"no answer in {self.timeout:g} s", 0
        unfinished = []
        for weight in job.weights:
            own = [
                reply for reply in replies if (reply["type"], reply["n"], reply["k"]) == weight[:3]
            ]
            yield from ((weight, reply) for reply in own)
            if len(own) < max(1, len(job.suite.ms) * len(job.suite.launches)):
                unfinished.append(weight)
        rest = [weight for weight in unfinished if retries and weight.type != unfinished[0].type]
        yield from ((weight, {"failure": failure}) for weight in unfinished if weight not in rest)
        if rest:
            yield from self.measure(replace(job, weights=rest), retries - 1)

    def call(self, arguments: Sequence[str]) -> tuple[list[Reply], str]:
        """The rows, and what to say of any that are missing."""
        command = [str(self.binary), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=self.timeout)
        sys.stderr.write(done.stderr)
        replies = []
        with suppress(ValueError):
            replies = json.loads(done.stdout)
        lines = done.stderr.strip().splitlines() or ["no rows"]
        return replies, f"exit status {done.returncode}: {lines[-1]}"


class Worker:
    """A peer's process. If it dies or hangs, its remaining requests fail at once."""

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

    def measure(self, request: str) -> Iterator[Reply]:
        assert self.process.stdin
        if not self.failure:
            with suppress(BrokenPipeError):
                os.write(self.process.stdin.fileno(), f"{request}\n".encode())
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
