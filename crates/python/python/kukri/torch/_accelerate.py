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

# The parts of names under which PEFT keeps what it trains.
TRAINED = [".lora_", ".modules_to_save."]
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
    A layer stays if a name in `skip` is part of its own, or if it is an adapter's or tied.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {model.__class__.__name__}: give a torch.nn.Module")
    if model.__class__ is nn.Linear:
        raise TypeError("model is one layer, which has no parent to change: use kukri.torch.Linear")
    if type is not None:
        row_bytes(type, 256)  # Refuses an unknown type before any layer changes.
    parts = [f".{part}." for part in ([skip] if isinstance(skip, str) else skip)] + TRAINED
    names = [
        name for name, _ in model.named_modules() if not any(it in f".{name}." for it in parts)
    ]
    dense = [name for name in names if is_replaceable(model, name)]
    given = {} if weights is None else entries(model, dense, weights)

    has_blocks = any([adopt_gguf(model.get_submodule(name)) for name in names])  # noqa: C419
    if has_blocks and type is None and not weights:
        return model  # Whoever quantized it chose to leave the rest dense.
    uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    for name in dense:
        layer = model.get_submodule(name)
        if uses[id(layer.weight)] > 1:
            continue
        if "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks:
            warnings.warn("layers with hooks stay as they are: accelerate first", stacklevel=2)
            continue
        values = dense_weight(layer)
        if values.is_meta:
            raise ValueError(f"model's {name} is on device meta: load or allocate it first")
        weight = given[name].to(values.device) if name in given else convert(values, type)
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


def is_replaceable(model: nn.Module, name: str) -> bool:
    """A subclass may compute anything, and PyTorch's encoder reads its layers' weights itself."""
    # That of GPT-2, whose name misleads.
    transposed = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return type(model.get_submodule(name)) in (nn.Linear, transposed) and not isinstance(
        model.get_submodule(name.rpartition(".")[0]), nn.TransformerEncoderLayer
    )


def dense_weight(layer: nn.Module) -> Tensor:
    """Return a linear layer's `[N, K]`."""
    return layer.weight.detach() if type(layer) is nn.Linear else layer.weight.detach().T


def entries(model: nn.Module, names: list[str], weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return the layers' entries in `weights`, checked before any layer changes."""
    found = {name: weights[key] for name in names if (key := f"{name}.weight") in weights}
    if names and weights and not found:
        other = next(iter(weights))
        raise ValueError(f"weights has names such as {other}: give such as {names[0]}.weight")
    for name, weight in found.items():
        if not isinstance(weight, Weight):
            raise TypeError(f"weights has a {type(weight).__name__} for {name}: give kukri.Weight")
        if weight.shape != (shape := tuple(dense_weight(model.get_submodule(name)).shape)):
            raise ValueError(f"weights has {weight.shape} for {name}, not {shape}")
    return found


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
