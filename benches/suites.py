"""What each suite measures, and the speedups that it is held to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The quantized types that ggml's CUDA backend multiplies: all but TQ1_0 and TQ2_0.
GGML_TYPES = (
    *("q1_0", "q2_0", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"),
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
)
COMMON_TYPES = ("q4_0", "q8_0", "q4_k", "q6_k")
DENSE_TYPES = ("f16", "bf16")
ALL_TYPES = (*GGML_TYPES, "tq1_0", "tq2_0", "int4", "affine", *DENSE_TYPES)
PEER_TYPES = {
    "machete": ("int4",),
    "humming": ("int4",),
    "marlin": ("int4",),
    "cublas": ("int4", *DENSE_TYPES),
    "ggml": GGML_TYPES,
}

SQUARE, UP, DOWN, LARGE = (4096, 4096), (28672, 4096), (4096, 14336), (57344, 8192)
ALL_MS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
PACKING_FLOOR_GB_PER_S = 100


class Weight(NamedTuple):
    """A stack of `experts` matrices, of which each token uses `used`; by default one matrix."""

    type: str
    n: int
    k: int
    experts: int = 1
    used: int = 1


class Target(NamedTuple):
    """The geometric mean of the speedups over the fastest of `peers`, within a range of M."""

    peers: tuple[str, ...]
    min_m: int = 1
    max_m: float = math.inf
    floor: float = 0
    goal: float = 0
    cell_floor: float = 0
    types: tuple[str, ...] = ALL_TYPES


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    weights: Sequence[Weight]
    ms: Sequence[int] = ()
    targets: Sequence[Target] = ()
    # Kukri's flags, beyond those that say what to multiply.
    flags: str = ""
    launches: Sequence[str] = ("dependent",)
    # How long each side times a cell.
    milliseconds: int = 10

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(peer for target in self.targets for peer in target.peers))

    def rivals(self, weight: Weight) -> list[str]:
        return [peer for peer in self.peers if weight.type in PEER_TYPES[peer]]

    def request(self, weight: Weight) -> str:
        """A line of the workers' protocol."""
        return " ".join(map(str, [weight.type, self.milliseconds, *weight[1:], *self.ms]))


def grid(types: Sequence[str], shapes: Sequence[tuple[int, int]]) -> list[Weight]:
    return [Weight(name, n, k) for name in types for n, k in shapes]


GGML = ("ggml",)
SUITES = {
    suite.name: suite
    for suite in (
        Suite(
            "core",
            "The commonest types",
            grid(["int4", *COMMON_TYPES], [SQUARE, UP, DOWN, LARGE]),
            ALL_MS,
            [
                Target(("machete", "humming"), max_m=128, floor=1.2, goal=1.5, cell_floor=0.95),
                Target(("machete", "humming"), min_m=256, floor=0.97, goal=1.1),
                Target(GGML, max_m=1, floor=1.2, goal=1.6),
                Target(GGML, min_m=8, floor=2.5, goal=3.3),
                Target(("cublas",), max_m=128),
                Target(("cublas",), min_m=256),
                *(Target(GGML, max_m=1, types=(name,)) for name in COMMON_TYPES),
                *(Target(GGML, min_m=8, types=(name,)) for name in COMMON_TYPES),
            ],
            launches=("dependent", "plain"),
            milliseconds=40,
        ),
        Suite(
            "types",
            "Every type that ggml's CUDA backend has",
            grid(GGML_TYPES, [DOWN, UP]),
            (1, 4, 16, 64, 256, 1024, 4096),
            [Target(GGML, max_m=1, floor=1.1, goal=1.6), Target(GGML, min_m=4, floor=2, goal=3)],
        ),
        Suite(
            "mma",
            "The mma.sync kernels",
            grid(["int4"], [SQUARE, UP, DOWN, LARGE]),
            ALL_MS,
            [Target(("marlin",), floor=1, goal=1.2)],
            flags="--kernels mma",
        ),
        Suite(
            "dense",
            "Weights that are not quantized",
            grid(DENSE_TYPES, [SQUARE, UP, DOWN]),
            (1, 16, 64, 256, 1024, 4096),
            [
                Target(("cublas",), max_m=16, floor=0.95, goal=1.1),
                Target(("cublas",), min_m=17, floor=0.95),
            ],
        ),
        Suite(
            "int8",
            "The int8 kernels",
            grid(COMMON_TYPES, [DOWN, UP]),
            (512,),
            [Target(GGML, floor=1, goal=1.5)],
            flags="--kernels int8",
        ),
        Suite(
            "experts",
            "Mixtures of experts",
            [Weight("q4_k", 768, 2048, 128, 8), Weight("mxfp4", 2880, 2880, 32, 4)],
            (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048),
            [Target(GGML, floor=1.7, goal=2.5, types=(t,)) for t in ("q4_k", "mxfp4")],
        ),
        Suite(
            "raw",
            "Blocks in the layout of a file",
            grid(["q4_k", "q8_0"], [DOWN, UP]),
            (1, 8, 512),
            [Target(GGML, max_m=8), Target(GGML, min_m=9)],
            flags="--raw",
        ),
        Suite("pack", "Packing", grid(ALL_TYPES, [DOWN])),
    )
}
