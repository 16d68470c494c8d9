import copy
import gc
import io
import weakref

import kukri
import pytest
import safetensors.torch
import torch
from kukri.torch import Linear, ggml_linear
from support import FIXTURES, FLOATS, assert_product, compiled, error, random_blocks
from torch.fx.experimental.proxy_tensor import make_fx


def layer(device, n=64, k=256):
    blocks, values = random_blocks("q4_k", n, k, device=device)
    return Linear(kukri.Weight.from_ggml(blocks, "q4_k"), torch.randn(n)), values


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_reach_the_input_and_the_bias(device, dtype):
    blocks, values = random_blocks("q8_0", 96, 64, device=device)
    bias = torch.nn.Parameter(torch.randn(96, device=device).to(dtype))
    packed = Linear(kukri.Weight.from_ggml(blocks, "q8_0"), bias)
    for product in packed, lambda x: ggml_linear(x, blocks, 8, bias):
        x = torch.randn(2, 10, 64, device=device).to(dtype).requires_grad_()
        y = product(x)
        assert_product(y, x, values, bias)
        gradient = torch.randn_like(y)
        of_x, of_bias = torch.autograd.grad(y, [x, bias], gradient)
        assert_product(of_x, gradient, values.T)
        assert error(of_bias, gradient.double().sum((0, 1))) < 4e-3


def test_a_backward_pass_outlives_its_module(device):
    module, values = layer(device)
    x = torch.randn(3, 256, device=device, requires_grad=True)
    loss, storage = module(x).sum(), weakref.ref(module._handle.untyped_storage())
    del module
    gc.collect()
    loss.backward()
    assert_product(x.grad, torch.ones(3, 64, device=device), values.T)
    del loss
    assert storage() is None


def test_a_gradient_has_a_gradient_and_survives_offloading(device):
    (module, values), x = layer(device), torch.randn(3, 256, device=device, requires_grad=True)
    y = torch.randn(3, 64, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        (of_x,) = torch.autograd.grad(module(x), x, y, create_graph=True)
        (of_y,) = torch.autograd.grad(of_x, y, x)
    assert_product(of_x, y, values.T)
    assert_product(of_y, x, values)


def test_a_bias_comes_from_a_checkpoint(device, tmp_path):
    tensors, x = {"weight": torch.randn(8, 32), "bias": torch.randn(8)}, torch.randn(3, 32)
    safetensors.torch.save_file(tensors, path := tmp_path / "layer.safetensors")
    y = Linear(**kukri.load(path)).to(device)(x.to(device))
    assert error(y.flatten(), torch.nn.functional.linear(x, **tensors).flatten()) < 2e-3


def test_experts_run_but_have_no_gradient(device):
    blocks, _ = random_blocks("q4_k", 4, 64, 256, device=device)
    weight, ids = kukri.Weight.from_ggml(blocks, "q4_k"), torch.randint(4, (3, 2), device=device)
    x = torch.randn(3, 256, device=device)
    assert torch.equal(compiled(Linear(weight), device)(x, ids), kukri.moe_linear(x, weight, ids))
    with pytest.raises(NotImplementedError, match="no gradient"):
        ggml_linear(x.requires_grad_(), blocks, "q4_k", ids=ids).sum().backward()


def test_a_module_moves_and_casts(device):
    module, values = layer("cpu")
    model = torch.nn.Sequential(module).to(device, torch.float16)
    assert module.weight.device.startswith(device) and module.bias.dtype == torch.float16
    x = torch.randn(3, 256, device=device).half().requires_grad_()
    assert_product(model(x), x, values.to(device), module.bias)
    assert_product(model.cpu().share_memory()(x.cpu()), x.cpu(), values, module.bias)
    with pytest.raises(ValueError, match="meta"):
        model.to("meta")


def test_a_module_is_copied_and_pickled(device):
    module, values = layer(device)
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    x = torch.randn(3, 256, device=device, requires_grad=True)
    for other in loaded, copy.deepcopy(module):
        assert_product(other(x), x, values, module.bias)


def test_a_state_dict_holds_the_format_and_the_order(device):
    weight = kukri.load(FIXTURES / "checkpoints/gptq_v2_act_order")["bits3.weight"]
    saved = torch.nn.Sequential(Linear(weight, torch.randn(32))).to(device)
    blank = torch.nn.Sequential(
        Linear(kukri.quantize(torch.zeros(32, 128), "q8_0"), torch.zeros(32))
    )
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    blank.to(device).load_state_dict(state)
    x = torch.randn(3, 128, device=device, requires_grad=True)
    assert torch.equal(blank(x), saved(x))
    assert set(state) == {"0.weight", "0.weight_format", "0.weight_order", "0.bias"}

    other = torch.nn.Sequential(layer(device)[0])
    for wrong, message in [
        (state, r"not \(64, 256\)"),
        ({}, "0.weight"),
        ({"0.weight": x}, "Kukri"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            other.load_state_dict(wrong)


def test_products_compile_forwards_and_backwards(device):
    blocks, _ = random_blocks("q8_0", 32, 64, device=device)

    def forward(module, x):
        return ggml_linear(module(x), blocks, "q8_0")

    fast = compiled(forward, device, dynamic=True)
    for tokens in 3, 20:
        # A second module of the same shape takes the same graph, with its own weight.
        module, x = layer(device)[0], torch.randn(tokens, 256, device=device, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = fast(module, x), forward(module, x)
        assert torch.equal(*results)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


def test_a_decoding_step_compiles(device):
    def step(x, cache, position):
        x = kukri.torch.rope(kukri.torch.layer_norm(kukri.torch.rms_norm(x)), position)
        heads = x.transpose(1, 2)
        kukri.torch.write_blocks(cache, "q8_0", heads, position)
        return kukri.torch.attention(
            heads, cache, cache, key_lengths=position + 1, cache_type="q8_0"
        )

    fast, caches = (
        compiled(step, device),
        torch.zeros(2, 1, 2, 8, 68, dtype=torch.uint8, device=device),
    )
    caches = [cache.clone() for cache in caches]
    for position in torch.arange(3, device=device).view(3, 1):
        x = torch.randn(1, 1, 2, 64, device=device).half()
        y = fast(x, caches[0], position)
        assert y.any() and torch.equal(y, step(x, caches[1], position)) and torch.equal(*caches)


def test_operations_pass_torch_s_checks(device):
    blocks, _ = random_blocks("q8_0", 32, 64, device=device)
    x = torch.randn(2, 3, 64, device=device)
    for operation, arguments in [
        (torch.ops.kukri.linear, (x.clone().requires_grad_(), blocks, "q8_0", None, None)),
        (torch.ops.kukri.attention, (x, x, x, True)),
        (torch.ops.kukri.rms_norm, (x.transpose(0, 1),)),
        (torch.ops.kukri.write_blocks, (blocks[:3], "q8_0", x[0])),
    ]:
        assert set(torch.library.opcheck(operation, arguments).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore")
def test_a_fake_tensor_is_traced_or_refused():
    blocks, _ = random_blocks("q8_0", 32, 64)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(3, 64)
        assert ggml_linear(x, blocks, "q8_0").shape == (3, 32)
        with pytest.raises(ValueError, match=r"^x "):
            kukri.linear(x, kukri.Blocks(blocks, "q8_0"))


def test_a_tracer_sees_the_product():
    blocks, values = random_blocks("q8_0", 64, 64)
    traced, x = (
        make_fx(lambda x: ggml_linear(x, blocks, "q8_0"))(torch.zeros(3, 64)),
        torch.randn(3, 64),
    )
    assert_product(traced(x), x, values)
