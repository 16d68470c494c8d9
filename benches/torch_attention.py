"""Times FlashAttention-3 or cuDNN. Speaks the worker protocol of sides.py.

As many queries as keys are a causal prompt. Fewer see every key, since PyTorch's causal mask is
aligned to the first key.
"""

import argparse
import json
import math
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_peer import COLD_BYTES, DENSE, DEVICE, TRIAL_MS, Reply, answer, start, time_calls

# From a cache, which is the keys and then the values, to the output.
Schedule = Callable[[torch.Tensor], torch.Tensor]


def fa3(q: torch.Tensor, kv_heads: int, keys: int) -> dict[str, Schedule]:
    """Takes caches of [2, keys, KV heads, size], and gives [heads, queries, size]."""
    queries, _, size = q.shape
    q_ends, k_ends = (
        torch.tensor([0, n], dtype=torch.int32, device=DEVICE) for n in (queries, keys)
    )

    def attend(cache: torch.Tensor) -> torch.Tensor:
        # As vLLM calls it: no window or cap, and its own choice of splits and of packing.
        return torch.ops._vllm_fa3_C.fwd(
            *(q, cache[0], cache[1], None, None, None, None),
            *(q_ends, k_ends, None, None, None, queries, keys),
            *[None] * 9,
            *(size**-0.5, queries == keys, -1, -1, 0.0, True),
            *(None, 0, None, 0, None, 1, 0, None),
        )[0].transpose(0, 1)

    return {"default": attend}


def cudnn(q: torch.Tensor, kv_heads: int, keys: int) -> dict[str, Schedule]:
    """Takes caches of [2, KV heads, keys, size], and gives the same order of rows."""
    queries, heads, size = q.shape
    by_head = q.transpose(0, 1).contiguous()

    def attend(as_heads: int, cache: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                by_head.view(1, as_heads, -1, size),
                cache[0:1],
                cache[1:2],
                is_causal=queries == keys,
                enable_gqa=as_heads != kv_heads,
            )

    # Without a mask, the heads that share a KV head can pass as more queries of one.
    layouts = {"grouped": heads} | ({} if queries == keys else {"folded": kv_heads})
    return {name: partial(attend, count) for name, count in layouts.items()}


PEERS = {"fa3": fa3, "cudnn": cudnn}


class Attention:
    def __init__(self, peer: str, request: str) -> None:
        dtype, _, *numbers = request.split()
        self.cell_ms, heads, kv_heads, size, queries, keys = map(int, numbers)
        self.q = torch.randn(queries, heads, size, device=DEVICE, dtype=DENSE[dtype])
        cache = torch.randn(2, keys, kv_heads, size, device=DEVICE, dtype=DENSE[dtype])
        self.by_head = cache.transpose(1, 2)
        self.cache = self.by_head.contiguous() if peer == "cudnn" else cache
        operations = 4 * heads * size * queries * (keys - queries / 2)
        self.guess_us = 3 + max(cache.nbytes / 3e6, operations / 6e8)

        # A way that the peer refuses leaves the others.
        self.schedules: dict[str, Schedule] = {}
        for name, schedule in PEERS[peer](self.q, kv_heads, keys).items():
            try:
                schedule(self.cache)
                self.schedules[name] = schedule
            except RuntimeError as error:
                traceback.print_exc()
                refusal = error
        if not self.schedules:
            raise refusal

    def error(self, y: torch.Tensor) -> float:
        """Of the last query, which sees every key."""
        (queries, heads, size), (k, v) = self.q.shape, self.by_head.float()
        scores = self.q[-1].float().view(len(k), -1, size) @ k.transpose(1, 2) * size**-0.5
        want = (scores.softmax(-1) @ v).view(heads, size)
        got = y.reshape(heads, queries, size)[:, -1].float()
        return float((got - want).norm() / want.norm())

    def measure(self) -> dict[str, object]:
        # Where a round over the copies is slow, arithmetic binds and part of a round will do.
        affordable = 250 * self.cell_ms / self.guess_us
        count = max(1, min(math.ceil(COLD_BYTES / self.cache.nbytes), int(affordable)))
        copies = [self.cache.clone() for _ in range(count)]

        def timed(name: str, total_ms: float) -> float:
            calls = [partial(self.schedules[name], cache) for cache in copies]
            return time_calls(calls, self.guess_us, total_ms)

        best = next(iter(self.schedules))
        if len(self.schedules) > 1:
            best = min(self.schedules, key=lambda name: timed(name, TRIAL_MS))
        error = self.error(self.schedules[best](copies[-1]))
        if len(self.q) >= 64:
            time.sleep(2.5e-3 * self.cell_ms)  # earlier work must not leave the card at its limit
        microseconds = round(timed(best, self.cell_ms), 3)
        return {"microseconds": microseconds, "error": error, "schedule": best}


def serve(peer: str, request: str, reply: Reply) -> None:
    reply(json.dumps(Attention(peer, request).measure()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("folder", type=Path, help="the folder that prepare.py filled")
    parser.add_argument("requests", nargs="*", help="to run once first, so that cuDNN compiles")
    args = parser.parse_args()

    reply = start()
    if args.peer == "fa3":
        torch.ops.load_library(str(args.folder / "fa3.so"))
    for request in args.requests if args.peer == "cudnn" else []:
        try:
            Attention(args.peer, request)
        except RuntimeError:
            traceback.print_exc()  # it recurs, and is reported, when timing
    torch.cuda.synchronize()
    answer(partial(serve, args.peer), reply)


if __name__ == "__main__":
    main()
