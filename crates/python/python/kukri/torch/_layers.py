"""Attention, the norms, RoPE and the quantized cache as operations. They have no gradients."""

import torch
from torch import Tensor

from .. import _native


@torch.library.custom_op("kukri::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    cache_type: str | None = None,
) -> Tensor:
    """`kukri.attention`. With `cache_type`, `k` and `v` are blocks of that type."""
    keys, values = (_native.Blocks(rows, cache_type) if cache_type else rows for rows in (k, v))
    return _native.attention(
        q,
        keys,
        values,
        causal,
        mask,
        scale,
        window=window,
        soft_cap=soft_cap,
        sinks=sinks,
        key_lengths=key_lengths,
    )


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *settings: object) -> Tensor:
    # In values or in bytes, the rows of `v` are to those of `k` as the output's are to q's.
    return q.new_empty(*q.shape[:-1], q.shape[-1] * v.shape[-1] // k.shape[-1])


@torch.library.custom_op("kukri::write_blocks", mutates_args=["blocks"])
def write_blocks(blocks: Tensor, type: str, x: Tensor, ids: Tensor | None = None) -> None:
    """`kukri.Blocks(blocks, type).write(x, ids)`."""
    _native.Blocks(blocks, type).write(x, ids)


@torch.library.custom_op("kukri::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`kukri.rms_norm`."""
    return _native.rms_norm(x, weight, eps)


@torch.library.custom_op("kukri::layer_norm", mutates_args=())
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`kukri.layer_norm`."""
    return _native.layer_norm(x, weight, bias, eps)


@torch.library.custom_op("kukri::rope", mutates_args=())
def rope(
    x: Tensor,
    positions: Tensor,
    base: float = 10000.0,
    interleaved: bool = False,
    rotated: int | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """`kukri.rope`."""
    return _native.rope(
        x, positions, base, interleaved=interleaved, rotated=rotated, factors=factors
    )


@rms_norm.register_fake
@layer_norm.register_fake
@rope.register_fake
def _(x: Tensor, *settings: object) -> Tensor:
    return x.new_empty(x.shape)
