import copy

import kukri
import numpy as np
import pytest
import torch
from kukri.torch import Linear, accelerate, ggml_linear
from support import FIXTURES, needs_cuda

X, IDS = torch.zeros(2, 64), torch.zeros(2, 1, dtype=torch.int32)
BLOCKS, HEADS = torch.zeros(8, 68, dtype=torch.uint8), torch.zeros(1, 2, 3, 64)
WEIGHT = kukri.Weight.from_ggml(BLOCKS, "q8_0")
EXPERTS = kukri.Weight.from_ggml(BLOCKS.view(2, 4, 68), "q8_0")
MODEL = torch.nn.Sequential(torch.nn.Linear(64, 8))
FROZEN = np.frombuffer(bytes(16), np.float32)

REFUSALS = [
    (TypeError, "x is a list", lambda: kukri.linear([0.0] * 64, WEIGHT)),
    (TypeError, "x has dtype torch.float64", lambda: kukri.linear(X.double(), WEIGHT)),
    (TypeError, "x has dtype >f4", lambda: kukri.linear(X.numpy().astype(">f4"), WEIGHT)),
    (TypeError, "weight is a Tensor", lambda: kukri.linear(X, X)),
    (TypeError, "bias has dtype torch.int32", lambda: kukri.linear(X, WEIGHT, IDS)),
    (TypeError, "ids has dtype torch.float32", lambda: kukri.moe_linear(X, EXPERTS, X)),
    (TypeError, "blocks has dtype torch.float32", lambda: kukri.Weight.from_ggml(X, "q8_0")),
    (TypeError, "type is None", lambda: kukri.quantize(X, None)),
    (TypeError, "v has dtype torch.int64", lambda: kukri.attention(HEADS, HEADS, HEADS.long())),
    (TypeError, "weight is a Tensor", lambda: Linear(X)),
    (TypeError, "x is a ndarray", lambda: Linear(WEIGHT)(X.numpy())),
    (TypeError, "dtype is torch.int8", lambda: kukri.embedding(IDS, WEIGHT, torch.int8)),
    (TypeError, "model is a dict", lambda: accelerate({})),
    (TypeError, "weights has a Tensor", lambda: accelerate(MODEL, weights=MODEL.state_dict())),
    (TypeError, "one layer", lambda: accelerate(torch.nn.Linear(32, 32))),
    (ValueError, r"x is \[2, 32\]", lambda: kukri.linear(X[:, :32], WEIGHT)),
    (ValueError, r"x is \[\]", lambda: kukri.linear(X[0, 0], WEIGHT)),
    (ValueError, r"bias is \[64\]", lambda: kukri.linear(X, WEIGHT, X[0])),
    (ValueError, r"ids is \[2\]", lambda: kukri.moe_linear(X, EXPERTS, IDS[:, 0])),
    (ValueError, r"y is \[2, 64\]", lambda: kukri.linear_transposed(X, WEIGHT)),
    (ValueError, r"k is \[2, 64\]", lambda: kukri.attention(HEADS, X, HEADS)),
    (ValueError, "x is on device meta", lambda: kukri.linear(X.to("meta"), WEIGHT)),
    (ValueError, "x is sparse", lambda: kukri.linear(X.to_sparse(), WEIGHT)),
    (ValueError, "x is .* under torch.func", lambda: torch.vmap(Linear(WEIGHT))(X)),
    (ValueError, "x is a negated", lambda: kukri.linear(torch.complex(X, X).conj().imag, WEIGHT)),
    (ValueError, r"bias has shape \(64,\)", lambda: Linear(WEIGHT, X[0])),
    (ValueError, "such as 0.weight", lambda: accelerate(MODEL, weights={"blk.0.weight": WEIGHT})),
    (ValueError, "0 is on device meta", lambda: accelerate(copy.deepcopy(MODEL).to("meta"))),
    (NotImplementedError, "tangent", lambda: torch.func.jvp(Linear(WEIGHT), (X,), (X,))),
    (ValueError, "x requires grad", lambda: kukri.linear(X.clone().requires_grad_(), WEIGHT)),
    (ValueError, "activation is", lambda: kukri.linear(X, WEIGHT, activation="tanh")),
    (ValueError, "blocks has shape.*whole q4_k", lambda: kukri.Weight.from_ggml(BLOCKS, "q4_k")),
    (ValueError, "blocks has shape.*no gaps", lambda: kukri.Weight.from_ggml(BLOCKS.T, "q8_0")),
    (ValueError, "blocks has shape", lambda: kukri.Weight.from_ggml(BLOCKS[0], "q8_0")),
    (ValueError, "weight type", lambda: kukri.Weight.from_ggml(BLOCKS, "q9")),
    (ValueError, "weight type", lambda: accelerate(torch.nn.Sequential(), "q9")),
    (ValueError, "type 4 ", lambda: ggml_linear(X, BLOCKS, 4)),
    (ValueError, "array has shape", lambda: kukri.quantize(X[0], "q8_0")),
    (ValueError, "256", lambda: kukri.quantize(X, "q4_k")),
    (ValueError, "NaN", lambda: kukri.quantize(X / 0, "q8_0")),
    (ValueError, "unknown device", lambda: WEIGHT.to("tpu")),
    (ValueError, "x is read-only", lambda: kukri.blas.scal(2, FROZEN)),
    (ValueError, "x is read-only", lambda: kukri.blas.scal(2, X.numpy()[::-1])),
    (ValueError, "y overlaps x", lambda: kukri.blas.axpy(2, X[0, :40], X[0, 24:])),
    (ValueError, "overlap", lambda: kukri.blas.scal(2, X[0].expand(2, 64))),
    (ValueError, "make.py", lambda: kukri.load(FIXTURES / "make.py")),
    (FileNotFoundError, "absent.gguf", lambda: kukri.load(FIXTURES / "absent.gguf")),
]


@pytest.mark.parametrize(("kind", "message", "call"), REFUSALS, ids=[it[1] for it in REFUSALS])
def test_a_refusal_is_one_line_that_names_the_argument(kind, message, call):
    with pytest.raises(kind, match=message) as raised:
        call()
    assert "\n" not in str(raised.value)


@needs_cuda
def test_operands_are_on_one_device():
    with pytest.raises(ValueError, match="weight is on device cpu but x is on cuda:0"):
        kukri.linear(X.cuda(), WEIGHT)
    with pytest.raises(ValueError, match="bias is on device cpu"):
        kukri.linear(X.cuda(), WEIGHT.to("cuda"), X[0, :8])
    with pytest.raises(ValueError, match="cuda:99"):
        WEIGHT.to("cuda:99")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_reported():
    with pytest.raises((RuntimeError, ValueError), match="driver"):
        WEIGHT.to("cuda")
