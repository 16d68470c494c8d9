"""Kukri as PyTorch operations, which compile, and as modules."""

from ._accelerate import accelerate
from ._layers import attention, layer_norm, rms_norm, rope, write_blocks
from ._module import Linear
from ._products import ggml_linear

__all__ = [
    "Linear",
    "accelerate",
    "attention",
    "ggml_linear",
    "layer_norm",
    "rms_norm",
    "rope",
    "write_blocks",
]
