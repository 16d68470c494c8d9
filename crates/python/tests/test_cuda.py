"""Streams, graphs and memory."""

from concurrent.futures import ThreadPoolExecutor

import kukri
import pytest
import torch
from kukri.torch import Linear, ggml_linear
from support import assert_product, error, needs_cuda, random_blocks

pytestmark = needs_cuda


def test_work_follows_each_thread_s_current_stream():
    blocks, values = random_blocks("q4_k", 256, 512, device="cuda")
    weight, inputs = kukri.Weight.from_ggml(blocks, "q4_k"), torch.randn(4, 40, 512, device="cuda")
    kukri.linear(inputs[0], weight)
    torch.cuda.synchronize()

    def multiply(source):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(5):
                x = torch.zeros_like(source)
                # A product on any other stream would see the zeros.
                torch.cuda._sleep(10_000_000)
                y = kukri.linear(x.copy_(source), weight).cpu()
            return y.cuda()

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(multiply, inputs))
    torch.cuda.synchronize()
    assert_product(torch.stack(outputs), inputs, values)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_graph_replays_on_new_inputs_and_owns_its_scratch(tokens):
    blocks = random_blocks("q4_k", 512, 512, device="cuda")[0]
    weight, x = kukri.Weight.from_ggml(blocks, "q4_k"), torch.randn(tokens, 512, device="cuda")

    def step():
        y = ggml_linear(kukri.linear(kukri.rms_norm(x), weight), blocks, "q4_k")
        heads = kukri.linear_transposed(y, weight).view(tokens, 8, 64).transpose(0, 1)
        return kukri.attention(heads, heads, heads, causal=True)

    # While any graph lives, PyTorch keeps the state of its generator on the GPU.
    with torch.cuda.graph(_other := torch.cuda.CUDAGraph()):
        x.normal_()
    x.normal_()
    before = torch.cuda.memory_allocated()
    # The first call of all is captured, so kernels load during the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, step())
    del graph, y
    assert torch.cuda.memory_allocated() == before


def test_products_in_a_row_share_scratch_but_not_weights():
    layers = [random_blocks("q4_k", 2048, 2048, device="cuda") for _ in range(4)]
    x, outputs = torch.randn(40, 2048, device="cuda").bfloat16(), []
    for _ in range(3):
        # They queue up behind this, so nothing but their own waiting keeps them apart.
        torch.cuda._sleep(10_000_000)
        outputs += [ggml_linear(x, blocks, "q4_k") for blocks, _ in layers]
    for y, (_, values) in zip(outputs, layers * 3, strict=True):
        assert_product(y, x, values)


@pytest.mark.parametrize("type", ["q4_k", "q8_0"])
def test_a_long_prompt_on_raw_blocks(type):
    blocks, values = random_blocks(type, 264, 512, device="cuda")
    x, bias = torch.randn(2, 2050, 512, device="cuda").bfloat16(), values[:, 0].bfloat16()
    assert_product(ggml_linear(x, blocks, type, bias), x, values, bias)


def test_compiled_graphs_train_and_serve():
    blocks, values = random_blocks("q4_k", 256, 256, device="cuda")
    module = Linear(kukri.Weight.from_ggml(blocks, "q4_k"))
    fast = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for training in [True] * 4 + [False] * 4:
        x = torch.randn(40, 256, device="cuda", requires_grad=training)
        y = fast(x)
        assert_product(y, x, values)
        if training:
            y.backward(gradient := torch.randn_like(y))
            assert_product(x.grad, gradient, values.T)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_weight_s_memory_is_torch_s():
    weight = kukri.Weight.from_ggml(random_blocks("q8_0", 1024, 1024)[0], "q8_0")
    before = torch.cuda.memory_allocated()
    moved = weight.to("cuda")
    assert torch.cuda.memory_allocated() - before == 1024 * kukri.row_bytes("q8_0", 1024)
    del moved
    assert torch.cuda.memory_allocated() == before

    torch.cuda.empty_cache()
    huge = torch.zeros(1, 34 << 10, dtype=torch.uint8, device="cuda").expand(1 << 25, -1)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        kukri.Weight.from_ggml(huge, "q8_0")


def test_the_gradient_of_a_large_weight_takes_bounded_scratch():
    blocks, values = random_blocks("q4_k", 100, 4096, device="cuda")
    weight = kukri.Weight.from_ggml(blocks.repeat(700, 1), "q4_k")
    y = torch.randn(3, 70_000, device="cuda").bfloat16()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = kukri.linear_transposed(y, weight)
    assert torch.cuda.max_memory_allocated() - before < 300 << 20
    assert error(x, y.double().view(3, 700, 100).sum(1) @ values) < 6e-3
