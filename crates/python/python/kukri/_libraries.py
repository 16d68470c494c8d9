"""NVIDIA's libraries from its wheels, where the system's loader does not look."""

import ctypes
import sys
from functools import cache
from pathlib import Path

# In the order of their dependencies, each with its folder in the wheels for CUDA 12.
LIBRARIES = [
    ("cuda_nvrtc", "libnvrtc-builtins.so.{major}.*"),
    ("cuda_nvrtc", "libnvrtc.so.{major}"),
    ("cublas", "libcublasLt.so.{major}"),
]


def find(folder: str, pattern: str, major: str) -> Path | None:
    """Return the first such file on Python's path."""
    names = [f"nvidia/{part}/lib/{pattern.format(major=major)}" for part in [f"cu{major}", folder]]
    return next(
        (file for root in sys.path for name in names for file in Path(root).glob(name)), None
    )


@cache
def load() -> None:
    """Load those of PyTorch's release of CUDA, or else the newest, so that their names resolve."""
    torch = sys.modules.get("torch")
    release = torch and torch.version.cuda
    for major in [release.split(".")[0]] if release else ["13", "12"]:
        files = [file for folder, pattern in LIBRARIES if (file := find(folder, pattern, major))]
        for file in files:
            ctypes.CDLL(str(file))
        if files:
            return
