"""Times NumPy's OpenBLAS for blas.py, in f32."""

import json
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np

LEAST_SAMPLES = 9


def cold_bytes() -> int:
    """Four times the last cache, as Kukri takes."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 4 * max((int(size.read_text().strip("K\n")) << 10 for size in sizes), default=32 << 20)


def measure(request: str) -> dict[str, float]:
    op, _, *numbers = request.split()
    batch, transposed, milliseconds, *sizes = map(int, numbers)
    m, n, k = sizes if op == "gemm" else (sizes[0], 1, sizes[1])
    shapes = [(batch, m, k), (batch, k, n), (batch, m, n)]
    count = min(512, math.ceil(cold_bytes() / (4 * sum(map(math.prod, shapes)))))
    rng = np.random.default_rng(0)
    a, b, c = (np.stack([rng.standard_normal(shape, np.float32)] * count) for shape in shapes)
    a = a.mT if transposed else a

    seconds: list[float] = []
    while len(seconds) < LEAST_SAMPLES or sum(seconds) < milliseconds / 1e3:
        left, right, out = (operand[len(seconds) % count] for operand in (a, b, c))
        start = time.perf_counter()
        np.matmul(left, right, out=out)
        seconds.append(time.perf_counter() - start)
    want = a[0, 0, :8].astype(np.float64) @ b[0, 0]
    error = float(np.linalg.norm(c[0, 0, :8] - want) / np.linalg.norm(want))
    return {"microseconds": statistics.median(seconds) * 1e6, "error": error}


if __name__ == "__main__":
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(measure(line)), "ready", sep="\n", flush=True)
