"""The suites of attention and of the layer operations, and the speeds that they are held to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

ATTENTION_PEERS = {"fa3": "FlashAttention-3", "cudnn": "cuDNN", "ggml": "ggml"}
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128

# Smaller operations are bound by their launch.
OPS_MIN_BYTES = 64e6


class Call(NamedTuple):
    """One call of attention. Kukri's rows have these fields too."""

    dtype: str
    cache: str
    head_size: int
    queries: int
    keys: int

    def __str__(self) -> str:
        types = self.cache if self.dtype == self.cache else f"{self.dtype} on {self.cache}"
        return f"{self.queries} x {self.keys}, heads of {self.head_size}, {types}"

    @property
    def is_held(self) -> bool:
        """Other head sizes and odd lengths are only shown."""
        return self.head_size == HEAD_SIZE and self.keys.bit_count() == 1


@dataclass(frozen=True)
class LayerSuite:
    """Without peers its floor and goal are microseconds, and without calls shares of bandwidth."""

    name: str
    title: str
    floor: float
    goal: float
    peers: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    caches: Sequence[str] = ()
    shapes: Sequence[tuple[int, int]] = ()
    head_sizes: Sequence[int] = (HEAD_SIZE,)
    flags: str = ""
    launches: Sequence[str] = ("dependent",)
    milliseconds: int = 20

    @property
    def calls(self) -> list[Call]:
        return [
            Call(dtype, cache, size, *shape)
            for dtype in self.dtypes
            for cache in self.caches
            for size in self.head_sizes
            for shape in self.shapes
        ]

    def arguments(self) -> list[str]:
        shared = f"--device cuda -o json --duration {self.milliseconds} {self.flags}"
        if not self.calls:
            return f"bench ops {shared}".split()
        return (
            f"bench attention {shared} --heads {HEADS} --kv-heads {KV_HEADS} "
            f"--dtype {','.join(self.dtypes)} --cache {','.join(self.caches)} "
            f"--head-size {','.join(map(str, self.head_sizes))} --launch {','.join(self.launches)} "
            f"--shapes {','.join(f'{queries}x{keys}' for queries, keys in self.shapes)}"
        ).split()

    def request(self, call: Call) -> str:
        """A line of the workers' protocol."""
        return " ".join(map(str, [*call[:2], self.milliseconds, HEADS, KV_HEADS, *call[2:]]))


PROMPTS = ((4096, 4096), (16384, 16384))
LAYER_SUITES = {
    suite.name: suite
    for suite in (
        LayerSuite(
            "prompts",
            "Attention on causal prompts",
            floor=0.9,
            goal=1.05,
            peers=("fa3",),
            dtypes=("bf16",),
            caches=("bf16",),
            shapes=(*PROMPTS, (5001, 5001)),
            head_sizes=(HEAD_SIZE, 64, 256),
            flags="--causal",
            milliseconds=40,
        ),
        LayerSuite(
            "masked",
            "Prompts as llama.cpp gives them, with f32 queries and a dense mask",
            floor=2,
            goal=2.6,
            peers=("ggml",),
            dtypes=("f32",),
            caches=("f16", "q8_0"),
            shapes=PROMPTS,
            flags="--mask",
            milliseconds=40,
        ),
        LayerSuite(
            "decode",
            "Few queries on a long cache",
            floor=1,
            goal=1.15,
            peers=("fa3", "cudnn"),
            dtypes=("f16",),
            caches=("f16",),
            shapes=((1, 32768), (16, 32768), (5, 20011)),
            head_sizes=(HEAD_SIZE, 64, 256),
            launches=("dependent", "plain"),
        ),
        LayerSuite(
            "quantized",
            "Few queries on a long quantized cache, as llama.cpp gives them",
            floor=2,
            goal=4,
            peers=("ggml",),
            dtypes=("f32",),
            caches=("q8_0", "q4_0"),
            shapes=[(queries, 32768) for queries in (1, 2, 4, 8, 16)],
            flags="--mask",
        ),
        LayerSuite(
            "chain",
            "One query on a short cache, in a chain of launches",
            floor=6,
            goal=4,
            dtypes=("f16", "f32"),
            caches=("f16",),
            shapes=((1, 1024),),
            launches=("dependent", "plain"),
        ),
        LayerSuite(
            "ops",
            "The layer operations",
            floor=0.8,
            goal=0.9,
            flags="--m 8192 --n 4096 --dtype f32,f16",
            milliseconds=10,
        ),
    )
}
