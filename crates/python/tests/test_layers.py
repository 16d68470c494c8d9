import gguf
import kukri
import numpy as np
import pytest
import torch
from support import FLOATS, error
from torch.nn import functional


def heads(device, dtype=torch.float16, queries=5, keys=37):
    q = torch.randn(2, queries, 4, 64, device=device).to(dtype).transpose(1, 2)
    return q, *torch.randn(2, 2, 2, keys, 64, device=device).to(dtype)


def attend(q, k, v, **settings):
    operands = (it.double() for it in (q, k, v))
    return functional.scaled_dot_product_attention(*operands, enable_gqa=True, **settings)


@pytest.mark.parametrize("dtype", FLOATS)
def test_causal_attention(device, dtype):
    q, k, v = heads(device, dtype, queries=37)
    y = kukri.attention(q, k, v, causal=True, scale=0.1)
    assert (y.dtype, y.device) == (dtype, q.device)
    bound = 1e-2 if dtype == torch.bfloat16 else 2e-3
    assert error(y, attend(q, k, v, is_causal=True, scale=0.1)) < bound


def test_masks_of_floats_and_of_booleans(device):
    q, k, v = heads(device)
    floats = torch.randn(2, 1, 5, 37, device=device)
    assert (
        error(kukri.attention(q, k, v, mask=floats), attend(q, k, v, attn_mask=floats.double()))
        < 2e-3
    )
    seen = torch.rand(37, 5, device=device).T < 0.5
    expected = attend(q, k, v, attn_mask=seen)
    assert error(kukri.attention(q, k, v, mask=seen), expected) < 2e-3
    q, k, v, seen = (it.cpu().numpy() for it in (q, k, v, seen))
    assert error(kukri.attention(q, k, v, mask=seen), expected) < 2e-3


def test_windows_caps_sinks_and_lengths(device):
    q, k, v = heads(device, queries=1)
    sinks, lengths = torch.randn(4, device=device), torch.tensor([37, 20], device=device)
    y = kukri.attention(q, k, v, window=9, soft_cap=2.0, sinks=sinks, key_lengths=lengths)
    for entry, end in enumerate(lengths.tolist()):
        keys, values = (
            it[entry, :, end - 9 : end].double().repeat_interleave(2, 0) for it in (k, v)
        )
        scores = 2 * torch.tanh(q[entry].double() @ keys.mT / 8 / 2)
        shares = torch.cat([scores, sinks.view(4, 1, 1)], -1).softmax(-1)[..., :-1]
        assert error(y[entry], shares @ values) < 2e-3


def test_a_quantized_cache(device):
    q, k, v = heads(device)
    arrays = torch.zeros(2, 2, 2, 64, kukri.row_bytes("q8_0", 64), dtype=torch.uint8, device=device)
    keys, values = (kukri.Blocks(array[:, :, :37], "q8_0") for array in arrays)
    keys.write(k)
    order = torch.randperm(37, device=device)
    kukri.Blocks(arrays[1], "q8_0").write(v[:, :, order], order)
    expected = gguf.quantize(
        torch.stack([k, v]).float().cpu().numpy(), gguf.GGMLQuantizationType.Q8_0
    )
    assert np.array_equal(arrays[..., :37, :].cpu(), expected) and not arrays[..., 37:, :].any()
    y = kukri.attention(q, keys, values)
    assert error(y, attend(q, keys.dequantize(), values.dequantize())) < 1e-2


def test_norms(device):
    x, (weight, bias) = torch.randn(2, 3, 100, device=device), torch.randn(2, 100, device=device)
    assert error(kukri.rms_norm(x, weight, 0.1), functional.rms_norm(x, [100], weight, 0.1)) < 1e-5
    assert (
        error(kukri.layer_norm(x, weight, bias), functional.layer_norm(x, [100], weight, bias))
        < 1e-5
    )
    assert error(kukri.l2_norm(x), functional.normalize(x, dim=-1)) < 1e-5


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(device, interleaved):
    x, positions = (
        torch.randn(2, 5, 3, 64, device=device),
        torch.randint(9000, (2, 5), device=device),
    )
    factors = torch.rand(16, device=device) + 1
    y = kukri.rope(x, positions, 5e5, interleaved=interleaved, rotated=32, factors=factors)
    frequencies = 5e5 ** (-torch.arange(16.0, device=device).double() / 16) / factors
    turns = torch.exp(1j * positions[..., None, None] * frequencies)
    first, second = (
        (slice(0, 32, 2), slice(1, 32, 2)) if interleaved else (slice(16), slice(16, 32))
    )
    expected = x.double()
    pairs = torch.complex(expected[..., first], expected[..., second]) * turns
    expected[..., first], expected[..., second] = pairs.real, pairs.imag
    assert error(y, expected) < 1e-5


def test_blas(device):
    a, b, c = (torch.randn(*shape, device=device) for shape in [(2, 5, 40), (24, 40), (2, 5, 24)])
    product, bias = a.double() @ b.double().T, c[0, 0].clone()
    assert error(kukri.blas.matmul(a, b.T, bias, activation="relu"), (product + bias).relu()) < 1e-5
    expected = 2 * product - c
    kukri.blas.gemm(2, a, b.T, -1, c)
    assert error(c, expected) < 1e-5

    x, y = a[0, 0], bias.clone()
    kukri.blas.gemv(1, b, x, 0.5, y)
    kukri.blas.axpy(2, bias, y)
    kukri.blas.scal(3, y)
    assert error(y, 3 * (product[0, 0] + 2.5 * bias)) < 1e-5
    assert error(kukri.blas.dot(a, a), a.square().sum(-1)) < 1e-5
    assert kukri.blas.nrm2(x).item() == pytest.approx(x.norm().item())
    assert kukri.blas.nrm2(np.array([3, 4], np.float16)) == 5


def test_autograd_sees_a_write_in_place():
    x, factor = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (x * factor).sum()
    kukri.blas.scal(2, factor)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
