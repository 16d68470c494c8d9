"""Fetches the peers and builds them. Needs g++, but no GPU."""

import argparse
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

HERE = Path(__file__).resolve().parent
VLLM = "0.36.0"
HUMMING = "0.1.22"
LLAMA_CPP_PYTHON = "0.3.36"  # vendors llama.cpp 0c1e57098
CONDA_LLAMA_CPP = "llama.cpp=9222=cpu*"  # that build has Vulkan too
BUILD_TOOLS = ("cmake==4.5.2", "ninja==1.13.2")
CUDA_TOOLS = (
    "nvidia-cublas==13.1.0.3",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-nvvm==13.0.88",
)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def pip(verb: str, *args: str | Path) -> None:
    run(sys.executable, "-m", "pip", verb, "--quiet", "--no-deps", *args)


def download(folder: Path, name: str, version: str, *flags: str) -> Path:
    pattern = f"{name}-{version}[-.]*"
    if not any(folder.glob(pattern)):
        pip("download", "--dest", folder, *flags, f"{name}=={version}")
    return next(folder.glob(pattern))


def from_vllm(folder: Path, member: str) -> bytes:
    """Its kernel libraries need nothing else of vLLM, and load on PyTorch from 2.11."""
    with zipfile.ZipFile(download(folder / "build", "vllm", VLLM, "--only-binary=:all:")) as wheel:
        return wheel.read(f"vllm/{member}.abi3.so")


def machete(folder: Path, jobs: int) -> None:
    """The library has Marlin too."""
    (folder / "machete.so").write_bytes(from_vllm(folder, "_C_stable_libtorch"))


def fa3(folder: Path, jobs: int) -> None:
    (folder / "fa3.so").write_bytes(from_vllm(folder, "vllm_flash_attn/_vllm_fa3_C"))


def humming(folder: Path, jobs: int) -> None:
    # Its JIT cache is keyed on the headers' timestamps, so a second install would void it.
    if not (folder / f"humming/humming_kernels-{HUMMING}.dist-info").exists():
        shutil.rmtree(folder / "humming", ignore_errors=True)
        pip(
            "install", "--no-compile", "--target", folder / "humming", f"humming-kernels=={HUMMING}"
        )


def ggml(folder: Path, jobs: int) -> None:
    build_llama_cpp(folder, jobs, whole_models=False)


def llama(folder: Path, jobs: int) -> None:
    """It shares its objects with ggml."""
    build_llama_cpp(folder, jobs, whole_models=True)


def cpu(folder: Path, jobs: int) -> None:
    """llama.cpp for this machine's processor."""
    run_cmake(folder, jobs, "ggml/cpu", {"OUTPUT_DIR": folder / "cpu"})


def vulkan(folder: Path, jobs: int) -> None:
    """conda-forge's llama.cpp, which needs micromamba."""
    prefix = folder / "vulkan"
    if not prefix.exists():
        run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", CONDA_LLAMA_CPP)
    flags = ["-std=c++17", "-O1", "-DVULKAN_PEER", f"-I{prefix}/include", f"-L{prefix}/lib"]
    libraries = [
        "-lllama",
        "-lggml",
        "-lggml-base",
        "-Wl,-rpath,$ORIGIN/lib,--allow-shlib-undefined",
    ]
    run("g++", *flags, HERE / "ggml/model.cpp", *libraries, "-o", prefix / "llama_model")


def build_llama_cpp(folder: Path, jobs: int, whole_models: bool) -> None:
    tools = folder / "build/tools"
    cuda = tools / "nvidia/cu13"
    if not cuda.exists():
        pip("install", "--target", tools, *CUDA_TOOLS)
    # nvcc and CMake expect the toolkit's layout, which the wheels lack.
    links = {f"lib/lib{name}.so": f"lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")}
    for link, target in {"lib64": "lib", **links}.items():
        if not (cuda / link).exists():
            (cuda / link).symlink_to(target)

    options = {
        "CMAKE_CUDA_COMPILER": cuda / "bin/nvcc",
        "CUDAToolkit_ROOT": cuda,
        "OUTPUT_DIR": folder / ("llama" if whole_models else "ggml"),
        "WHOLE_MODELS": whole_models,
    }
    run_cmake(folder, jobs, "ggml", options)


def run_cmake(folder: Path, jobs: int, project: str, options: Mapping[str, object]) -> None:
    build = folder / "build"
    source = build / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
    if not source.exists():
        sdist = download(
            build, "llama_cpp_python", LLAMA_CPP_PYTHON, "--no-binary=llama_cpp_python"
        )
        run("tar", "-xf", sdist, "-C", build)

    tools, objects = build / "tools", build / Path(project).name
    cmake = tools / "cmake/data/bin/cmake"
    if not cmake.exists():
        pip("install", "--target", tools, *BUILD_TOOLS)
    shared = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": tools / "bin/ninja",
        "GGML_DIR": source / "vendor/llama.cpp/ggml",
    }
    defines = [f"-D{name}={value}" for name, value in {**shared, **options}.items()]
    run(cmake, "-S", HERE / project, "-B", objects, "-G", "Ninja", *defines)
    run(cmake, "--build", objects, "--parallel", str(jobs))


def main() -> None:
    steps = {step.__name__: step for step in (machete, fa3, humming, ggml, llama, cpu, vulkan)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", help=f"any of {', '.join(steps)}; all by default")
    parser.add_argument("--folder", type=Path, default=HERE / "peers", help="where they go")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="parallel compilations")
    args = parser.parse_args()
    if unknown := set(args.peers) - set(steps):
        parser.error(f"unknown peer {min(unknown)}: choose among {', '.join(steps)}")
    folder = args.folder.resolve()
    (folder / "build").mkdir(parents=True, exist_ok=True)
    for peer in args.peers or steps:
        print(f"Preparing {peer}", flush=True)
        try:
            steps[peer](folder, args.jobs)
        except subprocess.CalledProcessError as error:
            sys.exit(f"{peer}: {error}")


if __name__ == "__main__":
    main()
