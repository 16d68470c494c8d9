//! What can go wrong on CUDA.

use cudarc::cublaslt::sys::cublasStatus_t;
use cudarc::driver::{DriverError, sys::CUresult};

/// Each message is one line that names the cause and the cure.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("the NVIDIA driver (libcuda) is not installed: install release 570 or later, or use the cpu device")]
    NoDriver,
    #[error("the NVIDIA driver supports CUDA {}.{}, and Kukri needs 12.8: install release 570 or later", .0 / 1000, .0 % 1000 / 10)]
    OldDriver(i32),
    #[error(
        "there is no cuda:{index}, as the driver sees {count} GPUs: check `kukri devices` and CUDA_VISIBLE_DEVICES"
    )]
    NoDevice { index: usize, count: usize },
    #[error(
        "{name} has compute capability {major}.{minor}, and Kukri's CUDA kernels need 8.0 (Ampere): use the vulkan device, which needs `--features vulkan`, or the cpu"
    )]
    Unsupported { name: String, major: u32, minor: u32 },
    #[error("the hopper kernels need compute capability 9.0, and {name} has {major}.{minor}: use auto, mma or int8")]
    NotHopper { name: String, major: u32, minor: u32 },
    #[error(
        "NVRTC (libnvrtc.so.13 or .12) was not found: install the CUDA toolkit or `pip install nvidia-cuda-nvrtc`, and put its lib folder on LD_LIBRARY_PATH"
    )]
    NoNvrtc,
    #[error(
        "NVRTC could not compile {kernel} ({cause}): use NVRTC 12.8 or later, no older than the card, with libnvrtc-builtins beside it"
    )]
    Compile { kernel: &'static str, cause: String },
    #[error(
        "dense products need cuBLASLt (libcublasLt.so.13 or .12), which was not found: install the CUDA toolkit or `pip install nvidia-cublas`, and put its lib folder on LD_LIBRARY_PATH"
    )]
    NoCublas,
    #[error(
        "cuBLASLt failed with {status:?} while {action}: check the GPU's free memory, and that cuBLAS is no newer than the driver"
    )]
    Cublas { action: &'static str, status: cublasStatus_t },
    #[error("cuBLASLt has no algorithm for M, N and K of {0:?} in this type: split the product, or use a newer cuBLAS")]
    NoAlgorithm([usize; 3]),
    #[error("{0} is not a CUDA device: open one with Device::cuda")]
    NotCuda(crate::DeviceId),
    #[error("{0} cannot be part of a recording: do it before or after")]
    Recording(&'static str),
    #[error("{action} failed with {code:?}: check the GPU with nvidia-smi, and that NVRTC is no newer than the driver")]
    Driver { action: &'static str, code: CUresult },
}

/// Names what a failed driver call was for.
pub(super) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|DriverError(code)| Error::Driver { action, code })
    }
}

impl During<()> for CUresult {
    fn during(self, action: &'static str) -> Result<(), Error> {
        self.result().during(action)
    }
}

/// Calls the driver for a value that it returns through a pointer.
///
/// # Safety
/// All zeros is a valid `T`.
pub(super) unsafe fn query<T>(action: &'static str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T, Error> {
    // SAFETY: the caller's promise.
    let mut value = unsafe { std::mem::zeroed() };
    call(&raw mut value).during(action)?;
    Ok(value)
}
