"""Runs the suites of attention and of the layer operations."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from layer_report import Reading
from layer_suites import Call, LayerSuite
from sides import HERE, Kukri, Reply, Worker, judged, log, peer_env, run_side_by_side


def worker_command(peer: str, suite: LayerSuite, folder: Path) -> list[str]:
    if peer == "ggml":
        return [str(folder / "ggml/ggml_attention"), str(folder / "ggml/libggml-cuda.so")]
    requests = map(suite.request, suite.calls)
    return [sys.executable, str(HERE / "torch_attention.py"), peer, str(folder), *requests]


def cell(suite: LayerSuite, reply: Reply) -> str:
    """What one of Kukri's rows measured, which the columns before `device` say."""
    if suite.calls:
        return str(Call(*(reply[field] for field in Call._fields)))
    settings = takewhile(lambda column: column != "device", reply)
    return " ".join(str(reply[column]) for column in settings if reply[column] is not None)


def kukri_readings(kukri: Kukri, suite: LayerSuite) -> Iterator[Reading]:
    try:
        replies, failure = kukri.call(suite.arguments())
    except subprocess.TimeoutExpired:
        replies, failure = [], f"no answer in {kukri.timeout:g} s"
    for reply in replies:
        yield Reading(suite.name, "kukri", cell(suite, reply), **judged(reply, Reading))
    answered = {cell(suite, reply) for reply in replies}
    missing = [str(call) for call in suite.calls if str(call) not in answered]
    if not suite.calls and not failure.startswith("exit status 0:"):
        missing = ["the rest"]
    yield from (Reading(suite.name, "kukri", name, failure=failure) for name in missing)


def run(
    suites: Sequence[LayerSuite], args: argparse.Namespace, record: Callable[[Reading], None]
) -> None:
    suites = [replace(suite, milliseconds=args.duration or suite.milliseconds) for suite in suites]
    with ExitStack() as stack:
        # Each suite has its own, so that a crash costs no other suite.
        workers: dict[str, dict[str, Worker]] = {suite.name: {} for suite in suites}
        for suite in suites:
            for peer in filter(args.peers.__contains__, suite.peers):
                command = worker_command(peer, suite, args.folder)
                try:
                    worker = Worker(command, peer_env(peer), args.timeout)
                except OSError as error:
                    record(Reading(suite.name, peer, "all", failure=f"{error}; run prepare.py"))
                    continue
                stack.callback(worker.close)
                workers[suite.name][peer] = worker
        if suites and not args.cached:
            log("compiling the kernels of attention and the layer operations")
            commands = [[str(args.kukri), *s.arguments(), "--compile-only"] for s in suites]
            run_side_by_side(commands, args.timeout)
        for worker in (worker for own in workers.values() for worker in own.values()):
            list(worker.replies())

        for suite in suites:
            log(f"{suite.name}: kukri")
            for reading in kukri_readings(Kukri(args.kukri, args.timeout), suite):
                record(reading)
            for peer, worker in workers[suite.name].items():
                log(f"{suite.name}: {peer}")
                for call in suite.calls:
                    for reply in worker.measure(suite.request(call)):
                        record(Reading(suite.name, peer, str(call), **judged(reply, Reading)))
