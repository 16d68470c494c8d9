"""A linear layer on a packed weight."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._native import Weight
from ._products import PACKED, handle_of, home, is_observed, linear, multiply

# What a state dict holds in the weight's place. Only act-order has the last.
BLOCKS, FORMAT, ORDER = "weight", "weight_format", "weight_order"


class Linear(nn.Module):
    """`x @ weight.T + bias` on a frozen `kukri.Weight`, with gradients for `x` and the bias.

    A weight of `[experts, N, K]` takes each token's experts too, as `kukri.moe_linear` does.
    """

    def __init__(self, weight: Weight, bias: Tensor | Weight | None = None) -> None:
        super().__init__()
        if not isinstance(weight, Weight):
            raise TypeError(f"weight is a {type(weight).__name__}: give a kukri.Weight")
        if len(weight.shape) not in (2, 3):
            raise ValueError(f"weight has shape {weight.shape}: give a matrix or a stack of them")
        if isinstance(bias, Weight):
            bias = bias.dequantize()
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(torch.as_tensor(bias, device=home(weight)), requires_grad=False)
        if bias is not None and bias.shape not in (weight.shape[:-1], weight.shape[-2:-1]):
            raise ValueError(f"bias has shape {tuple(bias.shape)}: give {weight.shape[:-1]}")
        self.out_features, self.in_features = weight.shape[-2:]
        self.register_parameter("bias", bias)
        self._adopt(weight)

    def _adopt(self, weight: Weight) -> None:
        self.weight = weight
        self.register_buffer("_handle", handle_of(weight), persistent=False)

    def _weight_for(self, tensor: Tensor) -> Weight:
        is_there = str(tensor.device) == home(self.weight)
        return self.weight if is_there else self.weight.to(tensor.device)

    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        bias = self._parameters["bias"]
        if is_observed(x, bias):
            return linear(x, self._handle, PACKED, bias, ids)
        return multiply(x, self.weight, bias, ids)

    def extra_repr(self) -> str:
        return f"{self.weight}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        handle = self._handle
        weight = self._weight_for(fn(handle))
        super()._apply(fn, recurse)
        if self._handle is not handle:
            self._adopt(weight)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `torch.load` may have mapped the tensors to another device.
        self._adopt(self._weight_for(self._handle))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        blocks, order = self.weight.to_ggml()
        destination[prefix + BLOCKS] = torch.from_numpy(blocks)
        # As bytes, since safetensors holds nothing but tensors.
        name = list(self.weight.format.encode())
        destination[prefix + FORMAT] = torch.tensor(name, dtype=torch.uint8)
        if order is not None:
            destination[prefix + ORDER] = torch.tensor(order, dtype=torch.int32)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        blocks, name, order = (
            state_dict.pop(prefix + key, None) for key in (BLOCKS, FORMAT, ORDER)
        )
        if blocks is None:
            missing_keys.append(prefix + BLOCKS)
        elif name is None:
            error_msgs.append(f"{prefix}{BLOCKS} is not Kukri's: load it before accelerate()")
        else:
            weight = Weight.from_ggml(
                blocks.to(self._handle.device),
                bytes(name.tolist()).decode(),
                None if order is None else order.tolist(),
            )
            if weight.shape == self.weight.shape:
                self._adopt(weight.to(self.weight.device))
            else:
                error_msgs.append(f"{prefix}{BLOCKS} is {weight.shape}, not {self.weight.shape}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
