"""The quantized product as an operation with a gradient.

An operation takes only tensors, so its weight is either raw blocks or the handle of a packed one.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .. import _native
from .._native import Blocks, Weight

# The type of a handle.
PACKED = "packed"
TYPE_NAMES = _native.ggml_types()


def home(weight: Weight) -> str:
    """Return the device of the tensors that it meets. On Metal and Vulkan they are the host's."""
    return weight.device if weight.device.startswith("cuda") else "cpu"


def handle_of(weight: Weight) -> Tensor:
    """Return a tensor of `[..., N, 1]` that stands for a weight, and keeps it alive."""
    # Autograd cannot save what was made in inference mode.
    with torch.inference_mode(False):
        handle = torch.zeros(*weight.shape[:-1], 1, dtype=torch.uint8, device=home(weight))
    # Autograd and the compiler pass aliases of a tensor around, and those all share its storage.
    handle.untyped_storage().kukri_weight = weight
    return handle


def operand(weight: Tensor, type: str) -> Weight | Blocks:
    if type != PACKED:
        return Blocks(weight, type)
    packed: Weight | None = getattr(weight.untyped_storage(), "kukri_weight", None)
    if packed is None:
        raise ValueError("a kukri Linear's buffer was copied: move the module only with .to()")
    return packed


def multiply(x: Tensor, weight: Weight | Blocks, bias: Tensor | None, ids: Tensor | None) -> Tensor:
    if ids is None:
        return _native.linear(x, weight, bias)
    return _native.moe_linear(x, weight, ids, bias)


def is_observed(x: Tensor, bias: Tensor | None) -> bool:
    """Tell whether a tracer or autograd must see the call. Dispatching costs more than it does."""
    if type(x) is not Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x is a {type(x).__name__}: give a tensor")
        return True
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError("x has a tangent, which this call drops: use reverse mode")
    return (
        is_compiling()
        or _is_tracing()
        or _len_torch_dispatch_stack() > 0
        or ((x.requires_grad or (bias is not None and bias.requires_grad)) and is_grad_enabled())
    )


@torch.library.custom_op("kukri::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, type: str, bias: Tensor | None, ids: Tensor | None) -> Tensor:
    return multiply(x, operand(weight, type), bias, ids)


@linear.register_fake
def _(x: Tensor, weight: Tensor, type: str, bias: Tensor | None, ids: Tensor | None) -> Tensor:
    return x.new_empty(*(x.shape[:-1] if ids is None else ids.shape), weight.shape[-2])


@torch.library.custom_op("kukri::linear_transposed", mutates_args=())
def linear_transposed(y: Tensor, weight: Tensor, type: str, columns: int) -> Tensor:
    return _native.linear_transposed(y, operand(weight, type))


@linear_transposed.register_fake
def _(y: Tensor, weight: Tensor, type: str, columns: int) -> Tensor:
    return y.new_empty(*y.shape[:-1], columns)


def remember(ctx: Any, weight: Tensor, type: str) -> None:
    ctx.type = type
    # Hooks that offload saved tensors copy them, and a handle's copy stands for nothing.
    if type == PACKED:
        ctx.handle = weight
    else:
        ctx.save_for_backward(weight)


def recall(ctx: Any) -> Tensor:
    return ctx.handle if ctx.type == PACKED else ctx.saved_tensors[0]


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.columns = inputs[0].shape[-1]
    remember(ctx, *inputs[1:3])


def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    weight = recall(ctx)
    if weight.ndim != 2:
        raise NotImplementedError(
            "a stack of weights has no gradient: use a Linear for each matrix"
        )
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = linear_transposed(gradient.contiguous(), weight, ctx.type, ctx.columns)
    if ctx.needs_input_grad[3]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
    return of_x, None, None, of_bias, None


def save_transposed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    remember(ctx, *inputs[1:3])


def backward_transposed(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return linear(gradient, recall(ctx), ctx.type, None, None), None, None, None


linear.register_autograd(backward, setup_context=save)
linear_transposed.register_autograd(backward_transposed, setup_context=save_transposed)


def type_name(type: str | int) -> str:
    if isinstance(type, str):
        return type
    if type not in TYPE_NAMES:
        raise ValueError(f"type {type} is none that Kukri reads: see kukri.ggml_types()")
    return TYPE_NAMES[type]


def ggml_linear(
    x: Tensor,
    blocks: Tensor,
    type: str | int,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias` for a weight in GGUF blocks, uint8 `[N, row bytes]`.

    Nothing is kept between calls. `type` is a name or ggml's number. With `ids` the blocks are a
    stack of experts, as in `kukri.moe_linear`.
    """
    if is_observed(x, bias):
        return linear(x, blocks, type_name(type), bias, ids)
    return multiply(x, Blocks(blocks, type), bias, ids)
