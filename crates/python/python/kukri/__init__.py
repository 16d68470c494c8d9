"""Kernels for quantized LLM inference, on NumPy arrays and PyTorch tensors.

`kukri.torch` has the forms that compile and differentiate, and `kukri.blas` the dense products.
"""

from importlib import import_module
from types import ModuleType

from . import blas
from ._native import VERSION as __version__
from ._native import (
    Blocks,
    Weight,
    attention,
    embedding,
    ggml_types,
    l2_norm,
    layer_norm,
    linear,
    linear_transposed,
    load,
    moe_linear,
    nvrtc_version,
    quantize,
    rms_norm,
    rope,
    row_bytes,
)

__all__ = [
    "Blocks",
    "Weight",
    "__version__",
    "attention",
    "blas",
    "embedding",
    "ggml_types",
    "l2_norm",
    "layer_norm",
    "linear",
    "linear_transposed",
    "load",
    "moe_linear",
    "nvrtc_version",
    "quantize",
    "rms_norm",
    "rope",
    "row_bytes",
]


def __getattr__(name: str) -> ModuleType:
    """Import `kukri.torch` on its first use, so that NumPy's users need no PyTorch."""
    if name == "torch":
        return import_module("kukri.torch")
    raise AttributeError(f"module 'kukri' has no attribute {name!r}")
