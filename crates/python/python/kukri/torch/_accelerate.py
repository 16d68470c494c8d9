"""Puts Kukri in the place of a model's linear layers."""

import sys
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._native import Weight, quantize, row_bytes
from ._module import Linear

Model = TypeVar("Model", bound=nn.Module)

DENSE_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def accelerate(
    model: Model,
    type: str | int | None = None,
    *,
    weights: Mapping[str, Weight] | None = None,
    skip: Collection[str] = (),
) -> Model:
    """Run a model's linear layers on Kukri, in place, and return the model.

    diffusers' GGUF layers multiply their own blocks. Each `nn.Linear` becomes a frozen `Linear`
    whose weight is its entry in `weights`, or else its own, quantized to `type` if that is given.
    A layer stays if a part of its name is in `skip`, or if it is an adapter's or tied to another.
    """
    if type is not None:
        row_bytes(type, 256)  # Refuses an unknown type before any layer changes.
    weights, skip = weights or {}, {skip} if isinstance(skip, str) else set(skip)

    def is_wanted(name: str) -> bool:
        return not any(
            part in skip or part.startswith("lora_") for part in [name, *name.split(".")]
        )

    names = [name for name, _ in model.named_modules() if is_wanted(name)]
    has_blocks = any([adopt_gguf(model.get_submodule(name)) for name in names])  # noqa: C419
    if has_blocks and type is None and not weights:
        return model  # Whoever quantized it chose to leave the rest dense.
    if model.__class__ is nn.Linear:
        raise TypeError("model is one layer, which has no parent to change: use kukri.torch.Linear")

    uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    for name in names:
        layer = model.get_submodule(name)
        values = dense_weight(layer)
        if values is None or uses[id(layer.weight)] > 1:
            continue
        if "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks:
            warnings.warn("layers with hooks stay as they are: accelerate first", stacklevel=2)
            continue
        given = weights.get(f"{name}.weight")
        weight = convert(values, type) if given is None else fit(given, values, name)
        parent, _, child = name.rpartition(".")
        setattr(
            model.get_submodule(parent), child, Linear(weight, layer.bias).train(layer.training)
        )
    return model


def adopt_gguf(layer: nn.Module) -> bool:
    """Change the class of a GGUF layer of diffusers', and tell whether it is one."""
    utils = sys.modules.get("diffusers.quantizers.gguf.utils")
    if utils is None or not isinstance(layer, utils.GGUFLinear):
        return False
    from ._diffusers import adopt

    adopt(layer)
    return True


def dense_weight(layer: nn.Module) -> Tensor | None:
    """Return a linear layer's `[N, K]`. A subclass may compute anything, so it has none."""
    if type(layer) is nn.Linear:
        return layer.weight.detach()
    # That of GPT-2, whose name misleads.
    if type(layer) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        return layer.weight.detach().T
    return None


def fit(weight: Weight, values: Tensor, name: str) -> Weight:
    if weight.shape != values.shape:
        raise ValueError(f"weights has {weight.shape} for {name}, not {tuple(values.shape)}")
    return weight.to(values.device)


def convert(values: Tensor, type: str | int | None) -> Weight:
    """Quantize to the first of `type`, Q8_0 and the values' own type whose blocks divide a row."""
    for candidate in [] if type is None else [type, "q8_0"]:
        try:
            row_bytes(candidate, values.shape[1])
        except ValueError:
            continue
        return quantize(values, candidate)
    if values.dtype not in DENSE_TYPES:
        raise TypeError(f"model has weights of {values.dtype}: give float32, float16 or bfloat16")
    return Weight.from_ggml(values.contiguous().view(torch.uint8), DENSE_TYPES[values.dtype])
