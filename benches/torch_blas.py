"""Times cuBLAS for blas.py, through PyTorch except for `axpy`, where that has its own kernel."""

import ctypes
import json
import math
import time
from collections.abc import Sequence
from functools import cache, partial

import torch
from torch_peer import DEVICE, Reply, answer, start, time_calls

# With their numbers in `cudaDataType`.
DTYPES = {"f32": (torch.float32, 0), "f16": (torch.float16, 2), "bf16": (torch.bfloat16, 14)}
ALPHA = 0.5


@cache
def cublas() -> ctypes.CDLL:
    """The one that PyTorch has loaded."""
    return ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}")


def axpy(kind: int, x: torch.Tensor, y: torch.Tensor) -> None:
    handle, alpha = torch.cuda.current_blas_handle(), ctypes.byref(ctypes.c_float(ALPHA))
    handle, source, target = map(ctypes.c_void_p, (handle, x.data_ptr(), y.data_ptr()))
    status = cublas().cublasAxpyEx(handle, len(x), alpha, 0, source, kind, 1, target, kind, 1, 0)
    if status:
        raise RuntimeError(f"cublasAxpyEx returned {status}")


def shapes(op: str, batch: int, sizes: Sequence[int]) -> list[list[int]]:
    """Of the two inputs and the output."""
    if op == "gemm":
        (m, n, k), leading = sizes, [batch] if batch > 1 else []
        return [[*leading, m, k], [*leading, k, n], [*leading, m, n]]
    return [[*sizes], [sizes[-1]], [*sizes[:-1]]]


def serve(request: str, reply: Reply) -> None:
    op, name, *numbers = request.split()
    batch, transposed, milliseconds, *sizes = map(int, numbers)
    (dtype, kind), operands = DTYPES[name], shapes(op, batch, sizes)
    size = sum(map(math.prod, operands)) * dtype.itemsize
    # As many copies as Kukri takes.
    count = min(512, math.ceil(4 * torch.cuda.get_device_properties().L2_cache_size / size))
    a, b, c = (torch.randn(count, *shape, device=DEVICE, dtype=dtype) for shape in operands)
    a = a.mT if transposed else a
    if op == "axpy":
        want, got = ALPHA * a[0].float() + b[0], b[0]
        calls = [partial(axpy, kind, a[i], b[i]) for i in range(count)]
    else:
        want, got = a[0].float() @ b[0].float(), c[0]
        multiply = {"dot": torch.dot, "gemv": torch.mv}.get(
            op, torch.bmm if batch > 1 else torch.mm
        )
        calls = [partial(multiply, a[i], b[i], out=c[i]) for i in range(count)]
    calls[0]()
    error = ((got - want).norm() / want.norm()).item()
    if op == "gemm":
        time.sleep(2.5e-3 * milliseconds)  # earlier work must not leave the card at its power limit
    operations_per_us = 5e7 if name == "f32" else 7e8
    guess_us = 3 + max(size / 3e6, 2 * batch * math.prod(sizes) / operations_per_us)
    reply(json.dumps({"microseconds": time_calls(calls, guess_us, milliseconds), "error": error}))


if __name__ == "__main__":
    answer(serve, start())
