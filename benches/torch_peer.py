"""Times a peer on int4 weights in groups of 128 with bf16 activations, or cuBLAS on dense weights.

Speaks the worker protocol of sides.py. One process per peer keeps a CUDA fault to that peer.
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import torch

DEVICE = "cuda"
BF16 = torch.bfloat16
DENSE = {"f16": torch.float16, "bf16": BF16}
GROUP = 128
COLD_BYTES = 300e6  # six times an H100's L2
TRIAL_MS = 4.0
UINT4B8 = 1125899907892224  # vllm.scalar_type.scalar_types.uint4b8.id

Reply = Callable[[str], None]


@dataclass
class Kernel:
    """A peer's packed weights and its ways to multiply, each called as f(x, *weights)."""

    weights: list[torch.Tensor]
    schedules: Callable[[int], dict[str, Callable[..., torch.Tensor]]]


def pack(codes: torch.Tensor) -> torch.Tensor:
    """Packs N x K codes into N x K/8 int32, lowest nibble first."""
    return (codes[:, 0::2] | (codes[:, 1::2] << 4)).contiguous().view(torch.int32)


def dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    groups = codes.view(len(codes), -1, GROUP).to(dtype) - 8
    return (groups * scales.to(dtype)[..., None]).view(codes.shape)


def dense(weight: torch.Tensor) -> Kernel:
    return Kernel([weight], lambda _: {"default": torch.nn.functional.linear})


def cublas(codes: torch.Tensor, scales: torch.Tensor, ms: Sequence[int]) -> Kernel:
    return dense(dequantize(codes, scales, BF16))


def machete(codes: torch.Tensor, scales: torch.Tensor, ms: Sequence[int]) -> Kernel:
    ops = torch.ops._C
    names = ops.machete_supported_schedules(BF16, UINT4B8, BF16, None, None, None, None)

    def multiply(
        name: str | None, x: torch.Tensor, w: torch.Tensor, s: torch.Tensor
    ) -> torch.Tensor:
        return ops.machete_mm(x, w, UINT4B8, None, s, None, GROUP, None, None, name)

    def schedules(m: int) -> dict[str, Callable[..., torch.Tensor]]:
        # A name starts with its tile, rows x tokens. Tiles far narrower than M only waste time.
        wide = [s for s in names if int(s.split("_")[0].split("x")[1]) * 8 >= min(m, 1024)]
        return {name or "default": partial(multiply, name) for name in [None, *wide]}

    weight = ops.machete_prepack_B(pack(codes).t(), BF16, UINT4B8, BF16)
    return Kernel([weight, scales.t().contiguous()], schedules)


def marlin(codes: torch.Tensor, scales: torch.Tensor, ms: Sequence[int]) -> Kernel:
    n, k = codes.shape
    # vLLM ships its repacking only as PTX that older drivers refuse. A tile of 64 x 16 codes holds
    # each lane's mma fragments together: the lane's row and column, then four words of 8 codes.
    tiles = codes.view(n // 64, 4, 2, 8, k // 16, 2, 4, 2)
    weight = pack(tiles.permute(4, 0, 3, 6, 1, 7, 2, 5).reshape(k // 16, 16 * n))
    lane_scales = scales.view(n // 64, 8, 8, -1).permute(3, 0, 2, 1).reshape(-1, n).contiguous()
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    locks = torch.zeros(4 * multiprocessors, dtype=torch.int32, device=DEVICE)

    def multiply(x: torch.Tensor, w: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        # As vLLM calls it: partial sums meet in f32, without atomics.
        return torch.ops._C.marlin_gemm(
            x, None, w, None, s, None, None, locks, UINT4B8, len(x), n, k, False, True, False
        )

    return Kernel([weight, lane_scales], lambda _: {"default": multiply})


def humming(codes: torch.Tensor, scales: torch.Tensor, ms: Sequence[int]) -> Kernel:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    n, k = codes.shape
    config = {"dtype": "int4", "group_size": GROUP}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=BF16).to(DEVICE)
    layer.load_from_tensors({"weight": pack(codes), "weight_scale": scales})
    layer.transform()
    # Humming compiles its whole table at once, so keep only the ranges of M that will run.
    table = get_heuristics_config(layer.humming_config)
    tuning = json.dumps([row for row in table if any(row[0] < m <= row[1] for m in ms)])

    def multiply(x: torch.Tensor, w: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        return humming_forward(
            layer.humming_config,
            inputs=x,
            weight=w,
            weight_scale=s,
            zero_point=getattr(layer, "zero_point", None),
            weight_scale_2=getattr(layer, "weight_scale_2", None),
            locks=layer.locks,
            tuning_config=tuning,
        )

    return Kernel([layer.weight.data, layer.weight_scale.data], lambda _: {"default": multiply})


PEERS = {"machete": machete, "marlin": marlin, "humming": humming, "cublas": cublas}


@cache
def capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def time_calls(calls: Sequence[Callable[[], object]], guess_us: float, total_ms: float) -> float:
    """Median microseconds per call, over about `total_ms` of back-to-back graph replays."""
    # Whole rounds over the calls, for a millisecond or more, hide the graph's launch.
    rounds = max(1, min(math.ceil(1000 / (guess_us * len(calls))), 256 // len(calls)))
    graph = torch.cuda.CUDAGraph()

    def replay(count: int) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(float(a.elapsed_time(b)) for a, b in pairwise(events))

    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        calls[0]()  # lazy loading must not happen during capture
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in list(calls) * rounds:
                call()
        finally:
            graph.capture_end()
        milliseconds = replay(1)
        if milliseconds < total_ms / 2:
            milliseconds = replay(round(total_ms / milliseconds))
    return milliseconds * 1e3 / (rounds * len(calls))


def random_weights(n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    if k % GROUP:
        raise ValueError(f"K is not a multiple of {GROUP}")
    codes = torch.empty(n, k, device=DEVICE).normal_(8, 2.7).round_().clamp_(0, 15)
    scales = (torch.rand(n, k // GROUP, device=DEVICE) + 0.5) * 0.007
    return codes.to(torch.uint8), scales.to(BF16)


class Product:
    """One peer's weights of one shape, in enough copies that every call finds them cold."""

    def __init__(self, peer: str, name: str, n: int, k: int, ms: Sequence[int]) -> None:
        self.n, self.k, self.dtype = n, k, DENSE.get(name, BF16)
        self.checked = torch.randperm(n, device=DEVICE)[:512]
        if name in DENSE:
            # Spread as Kukri's are, since the bits of the operands decide the card's power.
            weight = torch.empty(n, k, device=DEVICE).uniform_(-0.05, 0.05).to(self.dtype)
            self.reference, self.kernel = weight[self.checked].float(), dense(weight)
        else:
            codes, scales = random_weights(n, k)
            self.reference = dequantize(codes[self.checked], scales[self.checked], torch.float32)
            self.kernel = PEERS[peer](codes, scales, ms)
        self.bytes = sum(w.numel() * w.element_size() for w in self.kernel.weights)
        count = max(2, math.ceil(COLD_BYTES / self.bytes))
        self.copies = [[w.clone() for w in self.kernel.weights] for _ in range(count)]

    def measure(self, m: int, cell_ms: float) -> dict[str, object]:
        x = torch.randn(m, self.k, device=DEVICE, dtype=self.dtype)
        guess_us = 3 + max(self.bytes / 3e6, 2 * m * self.n * self.k / 7e8)
        schedules = self.kernel.schedules(m)

        def timed(name: str, total_ms: float) -> float:
            calls = [partial(schedules[name], x, *weights) for weights in self.copies]
            return time_calls(calls, guess_us, total_ms)

        best = "default"
        if len(schedules) > 1:
            best = min(schedules, key=lambda name: timed(name, TRIAL_MS))
        want = x.float() @ self.reference.t()
        got = schedules[best](x, *self.copies[-1])[:, self.checked].float()
        error = ((got - want).norm() / want.norm()).item()
        if m >= 64:
            time.sleep(2.5e-3 * cell_ms)  # earlier work must not leave the card at its power limit
        microseconds = round(timed(best, cell_ms), 3)
        return {"m": m, "microseconds": microseconds, "error": error, "schedule": best}


def serve(peer: str, request: str, reply: Reply) -> None:
    name, *numbers = request.split()
    cell_ms, n, k, _, _, *ms = map(int, numbers)
    product = Product(peer, name, n, k, ms)
    for m in ms:
        reply(json.dumps(product.measure(m, cell_ms)))
        torch.cuda.empty_cache()  # each graph leaves a memory pool behind


def start() -> Reply:
    """Prepares PyTorch, and returns the way to answer."""
    # Whatever the libraries print goes to stderr, clear of the protocol.
    reply = partial(print, file=os.fdopen(os.dup(1), "w"), flush=True)
    os.dup2(2, 1)

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.cuda.init()
    return reply


def answer(serve: Callable[[str, Reply], None], reply: Reply) -> None:
    reply("ready")
    for request in sys.stdin:
        try:
            serve(request, reply)
        except Exception as error:
            traceback.print_exc()
            reply(json.dumps({"failure": f"{type(error).__name__}: {error}".splitlines()[0]}))
        torch.cuda.empty_cache()
        reply("ready")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("folder", type=Path, help="the folder that prepare.py filled")
    parser.add_argument("--compile", metavar="REQUEST", help="fill the JIT cache and exit")
    args = parser.parse_args()

    reply = start()
    if args.peer in ("machete", "marlin"):
        torch.ops.load_library(str(args.folder / "machete.so"))
    elif args.peer == "humming":
        os.environ.setdefault("HUMMING_CACHE_DIR", str(args.folder / "humming-cache"))
        sys.path.insert(0, str(args.folder / "humming"))
        __import__("humming.layer")  # fail at start-up, once, if it is missing

    if args.compile:
        _, n, k, _, _, *ms = map(int, args.compile.split()[1:])
        kernel = PEERS[args.peer](*random_weights(n, k), ms)
        x = torch.zeros(ms[0], k, device=DEVICE, dtype=BF16)
        kernel.schedules(ms[0])["default"](x, *kernel.weights)
        torch.cuda.synchronize()
        return

    answer(partial(serve, args.peer), reply)


if __name__ == "__main__":
    main()
