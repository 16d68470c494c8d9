import copy
import json
import pickle

import gguf
import kukri
import numpy as np
import pytest
import torch
from support import CRATES, FIXTURES, error, random_blocks, same_bits

KINDS = gguf.GGMLQuantizationType
CHECKPOINTS = ["awq", "compressed_tensors", "gptq_v2_act_order", "mlx"]


@pytest.mark.parametrize("type", ["q4_0", "q5_1", "q2_k", "q4_k", "q6_k", "iq2_s", "mxfp4"])
def test_blocks_and_files_dequantize_as_ggml_does(device, type):
    weights = kukri.load(FIXTURES / "types.gguf")
    loaded = weights[f"{type}.blocks"].to(device)
    blocks, order = loaded.to_ggml()
    expected = gguf.dequantize(blocks, KINDS[type.upper()])
    assert (loaded.type, loaded.shape, order) == (type, expected.shape, None)
    assert same_bits(expected, weights[f"{type}.values"].dequantize())
    assert same_bits(loaded.dequantize(), expected)

    tensor = torch.from_numpy(blocks).to(device)
    for weight in kukri.Weight.from_ggml(tensor, KINDS[type.upper()]), kukri.Blocks(tensor, type):
        values = weight.dequantize()
        assert values.device == tensor.device and same_bits(values.cpu().numpy(), expected)
        ids = torch.arange(11, device=device) % 2
        assert torch.equal(kukri.embedding(ids, weight, "bf16"), values[ids].bfloat16())


def test_every_tensor_of_a_model_loads(device):
    path = CRATES / "models/tests/fixtures/qwen3_moe.gguf"
    weights, tensors = kukri.load(path), gguf.GGUFReader(path).tensors
    assert list(weights) == [tensor.name for tensor in tensors]
    assert {len(weight.shape) for weight in weights.values()} == {1, 2, 3}
    for tensor in tensors:
        weight = weights[tensor.name].to(device)
        assert weight.type == tensor.tensor_type.name.lower() and weight.device.startswith(device)
        assert same_bits(weight.dequantize(), gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize("folder", CHECKPOINTS)
def test_quantized_layers_have_their_own_library_s_values(folder, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES)
    from make import digest

    weights = kukri.load(str(FIXTURES / "checkpoints" / folder))
    expected = json.loads((FIXTURES / "checkpoints" / folder / "expected.json").read_text())
    for name, summary in expected.items():
        values = weights[name].dequantize()
        assert f"{list(values.shape)} {digest(values):016x}" == summary


def test_a_layer_that_is_refused_is_explained():
    with pytest.warns(UserWarning, match="gemv"):
        kukri.load(FIXTURES / "checkpoints/awq_gemv")


@pytest.mark.parametrize("type", ["q4_0", "q5_1", "q8_0"])
def test_quantize_gives_gguf_s_bytes(device, type):
    values = torch.randn(3, 8, 64, device=device)
    weight = kukri.quantize(torch.nn.Parameter(values), type)
    assert (weight.shape, weight.type, weight.device) == ((3, 8, 64), type, str(values.device))
    assert np.array_equal(
        weight.to_ggml()[0], gguf.quantize(values.cpu().numpy(), KINDS[type.upper()])
    )


def test_a_type_takes_parameters():
    values = np.random.default_rng(0).standard_normal((16, 128), np.float32)
    weight = kukri.quantize(values, "affine-8-32-bf16-bias")
    assert (weight.type, weight.format) == ("affine", "affine-8-32-bf16-bias")
    assert error(weight.dequantize(), values) < 0.01
    assert kukri.quantize(values, "INT4").format == "int4-scaled-128-f16"
    assert kukri.row_bytes("q4_k", 512) == 2 * gguf.GGML_QUANT_SIZES[KINDS.Q4_K][1]


def test_a_weight_owns_its_blocks_and_survives_pickling(device):
    blocks, values = random_blocks("q4_k", 2, 16, 256, device=device)
    weight = kukri.Weight.from_ggml(blocks, "q4_k")
    blocks.zero_()
    assert weight.to(blocks.device) is weight and copy.deepcopy(weight) is weight
    assert torch.equal(pickle.loads(pickle.dumps(weight)).dequantize().double(), values)
    assert torch.equal(weight.to("cpu").dequantize().double(), values.cpu())


def test_act_order_survives_moving_and_pickling(device):
    weight = kukri.load(FIXTURES / "checkpoints/gptq_v2_act_order")["bits4.weight"]
    blocks, order = weight.to_ggml()
    assert order is not None
    rebuilt = kukri.Weight.from_ggml(blocks, weight.format, order)
    for other in pickle.loads(pickle.dumps(weight.to(device))), rebuilt:
        assert same_bits(other.dequantize(), weight.dequantize())
