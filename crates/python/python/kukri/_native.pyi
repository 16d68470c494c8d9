from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import NDArray

class _Array(Protocol):
    """A NumPy array or a PyTorch tensor."""

    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> object: ...

_A = TypeVar("_A", bound=_Array)
_Type: TypeAlias = str | int
_Activation: TypeAlias = Literal["relu", "silu", "gelu_tanh"] | None

VERSION: str

@final
class Weight:
    @staticmethod
    def from_ggml(blocks: _Array, type: _Type, order: Sequence[int] | None = None) -> Weight: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def type(self) -> str: ...
    @property
    def format(self) -> str: ...
    @property
    def device(self) -> str: ...
    def to(self, device: object) -> Weight: ...
    def dequantize(self) -> Any: ...
    def to_ggml(self) -> tuple[NDArray[np.uint8], list[int] | None]: ...
    def __deepcopy__(self, _memo: object) -> Weight: ...

@final
class Blocks:
    def __new__(cls, array: _Array, type: _Type) -> Blocks: ...
    @property
    def array(self) -> Any: ...
    @property
    def type(self) -> str: ...
    def write(self, x: _Array, ids: _Array | None = None) -> None: ...
    def dequantize(self) -> Any: ...

def load(path: str | PathLike[str]) -> dict[str, Weight]: ...
def quantize(array: _Array, type: _Type) -> Weight: ...
def restore(
    bytes: bytes,
    format: _Type,
    shape: Sequence[int],
    order: Sequence[int] | None,
    device: object,
    is_torch: bool,
) -> Weight: ...
def row_bytes(type: _Type, columns: int) -> int: ...
def ggml_types() -> dict[int, str]: ...
def nvrtc_version() -> tuple[int, int]: ...
def linear(
    x: _A,
    weight: Weight | Blocks,
    bias: _Array | None = None,
    *,
    activation: _Activation = None,
    residual: _Array | None = None,
    exact: bool = False,
) -> _A: ...
def moe_linear(
    x: _A,
    weight: Weight | Blocks,
    ids: _Array,
    bias: _Array | None = None,
    *,
    activation: _Activation = None,
    exact: bool = False,
) -> _A: ...
def linear_transposed(y: _A, weight: Weight | Blocks) -> _A: ...
def embedding(ids: _Array, weight: Weight | Blocks, dtype: object = None) -> Any: ...
def attention(
    q: _A,
    k: _Array | Blocks,
    v: _Array | Blocks,
    causal: bool = False,
    mask: _Array | None = None,
    scale: float | None = None,
    *,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi: float | None = None,
    sinks: _Array | None = None,
    key_lengths: _Array | None = None,
    query_lengths: _Array | None = None,
) -> _A: ...
def rms_norm(x: _A, weight: _Array | None = None, eps: float = 1e-6) -> _A: ...
def layer_norm(
    x: _A, weight: _Array | None = None, bias: _Array | None = None, eps: float = 1e-5
) -> _A: ...
def l2_norm(x: _A, eps: float = 1e-12) -> _A: ...
def rope(
    x: _A,
    positions: _Array,
    base: float = 10000.0,
    *,
    interleaved: bool = False,
    rotated: int | None = None,
    factors: _Array | None = None,
    frequency_scale: float = 1.0,
    yarn_context: int | None = None,
    magnitude: float = 1.0,
) -> _A: ...
def matmul(
    a: _A,
    b: _Array,
    bias: _Array | None = None,
    *,
    activation: _Activation = None,
    tf32: bool = False,
) -> _A: ...
def gemm(alpha: float, a: _Array, b: _Array, beta: float, c: _Array) -> None: ...
def gemv(alpha: float, a: _Array, x: _Array, beta: float, y: _Array) -> None: ...
def axpy(alpha: float, x: _Array, y: _Array) -> None: ...
def scal(alpha: float, x: _Array) -> None: ...
def dot(x: _Array, y: _Array) -> Any: ...
def nrm2(x: _Array) -> Any: ...
