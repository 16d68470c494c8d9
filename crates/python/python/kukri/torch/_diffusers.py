"""diffusers' GGUF layer, with its product replaced."""

from typing import Any

import torch
from diffusers.quantizers.gguf import utils
from torch import Tensor

from ._products import TYPE_NAMES, ggml_linear


class GGUFParameter(utils.GGUFParameter):
    """The results of Kukri's operations on it are not blocks, so they do not take its class."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "namespace", None) != "kukri":
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class GGUFLinear(utils.GGUFLinear):
    """The blocks stay diffusers' own, so offloading, adapters and saving work as before."""

    def forward_native(self, inputs: Tensor) -> Tensor:
        # A module's attributes take a microsecond each.
        weight, bias = self._parameters["weight"], self._parameters["bias"]
        name = TYPE_NAMES.get(getattr(weight, "quant_type", -1))
        if name is None:
            return super().forward_native(inputs)
        x = inputs if self.compute_dtype in (None, inputs.dtype) else inputs.to(self.compute_dtype)
        return ggml_linear(x, weight, name, bias)

    # An offloading hook holds on to the original `forward`, which calls one of these two.
    forward_cuda = forward_native


def adopt(layer: utils.GGUFLinear) -> None:
    layer.__class__ = GGUFLinear
    if isinstance(layer.weight, utils.GGUFParameter):
        layer.weight.__class__ = GGUFParameter
