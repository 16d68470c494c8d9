"""Weights whose values come from `gguf`, and the library's measure of error."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

CRATES = Path(__file__).parents[2]
FIXTURES = CRATES / "formats/tests/fixtures"
FLOATS = [torch.float32, torch.float16, torch.bfloat16]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def random_blocks(type, *shape, device="cpu"):
    """Blocks of Q4_K or Q8_0 for a weight of that shape, and `gguf`'s values of them in f64."""
    kind = gguf.GGMLQuantizationType[type.upper()]
    (length, size), scales = gguf.GGML_QUANT_SIZES[kind], {"q4_k": 2, "q8_0": 1}[type]
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // length, size), dtype=torch.uint8)
    factors = (torch.rand(*blocks.shape[:-1], 1) + 1) * torch.tensor([1e-4, 8e-4][:scales])
    blocks[..., : 2 * scales] = factors.half().view(torch.uint8)
    blocks = blocks.flatten(-2)
    values = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
    return blocks.to(device), values.to(device, torch.float64)


def compiled(function, device, **settings):
    # Inductor needs a C++ compiler for the CPU, and most of a minute.
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **settings)


def error(actual, expected):
    """The worst row's relative error."""
    actual, expected = (torch.as_tensor(it).detach().cpu().double() for it in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max().item()


def product_bound(x):
    """As docs/api.md states it."""
    return 2e-3 if x.is_cuda and x.dtype != torch.bfloat16 else 1e-2


def assert_product(y, x, values, bias=0):
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert error(y, x.double() @ values.mT + bias) < product_bound(x)


def same_bits(a, b):
    return a.shape == b.shape and np.array_equal(a.view(np.uint32), b.view(np.uint32))
