//! The flags that say how calls are launched and timed.

use super::flags::extent;
use super::timing::Timer;
use crate::table::Cell;
use anyhow::{Result, ensure};
use clap::ValueEnum;
use kukri::cuda::Kernels;
use kukri::ops::MAX_EXTENT;
use kukri::{Device, DeviceId};

#[derive(Clone, clap::Args)]
pub struct Pace {
    /// The family of CUDA kernels: auto, hopper, mma or int8
    #[arg(long, default_value = "auto")]
    pub kernels: Kernels,
    /// How each CUDA kernel follows the one before
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "dependent")]
    pub launch: Vec<Launch>,

    /// Milliseconds to time each row for
    #[arg(long, value_name = "MS", value_parser = extent().range(1..=60_000), default_value = "40")]
    pub duration: usize,
    /// Calls to time, at least [default: 100, stretched to --duration; cut to it on a GPU and to 2 s on the CPU]
    #[arg(long, value_parser = extent())]
    pub iterations: Option<usize>,
    /// Calls to run untimed first, at least [default: 10, fewer if they are slow]
    #[arg(long, value_parser = extent().range(0..=MAX_EXTENT as u64))]
    pub warmup: Option<usize>,
    /// Fill the cache of kernels, and neither check nor time them
    #[arg(long)]
    pub compile_only: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
pub enum Launch {
    /// It may start before the one before has ended, as in a model
    Dependent,
    /// It starts once the one before has ended
    Plain,
}

impl Pace {
    /// The device with the chosen kernels, if these flags suit it.
    pub fn apply(&self, device: Device) -> Result<Device> {
        if matches!(device.id(), DeviceId::Cuda(_)) {
            return Ok(device.with_kernels(self.kernels)?);
        }
        ensure!(!self.launch.contains(&Launch::Plain), "--launch plain needs a CUDA device: leave it out");
        ensure!(self.kernels == Kernels::Auto, "--kernels needs a CUDA device: leave it out");
        Ok(device)
    }

    pub fn timer(&self, device: DeviceId, tokens: usize) -> Timer {
        Timer::new(device, tokens, self.duration, self.iterations, self.warmup)
    }

    pub fn kernels_cell(&self) -> Cell {
        Cell::optional(Some(self.kernels).filter(|&kernels| kernels != Kernels::Auto), Cell::text)
    }
}

impl Launch {
    /// An operation is launched as the handle of its activations says.
    pub fn handle(self, device: &Device) -> Device {
        if self == Launch::Plain { device.with_plain_launches() } else { device.clone() }
    }

    pub fn cell(self, device: DeviceId) -> Cell {
        Cell::optional(self.to_possible_value().filter(|_| matches!(device, DeviceId::Cuda(_))), |launch| {
            Cell::text(launch.get_name())
        })
    }
}
