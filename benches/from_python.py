"""Times the Python package on a GPU: on the host, and beside Rust, diffusers and cuBLAS.

Needs the package, diffusers and gguf installed, and `cargo build --release` for the `rust` suite.
"""

import argparse
import copy
import json
import math
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import kukri
import torch
from kukri.torch import Linear, accelerate, ggml_linear
from tables import ratio, table
from torch_peer import BF16, COLD_BYTES, DEVICE, time_calls

Call = Callable[[], object]
Lines = Iterator[list[str]]
# What has a target, with its result, floor and goal.
Scores = list[list[str]]

# The f16 factors that start a block, sized as in the CLI's random weights.
FACTORS = {"q4_k": [5.3e-5, 4e-4], "q8_0": [3.9e-4]}
# Two of FLUX's layers, and one of Llama 3's.
SHAPES = [(3072, 3072), (12288, 3072), (4096, 14336)]
TOKENS = [1, 4, 16, 64, 256, 1024, 4096]
CELL_MS = 20
RUST_TURNS = 3
# A run has too few calls to fill the driver's queue, so the host never waits.
HOST_CALLS, HOST_RUNS = 200, 30


def cold_blocks(name: str, n: int, k: int) -> list[torch.Tensor]:
    """Random blocks, in enough copies that every call finds them cold."""
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    blocks = torch.randint(256, (n, k // length, size), dtype=torch.uint8, device=DEVICE)
    limits = torch.tensor(FACTORS[name], device=DEVICE)
    factors = torch.empty(n, k // length, len(limits), device=DEVICE).uniform_(0.5, 1) * limits
    blocks[..., : 2 * len(limits)] = factors.half().view(torch.uint8)
    return [blocks.flatten(1).clone() for _ in range(math.ceil(COLD_BYTES / blocks.numel()))]


def activations(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=BF16)


def graph_time(calls: Sequence[Call], m: int, n: int, k: int) -> float:
    if m >= 64:
        time.sleep(0.05)  # Earlier work must not leave the card at its power limit.
    return time_calls(calls, 3 + n * k * max(2e-7, m / 3.5e8), CELL_MS)


def eager_time(calls: Sequence[Call], waits: bool) -> float:
    """Median microseconds per call by the host's clock, with or without the wait for the GPU."""
    samples = []
    for _ in range(5 if waits else HOST_RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        if waits:
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e6 / len(calls))
    return statistics.median(samples)


def host(scores: Scores) -> Lines:
    yield ["Call", "Host µs"]
    blocks, x = cold_blocks("q4_k", 4096, 4096)[0], activations(1, 4096)
    weight, dense, bias = kukri.Weight.from_ggml(blocks, "q4_k"), activations(4096, 4096), x[0]
    q, cache = activations(1, 32, 1, 128), activations(1, 8, 1024, 128)
    module: Any = Linear(weight)
    calls = {
        "`kukri.linear`": partial(kukri.linear, x, weight),
        "`kukri.linear` with a bias": partial(kukri.linear, x, weight, bias),
        "`kukri.linear`, 64 tokens": partial(kukri.linear, activations(64, 4096), weight),
        "`kukri.torch.Linear`": partial(module, x),
        "`kukri.torch.ggml_linear`": partial(ggml_linear, x, blocks, "q4_k"),
        "The same, 64 tokens": partial(ggml_linear, activations(64, 4096), blocks, "q4_k"),
        "`kukri.attention`, one query": partial(kukri.attention, q, cache, cache),
        "`kukri.rms_norm`": partial(kukri.rms_norm, x, bias),
        "PyTorch's `linear`": partial(torch.nn.functional.linear, x, dense),
        "PyTorch's `new_empty`": partial(x.new_empty, (1, 4096)),
    }
    for name, call in calls.items():
        cell = f"{eager_time([call] * HOST_CALLS, waits=False):.1f}"
        if name == "`kukri.linear`":
            scores.append([f"Host time of {name}", f"{cell} µs", "15 µs", "8 µs"])
        else:
            yield [name, cell]
    for tokens in 1, 64:
        # Each call has a view that starts 16 bytes further on.
        memory = activations(tokens * 4096 + 8 * HOST_CALLS * HOST_RUNS)
        views = iter(memory.unfold(0, tokens * 4096, 8).unflatten(1, (tokens, 4096)).unbind())
        call = partial(multiply_next, views, weight)
        microseconds = eager_time([call] * HOST_CALLS, waits=False)
        yield [f"`kukri.linear` at new addresses, M = {tokens}", f"{microseconds:.1f}"]


def multiply_next(views: Iterator[torch.Tensor], weight: kukri.Weight) -> object:
    return kukri.linear(next(views), weight)


def rust(binary: Path, scores: Scores) -> Lines:
    yield ["Weight", "M", "Python µs", "Rust µs"]
    (n, k), speeds = SHAPES[-1], []
    for raw in False, True:
        command = f"bench gemm -o json --type q4_k --shapes {n}x{k} --m 1,64,4096"
        flags = [*command.split(), "--duration", str(CELL_MS), *["--raw"] * raw]
        wrap: Any = kukri.Blocks if raw else kukri.Weight.from_ggml
        weights = [wrap(blocks, "q4_k") for blocks in cold_blocks("q4_k", n, k)]
        turns: dict[int, list[tuple[float, float]]] = {}
        # At the card's power limit one turn differs from the next by several percent.
        for _ in range(RUST_TURNS):
            for row in json.loads(subprocess.check_output([binary, *flags])):
                m, x = row["m"], activations(row["m"], k)
                own = graph_time([partial(kukri.linear, x, it) for it in weights], m, n, k)
                turns.setdefault(m, []).append((own, row["microseconds"]))
        for m, pairs in turns.items():
            own, theirs = map(statistics.median, zip(*pairs, strict=True))
            speeds.append(theirs / own)
            yield ["raw" if raw else "packed", str(m), f"{own:.1f}", f"{theirs:.1f}"]
    scores.append(["Kernels against Rust's, at worst", ratio(min(speeds)), "0.97x", "-"])


def diffusers(scores: Scores) -> Lines:
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    yield ["Type", "N x K", *(f"M = {m}" for m in TOKENS), "Mean"]
    everything = []
    for name, (n, k) in product(FACTORS, SHAPES):
        theirs = []
        for blocks in cold_blocks(name, n, k):
            theirs.append(layer := GGUFLinear(k, n, compute_dtype=BF16, device="meta"))
            layer.weight = GGUFParameter(blocks, quant_type=gguf.GGMLQuantizationType[name.upper()])
        sides, speedups = [theirs, [accelerate(copy.copy(layer)) for layer in theirs]], []
        for x in (activations(m, k) for m in TOKENS):
            expected, actual = (side[0](x).float() for side in sides)
            if not (actual - expected).norm() < 1e-2 * expected.norm():
                raise SystemExit(f"{name} {n}x{k} differs from diffusers' at M = {len(x)}")
            slow, fast = (eager_time([partial(it, x) for it in side], waits=True) for side in sides)
            speedups.append(slow / fast)
        everything += speedups
        yield [name, f"{n} x {k}", *map(ratio, [*speedups, statistics.geometric_mean(speedups)])]
    mean = ratio(statistics.geometric_mean(everything))
    scores.append(["Raw blocks against diffusers, geometric mean", mean, "4.00x", "8.00x"])


def cublas(scores: Scores) -> Lines:
    yield ["Type", "N x K", "`torch.mm` µs", "Raw blocks", "Gradient, raw", "Gradient, packed"]
    everything = []
    for name, (n, k) in product(FACTORS, SHAPES):
        copies, x, y = cold_blocks(name, n, k)[:6], activations(4096, k), activations(4096, n)
        raw = [kukri.Blocks(blocks, name) for blocks in copies]
        packed = [kukri.Weight.from_ggml(blocks, name) for blocks in copies]
        dense = [blocks.dequantize().to(BF16) for blocks in raw]
        sides: list[list[Call]] = [
            [partial(torch.mm, x, it.T) for it in dense],
            [partial(kukri.linear, x, it) for it in raw],
            [partial(torch.mm, y, it) for it in dense],
            [partial(kukri.linear_transposed, y, it) for it in raw],
            [partial(kukri.linear_transposed, y, it) for it in packed],
        ]
        forward, own, backward, *gradients = (graph_time(calls, 4096, n, k) for calls in sides)
        speeds = [forward / own, *(backward / gradient for gradient in gradients)]
        yield [name, f"{n} x {k}", f"{forward:.0f}", *map(ratio, speeds)]
        everything += speeds
    mean = ratio(statistics.geometric_mean(everything))
    scores.append(["M = 4096 against `torch.mm`, geometric mean", mean, "0.80x", "1.00x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", default="host,rust,diffusers,cublas")
    parser.add_argument("--kukri", type=Path, default=Path("target/release/kukri"))
    args = parser.parse_args()
    suites: dict[str, Callable[[Scores], Lines]] = {
        "host": host,
        "rust": partial(rust, args.kukri),
        "diffusers": diffusers,
        "cublas": cublas,
    }
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    scores: Scores = []
    for name in args.suites.split(","):
        header, *lines = suites[name](scores)
        print(table(header, lines), end="\n\n", flush=True)
    print(table(["", "Result", "Floor", "Goal"], scores))


if __name__ == "__main__":
    main()
