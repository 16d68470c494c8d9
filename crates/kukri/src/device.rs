//! A place where tensors live and products run.

use crate::backend::{Backend, Storage};
use crate::{Error, Result, cpu, cuda, portable};
use std::{fmt, ops::Range, str::FromStr, sync::Arc, time::Duration};

/// The name of a device: `cpu`, `metal`, `cuda:0` or `vulkan:0`. An index of 0 may be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// All the host's cores.
    Cpu,
    /// By the driver's number.
    Cuda(usize),
    /// The system's default GPU.
    Metal,
    /// Discrete GPUs are numbered first, and a software rasterizer last.
    Vulkan(usize),
}

/// What a device is and what it can run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What opens it.
    pub id: DeviceId,
    /// As its driver or its maker gives it.
    pub name: String,
    /// CUDA's major and minor version of the architecture.
    pub compute_capability: Option<(u32, u32)>,
    /// Multiprocessors on CUDA, threads on the CPU. Metal and Vulkan do not say, and have zero.
    pub processors: usize,
    /// In all, not only what is free.
    pub memory_bytes: u64,
    /// The last-level cache, which a benchmark's weights must overflow to be cold.
    pub cache_bytes: u64,
    /// The families of kernels that apply.
    pub kernels: Vec<&'static str>,
}

/// The most that a device was measured to do.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Reading memory far larger than the cache.
    pub bytes_per_second: f64,
    /// In the arithmetic that [`crate::Precision::Fast`] uses; a multiply-add counts as two.
    pub operations_per_second: f64,
}

/// A handle to the CPU or to one GPU. Clones are cheap, and share one ordered queue of work.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn Backend>);

impl Device {
    /// The CPU, with the widest instruction set that it has. `KUKRI_THREADS` sets the number of threads.
    pub fn cpu() -> Device {
        Device(cpu::best())
    }

    /// The CPU without its vector extensions, to compare with.
    ///
    /// A packed weight keeps the kernels of the handle that made it. Raw blocks take those of `x`.
    pub fn portable_cpu() -> Device {
        Device(cpu::portable())
    }

    /// The same with AVX2 and nothing newer, if it has that.
    pub fn avx2_cpu() -> Option<Device> {
        cpu::avx2().map(Device)
    }

    /// Opens the GPU that the driver numbers so.
    pub fn cuda(index: usize) -> Result<Device> {
        cuda::open(index)
    }

    /// A Metal or Vulkan device first passes a few of the [`crate::check`]s, once for each build and driver.
    pub fn open(id: DeviceId) -> Result<Device> {
        match id {
            DeviceId::Cpu => Ok(Device::cpu()),
            DeviceId::Cuda(index) => Device::cuda(index),
            DeviceId::Metal | DeviceId::Vulkan(_) => portable::open(id, true),
        }
    }

    /// Without those checks, to find out what else fails.
    pub fn open_unchecked(id: DeviceId) -> Result<Device> {
        if matches!(id, DeviceId::Metal | DeviceId::Vulkan(_)) { portable::open(id, false) } else { Device::open(id) }
    }

    /// Every device of this machine: the GPUs, then the CPU, and last any software rasterizer.
    ///
    /// A GPU that has both CUDA and Vulkan is there twice. A broken CUDA driver is an error.
    pub fn list() -> Result<Vec<DeviceId>> {
        let gpus = (0..cuda::device_count()?).map(DeviceId::Cuda).chain(portable::list(false));
        Ok(gpus.chain([DeviceId::Cpu]).chain(portable::list(true)).collect())
    }

    /// Each GPU once: CUDA's, or where there are none, those of Metal and Vulkan.
    pub fn gpus() -> Result<Vec<DeviceId>> {
        let count = cuda::device_count()?;
        Ok(if count > 0 { (0..count).map(DeviceId::Cuda).collect() } else { portable::list(false) })
    }

    /// The first GPU, or the CPU where there is none. A GPU that cannot be used is an error.
    pub fn best() -> Result<Device> {
        Device::open(Device::best_id()?)
    }

    /// What [`Device::best`] opens.
    pub fn best_id() -> Result<DeviceId> {
        Ok(Device::gpus()?.first().copied().unwrap_or(DeviceId::Cpu))
    }

    /// What would open it again.
    pub fn id(&self) -> DeviceId {
        self.0.id()
    }

    /// Its name, sizes and kernels.
    pub fn info(&self) -> Result<DeviceInfo> {
        self.0.info()
    }

    /// The bytes that could be allocated now; zero where the system does not say.
    pub fn free_memory(&self) -> Result<u64> {
        self.0.free_memory()
    }

    /// The most bytes that one tensor or weight may have. Only Metal and Vulkan have a limit.
    pub fn buffer_limit(&self) -> usize {
        self.0.buffer_limit()
    }

    /// Refuses an operand that is on another device.
    pub(crate) fn check_holds(&self, operand: &'static str, device: &Device) -> Result<()> {
        let (actual, expected) = (device.id(), self.id());
        if actual == expected { Ok(()) } else { Err(Error::WrongDevice { operand, actual, expected }) }
    }

    /// Waits for the device, and copies some of a buffer to the host.
    pub(crate) fn download(&self, buffer: &Storage, range: Range<usize>) -> Result<Vec<u8>> {
        let (backend, mut bytes) = (self.immediate("reading a tensor")?, cpu::zeroed(range.len())?);
        backend.download(buffer.settled()?, range.start, &mut bytes).map(|()| bytes)
    }

    /// Waits for all queued work.
    pub fn synchronize(&self) -> Result<()> {
        self.immediate("waiting for the device")?.synchronize()
    }

    /// Runs `work` `samples` times back to back and returns the device's time for each.
    ///
    /// On a GPU it is captured once and replayed as a graph, so it may queue products but not move data.
    pub fn time(&self, samples: usize, mut work: impl FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        self.immediate("timing")?.time(samples, &mut work)
    }

    /// Measures the memory bandwidth and the arithmetic rate, in under a second.
    pub fn measure_ceilings(&self) -> Result<Ceilings> {
        self.0.measure_ceilings()
    }

    /// Measures the operations per second of true f32 arithmetic. A multiply-add counts as two.
    pub fn measure_f32_ceiling(&self) -> Result<f64> {
        self.0.measure_f32_ceiling()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.id())
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DeviceId::Cpu => f.pad("cpu"),
            DeviceId::Cuda(index) => f.pad(&format!("cuda:{index}")),
            DeviceId::Metal => f.pad("metal"),
            DeviceId::Vulkan(index) => f.pad(&format!("vulkan:{index}")),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<DeviceId> {
        let lower = text.to_ascii_lowercase();
        match lower.split_once(':').unwrap_or((&lower, "0")) {
            _ if lower == "cpu" => Some(DeviceId::Cpu),
            _ if lower == "metal" => Some(DeviceId::Metal),
            ("cuda", index) => index.parse().ok().map(DeviceId::Cuda),
            ("vulkan", index) => index.parse().ok().map(DeviceId::Vulkan),
            _ => None,
        }
        .ok_or_else(|| Error::UnknownDevice(text.to_owned()))
    }
}
