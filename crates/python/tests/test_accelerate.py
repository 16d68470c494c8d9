import copy

import gguf
import kukri
import pytest
import torch
from diffusers import FluxTransformer2DModel
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from kukri.torch import Linear, accelerate
from support import CRATES, compiled, error, random_blocks
from transformers import AutoConfig, AutoModelForCausalLM


def logits(model):
    with torch.no_grad():
        return model(torch.arange(20, device=model.device)[None]).logits


def kinds(model):
    return {it.weight.type for it in model.modules() if isinstance(it, Linear)}


def llama(device, **settings):
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 100}
    config = AutoConfig.for_model("llama", num_attention_heads=4, **sizes, **settings)
    return AutoModelForCausalLM.from_config(config).to(device)


def gpt2(device):
    sizes = {"n_embd": 128, "n_layer": 1, "n_head": 2, "vocab_size": 100}
    config = AutoConfig.for_model("gpt2", tie_word_embeddings=False, **sizes)
    return AutoModelForCausalLM.from_config(config).to(device).eval()


@pytest.mark.parametrize(("make", "layers"), [(llama, 8), (gpt2, 5)])
def test_a_model_keeps_its_values_by_default(device, make, layers):
    model = make(device)
    expected = logits(model)
    assert kinds(accelerate(model)) == {"f32"}
    assert sum(isinstance(it, Linear) for it in model.modules()) == layers
    assert error(logits(model), expected) < 2e-3


def test_a_quantized_model_matches_its_dequantized_self_and_generates(device):
    reference = llama(device, tie_word_embeddings=True, attention_bias=True)
    model = accelerate(copy.deepcopy(reference), "q4_k", skip=["0.self_attn.o_proj"])
    # Rows of 96 hold no block of Q4_K.
    assert kinds(model) == {"q4_k", "q8_0"}
    assert type(model.lm_head) is type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            reference.get_submodule(name).weight.data = layer.weight.dequantize()
    assert error(logits(model), logits(reference)) < 2e-2
    prompt = torch.tensor([[5, 6]], device=device)
    assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


def test_layers_come_from_a_checkpoint(device):
    weights = kukri.load(CRATES / "formats/tests/fixtures/checkpoints/gptq_v2_act_order")
    model = torch.nn.ModuleDict({"bits4": torch.nn.Linear(128, 32)}).to(device)
    x, bias = torch.randn(40, 128, device=device), model.bits4.bias
    values = torch.from_numpy(weights["bits4.weight"].dequantize()).to(device)
    y = accelerate(model, weights=weights).bits4(x)
    assert error(y.flatten(), (x @ values.T + bias).flatten()) < 1e-2
    with pytest.raises(ValueError, match=r"\(32, 128\) for bits3"):
        accelerate(torch.nn.ModuleDict({"bits3": torch.nn.Linear(64, 32)}), weights=weights)


def test_layers_that_are_skipped_or_read_by_their_parent_stay():
    model = accelerate(llama("cpu"), skip=["model.layers.0", "lm"])
    assert [name for name, it in model.named_modules() if isinstance(it, Linear)] == ["lm_head"]
    assert not kinds(accelerate(torch.nn.TransformerEncoderLayer(32, 2, 32)))


def test_a_layer_with_hooks_stays():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    model[0].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hooks"):
        assert not kinds(accelerate(model))


def test_peft_s_adapters_train(device):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    model = get_peft_model(llama(device), config)
    trained = [it for it in model.parameters() if it.requires_grad]
    optimizer, tokens = torch.optim.Adam(trained, 1e-2), torch.arange(20, device=device)[None]
    assert kinds(accelerate(model, "q8_0")) == {"q8_0"}
    losses = []
    for _ in range(5):
        losses.append(model(tokens, labels=tokens).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0]
    assert all(it.grad is not None for it in trained)


def test_a_diffusers_model_matches_itself(device):
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
    sizes |= {"joint_attention_dim": 64, "pooled_projection_dim": 64, "num_single_layers": 1}
    model = FluxTransformer2DModel(num_layers=1, **sizes).bfloat16()
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, dense in list(model.named_modules()):
        if isinstance(dense, torch.nn.Linear):
            layer = GGUFLinear(dense.in_features, dense.out_features, True, torch.bfloat16)
            blocks = gguf.quantize(dense.weight.detach().float().numpy(), kind)
            layer.weight = GGUFParameter(torch.from_numpy(blocks), quant_type=kind)
            layer.bias = dense.bias
            model.set_submodule(name, layer)
    inputs = [torch.randn(1, 40, 64), torch.randn(1, 7, 64), torch.randn(1, 64), torch.rand(1)]
    inputs = [it.to(device, torch.bfloat16) for it in [*inputs, *torch.rand(47, 3).split(40)]]
    with torch.no_grad():
        expected = model.to(device)(*inputs).sample
        # As when a pipeline offloads it between steps.
        actual = accelerate(model).cpu().to(device)(*inputs).sample
    assert not torch.equal(actual, expected) and error(actual, expected) < 3e-2


@pytest.mark.parametrize("type", ["q4_k", "q8_0"])
def test_diffusers_layers_multiply_their_own_blocks(device, type, monkeypatch):
    layer = GGUFLinear(256, 64, bias=True, compute_dtype=torch.bfloat16)
    kind = gguf.GGMLQuantizationType[type.upper()]
    layer.weight = GGUFParameter(random_blocks(type, 64, 256)[0], quant_type=kind)
    model = torch.nn.Sequential(layer, torch.nn.Linear(64, 64, dtype=torch.bfloat16)).to(device)
    x = torch.randn(2, 20, 256, device=device).bfloat16().requires_grad_()
    expected, keys = model(x), model.state_dict().keys()
    (gradient,) = torch.autograd.grad(expected.sum(), x)

    accelerate(model)
    monkeypatch.delattr("diffusers.quantizers.gguf.utils.dequantize_gguf_tensor")
    assert model.state_dict().keys() == keys and not kinds(model)
    fast = compiled(model, device)
    with torch.no_grad():
        outputs = [model(x), fast(x)]
    assert all(y.__class__ is torch.Tensor and error(y, expected) < 2e-2 for y in outputs)
    for run in model, fast:
        (of_x,) = torch.autograd.grad(run(x).sum(), x)
        assert of_x.__class__ is torch.Tensor and error(of_x, gradient) < 2e-2
