"""Dense linear algebra. Arrays carry their strides, so no call takes a flag for a layout."""

from ._native import axpy, dot, gemm, gemv, matmul, nrm2, scal

__all__ = ["axpy", "dot", "gemm", "gemv", "matmul", "nrm2", "scal"]
