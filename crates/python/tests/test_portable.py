"""A weight on Metal or Vulkan, which takes the host's arrays."""

import copy
import os
import sys

import kukri
import pytest
import torch
from kukri.torch import Linear
from support import assert_product, random_blocks

GPU = "metal" if sys.platform == "darwin" else "vulkan:0"
pytestmark = pytest.mark.skipif(
    GPU != "metal" and "KUKRI_REQUIRE_VULKAN" not in os.environ,
    reason="KUKRI_REQUIRE_VULKAN is not set",
)


def placed(*shape):
    blocks, values = random_blocks("q4_k", *shape)
    return kukri.Weight.from_ggml(blocks, "q4_k").to(GPU), values


def test_products_return_the_kind_of_array_that_went_in():
    (weight, values), x, bias = placed(64, 256), torch.randn(2, 512)[:, ::2], torch.randn(64)
    assert weight.device == GPU
    assert_product(kukri.linear(x, weight, bias), x, values, bias)
    y = kukri.linear(x.numpy(), weight, bias.numpy())
    assert_product(torch.from_numpy(y), x, values, bias)


def test_ids_of_either_width_choose_experts_and_rows():
    (weight, values), x = placed(4, 32, 256), torch.randn(1, 256)
    assert torch.equal(weight.dequantize(), values.float())
    for ids in torch.tensor([[3, 1]]), torch.tensor([[3, 1]], dtype=torch.int32):
        assert_product(kukri.moe_linear(x, weight, ids)[:, 1], x, values[1])
        assert torch.equal(kukri.embedding(ids, weight), values[0, ids].float())


def test_a_module_keeps_its_weight_there():
    (weight, values), x = placed(64, 256), torch.randn(2, 256)
    module = copy.deepcopy(Linear(weight)).float()
    module.load_state_dict(module.state_dict())
    assert module.weight.device == GPU
    assert_product(module(x), x, values)
