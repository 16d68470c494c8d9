import gc
import pickle
import subprocess
import sys
import threading
import weakref

import kukri
import numpy as np
import pytest
import torch
from support import FLOATS, assert_product, error, product_bound, random_blocks

WRAPPERS = [kukri.Weight.from_ggml, kukri.Blocks]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("tokens", [(), (2, 3), (40,)])
def test_linear(device, dtype, wrap, tokens):
    blocks, values = random_blocks("q4_k", 96, 512, device=device)
    x, bias = torch.randn(*tokens, 512, device=device).to(dtype), torch.randn(96, device=device)
    assert_product(kukri.linear(x, wrap(blocks, "q4_k"), bias), x, values, bias)


def test_the_epilogue_and_exact_arithmetic(device):
    blocks, values = random_blocks("q8_0", 64, 96, device=device)
    weight = kukri.Weight.from_ggml(blocks, "q8_0")
    x, residual = torch.randn(5, 96, device=device), torch.randn(5, 64, device=device)
    y = kukri.linear(x, weight, activation="gelu_tanh", residual=residual, exact=True)
    expected = torch.nn.functional.gelu(x.double() @ values.T, approximate="tanh") + residual
    assert error(y, expected) < 1e-5


def test_views_are_read_where_they_lie(device):
    blocks, values = random_blocks("q8_0", 128, 160, device=device)
    # Every second row, from the second block on: its address is not a multiple of four.
    weight, values = kukri.Blocks(blocks[::2, 34:], "q8_0"), values[::2, 32:]
    wide = torch.randn(131, 131, device=device).half()
    for x in wide[1:4, 3:], wide[3:, 1:4].T, wide[0, 1:129].expand(3, 128):
        assert_product(kukri.linear(x, weight), x, values)
    assert kukri.linear(wide[:0, 3:], weight).shape == (0, 64)
    assert kukri.linear(torch.empty(0, 128, device=device), weight).shape == (0, 64)


def test_a_subclass_may_redefine_its_shape():
    class Logical(torch.Tensor):
        shape = (64, 96)

    (blocks, values), x = random_blocks("q8_0", 64, 96), torch.randn(3, 96)
    assert_product(kukri.linear(x, kukri.Blocks(blocks.as_subclass(Logical), "q8_0")), x, values)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_numpy_in_gives_numpy_out(dtype):
    blocks, values = random_blocks("q8_0", 64, 64)
    blocks = np.frombuffer(blocks.numpy().tobytes(), np.uint8).reshape(64, -1)  # Read-only.
    x = torch.randn(4, 64).numpy().astype(dtype)
    for wrap in WRAPPERS:
        odd = np.frombuffer(b" " + x.tobytes(), dtype, offset=1)
        for view in x, x[::-1, ::-1], np.asfortranarray(x), odd.reshape(x.shape):
            y = kukri.linear(view, wrap(blocks, "q8_0"))
            assert type(y) is np.ndarray and y.dtype == dtype
            assert error(y, view @ values.numpy().T) < 1e-2


def test_numpy_alone_imports_no_torch():
    program = """if True:
        import sys, kukri, numpy as np
        weight = kukri.quantize(np.full((2, 32), 127, np.float32), "q8_0")
        print(kukri.linear(np.ones(32, np.float32), weight, exact=True), "torch" in sys.modules)"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True)
        == "[4064. 4064.] False\n"
    )


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_experts(device, wrap, integers):
    blocks, values = random_blocks("q4_k", 5, 64, 256, device=device)
    x, bias = torch.randn(7, 256, device=device).half(), torch.randn(5, 64, device=device)
    ids = torch.randn(7, 5, device=device).topk(2).indices.to(integers)
    expected = torch.einsum("tk,tunk->tun", x.double(), values[ids]) + bias[ids]
    ids[3, 1], expected[3, 1] = -1, 0
    assert error(kukri.moe_linear(x, wrap(blocks, "q4_k"), ids, bias), expected) < product_bound(x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_the_transposed_product(device, dtype, wrap):
    blocks, values = random_blocks("q4_k", 72, 512, device=device)
    y = torch.randn(2, 9, 72, device=device).to(dtype)
    assert_product(kukri.linear_transposed(y, wrap(blocks, "q4_k")), y, values.T)


def test_embedding(device):
    blocks, values = random_blocks("q8_0", 50, 64, device=device)
    ids = torch.randint(50, (2, 3), device=device)
    weight = kukri.Weight.from_ggml(blocks, "q8_0")
    assert torch.equal(kukri.embedding(ids, weight), values[ids].float())
    for dtype in "bf16", torch.bfloat16:
        assert torch.equal(kukri.embedding(ids, weight, dtype), values[ids].bfloat16())
    assert kukri.embedding(ids, weight, np.float16).dtype == torch.float16


def test_blocks_are_pickled_and_collected():
    (blocks, values), x = random_blocks("q8_0", 64, 96), torch.randn(3, 96)
    assert_product(kukri.linear(x, pickle.loads(pickle.dumps(kukri.Blocks(blocks, 8)))), x, values)
    blocks.wrapped, alive = kukri.Blocks(blocks, 8), weakref.ref(blocks)
    del blocks
    gc.collect()
    assert alive() is None


def test_a_forked_child_quantizes_and_multiplies():
    program = """if True:
        import multiprocessing, kukri, numpy as np
        def work(_=None):
            ones = np.ones((512, 512), np.float32)
            return round(kukri.linear(ones, kukri.quantize(ones, "q8_0")).mean())
        print(work(), end=" ")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(*pool.map_async(work, range(2)).get(20))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "512 512 512\n"


def test_other_threads_run_meanwhile():
    weight = kukri.Blocks(random_blocks("q8_0", 512, 512)[0].numpy(), "q8_0")
    x = torch.randn(64, 512).numpy()
    # With no timed switches, the other thread runs only when a call gives up the GIL.
    interval, start, ran = sys.getswitchinterval(), threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: start.wait() and ran.set())
    kukri.linear(x, weight)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        start.set()
        assert any(kukri.linear(x, weight) is None or ran.is_set() for _ in range(10_000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()
